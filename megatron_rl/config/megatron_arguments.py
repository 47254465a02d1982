"""Maps Megatron's arguments onto the supported keys. `megatron_arguments.txt` says what becomes of each one."""

import difflib
import re
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.base.errors import InputError, brief, nearest, noted_in, raise_all, require
from megatron_rl.base.options import convert

Layer = dict[str, Any]  # the keys and values of one file or override, or of several once merged

RL_KEY = "rl_from_megatron"


@dataclass(frozen=True)
class UnknownFlag:
    """A flag after `--` that Megatron doesn't have."""

    text: str


def _read_table() -> tuple[dict[str, dict[str, str]], set[str]]:
    """Read `megatron_arguments.txt`, as (each section's names and values, the names of the switches)."""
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
MODEL = _TABLE["model"]
KNOWN = {*_TABLE["supported"], *MODEL, *UNUSED, *FIXED}
_WORDS = {word for name in (*KNOWN, *_SPELLINGS) for word in name.split("_")}
# These ask for another kind of model, so they are reported before any other problem.
_OTHER_MODELS = ("use_legacy_models",)

# Each length in samples, with the other keys for the same length. The first of those counts steps.
IN_SAMPLES = {
    "train_samples": ("train_iters",),
    "lr_warmup_samples": ("lr_warmup_iters", "lr_warmup_fraction"),
    "lr_decay_samples": ("lr_decay_iters",),
    "lr_wsd_decay_samples": ("lr_wsd_decay_iters",),
}
# Unsupported arguments that belong to a pretraining setting. They are dropped where the RL config replaces it.
REPLACED_BY = {
    "decoupled_lr": ("lr",),
    "decoupled_min_lr": ("lr",),
    "moe_router_bias_update_rate": ("lr",),
    "rampup_batch_size": ("global_batch_size",),
    "step_batch_size_schedule": ("global_batch_size",),
    "iterations_to_skip": ("rl.prompts", "rl.samples"),
    "train_full_dataset": ("rl.prompts", "rl.samples"),
    "mtp_loss_scaling_factor": ("rl.prompts", "rl.samples"),
    "rl_generation_lag": ("rl.max_staleness",),
    "rl_max_inflight_requests": ("rl.max_staleness",),
    "rl_partial_rollouts": ("rl.max_staleness",),
}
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
    "decoupled_lr": "all weights share `lr`",
    "decoupled_min_lr": "all weights share `min_lr`",
    "moe_router_bias_update_rate": "the experts' biases stay fixed, since no gradient asks to move them",
    "mtp_loss_scaling_factor": "MTP layers are carried along, but not trained",
    "rampup_batch_size": "every step has `global_batch_size` samples",
    "step_batch_size_schedule": "every step has `global_batch_size` samples",
    "iterations_to_skip": "every step is trained",
    "exit_signal": "a run saves and exits on SIGTERM, SIGINT and SIGUSR1 alone",
    "metadata_path": "the tokenizer and its chat template come from `tokenizer_model` alone",
    "tokenizer_sentencepiece_ignore_extra_whitespaces": "text is split as the tokenizer's own file says",
}
_RENAMED = {
    "yaml_cfg": "extends",
    "encoder_num_layers": "num_layers",
    "encoder_seq_length": "seq_length",
    "hybrid_attention_ratio": "hybrid_layer_pattern",
    "hybrid_mlp_ratio": "hybrid_layer_pattern",
    "batch_size": "micro_batch_size",
    "model_parallel_size": "tensor_model_parallel_size",
    "warmup": "lr_warmup_fraction",
    "checkpoint_activations": "recompute_granularity",
    "train_full_dataset": "train_iters",
    "rl_generation_lag": "rl.max_staleness",
    "rl_max_inflight_requests": "rl.max_staleness",
    "rl_partial_rollouts": "rl.max_staleness",
}


def lookup(spelling: str) -> tuple[str, bool]:
    """Return an argument's canonical name, and whether this spelling means the opposite of that switch."""
    name = spelling.removeprefix("--").replace("-", "_")
    if name in _SPELLINGS:
        return _SPELLINGS[name].lstrip("~"), _SPELLINGS[name].startswith("~")
    positive = re.sub(r"^(no|disable)_", "", name)
    return (positive, True) if name not in KNOWN and positive in SWITCHES else (name, False)


def closest(name: str, others: Collection[str] = ()) -> str | None:
    """Find the argument that `name` misspells. A name that differs by a word or a number is no misspelling."""
    negations = (f"{prefix}_{switch}" for switch in SWITCHES for prefix in ("no", "disable") if name.startswith(prefix))
    words = name.split("_")

    def is_slip(typed: str, meant: str) -> bool:
        if typed.removesuffix("s") == meant.removesuffix("s"):
            return True
        return typed not in _WORDS and typed.isalpha() and nearest(typed, [meant], cutoff=0.75) is not None

    for known in difflib.get_close_matches(name, sorted({*KNOWN, *_SPELLINGS, *negations, *others}), n=8, cutoff=0.7):
        meant = known.split("_")
        if "".join(words) == "".join(meant) or (len(words) == len(meant) and all(map(is_slip, words, meant))):
            return known
    return None


