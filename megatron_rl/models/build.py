"""megatron-core's process groups and `GPTModel`, from the arguments and an architecture."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from megatron_rl import compat, ranks
from megatron_rl.cpu import enable_cpu
from megatron_rl.errors import require
from megatron_rl.head import torch_kernels
from megatron_rl.head.chunk import fused_kernels
from megatron_rl.models import layout
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.layers import local_layer_spec
from megatron_rl.schedule.model import Model

_SAME_NAME = (
    "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size", "bf16", "fp16",
    "calculate_per_token_loss", "recompute_granularity", "moe_router_dtype",
)  # fmt: skip
_SHAPE = (
    "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels",
    "normalization", "add_bias_linear", "add_qkv_bias", "qk_layernorm",
)  # fmt: skip


def initialize(a: Arguments, architecture: Architecture, *, packing: bool) -> None:
    layout.check_layout(a, architecture.shape)
    layout.check_attention(a, packing=packing)
    balances = a.aux_loss_coeff and architecture.shape.num_experts
    require(packing or not balances, "packing: the MoE balancing loss needs it. Leave it on.")
    enable_cpu()
    ranks.join_world(a.distributed_timeout_minutes)
    layout.data_parallel_size(a, dist.get_world_size())
    sizes = {
        "tensor_model_parallel": a.tensor_model_parallel_size,
        "pipeline_model_parallel": a.pipeline_model_parallel_size,
        "virtual_pipeline_model_parallel": layout.virtual_stages(a, architecture.shape),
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
    if torch.cuda.is_available() and fused_kernels(ranks.device()) is torch_kernels:
        torch.compiler.set_stance("force_eager")  # Megatron's compiled functions would need Triton too.


def build_model(a: Arguments, architecture: Architecture, padded_vocab_size: int) -> Model:
    """This rank's chunks, one for each virtual stage. Their weights are not yet set."""
    settings = _transformer_config(a, architecture)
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
            max_sequence_length=architecture.shape.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=not architecture.shape.untie_embeddings_and_output_weights,
            position_embedding_type="rope",
            vp_stage=stage,
        ).to(ranks.device())
        model.rotary_pos_emb.inv_freq = architecture.rope()[0].to(ranks.device())
        for parameter in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        if settings.expert_tensor_parallel_size != settings.tensor_model_parallel_size:
            compat.reduce_experts_over_their_own_replicas(model)
        chunks.append(Float16Module(settings, model) if a.bf16 or a.fp16 else model)
    return Model(chunks)


def _transformer_config(a: Arguments, architecture: Architecture) -> TransformerConfig:
    shape = architecture.shape
    with_engine = layout.uses_transformer_engine(a)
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
            "moe_permute_fusion": a.moe_permute_fusion and with_engine and compat.fuses_permutation(),
            "expert_model_parallel_size": a.expert_model_parallel_size,
            "expert_tensor_parallel_size": a.expert_tensor_parallel_size,
        }
    virtual = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    return TransformerConfig(
        **options,
        **_pipeline_split(a, shape.num_layers),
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
        softmax_scale=architecture.rope()[1] ** 2 / shape.kv_channels**0.5,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=with_engine,
        apply_rope_fusion=with_engine,
        gradient_accumulation_fusion=a.gradient_accumulation_fusion
        and with_engine
        and compat.fuses_gradient_accumulation(),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method=_leave,
        output_layer_init_method=_leave,
        embedding_init_method=_leave,
    )


def _leave(weight: Tensor) -> None:
    """Every weight is set afterwards. `perform_initialization=False` would also skip marking the sharded ones."""


def _pipeline_split(a: Arguments, layers: int) -> dict[str, object]:
    first, last = a.decoder_first_pipeline_num_layers, a.decoder_last_pipeline_num_layers
    stages = a.pipeline_model_parallel_size * (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1)
    if first or last or layers % stages == 0:
        return {"num_layers_in_first_pipeline_stage": first, "num_layers_in_last_pipeline_stage": last}
    # A teacher shares the student's stages, whatever its depth.
    split = [["decoder"] * (layers // stages + (stage < layers % stages)) for stage in range(stages)]
    split[0].insert(0, "embedding")
    split[-1].append("loss")
    return {"pipeline_model_parallel_layout": split}
