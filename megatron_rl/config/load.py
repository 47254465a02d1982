"""A config and what it extends, with overrides -> a `Config`, and errors that name the file at fault."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from megatron_rl.config.files import find_config, parse_override, read_layer
from megatron_rl.config.megatron_arguments import RL_KEY, Layer, canonical, lookup, read_flags, translate
from megatron_rl.config.schema import DATA_KEYS, Config, RLConfig
from megatron_rl.errors import InputError, noted_in, problems_of, raise_all, require
from megatron_rl.models.block import SPEED
from megatron_rl.options import build, convert
from megatron_rl.registry import named

MAX_EXTENDS_DEPTH = 16
_COMMAND_LINE = "command line"
_FLAGS = "the flags after --"
_ENGINES_OWN = (
    "teacher",
    "lora",
    "packing",
    "model_provider",
    "max_tokens_per_micro_batch",
)  # its names for keys under `rl`

# Each is a choice, so a later file replaces it whole: merging `cispo` into `ppo` would silently sum the two.
_CHOICES = {("rl", name) for name in ("losses", "advantage", "rewards", "sampler", "teacher", *DATA_KEYS)}
_EITHER = {"prompts": "samples", "samples": "prompts"}


@dataclass(frozen=True)
class Loaded:
    config: Config
    values: Layer  # as given, once merged
    unused: list[str]
    origins: "Origins"


class Origins:
    """The file that last set each dotted key."""

    def __init__(self, default: str) -> None:
        self._default, self._files = default, dict[str, str]()

    def note(self, path: Sequence[str], value: object, origin: str) -> None:
        self._files[".".join(path)] = origin
        for key, item in value.items() if isinstance(value, dict) else []:
            self.note([*path, str(key)], item, origin)

    def of(self, key: str) -> str | None:
        while key and key not in self._files:
            key = key.rpartition(".")[0]
        return self._files.get(key) if key not in ("", "rl") else None

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Put the file before a message that starts with a key."""
        problems = []
        try:
            yield
        except InputError as error:
            problems = [self._located(problem) for problem in problems_of(error)]
        raise_all(problems)

    def _located(self, message: str) -> str:
        key = message.partition(":")[0]
        if key.partition(".")[0] in _ENGINES_OWN and key.replace(".", "").isidentifier():
            key, message = f"rl.{key}", f"rl.{message}"
        origin = self.of(key) or (self._default if key.partition(".")[0] in {f.name for f in fields(Config)} else None)
        return f"{origin}: {message}" if origin else message


def load_config(name: str, overrides: Sequence[str] = ()) -> Loaded:
    """Megatron's flags may follow a `--` among the overrides. Every key of the config's wins over them."""
    overrides, flags = split_overrides(overrides)
    path = find_config(name)
    merged: Layer = {"rl": {}}
    origins = Origins(str(path))
    with _in(_FLAGS):
        _apply(merged, canonical(read_flags(flags)), _FLAGS, origins)
    for file, layer in _layers(path, []):
        with _in(str(file)):
            layer = canonical(layer)
            layer["rl"] = convert(dict[str, object] | None, layer.get("rl"), "rl") or {}
        _apply(merged, layer, str(file), origins)
    for override in overrides:
        keys, value = parse_override(override)
        require(keys[0] != "extends", f"{_COMMAND_LINE}: extends belongs in a config file. Put it there.")
        if len(keys) > 2 and tuple(keys[:2]) in _CHOICES:
            keys, value = keys[:2], _edited(_current_choice(merged, keys[1]), keys[2:], value)
        layer = _edited(None, keys, value)
        with _in(_COMMAND_LINE):
            require(isinstance(layer.get("rl", {}), dict), "rl: expected keys and values, such as rl.temperature=0.7.")
            _apply(merged, canonical(layer), _COMMAND_LINE, origins)
    with origins.blame():
        _refuse_misplaced(merged)
        ignored = _drop_ignored(merged, origins)
        problems: list[str] = []
        values, unused = translate(merged, [field.name for field in fields(Config)], problems, SPEED)
        values["rl"] = values.pop(RL_KEY, {}) | values["rl"]
        _fill_defaults(values, path)
        with noted_in(problems):
            config = build(Config, values)
        raise_all(problems)
    return Loaded(config, values, sorted(unused + ignored), origins)


