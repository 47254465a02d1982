"""Map each of this rank's weights to slices of whole tensors. Loading and export both use this map.

Megatron's `sharded_state_dict` says where a shard lies in Megatron's whole tensor, whatever the layout and the layer
spec. A family's names then say which of its plain tensors that one is made of.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.models.extensions import arguments as extensions
from megatron_rl.models.families.family import Shape
from megatron_rl.models.mixers import MIXERS
from megatron_rl.models.spec import ModelSpec
from megatron_rl.schedule.model import Model
from megatron_rl.weights import checkpoint

# Megatron's modules, and their roles in a family's names. Transformer Engine fuses a norm into the next linear layer.
_ROLES = {
    "embedding.word_embeddings": "embedding",
    "embedding.position_embeddings": "positions",
    "decoder.final_layernorm": "final_norm",
    "decoder.final_norm": "final_norm",
    "output_layer": "output",
    "input_layernorm": "attention_norm",
    "pre_mlp_layernorm": "mlp_norm",
    "mlp.linear_fc1.layer_norm": "mlp_norm",
    "mlp.router": "router",
    "mlp.fc1_latent_proj": "latent_in",
    "mlp.fc2_latent_proj": "latent_out",
    **{module: role for mixer in MIXERS for module, role in mixer.module_roles.items()},
    **extensions.MODULE_ROLES,
}
# Roles whose name is a tensor's, not a module's.
_TENSOR_ROLES = {
    "mlp.router.expert_bias": "expert_bias",
    "mlp.shared_experts.gate_weight": "shared_expert_gate",
    **{tensor: role for mixer in MIXERS for tensor, role in mixer.tensor_roles.items()},
    **extensions.TENSOR_ROLES,
}
_VALUE_OFFSETS = {role: offset for mixer in MIXERS for role, offset in mixer.value_offsets.items()}
ADAPTER = "lora."  # before an adapter's key, which is otherwise its name in PEFT's files
_MLP = re.compile(r"mlp\.(?:(shared_experts)\.|experts\.experts\.(\d+)\.)?linear_fc([12])")


@dataclass(frozen=True)
class TensorSlice:
    """A range of `length` entries along `axis`, from `start` in the whole tensor and from `offset` in the shard."""

    name: str
    shape: tuple[int, ...]
    axis: int
    start: int
    length: int
    offset: int = 0
    value_offset: float = 0.0  # How much larger the whole tensor's values are than Megatron's.

    def of_whole(self) -> tuple[slice, ...]:
        """Return the index that selects this slice from the whole tensor."""
        return (*[slice(None)] * self.axis, slice(self.start, self.start + self.length))

    def of_shard(self, shard: Tensor) -> Tensor:
        """Return a view of this slice within this rank's shard."""
        return shard.narrow(self.axis, self.offset, self.length)


@dataclass(frozen=True)
class Shard:
    """A parameter or buffer on this rank, with the slices that it holds. Any other rows are vocabulary padding."""

    weight: Tensor
    pieces: list[TensorSlice]
    is_main: bool  # True on just one of the ranks that hold the same shard.
    updates: Mapping[str, Callable[[TensorSlice], Tensor]] = field(default_factory=dict)  # what adapters add
    whole_dtype: torch.dtype | None = None  # of the whole tensor, if that is not the weight's

    def values(self, piece: TensorSlice) -> Tensor:
        """Return a slice's values as the whole tensor has them, with any adapter merged."""
        values = piece.of_shard(self.weight.detach())
        if piece.name in self.updates:
            values = values.float() + self.updates[piece.name](piece)
        elif piece.value_offset:
            values = values.float() + piece.value_offset
        return values.to(self.whole_dtype or self.weight.dtype)


@dataclass(frozen=True)
class _Rows:
    """A range of rows of a whole tensor. Each of Megatron's tensors is one or more such ranges, one after another."""

    name: str
    total: int
    start: int = 0
    length: int | None = None
    value_offset: float = 0.0


def shards_of(model: Model, spec: ModelSpec) -> Iterator[Shard]:
    """Yield this rank's shards, with the family's tensor names, or with Megatron's keys if there is no family."""
    for weight, entry in checkpoint.described(model):
        pieces = [piece for part in checkpoint.parts(entry) for piece in _pieces(part, weight, spec)]
        yield Shard(weight, pieces, is_main_replica(entry.replica_id))


