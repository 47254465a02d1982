"""Megatron's further arguments about a model's block. They reach `TransformerConfig` under their own names."""

import ast
import contextlib
from collections.abc import Mapping
from typing import Any

from megatron_rl.base import compat
from megatron_rl.base.errors import InputError, brief, noted_in, raise_all, require
from megatron_rl.base.options import convert

Block = dict[str, Any]

# Flags that are no field of the config, or whose default is not the field's. Each has its type and its default.
FLAGS: dict[str, tuple[object, object]] = {
    "squared_relu": (bool, False),
    "quick_geglu": (bool, False),
    "openai_gelu": (bool, False),
    "rotary_percent": (float, 1.0),
    "rotary_seq_len_interpolation_factor": (float | None, None),
    "rotary_scaling_factor": (float, 1.0),
    "yarn_original_max_position_embeddings": (int, 4096),
    "yarn_beta_fast": (float, 32.0),
    "yarn_beta_slow": (float, 1.0),
    "yarn_correction_range_round_to_int": (bool, True),
    "q_lora_rank": (int | None, None),
    "kv_lora_rank": (int, 32),
    "attention_latent_norm_epsilon": (float | None, None),
}
# They change no result beyond rounding, and apply with Transformer Engine alone.
SPEED = (
    "fp8", "fp8_recipe", "fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo", "fp8_wgrad",
    "first_last_layers_bf16", "num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16", "attention_backend",
    "attention_softmax_in_fp32", "apply_rope_fusion", "bias_dropout_fusion", "cp_comm_type", "recompute_modules",
    "moe_router_fusion", "moe_shared_expert_overlap", "moe_router_padding_for_quantization",
    "moe_token_dispatcher_type", "moe_enable_deepep", "moe_flex_dispatcher_backend", "moe_deepep_num_sms",
)  # fmt: skip
_RANDOM = "it would make log-probs random"
_BY_MICRO_BATCH = "it acts on each micro-batch, so the gradient would depend on the layout"
_REFUSED = dict.fromkeys(("hidden_dropout", "attention_dropout", "moe_input_jitter_eps"), _RANDOM)
_REFUSED |= dict.fromkeys(("moe_expert_capacity_factor", "moe_z_loss_coeff", "qk_clip"), _BY_MICRO_BATCH)
_REFUSED["moe_router_force_load_balancing"] = _RANDOM
# For each layer 1 or 0. A number n is short for a pattern of that period.
PATTERNS = {
    "moe_layer_freq": lambda layer, n: layer % n == 0,
    "window_attn_skip_freq": lambda layer, n: (layer + 1) % n > 0,
    "linear_attention_freq": lambda layer, n: (layer + 1) % n > 0,
    "no_rope_freq": lambda layer, n: (layer + 1) % n == 0,
}
_LATENT = (
    "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type", "beta_",
    "original_max_position_embeddings", "attention_latent_",
)  # fmt: skip
_MOST_LAYERS = 10_000


def known() -> dict[str, tuple[object, object]]:
    return compat.transformer_config_fields() | FLAGS


def value_of(block: Mapping[str, Any], name: str) -> Any:
    return block.get(name, known().get(name, (None, None))[1])


def typed(given: Mapping[str, object]) -> Block:
    """All but the speed flags, checked and converted from text."""
    block: Block = {}
    problems: list[str] = []
    for name, value in given.items():
        with noted_in(problems):
            if name in _REFUSED:
                require(not value, f"{name}: {brief(value)} is not supported: {_REFUSED[name]}. Remove it.")
            elif name not in SPEED and value is not None:
                block[name] = _typed(name, value)
    raise_all(problems)
    return block


def speed(given: Mapping[str, object]) -> Block:
    """Those of the speed flags that this release has."""
    return {name: _typed(name, given[name]) for name in SPEED if given.get(name) is not None and name in known()}


def _typed(name: str, value: object) -> object:
    require(name in known(), f"{name}: this megatron-core doesn't know it. Check its spelling, or upgrade.")
    if name in PATTERNS:
        return _pattern(name, value)
    if name == "window_size":
        sizes = convert(list[int], value.strip("()[]").split(",") if isinstance(value, str) else value, name)
        require(sizes[1:] == [0], f"window_size: expected the number of earlier tokens and 0, got {brief(value)}.")
        return sizes
    return convert(known()[name][0], value, name)


def _pattern(name: str, value: object) -> int | list[int]:
    """Megatron evaluates text such as [0]*3+[1]*58. Here it is only parsed."""

    def walk(node: ast.expr) -> Any:
        if not isinstance(node, ast.BinOp):
            return ast.literal_eval(node)
        left, right = walk(node.left), walk(node.right)
        if isinstance(node.op, ast.Add):
            return left + right
        sizes = [len(part) if isinstance(part, list) else part for part in (left, right)]
        if not isinstance(node.op, ast.Mult) or sizes[0] * sizes[1] > _MOST_LAYERS:
            raise ValueError
        return left * right

    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError):
        found = walk(ast.parse(value, mode="eval").body) if isinstance(value, str) else value
        if (isinstance(found, int) and found > 0) or (isinstance(found, list) and set(found) <= {0, 1}):
            return found
    raise InputError(f"{name}: expected a number, or a pattern such as [0]*3+[1]*58; got {brief(value)}.")


def normalised(given: Block, *, layers: int, has_experts: bool, positions: str) -> Block:
    """One spelling for one model: patterns written out, and no default, nor anything that has no effect."""
    block = dict(given)
    for name, rule in PATTERNS.items():
        if isinstance(block.get(name), int):
            block[name] = [int(rule(layer, given[name])) for layer in range(layers)]
        if name in block:
            count = len(block[name])
            require(count == layers, f"{name}: it has {count} entries for {layers} layers. Give one for each.")
    idle: tuple[str, ...] = ("mtp_",)  # Those layers are carried, not built.
    if not has_experts:
        idle += ("moe_",)
    if not block.get("multi_latent_attention"):
        idle += _LATENT
        if positions != "yarn":
            idle += ("yarn_", "mscale", "rotary_scaling_factor")
    elif value_of(block, "rotary_scaling_factor") == 1:
        block["rope_type"] = "rope"
        idle += ("mscale", "beta_", "original_max_position_embeddings")
    if not block.get("experimental_attention_variant"):
        idle += ("linear_",)
    if not any(block.get("window_attn_skip_freq", [1])) or not block.get("window_size"):
        idle += ("window_",)
    if block.get("moe_router_group_topk") == block.get("moe_router_num_groups"):
        idle += ("moe_router_group_topk", "moe_router_num_groups")
    for name, plain in (("moe_layer_freq", [1] * layers), ("window_attn_skip_freq", [1] * layers)):
        if block.get(name) == plain:
            del block[name]
    if block.get("moe_router_topk_scaling_factor") == 1:
        del block["moe_router_topk_scaling_factor"]
    return {name: value for name, value in block.items() if not name.startswith(idle) and value != value_of({}, name)}