def split_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those before `--`, and the flags after it."""
    words = list(words)
    end = words.index("--") if "--" in words else len(words)
    return words[:end], words[end + 1 :]


def _drop_ignored(merged: Layer, origins: Origins) -> list[str]:
    flags = convert(list[str], merged["rl"].get("ignore_flags") or [], "rl.ignore_flags")
    names = [lookup(flag)[0] for flag in flags]
    if origins.of("lr") != _FLAGS:
        names += ["decoupled_lr", "decoupled_min_lr"]  # They are pretraining's, like the `lr` that has been replaced.
    ignored = [name for name in dict.fromkeys(names) if name in merged and origins.of(name) == _FLAGS]
    for name in ignored:
        del merged[name]
    return ignored


@contextmanager
def _in(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise_all(f"{origin}: {problem}" for problem in problems_of(error))


def _layers(path: Path, chain: list[Path]) -> Iterator[tuple[Path, Layer]]:
    """Each file after those that it extends."""
    layer, chain = read_layer(path), [*chain, path.resolve()]
    with _in(str(path)):
        names = convert(list[str] | None, layer.pop("extends", None), "extends") or []
        require(len(names) <= 1, "extends: name one file. It may extend another in turn.")
        with _in("extends"):
            bases = [find_config(name, path.parent) for name in names]
            require(
                not any(base.resolve() in chain for base in bases), "the files extend each other. Break the circle."
            )
            require(not bases or len(chain) < MAX_EXTENDS_DEPTH, f"over {MAX_EXTENDS_DEPTH} files deep. Merge some.")
    for base in bases:
        yield from _layers(base, chain)
    yield path, layer


def _apply(merged: Layer, layer: Layer, origin: str, origins: Origins) -> None:
    for given, other in _EITHER.items():
        if layer.get("rl", {}).get(given) is not None:
            merged["rl"].pop(other, None)
    _merge(merged, layer, ())
    origins.note([], layer, origin)


def _merge(base: Layer, layer: Layer, path: tuple[str, ...]) -> None:
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict) and (*path, key) not in _CHOICES:
            _merge(base[key], value, (*path, key))
        else:
            base[key] = copy.deepcopy(value)


def _current_choice(merged: Layer, name: str) -> Layer:
    default = {"losses": RLConfig.losses}.get(name)
    current = merged["rl"].get(name, merged.get(RL_KEY, {}).get(name, default))
    if name in DATA_KEYS:
        sets = current if isinstance(current, dict) else {}
        return {
            key: {"path": value} if isinstance(value, str | list) and key != "path" else value
            for key, value in sets.items()
        }
    return current if isinstance(current, dict) else {str(key): options for key, options in named(current or [])}


def _edited(mapping: object, keys: list[str], value: object) -> Layer:
    mapping = mapping if isinstance(mapping, dict) else {}
    return mapping | {keys[0]: _edited(mapping.get(keys[0]), keys[1:], value) if keys[1:] else value}


def _refuse_misplaced(merged: Layer) -> None:
    top, under = ({field.name for field in fields(schema)} for schema in (Config, RLConfig))
    for key in merged.keys() & under - top - {"temperature", "top_p", "top_k"}:
        raise InputError(f"{key}: this belongs under `rl`. Write it as rl.{key}.")
    for key in merged["rl"].keys() & top:
        raise InputError(f"rl.{key}: this is one of Megatron's arguments. Move it to the top level.")


def _fill_defaults(values: Layer, path: Path) -> None:
    rl = values["rl"]
    values["save"] = values.get("save") or f"runs/{path.stem}"
    for section in ("self_distillation", "lora", "critic"):
        if isinstance(rl.get(section), bool):
            rl[section] = {} if rl[section] else None
    if values.get("global_batch_size") is None and rl.get("prompts_per_rollout"):
        sizes = [
            convert(int, rl.get(key, RLConfig.group_size), f"rl.{key}") for key in ("prompts_per_rollout", "group_size")
        ]
        values["global_batch_size"] = sizes[0] * sizes[1]