def _pieces(part: ShardedTensor, weight: Tensor, spec: ModelSpec) -> Iterator[TensorSlice]:
    """Find the slices of whole tensors that one of Megatron's sharded tensors holds."""
    stacked = part.prepend_axis_num
    key = _unstacked(part.key, part.global_offset[:stacked])
    whole = list(part.global_shape[stacked:])
    axis = next((axis for axis, size in enumerate(whole) if size != part.local_shape[axis]), 0)
    first, count = part.global_offset[stacked + axis], part.local_shape[axis]
    offset = (part.data.storage_offset() - weight.storage_offset()) // weight.stride(axis)
    if key in ("embedding.word_embeddings.weight", "output_layer.weight") or part.allow_shape_mismatch:
        whole[0] = spec.shape.vocab_size
    ranges = _rows_of(key, whole[0], spec)
    if axis:
        yield TensorSlice(ranges[0].name, tuple(whole), axis, first, count, offset)
        return
    edge = 0
    for rows in ranges:
        start, stop = max(edge, first), min(edge + (rows.length or rows.total), first + count)
        if start < stop:
            shape = (rows.total, *whole[1:])
            yield TensorSlice(
                rows.name, shape, 0, rows.start + start - edge, stop - start, offset + start - first, rows.value_offset
            )
        edge += rows.length or rows.total


def _unstacked(key: str, indices: tuple[int, ...]) -> str:
    """Put the numbers of the layer and the expert into a key. A checkpoint stacks both along leading axes."""
    key, *rest = re.split(r"(?<=\.layers\.)(?!\d)|(?<=\.experts\.experts\.)(?!\d)", key)
    for place, index in enumerate(indices):
        key += f"{index}.{rest[place]}" if place < len(rest) else f".{index}"
    return key + "".join(rest[len(indices) :])


def _rows_of(key: str, rows: int, spec: ModelSpec) -> list[_Rows]:
    """List the rows of the family's plain tensors that make up Megatron's whole tensor with this key."""
    if spec.family is None or key.startswith(ADAPTER):
        return [_Rows(key.removeprefix(ADAPTER), rows)]
    names, shape = spec.family.names, spec.shape
    prefix, inner = "", key
    if in_layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", key):
        number = int(in_layer[1]) * spec.hf_shape.num_layers // shape.num_layers
        prefix, inner = names["layer"].format(number) + ".", in_layer[2]
        shape = extensions.layer_shape(shape, int(in_layer[1]))
    if inner in _TENSOR_ROLES:
        return [_Rows(prefix + names[_TENSOR_ROLES[inner]], rows)]
    for mixer in spec.mixers:
        if found := mixer.file_rows(inner, rows, names):
            kind = "bias" if "bias" in inner else "weight"
            starts = range(found.start, found.total, found.total // found.blocks)
            name = f"{prefix}{names[found.role]}.{kind}"
            return [_Rows(name, found.total, start, rows // found.blocks) for start in starts]
    module, _, kind = re.sub(r"_(weight|bias)$", r".\1", inner).rpartition(".")
    if module == "self_attention.linear_qkv":
        return _rows_of_qkv({role: f"{prefix}{names[role]}.{kind}" for role in "qkv"}, shape)
    if mlp := _MLP.fullmatch(module):
        if mlp[1]:
            owner = names["shared_expert"]
        elif mlp[2]:
            owner = names["expert"].format(mlp[2])
        else:
            owner = names["mlp"]
        first_roles = ["gate", "up"] if shape.is_gated else ["up"]
        roles = first_roles if mlp[3] == "1" else ["down"]
        return [_Rows(f"{prefix}{owner}.{names[role]}.{kind}", rows // len(roles)) for role in roles]
    require(
        _ROLES.get(module) in names,
        f"hf_model: the model has {key}, for which {spec.kind} has no tensor. Leave hf_model out, and name a "
        "Megatron checkpoint in `load`.",
    )
    role = _ROLES[module]
    return [_Rows(f"{prefix}{names[role]}.{kind}", rows, value_offset=_VALUE_OFFSETS.get(role, 0.0))]


def _rows_of_qkv(names: dict[str, str], shape: Shape) -> list[_Rows]:
    """List the rows of Megatron's fused projection, which has each group's queries, gates, key and value in turn.

    In a file, each head's gate follows that head's queries.
    """
    groups, channels = shape.num_query_groups, shape.kv_channels
    heads = shape.num_attention_heads // groups
    after_queries = extensions.projected_roles(shape)[1:]
    ranges = []
    for group in range(groups):
        if shape["attention_output_gate"]:
            blocks = [2 * (group * heads + head) + gate for gate in (0, 1) for head in range(heads)]
            ranges += [_Rows(names["q"], 2 * groups * heads * channels, at * channels, channels) for at in blocks]
        else:
            ranges.append(_Rows(names["q"], groups * heads * channels, group * heads * channels, heads * channels))
        ranges += [_Rows(names[role], groups * channels, group * channels, channels) for role in after_queries]
    return ranges
