"""Attention and norm for machines without Transformer Engine. Megatron's own refuse CP, packing or SP."""

import itertools

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import MegatronModule, ModuleSpec, TransformerConfig
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from megatron_rl.attention import kernels
from megatron_rl.base import compat
from megatron_rl.base.errors import require
from megatron_rl.distributed import ranks
from megatron_rl.models.extra_arguments import PATTERNS
from megatron_rl.weights.checkpoint import FUSED_NORMS


def local_layer_spec(config: TransformerConfig, *, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """A `transformer_layer_spec` for `GPTModel` that supports CP, sequence parallelism and packing in plain torch."""
    variant = config.experimental_attention_variant
    require(
        variant in (None, "gated_delta_net", "gdn") and not getattr(config, "attn_logit_softcapping", None),
        "local_layer_spec has no soft-capping, and of the experimental attention variants Gated DeltaNet alone. Use "
        "Transformer Engine.",
    )

    def has(name: str, layer: int) -> bool:
        pattern = getattr(config, name)
        return bool(PATTERNS[name](layer, pattern) if isinstance(pattern, int) else pattern[layer])

    first = get_transformer_layer_offset(config, vp_stage=vp_stage)
    specs = [
        _layer(
            config,
            has_experts=bool(config.num_moe_experts) and has("moe_layer_freq", layer),
            is_linear=bool(variant) and has("linear_attention_freq", layer),
        )
        for layer in range(first, first + get_num_layers_to_build(config, vp_stage=vp_stage))
    ]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=Norm)


def _layer(config: TransformerConfig, *, has_experts: bool, is_linear: bool) -> ModuleSpec:
    layer = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts if has_experts else None,
        moe_grouped_gemm=False,
        multi_latent_attention=config.multi_latent_attention,
        qk_l2_norm=config.qk_l2_norm,
    )
    parts = layer.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = Norm
    attention = parts.self_attention.submodules
    attention.core_attention = Attention
    fused_into = ["linear_qkv"]
    if is_linear:
        from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules

        linears = {"in_proj": tensor_parallel.ColumnParallelLinear, "out_proj": tensor_parallel.RowParallelLinear}
        parts.self_attention = ModuleSpec(GatedDeltaNet, submodules=GatedDeltaNetSubmodules(out_norm=Norm, **linears))
        fused_into = ["in_proj"]
    elif config.multi_latent_attention:
        compat.define_missing_classes()
        parts.self_attention.module = LatentAttention
        if config.qk_layernorm:
            attention.kv_layernorm = Norm
            attention.q_layernorm = Norm if config.q_lora_rank else attention.q_layernorm
        fused_into = ["linear_q_up_proj", "linear_kv_up_proj"]
    elif config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    if has_experts:
        compat.define_missing_names()
    else:
        fused_into.append("linear_fc1")
    # Checkpoints follow Transformer Engine's names.
    parts.sharded_state_dict_keys_map = {
        alone: fused for alone, fused in FUSED_NORMS if fused.split(".")[1] in fused_into
    }
    return layer


class LatentAttention(MLASelfAttention):
    """Megatron's, made to work on its local linear layers."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if self.config.sequence_parallel:
            self.linear_kv_down_proj.register_forward_hook(_as_if_duplicated)

    def _resolve_qk_norm_config(self, submodules: object) -> dict[str, object]:
        """0.21 would ask Transformer Engine for the query's layer, if there is no `q_lora_rank`."""
        return vars(submodules)


def _as_if_duplicated(layer: MegatronModule, args: object, output: tuple[Tensor, None]) -> tuple[Tensor, None]:
    """Megatron sums the gradient of the keys' shared RoPE part over TP only when it gets whole features."""
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(output[0])
    return tensor_parallel.scatter_to_sequence_parallel_region(whole), None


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
