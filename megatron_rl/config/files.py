"""Finds and parses config files and overrides. Text stays text: nothing is interpolated."""

import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from megatron_rl.base.errors import InputError, require, suggest
from megatron_rl.base.files import SHIPPED_ROOT
from megatron_rl.config.megatron_arguments import Layer
from megatron_rl.data.text_files import read_text

MAX_BYTES = 2**20
MAX_NESTING = 16
MAX_VALUES = 10_000  # with aliases expanded

_PLAIN_VALUE = re.compile(r"true|false|null|True|False|-?(0|[1-9]\d{0,30})(\.\d+)?([eE][-+]?\d+)?")
SHIPPED = SHIPPED_ROOT / "configs"

# OmegaConf parses "${" even when it resolves nothing, so a private-use character stands in for it meanwhile.
_DOLLAR = "\uf8f0"


def shipped_names() -> list[str]:
    """List the names of the RL configs that come with the package."""
    return sorted(path.stem for path in (SHIPPED / "rl").glob("*.yaml"))


def is_shipped(file: Path) -> bool:
    """Tell whether a config file comes with the package."""
    return file.resolve().is_relative_to(SHIPPED)


def find_config(name: str, beside: Path = Path()) -> Path:
    """Find a config by its path from `beside`, or a shipped one by its name or its path under configs/."""
    for path in (
        beside / Path(name).expanduser(),
        SHIPPED / name,
        SHIPPED / "rl" / name,
        SHIPPED / "rl" / f"{name}.yaml",
    ):
        if path.is_file():
            return path
    raise InputError(f"{name} is neither a file nor a shipped config. {suggest(name, shipped_names())}")


def read_layer(path: Path) -> Layer:
    """Read the keys and values of one config file, without following its `extends`."""
    require(
        path.suffix.lower() in (".yaml", ".yml", ".json"),
        f"{path}: a config is a .yaml, .yml or .json file, and a launch script is not read. Remove it from `extends`, "
        "and let the script pass its flags after `--`: megatron-rl train rl.yaml -- $FLAGS",
    )
    layer = parse_yaml(read_text(path, MAX_BYTES), str(path))
    require(isinstance(layer, dict) and layer, f"{path}: expected lines of `key: value`, such as `lr: 1.0e-5`.")
    return layer


def parse_override(text: str) -> tuple[list[str], object]:
    """Split `a.b=value` into the path of its key and its parsed value."""
    key, equals, value = text.partition("=")
    require(
        equals and all(key.split(".")), f"command line: '{text}' is not key=value. Write it like rl.temperature=0.7."
    )
    require(key.count(".") < MAX_NESTING, f"command line: {key[:80]} is nested deeper than {MAX_NESTING} levels.")
    if value[:1] not in ("{", "[", '"', "'") and not _PLAIN_VALUE.fullmatch(value):
        return key.split("."), value or None  # In free text YAML would find comments, keys or tags.
    return key.split("."), parse_yaml(f"value: {value}", f"command line: {key}")["value"]


def parse_yaml(text: str, where: str) -> Any:
    """Parse a YAML mapping. Return None for any other document. `where` names the text in errors."""
    require(_DOLLAR not in text, f"{where}: it holds the private-use character U+F8F0. Remove that.")
    text = text.replace("${", _DOLLAR + "{")
    try:
        if not _is_mapping(text, where):
            return None
        return _restore(OmegaConf.to_container(OmegaConf.create(text), resolve=False))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{where}{line}: {error.problem}. Correct the YAML; indent with spaces, and quote odd text."
        ) from None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{where}: {str(error).splitlines()[0]}. Use plain text, numbers, lists and keys.") from None


def _is_mapping(text: str, where: str) -> bool:
    """Tell whether a document is a mapping, and enforce the limits on its size before anything is built."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    count, first, previous = 0, None, ""
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        place = f"{where}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.NodeEvent):
            first = first or event
            require(
                not str(getattr(event, "tag", "")).count("python"), f"{place}: Python tags are not read. Remove it."
            )
            count += sizes.get(event.anchor, MAX_VALUES) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1
            is_range = previous.endswith("_threshold") and not event.style and re.fullmatch(r"[\d.]+_\d+", event.value)
            require(not is_range, f"{place}: YAML would drop the underscore of these bounds. Put them in quotes.")
            previous = event.value
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count - 1))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        require(len(opened) <= MAX_NESTING, f"{place}: nested deeper than {MAX_NESTING} levels. Flatten it.")
        require(count <= MAX_VALUES, f"{place}: over {MAX_VALUES} values, or an alias without an end. Simplify it.")
    return isinstance(first, yaml.MappingStartEvent)


def _restore(value: object) -> object:
    """Put back the dollar signs that were hidden from OmegaConf."""
    if isinstance(value, dict):
        return {_restore(str(key)): _restore(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore(item) for item in value]
    return value.replace(_DOLLAR, "$") if isinstance(value, str) else value
