"""Attention and norm for machines without Transformer Engine. Megatron's own refuse CP, packing or SP."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from megatron_rl.attention import kernels
from megatron_rl.base import compat
from megatron_rl.base.errors import InputError
from megatron_rl.distributed import ranks
from megatron_rl.models.extra_arguments import PATTERNS
from megatron_rl.models.mixers import MIXERS, mixer_kind
from megatron_rl.models.mixers.mixer import Mixer

# Each norm's prefix as a module of its own, and once Transformer Engine has fused it into the next linear layer.
_FUSED_MLP_NORM = ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
FUSED_NORMS = (*(pair for kind in reversed(MIXERS) for pair in kind.fused_norms), _FUSED_MLP_NORM)


def local_layer_spec(config: TransformerConfig, *, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """Make a `transformer_layer_spec` for `GPTModel` in plain torch, with CP, sequence parallelism and packing."""

    def settings(name: str) -> Any:
        return getattr(config, name, None)

    variant = config.experimental_attention_variant
    is_known = variant is None or any(variant in kind.variants for kind in MIXERS)
    if not is_known or settings("attn_logit_softcapping"):
        names = " and ".join(kind.name for kind in MIXERS if kind.variants)
        raise InputError(
            f"local_layer_spec has no soft-capping, and of the experimental attention variants {names} alone. Use "
            "Transformer Engine."
        )
    first = get_transformer_layer_offset(config, vp_stage=vp_stage)
    layers = range(first, first + get_num_layers_to_build(config, vp_stage=vp_stage))
    specs = [_layer(config, mixer_kind(settings, layer), has_experts=_has_experts(config, layer)) for layer in layers]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=Norm)


def _has_experts(config: TransformerConfig, layer: int) -> bool:
    if not config.num_moe_experts:
        return False
    pattern = config.moe_layer_freq
    return PATTERNS["moe_layer_freq"](layer, pattern) if isinstance(pattern, int) else bool(pattern[layer])


def _layer(config: TransformerConfig, mixer: type[Mixer], *, has_experts: bool) -> ModuleSpec:
    """Take Megatron's local spec of one layer, and put our norms and the mixer's module into it."""
    layer = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts if has_experts else None,
        moe_grouped_gemm=False,
        qk_l2_norm=config.qk_l2_norm,
        **mixer.layer_spec_options,
    )
    parts = layer.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = Norm
    parts.self_attention.submodules.core_attention = Attention
    parts.self_attention = mixer.module_spec(config, parts.self_attention, Norm)
    fused_norms = list(mixer.fused_norms)
    if has_experts:
        compat.define_missing_names()
    else:
        fused_norms.append(_FUSED_MLP_NORM)
    parts.sharded_state_dict_keys_map = dict(fused_norms)  # Checkpoints follow Transformer Engine's names.
    return layer


class Norm(torch.nn.Module):
    """RMSNorm or LayerNorm, with sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        super().__init__()
        self.eps = eps
        self.centre = float(config.layernorm_zero_centered_gamma)  # what is added to the weight
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype) - self.centre)
        has_bias = config.normalization == "LayerNorm"
        self.bias = torch.nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None
        for parameter in self.parameters():
            # Each TP rank then sees its own tokens, and this mark makes Megatron sum the gradient.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, states: Tensor) -> Tensor:
        if not self.centre:
            return self._normalised(states, self.weight)
        return self._normalised(states.float(), self.weight.float() + 1).to(states.dtype)

    def _normalised(self, states: Tensor, weight: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(states, weight.shape, weight, self.eps)
        return F.layer_norm(states, weight.shape, weight, self.bias.to(weight.dtype), self.eps)


class Attention(torch.nn.Module):
    """Causal SDPA, a sequence at a time. Under CP, one all-gather brings all keys and values."""

    def __init__(
        self, config: TransformerConfig, layer_number: int = 1, softmax_scale: float | None = None, **_: object
    ) -> None:
        super().__init__()
        self.config = config
        self._number = layer_number
        self._scale = softmax_scale
        self.softmax_offset: Tensor | None = None
        heads = config.num_attention_heads // config.tensor_model_parallel_size
        if config.softmax_type == "learnable":
            self.softmax_offset = torch.nn.Parameter(torch.zeros(heads, dtype=config.params_dtype))
            tensor_parallel.set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)
        elif config.softmax_type == "off-by-one":
            self.softmax_offset = torch.zeros(heads, dtype=config.params_dtype, device=ranks.device())

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict[str, object] | None = None
    ) -> dict[str, object]:
        held = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(held, prefix, {"softmax_offset": 0}, sharded_offsets)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        packed_seq_params: PackedSeqParams | None = None,
        **_: object,
    ) -> Tensor:
        """[positions, rows, heads, channels]; packed, there is no axis of rows."""
        size = parallel_state.get_context_parallel_world_size()
        pairs_R = torch.cat([key, value], -1)[None]
        if size > 1:
            group = parallel_state.get_context_parallel_group()
            pairs_R = tensor_parallel.gather_from_sequence_parallel_region(pairs_R, group=group)
        if packed_seq_params is None:
            return self._attend(query, pairs_R).flatten(2)
        spans = getattr(packed_seq_params, "spans", None)
        if spans is None:
            padded = packed_seq_params.cu_seqlens_q_padded
            spans = (packed_seq_params.cu_seqlens_q if padded is None else padded).diff().tolist()
        # Neighbours of one length go together, as rows.
        runs = [(len(list(run)), span // size) for span, run in itertools.groupby(spans)]
        sizes = [count * length for count, length in runs]
        outputs = [
            self._attend(queries.unflatten(0, run).transpose(0, 1), pairs.unflatten(1, run).transpose(1, 2))
            for run, queries, pairs in zip(runs, query.split(sizes), pairs_R.split(sizes, 1), strict=True)
        ]
        joined = torch.cat([output.transpose(0, 1).flatten(0, 1) for output in outputs])
        return joined if self.config.multi_latent_attention else joined.flatten(1)  # That one trims each head.

    def _attend(self, query: Tensor, pairs_R: Tensor) -> Tensor:
        size, rank = len(pairs_R), parallel_state.get_context_parallel_rank()
        if size == 1:
            return self._causal(query, pairs_R[0])
        early, late = pairs_R.chunk(2, 1)
        pairs = torch.cat([early.flatten(0, 1), late.flip(0).flatten(0, 1)])
        ends = ((rank + 1) * early.shape[1], (2 * size - rank) * early.shape[1])
        return torch.cat([self._causal(half, pairs[:end]) for half, end in zip(query.chunk(2), ends, strict=True)])

    def _causal(self, query: Tensor, pairs: Tensor) -> Tensor:
        """The queries are the last of the keys' positions."""
        channels = query.shape[3]
        q, k, v = (part.permute(1, 2, 0, 3) for part in (query, pairs[..., :channels], pairs[..., channels:]))
        form = kernels.AttentionOptions.of(self.config, self._number, self._scale, self.softmax_offset)
        if self.training and self.config.attention_dropout:
            with tensor_parallel.get_cuda_rng_tracker().fork():
                return kernels.causal(q, k, v, form, self.config.attention_dropout).permute(2, 0, 1, 3)
        return kernels.causal(q, k, v, form).permute(2, 0, 1, 3)
