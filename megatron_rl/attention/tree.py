"""One row of segments with explicit positions. A segment attends to its ancestors' keys and then, causally, its own.

Axis suffixes: S the positions on this CP rank, T all tokens of all samples, a shared one once for each that holds it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_rl.attention import kernels
from megatron_rl.distributed import ranks
from megatron_rl.distributed.ranks import to_device


class SequenceContext(Protocol):
    """What a row's tokens attend to: each other, or a cache too."""

    position_S: Tensor  # on the device
    longest: int  # above every position

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, form: kernels.AttentionOptions) -> Tensor:
        """All are [S, heads, channels], and so is the result."""


@dataclass
class Segmented(PackedSeqParams):
    """Carries a context to every layer, recomputed ones too. Megatron takes the row for an unpacked one."""

    context: SequenceContext | None = None
    balance: object = None
    routes: object = None


def segmented(context: SequenceContext) -> Segmented:
    # Megatron keeps a table of angles for each size, and cuts it in two pieces for each CP rank.
    size = 2 * parallel_state.get_context_parallel_world_size() * 2 ** context.longest.bit_length()
    return Segmented(qkv_format="sbhd", max_seqlen_q=size, max_seqlen_kv=size, context=context)


def zigzag(length: int, rank: int, size: int) -> Tensor:
    """The positions of a CP rank, in Megatron's order: pieces `rank` and `2 * size - 1 - rank` of `2 * size`."""
    positions = torch.arange(length)
    return positions if size == 1 else positions.view(2 * size, -1)[[rank, 2 * size - 1 - rank]].flatten()


class PrefixTree:
    """Each sample adds one segment to the row: its tokens after those that it reuses from the sample before it.

    CP cuts the row as a whole, and one all-gather brings all keys and values.
    """

    def __init__(
        self, lengths: Sequence[int], reused: Sequence[int], width: int, cp_rank: int = 0, cp_size: int = 1
    ) -> None:
        paths = [torch.empty(0, dtype=torch.long)]  # where in the whole row each sample's tokens lie
        starts = [0]
        for length, common in zip(lengths, reused, strict=True):
            starts.append(starts[-1] + length - common)
            paths.append(torch.cat([paths[-1][:common], torch.arange(starts[-2], starts[-1])]))
        # Where each position of the whole row lies once all ranks' slices stand one after another.
        gathered = torch.cat([zigzag(width, rank, cp_size) for rank in range(cp_size)]).argsort()
        self.width = width // cp_size
        column_T = gathered[torch.cat(paths)] - cp_rank * self.width
        self.column_T = torch.where((column_T >= 0) & (column_T < self.width), column_T, -1)  # -1: on another rank
        self.slot_T = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long))
        self.position_T = torch.cat([torch.arange(len(path)) for path in paths])
        self.position_S = to_device(self.lay_out(self.position_T))
        self.longest = max(lengths, default=0)

        own = zigzag(width, cp_rank, cp_size)
        queries, keys = [], []
        for piece in own.chunk(1 if cp_size == 1 else 2):
            first, last = int(piece[0]), int(piece[-1]) + 1
            for path, start, end in zip(paths[1:], starts, starts[1:], strict=False):
                if max(start, first) < min(end, last):
                    queries.append(min(end, last) - max(start, first))
                    keys.append(path[: len(path) - max(0, end - last)])
        self._cp_size = cp_size
        self._lengths = kernels.Lengths(queries, [len(path) for path in keys])
        is_in_order = cp_size == 1 and not any(reused)  # Each sample's keys then lie where its queries do.
        self._key_index = None if is_in_order else to_device(gathered[torch.cat([paths[0], *keys])])

    def lay_out(self, values_T: Tensor) -> Tensor:
        """Values on which the samples that share a token agree, at this rank's positions. Padding is 0."""
        values_S = values_T.new_zeros(self.width + 1)
        values_S[self.column_T] = values_T
        return values_S[:-1]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, form: kernels.AttentionOptions) -> Tensor:
        real = sum(self._lengths.queries)  # Padding comes last.
        if real and self._key_index is None:
            output = kernels.attend(query[:real], key[:real], value[:real], self._lengths, form)
        else:
            output = self._attend_to_gathered(query[:real], torch.cat([key, value], 2), form)
        return F.pad(output, (0, 0, 0, 0, 0, len(query) - real)) if real < len(query) else output

    def _attend_to_gathered(self, query: Tensor, pairs: Tensor, form: kernels.AttentionOptions) -> Tensor:
        widths = [query.shape[2], pairs.shape[2] - query.shape[2]]
        if self._cp_size > 1:
            group = parallel_state.get_context_parallel_group()
            pairs = tensor_parallel.gather_from_sequence_parallel_region(pairs, group=group)
        if not len(query):  # Backward must still reach the all-gather.
            return query.new_zeros(*query.shape[:2], widths[1]) + pairs[:0].sum() + query.sum()
        assert self._key_index is not None
        repeated = select_rows(pairs, self._key_index)
        saving = _SavedAsIndex(repeated, pairs, self._key_index)
        with torch.autograd.graph.saved_tensors_hooks(saving.pack, saving.unpack):
            keys, values = repeated.split(widths, 2)
            return kernels.attend(query, keys, values, self._lengths, form)