def read_flags(words: Sequence[str]) -> Layer:
    """Read flags as a shell has passed them. The last of a name wins, and an unknown one is reported later."""
    layer: Layer = {}
    starts = [index for index, word in enumerate(words) if word.startswith("--")]
    problems = [
        f"'{word}' stands before any flag. Put key=value before `--`." for word in words[: min(starts, default=None)]
    ]
    for start, stop in zip(starts, [*starts[1:], len(words)], strict=False):
        flag, equals, attached = words[start].partition("=")
        values = [*([attached] if equals else []), *words[start + 1 : stop]]
        name, opposite = lookup(flag)
        if name in SWITCHES:
            layer[name] = not opposite
            if values:
                problems.append(f"{flag} is a switch, but is followed by '{' '.join(values)}'. Remove that.")
        elif name not in KNOWN:
            layer[name] = UnknownFlag(flag)
        elif values:
            layer[name] = values[0] if len(values) == 1 else values
        elif name not in UNUSED:
            problems.append(f"{flag} needs a value. If a variable gives it, set that.")
    raise_all(problems)
    return layer


def canonical(layer: Mapping[Any, Any]) -> Layer:
    """Give each top-level key of one file or override its one name, so that later layers override earlier ones."""
    result: Layer = {}
    spelt: dict[str, str] = {}
    for key, value in _flatten(layer):
        name, opposite = lookup(key)
        if opposite and value is not None:
            value = not convert(bool, value, key)
        if name == "activation_func" and value == "swiglu":
            name, value = "swiglu", True
        if name == "hybrid_override_pattern":  # the deprecated name
            name = "hybrid_layer_pattern"
        if value is None and name in result:
            continue
        if result.get(name) not in (None, value):
            raise InputError(f"{key}: '{spelt[name]}' is the same argument, and has another value. Keep one of them.")
        result[name], spelt[name] = value, key
    for shorthand, (name, meaning) in _SHORTHANDS.items():
        if convert(bool | None, result.pop(shorthand, None), shorthand):
            result[name] = meaning
    for name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff"):  # Megatron takes a list of them.
        if isinstance(result.get(name), list) and len(result[name]) == 1:
            result[name] = result[name][0]
    if pretrained := result.pop("pretrained_checkpoint", None):
        # Megatron reads it until `load`, which is then the run's own folder, has a checkpoint.
        own = result.get("load")
        if own in (None, result.get("save")) or not Path(str(own)).exists():
            result["load"] = pretrained
    if _same(result.get("num_experts"), "0"):
        result["num_experts"] = None
    if rl := _rl_options(result):
        result[RL_KEY] = rl
    return result


def translate(
    merged: Layer, supported: Collection[str], problems: list[str], speed: Container[str] = ()
) -> tuple[Layer, list[str]]:
    """Split the merged top level into the supported keys and the names of unused arguments.

    What is wrong with any other argument is appended to `problems`. The unused arguments in `speed` also go to
    `transformer_config`.
    """
    given = dict(merged)
    if given.get("padded_vocab_size") and not (given.get("vocab_size") or given.get("hf_model")):
        given["vocab_size"] = given.pop("padded_vocab_size")
    kept: Layer = {}
    for_transformer: Layer = {}
    unused = []
    # The decisive problems come first: another kind of model, and then unknown and unsupported arguments.
    for key in sorted(given, key=lambda key: (key not in _OTHER_MODELS, key in KNOWN and key not in FIXED)):
        value = given[key]
        with noted_in(problems):
            if key == RL_KEY:
                kept[key] = _rl_options(given)  # Afresh, since a later layer's zero weight removes an earlier term.
            elif isinstance(value, UnknownFlag):
                raise InputError(_unknown_flag(value, given))
            elif key in supported or key in IN_SAMPLES:
                kept[key] = value
            elif key in _RL:
                continue  # RL_KEY holds it.
            elif key in MODEL:
                for_transformer |= _of_the_model(key, value, given)
            elif key in FIXED:
                _require_neutral(key, value, given)
            elif key in UNUSED:
                if value is not None:
                    _require_no_effect(key, value, given)
                    unused.append(key)
                    if key in speed:
                        for_transformer[key] = value
            else:
                match = closest(key, supported)
                remedy = f"Did you mean '{match}'?" if match else "Check its spelling. RL options belong under `rl`."
                raise InputError(f"{key}: unknown argument. {remedy}")
    if for_transformer and isinstance(kept.get("transformer_config", {}), dict):
        kept["transformer_config"] = for_transformer | kept.get("transformer_config", {})
    return kept, sorted(unused)


