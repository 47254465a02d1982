"""Writes config-reference.md and api.md from the source's own docstrings: python docs/generate.py"""

import ast
import dataclasses
import inspect
import itertools
import textwrap
import types
import typing
from pathlib import Path

import megatron_rl
from megatron_rl.config.schema import CacheOptions, Config, RLConfig
from megatron_rl.rollout.samplers.servers import ServerOptions

NOTICE = "`python docs/generate.py` writes this page from the source."
KINDS = {bool: "true or false", int: "integer", float: "number", str: "text", object: "see meaning"}
SAMPLERS = {"rl.sampler.sharded.": CacheOptions, "rl.sampler.sglang.": ServerOptions}


def tree_of(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def field_docs(cls):
    """The string after each field, here or in a base class."""
    found = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        for node, after in itertools.pairwise(tree_of(base).body):
            if isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[node.target.id] = " ".join(after.value.value.split())
    return found


def alternatives(hint):
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [kind for kind in (typing.get_args(hint) if is_union else [hint]) if kind is not type(None)]


def kind_of(hint):
    origin = typing.get_origin(hint) or hint
    if origin is typing.Literal:
        return ", ".join(f"`{choice}`" for choice in typing.get_args(hint))
    return "list" if origin in (list, tuple) else KINDS.get(origin, "keys")


def default_of(field):
    if field.default is dataclasses.MISSING:
        return "required" if field.default_factory is dataclasses.MISSING else ""
    text = str(field.default).lower() if isinstance(field.default, bool) else repr(field.default).strip("'")
    return "" if field.default is None else f"`{text}`"


def section(prefix, cls):
    docs, hints = field_docs(cls), typing.get_type_hints(cls)
    title = f"`{prefix[:-1]}`" if prefix else "Megatron's arguments"
    lines, inner = [f"## {title}", "", "| key | type | default | meaning |", "| --- | --- | --- | --- |"], []
    for field in dataclasses.fields(cls):
        kinds = alternatives(hints[field.name])
        kind = " or ".join(dict.fromkeys(map(kind_of, kinds)))
        lines.append(f"| `{field.name}` | {kind} | {default_of(field)} | {docs[field.name]} |")
        inner += [(f"{prefix}{field.name}.", kind) for kind in kinds if dataclasses.is_dataclass(kind)]
    inner += SAMPLERS.items() if cls is RLConfig else []
    return "\n\n".join(["\n".join(lines), *itertools.starmap(section, inner)])


def config_reference():
    return (
        "# Config reference\n\nEvery key of a [config](configuration.md), one a row. An empty default means unset. "
        "[Objectives](objectives.md) has the options\nof the losses and advantages. `embedded` takes the options of "
        f"`sharded`, and `vllm` those of `sglang`.\n{NOTICE}\n\n{section('', Config)}\n"
    )


def entry(title, name, node, doc):
    arguments = node.args
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    signature = textwrap.fill(f"{name}({ast.unparse(arguments)}){returns}", 116, subsequent_indent="    ")
    return f"{title}\n\n```text\n{signature}\n```\n\n{doc or ''}".rstrip()


def api_of(name):
    thing = getattr(megatron_rl, name)
    if not inspect.isclass(thing):
        node = tree_of(thing)
        return entry(f"## `{name}`", name, node, ast.get_docstring(node))
    node = tree_of(thing)
    methods = {child.name: child for child in node.body if isinstance(child, ast.FunctionDef)}
    parts = [f"## `{name}`\n\n{ast.get_docstring(node)}"]
    if "__init__" in methods and name != "Tokens":  # Users never construct that one.
        parts = [entry(f"## `{name}`", name, methods["__init__"], ast.get_docstring(node))]
    if dataclasses.is_dataclass(thing):
        parts.append("Fields: " + ", ".join(f"`{field.name}`" for field in dataclasses.fields(thing)) + ".")
    for key, method in methods.items():
        if (key == "__call__" or not key.startswith("_")) and key not in INTERNAL.get(name, ()):
            title, doc = f"### `{name}.{key}`", ast.get_docstring(method)
            is_property = any("property" in ast.unparse(mark) for mark in method.decorator_list)
            parts.append(f"{title}\n\n{doc or ''}".rstrip() if is_property else entry(title, key, method, doc))
    return "\n\n".join(parts)


INTERNAL = {
    "Loss": ["as_term"],
    "Objective": ["total", "inputs"],
    "SamplingRequest": ["is_stopped"],
    "Tokens": ["each_alone"],
}


def api():
    head = f"# Python API\n\nThese names of `megatron_rl` are public and will be kept. All else is internal.\n{NOTICE}"
    return "\n\n".join([head, *map(api_of, megatron_rl.__all__)]) + "\n"


PAGES = {"config-reference.md": config_reference, "api.md": api}

if __name__ == "__main__":
    for page, text_of in PAGES.items():
        Path(__file__).with_name(page).write_text(text_of())
