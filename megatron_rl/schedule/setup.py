"""Refuses the settings of a user's own model under which a step would fail obscurely, or give a wrong gradient."""

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig, TransformerLayer

from megatron_rl.attention.modules import mixing_classes
from megatron_rl.attention.support import (
    check_attention_gradients,
    check_delta_net_gradients,
    is_plain_attention,
    prefix_tree_unsupported_setting,
)
from megatron_rl.base import compat
from megatron_rl.base.errors import InputError, require
from megatron_rl.objectives.objective import Objective
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.output_layer import unwrap
from megatron_rl.types.samples import BEHAVIOUR


def refuse_unsupported(model: Model) -> None:
    """Refuse the Megatron settings with which a pass through the hooks can't run."""
    config = model.config
    two_interleaved = config.pipeline_model_parallel_size == 2 and config.virtual_pipeline_model_parallel_size
    batches_messages = config.batch_p2p_comm or config.variable_seq_lengths
    if two_interleaved and batches_messages and compat.crosses_batched_messages():
        raise InputError(
            "With two interleaved stages, this megatron-core mixes up batched messages to the previous and the next "
            "stage. Set batch_p2p_comm=False and variable_seq_lengths=False in the model's config."
        )
    if config.tp_comm_overlap:
        raise InputError(
            "tp_comm_overlap: its buffers have one shape for good, and micro-batches follow the samples' lengths. Turn "
            "it off."
        )
    if getattr(config, "cuda_graph_impl", "none") != "none":
        raise InputError(
            "cuda_graph_impl: a CUDA graph has one shape for good, and micro-batches follow the samples' lengths. Set "
            "it to none."
        )
    if config.overlap_moe_expert_parallel_comm:
        raise InputError(
            "overlap_moe_expert_parallel_comm: its schedule runs the output layer and the loss itself, so the hooks "
            "can't. Turn it off."
        )
    for name in ("linear_cp_layout", "attention_cp_layout"):
        require(
            config.context_parallel_size == 1 or getattr(config, name, "zigzag") == "zigzag",
            f"{name}: the hooks give each CP rank its tokens in the zigzag order. Set it to zigzag.",
        )
    gathers_late = getattr(getattr(model.chunks[0], "ddp_config", None), "overlap_param_gather", False)
    if gathers_late and config.mtp_num_layers:
        raise InputError(
            "overlap_param_gather: the MTP layers are not run, so their weights' gather would never end. Turn it off, "
            "or build the model without mtp_num_layers."
        )


def check_sharing(model: Model) -> None:
    """Refuse a model whose results would change with shared prefixes.

    A prefix tree replaces each layer's attention, and shows the routers a shared token only once.
    """
    config = model.config
    obstacle = prefix_tree_unsupported_setting(config)
    require(
        obstacle is None,
        f"share_prefixes: shared rows have plain causal attention, and this model sets {obstacle}. Turn one off.",
    )
    counting = _setting_that_counts_tokens(config)
    require(
        counting is None,
        f"share_prefixes: with {counting}, Megatron's router would count a shared token only once. Turn one off.",
    )
    for chunk in map(unwrap, model.chunks):
        has_layers = hasattr(getattr(chunk, "decoder", None), "layers")
        for kind in mixing_classes(chunk) if has_layers else [type(chunk)]:
            require(
                is_plain_attention(kind),
                "share_prefixes: every layer's core_attention must be that of local_layer_spec, Megatron or "
                f"Transformer Engine, but one is {kind.__name__}. Use one of those, or turn sharing off.",
            )


def _setting_that_counts_tokens(config: TransformerConfig) -> str | None:
    """Name the setting, if any, with which Megatron's router depends on how many tokens go to each expert."""
    if not config.num_moe_experts:
        return None
    if config.moe_router_load_balancing_type != "none" and config.moe_aux_loss_coeff:
        return "moe_aux_loss_coeff"
    if config.moe_z_loss_coeff:
        return "moe_z_loss_coeff"
    if config.moe_expert_capacity_factor:
        return "moe_expert_capacity_factor"
    if config.moe_router_enable_expert_bias and config.moe_router_bias_update_rate:
        return "moe_router_enable_expert_bias"
    if config.moe_router_load_balancing_type == "sinkhorn":
        return "moe_router_load_balancing_type"
    return None


def _reduces_experts_wrongly(model: Model) -> bool:
    """Say whether DDP would sum the experts' gradients over the wrong ranks. Only a stage with experts can tell."""
    config = model.config
    if not config.num_moe_experts or config.expert_tensor_parallel_size == config.tensor_model_parallel_size:
        return False
    named = [pair for chunk in model.chunks for pair in chunk.named_parameters()]
    return any(".experts." in name and p.requires_grad and getattr(p, "allreduce", True) for name, p in named)


def _has_dropout(model: Model) -> bool:
    """Say whether a training pass is random. The config's rates act only in Megatron's own layers."""
    config = model.config
    has_jitter = config.num_moe_experts and config.moe_input_jitter_eps
    layers_are_random = config.hidden_dropout or config.attention_dropout or has_jitter
    for chunk in model.chunks:
        for module in chunk.modules():
            is_layer = isinstance(module, TransformerLayer) or hasattr(module, "mamba_bda")
            if module.training and is_layer and layers_are_random:
                return True
            if module.training and isinstance(module, torch.nn.Dropout) and module.p > 0:
                return True
    return False


def check_gradients(model: Model, objective: Objective, *, allow_dropout: bool, manual_grad_sync: bool) -> None:
    """Refuse what gives a wrong gradient. Call it before each pass: `megatron.training` completes its config late."""
    require(
        not _reduces_experts_wrongly(model),
        "expert_tensor_parallel_size: without expert parallelism, this megatron-core sums the experts' gradients over "
        "the wrong ranks. Make it equal to tensor_model_parallel_size, raise expert_model_parallel_size, or upgrade "
        "to megatron-core 0.21.",
    )
    config = model.config
    check_attention_gradients(config, model.chunks)
    check_delta_net_gradients(config)
    is_split = parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1 or config.sequence_parallel
    is_tied = config.pipeline_model_parallel_size > 1 and model.setting("share_embeddings_and_output_weights")
    has_delta_net = config.experimental_attention_variant or "G" in str(model.setting("hybrid_layer_pattern"))
    has_head_norms = config.tensor_model_parallel_size > 1 and (config.qk_layernorm or has_delta_net)
    needs_finalizing = is_split or is_tied or has_head_norms or config.calculate_per_token_loss
    if needs_finalizing and config.finalize_model_grads_func is None and not manual_grad_sync:
        raise InputError(
            "The model's config has no finalize_model_grads_func, so the schedule would leave the gradients unreduced. "
            "Set it to megatron.core.distributed.finalize_model_grads. If you reduce them yourself, give Hooks "
            "manual_grad_sync=True."
        )
    compared = {*BEHAVIOUR, "reference_logprobs"}
    compares = any(not compared.isdisjoint(term.needs) for term in objective.total().terms)
    if compares and not allow_dropout and _has_dropout(model):
        raise InputError(
            "The model has dropout or router jitter, which makes its log-probs random, and so every ratio to earlier "
            "ones. Set hidden_dropout and attention_dropout to 0 (Megatron's default is 0.1), and leave "
            "moe_input_jitter_eps unset. If it is meant, give Hooks allow_dropout=True."
        )
