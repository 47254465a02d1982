"""Megatron's arguments that have no field in `Arguments`. They reach `TransformerConfig` under their own names."""

import ast
import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from megatron.core.transformer import TransformerConfig

from megatron_rl.base.errors import InputError, brief, noted_in, raise_all, require
from megatron_rl.base.options import convert
from megatron_rl.models.extensions import arguments as extensions
from megatron_rl.models.mixers import MIXERS, attention_kind
from megatron_rl.models.mixers.mixer import PatternRule

Block = dict[str, Any]  # the extra arguments that describe a model, by name

# Flags that are no field of the config, or whose default is not the field's. Each has its type and its default.
FLAGS: dict[str, tuple[object, object]] = {
    "hybrid_layer_pattern": (str | None, None),
    "squared_relu": (bool, False),
    "quick_geglu": (bool, False),
    "tanh_geglu": (bool, False),  # a gated MLP with the tanh form of GELU
    "openai_gelu": (bool, False),
    "rotary_percent": (float, 1.0),
    "rotary_seq_len_interpolation_factor": (float | None, None),
    "rotary_scaling_factor": (float, 1.0),
    "yarn_original_max_position_embeddings": (int, 4096),
    "yarn_beta_fast": (float, 32.0),
    "yarn_beta_slow": (float, 1.0),
    "yarn_correction_range_round_to_int": (bool, True),
    "query_scale_beta": (float, 0.0),  # Megatron lacks these two. See attention/query_scale.py.
    "query_scale_interval": (int | None, None),
    **{name: flag for kind in MIXERS for name, flag in kind.flags.items()},
    **extensions.FLAGS,
}
# These flags change no result beyond rounding, and apply with Transformer Engine alone.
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
_REFUSED["hybrid_layer_pattern"] = "it is an argument of its own, and no field of transformer_config"
# These arguments hold a 1 or a 0 for each layer. A number n is short for a pattern of that period.
PATTERNS: dict[str, PatternRule] = {
    "moe_layer_freq": lambda layer, n: layer % n == 0,
    "window_attn_skip_freq": lambda layer, n: (layer + 1) % n > 0,
    **{name: rule for kind in MIXERS for name, rule in kind.patterns.items()},
    "no_rope_freq": lambda layer, n: (layer + 1) % n == 0,
}
_CHOOSE_KINDS = (
    "moe_layer_freq",
    "experimental_attention_variant",
    *(name for kind in MIXERS for name in kind.patterns),
)
_MOST_LAYERS = 10_000


@functools.cache
def known() -> Mapping[str, tuple[object, object]]:
    """Return the type and the default of every extra argument that the installed megatron-core knows."""
    found: dict[str, tuple[object, object]] = {}
    for config_class in (*(kind.config_class for kind in MIXERS), TransformerConfig):  # The last one's defaults win.
        found |= {field.name: (field.type, field.default) for field in dataclasses.fields(config_class)}
    return found | FLAGS


def value_of(block: Mapping[str, Any], name: str) -> Any:
    """Look an argument up in `block`, and fall back on its default. An argument that is unknown here is None."""
    return block.get(name, known().get(name, (None, None))[1])


def typed(given: Mapping[str, object]) -> Block:
    """Check the arguments that describe the model, and convert them from text. The speed flags are left out."""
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
    """Check and convert the given flags that affect only speed. Drop those that the installed megatron-core lacks."""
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
    """Parse a number, or a pattern such as [0]*3+[1]*58. Megatron would evaluate the text, which could run code."""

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
    """Give each model one spelling: write the patterns out, and drop defaults and arguments that have no effect."""
    block = dict(given)
    if block.get("hybrid_layer_pattern"):  # Megatron then takes each layer's kind from the pattern alone.
        block = {name: value for name, value in block.items() if name not in _CHOOSE_KINDS}
    for name, rule in PATTERNS.items():
        if isinstance(block.get(name), int):
            block[name] = [int(rule(layer, given[name])) for layer in range(layers)]
        if name in block:
            count = len(block[name])
            require(count == layers, f"{name}: it has {count} entries for {layers} layers. Give one for each.")
    for kind in MIXERS:
        block |= kind.implied_arguments(functools.partial(value_of, block))
    unused = _unused_prefixes(block, has_experts=has_experts, positions=positions)
    for name in ("moe_layer_freq", "window_attn_skip_freq"):
        if block.get(name) == [1] * layers:
            del block[name]
    if block.get("moe_router_topk_scaling_factor") == 1:
        del block["moe_router_topk_scaling_factor"]
    return {name: value for name, value in block.items() if not name.startswith(unused) and value != value_of({}, name)}


def _unused_prefixes(block: Block, *, has_experts: bool, positions: str) -> tuple[str, ...]:
    """List the prefixes of the arguments that have no effect on this model."""
    settings = functools.partial(value_of, block)
    unused = ["mtp_"]  # The weights of MTP layers are passed through, and the layers are never built.
    for kind in MIXERS:
        unused += kind.unused_arguments(settings)
    if not has_experts:
        unused.append("moe_")
    if positions != "yarn" and not attention_kind(settings).has_own_rope:
        unused += ["yarn_", "mscale", "rotary_scaling_factor"]
    if not any(block.get("window_attn_skip_freq", [1])) or not block.get("window_size"):
        unused.append("window_")
    if block.get("moe_router_group_topk") == block.get("moe_router_num_groups"):
        unused += ["moe_router_group_topk", "moe_router_num_groups"]
    return tuple(unused)
