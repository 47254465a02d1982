"""Every rule that a parallel layout must meet, checked before anything is built."""

import contextlib
import math
from dataclasses import replace
from typing import TypeVar

from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from megatron_rl.base import compat
from megatron_rl.base.errors import InputError, MissingHereError, raise_all, require, warn
from megatron_rl.models import model_class
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.extensions import arguments as extensions
from megatron_rl.models.families.family import Shape
from megatron_rl.models.hybrid.pattern import STAGE_END, stage_sizes
from megatron_rl.models.layer_spec import Dense, layers_of, mixers_of
from megatron_rl.models.mixers import MIXERS
from megatron_rl.models.mixers.mixer import Divisibility

A = TypeVar("A", bound=Arguments)

_OTHER_SPLITS = (
    "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank", "pipeline_model_parallel_layout", "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)  # fmt: skip


def fewest_ranks(a: Arguments) -> int:
    """Count the ranks of the smallest world that the layout fits. Every other world is a multiple of it."""
    dense = a.tensor_model_parallel_size * a.context_parallel_size
    experts = a.expert_model_parallel_size * (a.expert_tensor_parallel_size or a.tensor_model_parallel_size)
    return math.lcm(dense, experts) * a.pipeline_model_parallel_size


def data_parallel_size(a: Arguments, world_size: int) -> int:
    """Count the DP replicas, and refuse a world size that the layout doesn't fit."""
    require(
        world_size % fewest_ranks(a) == 0,
        f"The layout (TP {a.tensor_model_parallel_size}, PP {a.pipeline_model_parallel_size}, CP "
        f"{a.context_parallel_size}, EP {a.expert_model_parallel_size}) needs a multiple of {fewest_ranks(a)} ranks, "
        f"but there are {world_size}. Change --nproc or the launcher's count, or the parallel sizes.",
    )
    return world_size // (a.tensor_model_parallel_size * a.pipeline_model_parallel_size * a.context_parallel_size)


def with_required_settings(a: A, shape: Shape) -> A:
    """Fill in the default precision, and the settings that this model needs under this layout."""
    if a.bf16 is None:
        a = replace(a, bf16=not a.fp16 and compat.has_bf16_gpu())
    if a.optimizer_cpu_offload:
        a = replace(a, use_distributed_optimizer=True)  # Megatron offloads only its distributed optimizer.
    if _needs_sequence_parallel(shape):
        a = replace(a, sequence_parallel=True)
    if shape.num_experts and shape.add_bias_linear and a.expert_tensor_parallel_size is None:
        a = replace(a, expert_tensor_parallel_size=1)
    return a


def _needs_sequence_parallel(shape: Shape) -> bool:
    """Say whether TP needs sequence parallelism. Megatron refuses experts without it, and some mixers go wrong."""
    return bool(shape.num_experts) or any(mixer.needs_sequence_parallel for mixer in mixers_of(shape))


def even_split(layers: int, stages: int) -> list[int]:
    """Spread layers over stages as evenly as possible. The first stages take the remainder."""
    return [layers // stages + (stage < layers % stages) for stage in range(stages)]


def virtual_stages(a: Arguments, shape: Shape) -> int | None:
    """Count the virtual stages on each pipeline rank. Return None if the pipeline is not interleaved."""
    count = len(split(a, shape)) // a.pipeline_model_parallel_size
    return count if count > 1 else None


def split(a: Arguments, shape: Shape) -> list[int]:
    """Count the layers on each stage, virtual stages included, in the model's order."""
    layers, stages = shape.num_layers, a.pipeline_model_parallel_size
    first = [a.decoder_first_pipeline_num_layers] if a.decoder_first_pipeline_num_layers else []
    last = [a.decoder_last_pipeline_num_layers] if a.decoder_last_pipeline_num_layers else []
    size = a.num_layers_per_virtual_pipeline_stage
    require(
        stages > 1 or not (first or last or size),
        "pipeline_model_parallel_size: virtual or uneven stages need it to be 2 or more. Raise it, or remove them.",
    )
    if stages > 1 and STAGE_END in (a.hybrid_layer_pattern or ""):
        return _split_of_pattern(a)
    if stages > 1 and not (first or last) and (described := _described_split(a, layers)):
        return described
    left, middle = layers - sum(first + last), stages - len(first + last)
    require(
        (left >= middle and left % middle == 0) if middle else left == 0,
        f"pipeline_model_parallel_size: {left} layers don't divide over {middle} stages. Choose a divisor, or set "
        "decoder_first_pipeline_num_layers and decoder_last_pipeline_num_layers.",
    )
    if not size:
        return first + [left // max(middle, 1)] * middle + last
    require(not (first or last), "num_layers_per_virtual_pipeline_stage: it needs even stages. Remove one setting.")
    require(
        left // middle % size == 0,
        f"num_layers_per_virtual_pipeline_stage: {size} doesn't divide a stage's {left // middle} layers. "
        "Choose a divisor.",
    )
    return [size] * (layers // size)


def _split_of_pattern(a: Arguments) -> list[int]:
    """Count each stage's layers from the pattern's marks, or evenly if they were written for another pipeline."""
    for name in _OTHER_SPLITS:
        require(not getattr(a, name), f"{name}: the | in hybrid_layer_pattern set the stages. Remove one of the two.")
    sizes, stages = stage_sizes(a.hybrid_layer_pattern or ""), a.pipeline_model_parallel_size
    if len(sizes) % stages == 0:
        return sizes
    warn(f"hybrid_layer_pattern: its {len(sizes)} stages don't fit {stages} ranks, so the stages are even. Correct it.")
    return even_split(sum(sizes), stages)


def _described_split(a: Arguments, layers: int) -> list[int] | None:
    """Count each stage's layers from Megatron's layout string, its number of virtual stages or `account_for_*`.

    Return None if none of these is set, or, with a warning, if they were written for another pipeline.
    """
    stages = a.pipeline_model_parallel_size
    ends = (a.account_for_embedding_in_pipeline_split, a.account_for_loss_in_pipeline_split)
    found = []
    if text := a.pipeline_model_parallel_layout:
        key = "pipeline_model_parallel_layout"
        with contextlib.suppress(AssertionError, ValueError):
            found = [stage.count(LayerType.decoder) for stage in PipelineParallelLayerLayout.parse_str_to_list(text)]
    elif a.num_virtual_stages_per_pipeline_rank or any(ends):
        key = "num_virtual_stages_per_pipeline_rank or account_for_*_in_pipeline_split"
        count = stages * (a.num_virtual_stages_per_pipeline_rank or 1)
        size = a.num_layers_per_virtual_pipeline_stage or max(1, (layers + sum(ends)) // count)
        found = [size] * max(2, (layers + sum(ends)) // size)
        found[0] -= ends[0]
        found[-1] -= ends[1]
    else:
        return None
    if sum(found) == layers and len(found) % stages == 0:
        return found
    warn(f"{key}: it doesn't fit {layers} layers on {stages} stages, so the stages are even. Correct it, or remove it.")
    return None


def check_shards(a: Arguments, shape: Shape, model: str = "the model") -> None:
    """Refuse a layout that can't split a layer's weights. `model` is what the messages call the model."""
    tp = a.tensor_model_parallel_size
    expert_tp = a.expert_tensor_parallel_size or tp
    raise_all(
        f"{rule.setting}: {rule.ranks} doesn't divide {model}'s {rule.size_name}, {rule.size}. Choose a divisor."
        for rule in _constraints(a, shape)
        if rule.size % rule.ranks
    )
    require(
        shape.num_attention_heads % shape.num_query_groups == 0,
        f"num_query_groups: it must divide num_attention_heads, {shape.num_attention_heads}. Choose a divisor.",
    )
    if tp > 1 and not a.sequence_parallel and _needs_sequence_parallel(shape):
        parts = ["experts", *(kind.name for kind in MIXERS if kind.needs_sequence_parallel)]
        raise InputError(f"sequence_parallel: {model}'s {' or '.join(parts)} need it under TP. Set it to true.")
    require(
        expert_tp == 1 or not (shape.num_experts and shape.add_bias_linear),
        f"expert_tensor_parallel_size: Megatron can't split {model}'s experts, which have biases. Set it to 1.",
    )


def _constraints(a: Arguments, shape: Shape) -> list[Divisibility]:
    """List the sizes of the mixers and the MLPs that the layout must split evenly."""
    tp, ep = a.tensor_model_parallel_size, a.expert_model_parallel_size
    rules = []
    for mixer in [*mixers_of(shape), *(layer.mixer for layer in layers_of(shape) if layer.mixer)]:  # Sizes may differ.
        rules += [rule for rule in mixer.tp_constraints(tp, a.context_parallel_size) if rule not in rules]
    widths = {"moe_shared_expert_intermediate_size": shape["moe_shared_expert_intermediate_size"] or 0}
    if any(isinstance(layer.mlp, Dense) for layer in layers_of(shape)):
        widths = {"ffn_hidden_size": shape.ffn_hidden_size} | widths
    rules += [Divisibility("tensor_model_parallel_size", tp, name, width) for name, width in widths.items()]
    if shape.num_experts:
        expert_tp, width = a.expert_tensor_parallel_size or tp, shape.moe_ffn_hidden_size or 0
        rules.append(Divisibility("expert_model_parallel_size", ep, "num_experts", shape.num_experts))
        rules.append(Divisibility("expert_tensor_parallel_size", expert_tp, "moe_ffn_hidden_size", width))
    return rules


def check_layout(a: Arguments, shape: Shape) -> None:
    """Refuse a layout that doesn't fit the model's weights, layers or experts."""
    extensions.check(shape, has_own_spec=a.has_own_spec)
    check_shards(a, shape)
    split(a, shape)
    experts = shape.num_experts
    require(
        experts or a.expert_model_parallel_size == 1,
        "expert_model_parallel_size: the model has no experts. Set it to 1.",
    )
    require((shape.moe_router_topk or 0) <= (experts or 0), "moe_router_topk: it exceeds num_experts. Lower it.")


def check_release(shape: Shape) -> None:
    """Raise `MissingHereError` if the installed libraries can't build the model, or run one of its mixers."""
    model_class.check_installed(shape)
    for mixer in mixers_of(shape):
        mixer.check_installed()


def uses_transformer_engine(a: Arguments) -> bool:
    """Decide whether the model is built with Transformer Engine. Refuse a request for it that can't be met here."""
    usable = compat.has_transformer_engine()
    if a.spec == ["local"]:
        return False
    if a.transformer_impl != "transformer_engine":
        is_default = a.transformer_impl is None and (a.bf16 or a.fp16)
        return is_default and usable and compat.fuses_packed_attention()
    require(
        compat.fused_attention_takes(a.dtype) or a.context_parallel_size == 1,
        "transformer_impl: Transformer Engine has no context parallelism in float32. Set bf16, or use local.",
    )
    if not usable:
        raise MissingHereError(
            "transformer_impl: Transformer Engine needs a GPU and its package, from 2.9 on. Install it with "
            "`pip install --no-build-isolation 'transformer-engine[pytorch]'`, or set transformer_impl to local."
        )
    return True


def check_attention(a: Arguments, *, packing: bool) -> None:
    """Refuse packing where Transformer Engine has no fused kernel for packed rows."""
    if uses_transformer_engine(a) and packing and not compat.fuses_packed_attention():
        raise MissingHereError(
            "transformer_impl: before Hopper, Transformer Engine needs flash-attn for packed rows. Install it with "
            "`pip install --no-build-isolation flash-attn`, set transformer_impl to local, or turn packing off."
        )


def padded_vocab_size(a: Arguments, vocab_size: int) -> int:
    """Round the vocabulary's size up as Megatron does, so that the TP ranks split it evenly."""
    multiple = a.make_vocab_size_divisible_by * a.tensor_model_parallel_size
    return -(-vocab_size // multiple) * multiple