def _unknown_flag(flag: UnknownFlag, given: Layer) -> str:
    """Word the error for an unknown flag, with the override that would ignore all unknown flags."""
    match = closest(lookup(flag.text)[0])
    guess = f" Did you mean --{match.replace('_', '-')}?" if match else ""
    names = ",".join(value.text[2:] for value in given.values() if isinstance(value, UnknownFlag))
    return f"{flag.text} is no flag of Megatron 0.21's.{guess} If it changes nothing here: 'rl.ignore_flags=[{names}]'"


def _is_neutral(key: str, value: object, table: Mapping[str, str]) -> bool:
    """Tell whether an argument has a value with which it changes nothing."""
    return value in (None, []) or any(_same(value, text) for text in _neutral(key, table))


def _neutral(key: str, table: Mapping[str, str]) -> list[str]:
    """List the values, as text, with which an argument changes nothing."""
    return (table[key] or ("false" if key in SWITCHES else "null")).split("|")


def _of_the_model(key: str, value: object, given: Layer) -> dict[str, object]:
    """Return what an argument of the model adds to `transformer_config`, which is nothing if it is neutral."""
    if key == "yarn_correction_range_round_to_int":  # Unlike other switches, it is on by default.
        return {key: value}
    if _is_neutral(key, value, MODEL):
        return {}
    if key == "rotary_scaling_factor" and given.get("use_rope_scaling") and not given.get("hf_model"):
        require(
            given.get("rope_scaling_factor") is not None or _same(value, "8"),
            f"{key}: use_rope_scaling doesn't read it, and would scale by 8, not {value}. Set rope_scaling_factor "
            f"to {value}; or to 8, if Megatron trained your weights with these very flags.",
        )
    return {key: value}


def _flatten(layer: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield a layer's keys and values, with the sections of Megatron's YAML layout lifted to the top."""
    for key, value in layer.items():
        if key in _SECTIONS:
            require(isinstance(value, Mapping | None), f"{key}: expected keys and values, got {brief(value)}.")
            yield from _flatten(value or {})
        else:
            yield str(key), value


def _rl_options(arguments: Layer) -> Layer:
    """Translate Megatron's GRPO arguments into keys under `rl`."""
    rl: Layer = {}
    for key, (kind, path) in _RL.items():
        if arguments.get(key) is None:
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


def _require_no_effect(key: str, value: object, given: Layer) -> None:
    """Refuse an argument that is unused beside most others, where it would change this model."""
    if given.get("hf_model"):
        return
    if key == "gated_linear_unit" and value is True and not (given.get("swiglu") or given.get("quick_geglu")):
        raise InputError(f"{key}: only swiglu and quick_geglu are gated here. Set one of them, or set this to false.")
    if key == "is_hybrid_model" and value is True and not given.get("hybrid_layer_pattern"):
        raise InputError(f"{key}: a hybrid model needs hybrid_layer_pattern. Set that, or set this to false.")
    positions = given.get("position_embedding_type") or "learned_absolute"
    if key == "add_position_embedding" and value is False and positions == "learned_absolute":
        raise InputError(f"{key}: it is deprecated, and would be ignored. Set position_embedding_type to rope or none.")
    spread = str(given.get("init_method_std", 0.02))
    if key == "embedding_init_method_std" and not given.get("load") and not _same(value, spread):
        raise InputError(f"{key}: all random weights share init_method_std. Remove it, or name weights in `load`.")


def _require_neutral(key: str, value: object, given: Layer) -> None:
    """Refuse an unsupported argument unless its value changes nothing."""
    is_weight_decay = key in ("start_weight_decay", "end_weight_decay") and _same(value, str(given.get("weight_decay")))
    if is_weight_decay or _is_neutral(key, value, FIXED):
        return
    neutral = _neutral(key, FIXED)[0]
    if key in _OTHER_MODELS:
        remedy = "the Engine builds megatron-core's models alone. Use Hooks in your own Megatron loop."
    elif key in _RENAMED:
        remedy = f"here `{_RENAMED[key]}` stands for it. Set that instead, and set this to {neutral}."
    elif key in _REASONS:
        remedy = f"{_REASONS[key]}. Remove it, or set it to {neutral}."
    else:
        remedy = (
            "it is part of the model, the objective or the optimizer. To keep it, use Hooks in your own Megatron "
            f"loop. Only if you mean to train without it, set it to {neutral}."
        )
    flags = [f"--{flag.replace('_', '-')}" for flag, name in _SPELLINGS.items() if name.lstrip("~") == key]
    raise InputError(
        f"{key}: {brief(value)} is not supported: {remedy}"
        + (f" In a script, {' or '.join(flags)} sets it." if flags else "")
    )


def _same(value: Any, text: str) -> bool:
    """Tell whether a value is the boolean, number or text that `text` spells."""
    if isinstance(value, bool):
        return str(value).lower() == text
    try:
        return float(value) == float(text)
    except (TypeError, ValueError, OverflowError):
        return value == text