class _SavedAsIndex:
    """Attention saves its keys and values for backward. This keeps a shared one once, and repeats it again then."""

    def __init__(self, repeated: Tensor, source: Tensor, index: Tensor) -> None:
        self._address = repeated.untyped_storage().data_ptr()
        self._source = source.detach()
        self._index = index

    @functools.cached_property
    def _repeated(self) -> Tensor:
        return self._source.index_select(0, self._index)

    def pack(self, tensor: Tensor) -> Tensor | tuple:
        if tensor.untyped_storage().data_ptr() != self._address:
            return tensor.detach()
        return tensor.size(), tensor.stride(), tensor.storage_offset()

    def unpack(self, packed: Tensor | tuple) -> Tensor:
        return packed if isinstance(packed, Tensor) else self._repeated.as_strided(*packed)


def select_rows(values: Tensor, index: Tensor) -> Tensor:
    """`index_select`, but the gradients of a row that is taken many times add up in float32."""
    return _SelectRows.apply(values, index)


class _SelectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, values.shape
        return values.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        return total.index_add_(0, ctx.index, grad.to(total.dtype)).to(grad.dtype), None


def prefix_tree_unsupported_setting(config: TransformerConfig) -> str | None:
    """The setting, if any, with which attention over segments would not be this model's own attention."""
    obstacles = {
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "apply_rope_fusion with multi_latent_attention": config.multi_latent_attention and config.apply_rope_fusion,
        "experimental_attention_variant": getattr(config, "experimental_attention_variant", None),
        "attention_dropout": config.attention_dropout,
        "mrope_section": config.mrope_section,
        "fused_single_qkv_rope": config.fused_single_qkv_rope,
        "qk_clip": getattr(config, "qk_clip", False),
    }
    return next((name for name, is_set in obstacles.items() if is_set), None)


def prefers_prefix_tree(cores: Sequence[MegatronModule], *, packing: bool) -> bool:
    """Say whether a model on a GPU should get a row of segments even where its samples share nothing.

    All ranks of a pipeline must call it, since their stages must lay a row out alike.
    """
    config = cores[0].config
    if ranks.device().type != "cuda" or prefix_tree_unsupported_setting(config):
        return False
    parts = {type(core) for core in cores}
    for core in cores:
        for layer in getattr(getattr(core, "decoder", None), "layers", ()):
            attention = getattr(layer, "self_attention", None)
            parts |= {type(attention), type(getattr(attention, "core_attention", None))}
    own = {f"{part.__module__}.{part.__name__}" for part in parts}
    names = own.union(*ranks.all_gather_object(own, parallel_state.get_pipeline_model_parallel_group()))
    if not all(name.startswith(("megatron.", "megatron_rl.")) for name in names):
        return False
    if any(name.endswith(".TEDotProductAttention") for name in names):
        # Transformer Engine's ring attention has no windows, and many of its releases no fused sinks for packed rows.
        has_sinks = config.softmax_type != "vanilla"
        return has_sinks or (config.context_parallel_size > 1 and config.window_size is not None)
    # Megatron's unfused RoPE for packed rows makes the host wait in every layer.
    return packing and "megatron_rl.models.layers.Attention" in names


def install_attention_hooks(core: MegatronModule) -> None:
    """Let each layer's attention hand segmented rows to their context. Any other row takes its own way, as before."""
    for layer in core.decoder.layers:
        attention = layer.self_attention.core_attention
        if getattr(vars(attention).get("forward"), "func", None) is not _attend:
            attention.forward = functools.partial(_attend, attention.forward, layer)
            if layer.config.multi_latent_attention:
                _LatentPositions(layer.self_attention)


def _attend(
    own_way: Callable[..., Tensor],
    layer: MegatronModule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    row = kwargs.get("packed_seq_params")
    if not isinstance(row, Segmented) or row.context is None:
        return own_way(query, key, value, *args, **kwargs)
    query, key, value = (part.reshape(len(part), *part.shape[-2:]) for part in (query, key, value))
    scale = getattr(layer.self_attention, "softmax_scale", layer.config.softmax_scale)
    sinks_H = getattr(layer.self_attention.core_attention, "softmax_offset", None)
    form = kernels.AttentionOptions.of(layer.config, layer.layer_number, scale, sinks_H)
    return row.context.attend(query, key, value, layer.layer_number, form).flatten(1)[:, None]


class _LatentPositions:
    """Latent attention has a RoPE in each layer, which must look its positions up when it is recomputed too."""

    def __init__(self, attention: MegatronModule) -> None:
        self._row: object = None
        self._table = attention.rotary_pos_emb.forward
        attention.rotary_pos_emb.forward = self._angles
        attention.register_forward_pre_hook(self._note, with_kwargs=True)

    def _note(self, attention: MegatronModule, args: object, kwargs: dict[str, object]) -> None:
        self._row = kwargs.get("packed_seq_params")

    def _angles(self, *args: object, **kwargs: object) -> Tensor | tuple[Tensor, float]:
        if not isinstance(self._row, Segmented) or self._row.context is None:
            return self._table(*args, **kwargs)
        table = self._table(self._row.max_seqlen_q, packed_seq=True)
        position_S = self._row.context.position_S
        return (table[0][position_S, 0], table[1]) if isinstance(table, tuple) else table[position_S, 0]


@contextmanager
def explicit_positions(core: MegatronModule, row: PackedSeqParams | None) -> Iterator[None]:
    """Megatron's RoPE counts from the start of a row or of a packed sequence. Give it each token's own angles."""
    if not isinstance(row, Segmented) or row.context is None or not hasattr(core, "rotary_pos_emb"):
        yield
        return
    table = core.rotary_pos_emb(row.max_seqlen_q, packed_seq=True)
    angles = (table[0] if isinstance(table, tuple) else table)[row.context.position_S]  # YaRN's comes with its scale.
    with core.decoder.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"rotary_pos_emb": angles}), with_kwargs=True
    ):
        yield
