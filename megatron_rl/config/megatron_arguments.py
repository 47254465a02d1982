"""Megatron's arguments -> the keys that we support. `megatron_arguments.txt` says what becomes of each one."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.errors import InputError, brief, nearest, require
from megatron_rl.options import convert

RL_KEY = "rl_from_megatron"


@dataclass(frozen=True)
class Unresolved:
    """A value in a launch script that only a shell could work out. It is an error only if the value is needed."""

    file: str
    line: int
    text: str


def _read_table() -> tuple[dict[str, dict[str, str]], set[str]]:
    sections: dict[str, dict[str, str]] = {}
    switches = set()
    for entry in re.sub(r"#.*", "", Path(__file__).with_suffix(".txt").read_text()).split():
        if entry.startswith("["):
            section = sections[entry.strip("[]")] = {}
            continue
        name, _, value = entry.partition("=")
        section[name.rstrip("!")] = value
        if name.endswith("!"):
            switches.add(name.rstrip("!"))
    return sections, switches


_TABLE, SWITCHES = _read_table()
UNUSED, FIXED, _SPELLINGS = _TABLE["unused"], _TABLE["fixed"], _TABLE["spellings"]
KNOWN = {*_TABLE["supported"], *UNUSED, *FIXED}

_SECTIONS = ("language_model", "model_parallel")
_SHORTHANDS = {
    "recompute_activations": ("recompute_granularity", "selective"),
    "use_rotary_position_embeddings": ("position_embedding_type", "rope"),
}
# Megatron's RL arguments: the type of each, and its place under `rl`.
_RL: dict[str, tuple[type, str]] = {
    "grpo_group_size": (int, "group_size"),
    "grpo_prompts_per_step": (int, "prompts_per_rollout"),
    "grpo_iterations": (int, "epochs_per_rollout"),
    "grpo_filter_groups_with_same_reward": (bool, "refill_tries"),
    "grpo_clamp_eps_lower": (float, "losses.ppo.clip_low_threshold"),
    "grpo_clamp_eps_upper": (float, "losses.ppo.clip_high_threshold"),
    "grpo_kl_beta": (float, "losses.kl.weight"),
    "grpo_entropy_term_weight": (float, "losses.entropy.weight"),
    "rl_default_temperature": (float, "temperature"),
}
_REFILL_TRIES = 8  # Megatron's switch sets no limit, but prompts that are all too hard must not stall a run.
_REASONS = {
    "hidden_dropout": "dropout would make log-probs random",
    "attention_dropout": "dropout would make log-probs random",
    "use_checkpoint_args": "here the config or `hf_model` describes the model",
}
_RENAMED = {
    "pretrained_checkpoint": "load",
    "yaml_cfg": "extends",
    "encoder_num_layers": "num_layers",
    "encoder_seq_length": "seq_length",
    "batch_size": "micro_batch_size",
    "model_parallel_size": "tensor_model_parallel_size",
    "warmup": "lr_warmup_fraction",
    "checkpoint_activations": "recompute_granularity",
}


def lookup(spelling: str) -> tuple[str, bool]:
    """The name that we know an argument by, and whether this spelling means the opposite of that switch."""
    name = spelling.removeprefix("--").replace("-", "_")
    if name in _SPELLINGS:
        return _SPELLINGS[name].lstrip("~"), _SPELLINGS[name].startswith("~")
    positive = re.sub(r"^(no|disable)_", "", name)
    return (positive, True) if name not in KNOWN and positive in SWITCHES else (name, False)


def closest(name: str, others: Collection[str] = ()) -> str | None:
    negations = (f"{prefix}_{switch}" for switch in SWITCHES for prefix in ("no", "disable") if name.startswith(prefix))
    return nearest(name, sorted({*KNOWN, *_SPELLINGS, *negations, *others}), cutoff=0.7)


def canonical(layer: Mapping[Any, Any]) -> dict[str, Any]:
    """Give each top-level key of one file or override its one name, so that later layers override earlier ones."""
    result: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for key, value in _flatten(layer):
        name, opposite = lookup(key)
        if opposite and value is not None and not isinstance(value, Unresolved):
            value = not convert(bool, value, key)
        if name == "activation_func" and value == "swiglu":
            name, value = "swiglu", True
        if value is None and name in result:
            continue
        if result.get(name) not in (None, value):
            raise InputError(f"{key}: '{spelt[name]}' is the same argument, and has another value. Keep one of them.")
        result[name], spelt[name] = value, key
    for shorthand, (name, meaning) in _SHORTHANDS.items():
        value = result.pop(shorthand, None)
        if isinstance(value, Unresolved):
            result[name] = value
        elif convert(bool | None, value, shorthand):
            result[name] = meaning
    for name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"):  # Megatron takes a list of them.
        if isinstance(result.get(name), list) and len(result[name]) == 1:
            result[name] = result[name][0]
    if _same(result.get("num_experts"), "0"):
        result["num_experts"] = None
    if rl := _rl_options(result):
        result[RL_KEY] = rl
    return result


def translate(merged: Mapping[str, Any], supported: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """Split the merged top level into the supported keys and the names of unused arguments. Refuse all else."""
    given = dict(merged)
    if given.get("padded_vocab_size") and not (given.get("vocab_size") or given.get("hf_model")):
        _require_resolved("padded_vocab_size", given["padded_vocab_size"])
        given["vocab_size"] = given.pop("padded_vocab_size")
    kept: dict[str, Any] = {}
    unused = []
    for key, value in given.items():
        if key == RL_KEY:
            kept[key] = _rl_options(given)  # Afresh, since a later layer's zero weight removes an earlier one's term.
        elif key in supported:
            _require_resolved(key, value)
            kept[key] = value
        elif key in _RL:
            if not _has(given.get("rl"), _RL[key][1]):
                _require_resolved(key, value)
        elif key in FIXED:
            _require_resolved(key, value)
            _require_neutral(key, value, given)
        elif key in UNUSED:
            if value is not None:
                unused.append(key)
        else:
            match = closest(key, supported)
            remedy = f"Did you mean '{match}'?" if match else "Check its spelling. RL options belong under `rl`."
            raise InputError(f"{key}: unknown argument. {remedy}")
    return kept, sorted(unused)


def _flatten(layer: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in layer.items():
        if key in _SECTIONS:
            require(isinstance(value, Mapping | None), f"{key}: expected keys and values, got {brief(value)}.")
            yield from _flatten(value or {})
        else:
            yield str(key), value


def _rl_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    rl: dict[str, Any] = {}
    for key, (kind, path) in _RL.items():
        if arguments.get(key) is None or isinstance(arguments[key], Unresolved):
            continue
        value = convert(kind, arguments[key], key)
        require(value >= 0, f"{key}: must be at least 0, got {value}.")
        *parents, name = path.split(".")
        if parents:
            rl.setdefault("losses", {"ppo": {}})  # Megatron's other terms are added to its clipped loss.
        if name == "weight" and value == 0:
            continue
        derived = {
            "clip_low_threshold": 1 - value,
            "clip_high_threshold": 1 + value,
            "refill_tries": _REFILL_TRIES * value,
        }
        place = rl
        for parent in parents:
            place = place.setdefault(parent, {})
        place[name] = round(derived[name], 12) if name in derived else value
    return rl


def _has(options: Any, path: str) -> bool:
    name, _, rest = path.partition(".")
    return isinstance(options, Mapping) and name in options and (not rest or _has(options[name], rest))


def _require_resolved(key: str, value: Any) -> None:
    if isinstance(value, Unresolved):
        raise InputError(
            f"{key}: only a shell could work out `{value.text}` ({value.file}, line {value.line}), and the script is "
            f"never run. Set {key} in the config that extends it, or on the command line."
        )


def _require_neutral(key: str, value: Any, given: Mapping[str, Any]) -> None:
    allowed = (FIXED[key] or ("false" if key in SWITCHES else "null")).split("|")
    if key in ("start_weight_decay", "end_weight_decay") and _same(value, str(given.get("weight_decay"))):
        return
    if key == "moe_layer_freq" and re.fullmatch(r"\(?\[1(,1)*\](\*\d+)?\)?", str(value).replace(" ", "")):
        return  # Experts in every layer, spelt out.
    if value is not None and not any(_same(value, text) for text in allowed):
        if key == "rotary_scaling_factor" and given.get("use_rope_scaling"):
            require(
                given.get("rope_scaling_factor") is not None,
                f"{key}: use_rope_scaling doesn't read it, and would scale by 8, not {value}. Set rope_scaling_factor "
                f"to {value}; or to 8, if Megatron trained your weights with these very flags.",
            )
            return
        if key in _RENAMED:
            remedy = f"here `{_RENAMED[key]}` stands for it. Set that instead, and set this to {allowed[0]}."
        elif key in _REASONS:
            remedy = f"{_REASONS[key]}. Remove it, or set it to {allowed[0]}."
        else:
            remedy = (
                "it is part of the model, the objective or the optimizer. To keep it, use Hooks in your own Megatron "
                f"loop. Only if you mean to train without it, set it to {allowed[0]}."
            )
        flags = [f"--{flag.replace('_', '-')}" for flag, name in _SPELLINGS.items() if name.lstrip("~") == key]
        raise InputError(
            f"{key}: {brief(value)} is not supported: {remedy}"
            + (f" In a script, {' or '.join(flags)} sets it." if flags else "")
        )


def _same(value: Any, text: str) -> bool:
    if isinstance(value, bool):
        return str(value).lower() == text
    try:
        return float(value) == float(text)
    except (TypeError, ValueError, OverflowError):
        return value == text
