"""Attention and norm for machines without Transformer Engine. Megatron's own refuse CP, packing or SP."""

import itertools

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor

from megatron_rl import compat
from megatron_rl.errors import require
from megatron_rl.schedule import varlen


def local_layer_spec(config: TransformerConfig, *, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """A `transformer_layer_spec` for `GPTModel` that supports CP, sequence parallelism and packing in plain torch."""
    require(
        not (config.window_size or config.multi_latent_attention or config.layernorm_zero_centered_gamma)
        and config.softmax_type == "vanilla"
        and config.moe_layer_freq == 1,
        "local_layer_spec has plain causal attention, plain norms and one kind of layer. Use Megatron's own spec.",
    )
    layer = get_gpt_layer_local_spec(num_experts=config.num_moe_experts, moe_grouped_gemm=False)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = Attention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    if config.num_moe_experts:
        compat.define_missing_names()
        # Transformer Engine doesn't fuse this norm into an MoE layer, and checkpoints follow its names.
        del layer.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    count = get_num_layers_to_build(config, vp_stage=vp_stage)
    return TransformerBlockSubmodules(layer_specs=[layer] * count, layer_norm=Norm)


class Norm(torch.nn.Module):
    """RMSNorm or LayerNorm, with sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        has_bias = config.normalization == "LayerNorm"
        self.bias = torch.nn.Parameter(torch.zeros_like(self.weight)) if has_bias else None
        for parameter in self.parameters():
            # Each TP rank then sees its own tokens, and this mark makes Megatron sum the gradient.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, states: Tensor) -> Tensor:
        if self.bias is None:
            return F.rms_norm(states, self.weight.shape, self.weight, self.eps)
        return F.layer_norm(states, self.weight.shape, self.weight, self.bias, self.eps)


class Attention(torch.nn.Module):
    """Causal SDPA, a sequence at a time. Under CP, one all-gather brings all keys and values."""

    def __init__(self, config: TransformerConfig, softmax_scale: float | None = None, **_: object) -> None:
        super().__init__()
        self.scale, self.dropout = softmax_scale, config.attention_dropout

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
        pairs_R = torch.stack([key, value], -2)[None]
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
        return torch.cat([output.transpose(0, 1).flatten(0, 1) for output in outputs]).flatten(1)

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
        q, k, v = (part.permute(1, 2, 0, 3) for part in (query, *pairs.unbind(3)))
        if self.training and self.dropout:
            with tensor_parallel.get_cuda_rng_tracker().fork():
                return varlen.causal(q, k, v, self.scale, self.dropout).permute(2, 0, 1, 3)
        return varlen.causal(q, k, v, self.scale).permute(2, 0, 1, 3)
