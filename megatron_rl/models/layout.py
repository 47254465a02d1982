"""Every rule that a parallel layout must meet, checked before anything is built."""

import math

from megatron_rl import compat
from megatron_rl.errors import require
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.families.family import Shape


def fewest_ranks(a: Arguments) -> int:
    dense = a.tensor_model_parallel_size * a.context_parallel_size
    experts = a.expert_model_parallel_size * (a.expert_tensor_parallel_size or a.tensor_model_parallel_size)
    return math.lcm(dense, experts) * a.pipeline_model_parallel_size


def data_parallel_size(a: Arguments, world_size: int) -> int:
    require(
        world_size % fewest_ranks(a) == 0,
        f"The layout (TP {a.tensor_model_parallel_size}, PP {a.pipeline_model_parallel_size}, CP "
        f"{a.context_parallel_size}, EP {a.expert_model_parallel_size}) needs a multiple of {fewest_ranks(a)} ranks, "
        f"but there are {world_size}. Change --nproc or the launcher's count, or the parallel sizes.",
    )
    return world_size // (a.tensor_model_parallel_size * a.pipeline_model_parallel_size * a.context_parallel_size)


def virtual_stages(a: Arguments, shape: Shape) -> int | None:
    if a.num_layers_per_virtual_pipeline_stage is None:
        return None
    stages = shape.num_layers // a.pipeline_model_parallel_size // a.num_layers_per_virtual_pipeline_stage
    return stages if stages > 1 else None


def layers_by_stage(a: Arguments, shape: Shape) -> list[int]:
    layers, stages = shape.num_layers, a.pipeline_model_parallel_size
    first, last = ([n] if n else [] for n in (a.decoder_first_pipeline_num_layers, a.decoder_last_pipeline_num_layers))
    require(
        stages > 1 or not (first or last or a.num_layers_per_virtual_pipeline_stage),
        "pipeline_model_parallel_size: virtual or uneven stages need it to be 2 or more. Raise it, or remove them.",
    )
    left, middle = layers - sum(first + last), stages - len(first + last)
    require(
        (left >= middle and left % middle == 0) if middle else left == 0,
        f"pipeline_model_parallel_size: {left} layers don't divide over {middle} stages. Choose a divisor, or set "
        "decoder_first_pipeline_num_layers and decoder_last_pipeline_num_layers.",
    )
    if size := a.num_layers_per_virtual_pipeline_stage:
        require(not (first or last), "num_layers_per_virtual_pipeline_stage: it needs even stages. Remove one setting.")
        require(
            left // middle % size == 0,
            f"num_layers_per_virtual_pipeline_stage: {size} doesn't divide a stage's {left // middle} layers. "
            "Choose a divisor.",
        )
    return first + [left // max(middle, 1)] * middle + last


def check_shards(a: Arguments, shape: Shape, model: str = "the model") -> None:
    tp = a.tensor_model_parallel_size
    cuts = [("tensor_model_parallel_size", tp, name) for name in ("num_attention_heads", "num_query_groups")]
    if shape.num_experts:
        cuts.append(("expert_model_parallel_size", a.expert_model_parallel_size, "num_experts"))
        cuts.append(("expert_tensor_parallel_size", a.expert_tensor_parallel_size or tp, "moe_ffn_hidden_size"))
        require(tp == 1 or a.sequence_parallel, "sequence_parallel: Megatron's MoE needs it under TP. Set it to true.")
    else:
        cuts.append(("tensor_model_parallel_size", tp, "ffn_hidden_size"))
    for key, size, name in cuts:
        total = getattr(shape, name)
        require(total % size == 0, f"{key}: {size} doesn't divide {model}'s {name}, {total}. Choose a divisor.")
    require(
        shape.num_attention_heads % shape.num_query_groups == 0,
        f"num_query_groups: it must divide num_attention_heads, {shape.num_attention_heads}. Choose a divisor.",
    )


def check_layout(a: Arguments, shape: Shape) -> None:
    check_shards(a, shape)
    layers_by_stage(a, shape)
    experts = shape.num_experts
    require(
        experts or a.expert_model_parallel_size == 1,
        "expert_model_parallel_size: the model has no experts. Set it to 1.",
    )
    require((shape.moe_router_topk or 0) <= (experts or 0), "moe_router_topk: it exceeds num_experts. Lower it.")


def uses_transformer_engine(a: Arguments) -> bool:
    usable = compat.has_transformer_engine()
    if a.transformer_impl != "transformer_engine":
        is_default = a.transformer_impl is None and (a.bf16 or a.fp16)
        return is_default and usable and compat.fuses_packed_attention()
    require(
        compat.fused_attention_takes(a.dtype) or a.context_parallel_size == 1,
        "transformer_impl: Transformer Engine has no context parallelism in float32. Set bf16, or use local.",
    )
    require(
        usable,
        "transformer_impl: Transformer Engine needs a GPU and its package. Install it with `pip install "
        "--no-build-isolation 'transformer-engine[pytorch]'`, or set transformer_impl to local.",
    )
    return True


def check_attention(a: Arguments, *, packing: bool) -> None:
    require(
        not (uses_transformer_engine(a) and packing) or compat.fuses_packed_attention(),
        "transformer_impl: before Hopper, Transformer Engine needs flash-attn for packed rows. Install it with `pip "
        "install --no-build-isolation flash-attn`, set transformer_impl to local, or turn packing off.",
    )


def padded_vocab_size(a: Arguments, vocab_size: int) -> int:
    multiple = a.make_vocab_size_divisible_by * a.tensor_model_parallel_size
    return -(-vocab_size // multiple) * multiple
