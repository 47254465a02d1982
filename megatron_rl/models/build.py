"""megatron-core's process groups and `GPTModel`, from the arguments and an architecture."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from megatron_rl import ranks
from megatron_rl.cpu import enable_cpu
from megatron_rl.errors import require
from megatron_rl.models import layout
from megatron_rl.models.architecture import HFConfig, describe, head_size, rope_frequencies
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.layers import local_layer_spec

_SAME_NAME = (
    "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size", "bf16", "fp16",
    "calculate_per_token_loss", "recompute_granularity", "moe_router_dtype",
)  # fmt: skip
_SHAPE = (
    "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels",
    "normalization", "add_bias_linear", "add_qkv_bias", "qk_layernorm",
)  # fmt: skip


def initialize(a: Arguments, config: HFConfig, *, packing: bool) -> None:
    layout.check_layout(a, config)
    layout.check_attention(a, packing=packing)
    enable_cpu()
    ranks.join_world(a.distributed_timeout_minutes)
    layout.data_parallel_size(a, dist.get_world_size())
    sizes = {
        "tensor_model_parallel": a.tensor_model_parallel_size,
        "pipeline_model_parallel": a.pipeline_model_parallel_size,
        "virtual_pipeline_model_parallel": layout.virtual_stages(a, config),
        "context_parallel": a.context_parallel_size,
        "expert_model_parallel": a.expert_model_parallel_size,
        "expert_tensor_parallel": a.expert_tensor_parallel_size or a.tensor_model_parallel_size,
    }
    if not parallel_state.model_parallel_is_initialized():
        options = {f"{name}_size": size for name, size in sizes.items()}
        parallel_state.initialize_model_parallel(distributed_timeout_minutes=a.distributed_timeout_minutes, **options)
    for name, size in sizes.items():
        current = getattr(parallel_state, f"get_{name}_world_size")()
        require(
            current == size,
            f"{name}_size: it is {size}, but this process's Megatron groups have {current}. Use one layout, or call "
            "parallel_state.destroy_model_parallel() between two.",
        )
    tensor_parallel.model_parallel_cuda_manual_seed(a.seed)


def build_model(a: Arguments, config: HFConfig, padded_vocab_size: int) -> list[Any]:
    """This rank's chunks, one for each virtual stage. Their weights are not yet set."""
    settings = _transformer_config(a, config)
    stages = settings.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(stages) if stages else [None]:
        if layout.uses_transformer_engine(a):
            spec = get_gpt_decoder_block_spec(settings, use_transformer_engine=True, vp_stage=stage)
        else:
            spec = local_layer_spec(settings, vp_stage=stage)
        model = GPTModel(
            config=settings,
            transformer_layer_spec=spec,
            vocab_size=padded_vocab_size,
            max_sequence_length=config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=config.tie_word_embeddings,
            position_embedding_type="rope",
            vp_stage=stage,
        ).to(ranks.device())
        model.rotary_pos_emb.inv_freq = rope_frequencies(config)[0].to(ranks.device())
        for parameter in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        chunks.append(Float16Module(settings, model) if a.bf16 or a.fp16 else model)
    return chunks


def _transformer_config(a: Arguments, config: HFConfig) -> Any:
    shape, with_engine = describe(config), layout.uses_transformer_engine(a)
    options = {name: getattr(a, name) for name in _SAME_NAME} | {name: getattr(shape, name) for name in _SHAPE}
    if a.recompute_granularity == "full":
        options |= {"recompute_method": a.recompute_method, "recompute_num_layers": a.recompute_num_layers}
    if shape.num_experts:
        options |= {
            "num_moe_experts": shape.num_experts,
            "moe_ffn_hidden_size": shape.moe_ffn_hidden_size,
            "moe_router_topk": shape.moe_router_topk,
            "moe_router_pre_softmax": shape.moe_router_pre_softmax,
            "moe_router_load_balancing_type": "none",  # See moe.py.
            "moe_grouped_gemm": a.moe_grouped_gemm and with_engine,
            "expert_model_parallel_size": a.expert_model_parallel_size,
            "expert_tensor_parallel_size": a.expert_tensor_parallel_size,
        }
    virtual = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    return TransformerConfig(
        **options,
        **_pipeline_split(a, config.num_hidden_layers),
        virtual_pipeline_model_parallel_size=virtual,
        sequence_parallel=a.sequence_parallel and a.tensor_model_parallel_size > 1,
        transformer_impl="transformer_engine" if with_engine else "local",
        params_dtype=a.dtype,
        pipeline_dtype=a.dtype,
        # Interleaved stages talk as Megatron's own defaults have them: overlapped, and in one shape.
        variable_seq_lengths=not virtual,
        batch_p2p_comm=not virtual,
        overlap_p2p_comm=bool(virtual),
        moe_token_dispatcher_type="alltoall",  # The other refuses variable lengths, even in a dense model.
        layernorm_epsilon=shape.norm_epsilon,
        # YaRN scales queries and keys alike, which is the same as scaling their product.
        softmax_scale=rope_frequencies(config)[1] ** 2 / head_size(config) ** 0.5,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=with_engine,
        apply_rope_fusion=with_engine,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method=_leave,
        output_layer_init_method=_leave,
        embedding_init_method=_leave,
    )


def _leave(weight: Any) -> None:
    """Every weight is set afterwards. `perform_initialization=False` would also skip marking the sharded ones."""


def _pipeline_split(a: Arguments, layers: int) -> dict[str, Any]:
    first, last = a.decoder_first_pipeline_num_layers, a.decoder_last_pipeline_num_layers
    stages = a.pipeline_model_parallel_size * (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1)
    if first or last or layers % stages == 0:
        return {"num_layers_in_first_pipeline_stage": first, "num_layers_in_last_pipeline_stage": last}
    # A teacher shares the student's stages, whatever its depth.
    split = [["decoder"] * (layers // stages + (stage < layers % stages)) for stage in range(stages)]
    split[0].insert(0, "embedding")
    split[-1].append("loss")
    return {"pipeline_model_parallel_layout": split}
