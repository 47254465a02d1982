"""The formats in which models write tool calls, as fields of transformers' response templates.

A format belongs to a chat template and not to an architecture, so `ReplyParser` tries each on what the template writes.
In the patterns, a dot matches a line break too.
"""

import ast
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

Field = Mapping[str, Any]  # of a response template
Tools = Sequence[Mapping[str, Any]]  # JSON schemas, as OpenAI's API has them

BREAK = "\ufdd0"  # Unicode keeps this for a program's own use. Within a tag, it stops the tag from matching.
_JSON_TYPES: dict[str, list[type]] = {
    "object": [dict],
    "array": [list],
    "integer": [int],
    "number": [int, float],
    "boolean": [bool],
    "null": [type(None)],
}

_NAME = r"(?P<name>[\w./-]+)"
_USABLE_ID = re.compile(r"[A-Za-z0-9]{9}|[\w./-]+:\d+")  # Mistral's, whose templates refuse any other, or Kimi's
_NAMED = {"name": "{name}", "arguments": "{content}"}
HARMONY_START = r"(?:<\|start\|>assistant)?"  # The prompt writes this for a turn's first message.


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool, as the model wrote it. Nothing has checked it against the tool's schema."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None  # Only some formats have the model write one.


@dataclass(frozen=True)
class CallFormat:
    """`opening` and `closing` find every attempt at a call. `field` reads a well-formed one, with its delimiters."""

    name: str
    opening: str
    closing: str
    field: Field

    @classmethod
    def of_field(cls, name: str, field: Field) -> "CallFormat":
        """Make a format of the `tool_calls` field of a response template."""
        return cls(name, _delimiter(field, "open"), _delimiter(field, "close"), field)

    def is_closed_by(self, end_token: str) -> bool:
        """Tell whether a call that runs to the end of its turn is whole. A turn that was cut off has no end token."""
        closing = self._template.fields["tool_calls"].close_re
        return closing is None or closing.search(end_token) is not None

    def read(self, text: str, tools: Tools) -> list[ToolCall]:
        """Read the call, or the list of calls, that a text holds. Return none if any of it is malformed."""
        # Only bare text needs the schemas to get its types. JSON keeps the types that the model wrote.
        schemas = tools if self.field.get("content") == "xml-inline" else []
        try:
            found = parse_response(self._with_quoted_keys(text), self._template, prefix="").get("tool_calls", [])
            return [_as_call(call, schemas) for call in (found if isinstance(found, list) else [found])]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):  # JSON of any other shape
            return []

    def _with_quoted_keys(self, text: str) -> str:
        """Quote the bare keys of a format that has them. transformers would miss those such as max-age or $ref."""
        dialect = self.field.get("content_args", {})
        if not dialect.get("unquoted_keys"):
            return text
        strings = [f"{re.escape(start)}.*?{re.escape(end)}" for start, end in dialect.get("string_delims", [])]
        pattern = "|".join([*strings, r'"(?:\\.|[^"\\])*"', r"(?<=[{,])\s*(?P<key>[\w$@./-]+)(?=\s*:)"])
        return re.sub(pattern, lambda found: f'"{found["key"]}"' if found["key"] else found[0], text, flags=re.DOTALL)

    @cached_property
    def _template(self) -> ResponseTemplate:
        return compile_fields({"tool_calls": self.field})


def compile_fields(fields: Mapping[str, Field]) -> ResponseTemplate:
    """Compile a response template of fields that may be missing from a turn, and are not collected into lists."""
    plain = {name: {**field, "optional": True, "repeats": False} for name, field in fields.items()}
    plain = {name: {key: value for key, value in field.items() if key != "join"} for name, field in plain.items()}
    return load_response_template({"start_anchor_pattern": r"\A", "fields": plain})


def _as_call(parsed: Mapping[str, Any], tools: Tools) -> ToolCall:
    """Check a parsed call, and cast its arguments by `tools`. Raise unless a client could be sent it as JSON."""
    function = dict(parsed.get("function", parsed))
    name, arguments = function.pop("name"), function.pop("arguments", {})
    if not (name and isinstance(name, str) and isinstance(arguments, dict)) or function.keys() - {"id", "type"}:
        raise ValueError("A call is a name and an object of arguments.")
    for tool in (one.get("function", one) for one in tools):
        if tool.get("name") == name:
            schema = tool.get("parameters") or {}
            parameters = schema.get("properties", {})
            arguments = {key: _cast(text, _types_of(parameters.get(key), schema)) for key, text in arguments.items()}
    given_id = parsed.get("id")
    usable_id = given_id if isinstance(given_id, str) and _USABLE_ID.fullmatch(given_id) else None
    text = json.dumps([name, arguments, usable_id], ensure_ascii=False, allow_nan=False)
    return ToolCall(*json.loads(text.replace(BREAK, "").encode()))


def _types_of(parameter: Any, schema: Mapping[str, Any]) -> list[str]:
    """List the JSON types that a parameter of a tool's schema allows. transformers' own casts follow no `$ref`."""
    if not isinstance(parameter, Mapping):
        return list(_JSON_TYPES)
    definitions = schema.get("$defs") or schema.get("definitions") or {}
    parameter = definitions.get(parameter.get("$ref", "").rpartition("/")[2], parameter)
    if declared := parameter.get("type"):
        return [declared] if isinstance(declared, str) else declared
    if choices := parameter.get("anyOf") or parameter.get("oneOf") or parameter.get("allOf"):
        return [name for choice in choices for name in _types_of(choice, schema)]
    is_text = all(isinstance(value, str) for value in parameter.get("enum", [None]))
    return ["string"] if is_text else list(_JSON_TYPES)


def _cast(text: object, types: list[str]) -> object:
    """Read a bare argument as one of these types, or else leave it text. Qwen's templates print Python's literals."""
    wanted = [one for name in types for one in _JSON_TYPES.get(name, [])]
    if wanted and isinstance(text, str):
        for read in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                if type(value := read(text.replace(BREAK, "").strip())) in wanted:
                    return value
    return text


def _delimiter(field: Field, side: str) -> str:
    """Return a field's opening or closing delimiter as a pattern. One that is missing is the end of the text."""
    literals = [field[side]] if isinstance(field.get(side), str) else field.get(side, [])
    return field.get(f"{side}_pattern") or "|".join(map(re.escape, sorted(literals, key=len, reverse=True))) or r"\Z"


def _whole_json(name: str, opening: str, closing: str, **more: object) -> CallFormat:
    """Make a format whose call is a JSON object with the name and the arguments, or a list of such objects."""
    field = {"open_pattern": opening, "close_pattern": closing, "content": "json", **more}
    return CallFormat(name, opening, closing, field)


def _json_arguments(
    name: str, opening: str, closing: str, header: str, footer: str = "", **dialect: object
) -> CallFormat:
    """Make a format whose `header` holds the name, and perhaps an id, before a JSON object of the arguments."""
    field = {
        "open_pattern": header,
        "close_pattern": rf"{footer}(?:{closing})",
        "content": "json",
        "content_args": dialect,
        "transform": {"function": _NAMED, **({"id": "{id}"} if "?P<id>" in header else {})},
    }
    return CallFormat(name, opening, closing, field)


def _tagged_arguments(name: str, header: str, argument: str, footer: str) -> CallFormat:
    """Make a format that has each argument as bare text between tags, within <tool_call>."""
    ending = rf"\s*{footer}</tool_call>"
    field = {
        # transformers passes over what is not an argument, so the header looks ahead to see that nothing else is there.
        "open_pattern": rf"\A<tool_call>\s*{header}(?=(?>\s*{argument})*{ending})",
        "close_pattern": ending,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": {"function": _NAMED},
    }
    return CallFormat(name, "<tool_call>", "</tool_call>", field)


HERMES = _whole_json("Hermes", "<tool_call>", "</tool_call>")

_DEEPSEEK = ("(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>", r"<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?")

FORMATS = (
    HERMES,
    _tagged_arguments(
        "Qwen3-Coder",
        header=rf"<function={_NAME}>",
        # Only the template's own line breaks go, since a value may be indented code.
        argument=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>",
        footer=r"</function>\s*",
    ),
    _tagged_arguments(
        "GLM",
        header=_NAME,
        argument=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>",
        footer="",
    ),
    _whole_json(
        "Llama 3",
        opening=r'<\|python_tag\|>|\A\s*(?=\{.*?"parameters"\s*:)',  # Other JSON is an answer.
        closing=r"\Z",
        transform={"name": "{content.name}", "arguments": "{content.parameters}"},
    ),
    _json_arguments(
        "Harmony",
        opening=rf"{HARMONY_START}(?: ?to=[^<]*<\|channel\|>|<\|channel\|>\w+ to=)",
        closing=r"<\|call\|>|<\|end\|>|\Z",
        header=rf"to=(?:functions\.)?{_NAME}.*?<\|message\|>",
    ),
    _json_arguments("DeepSeek-V3", *_DEEPSEEK, header=rf"function<｜tool▁sep｜>{_NAME}\s*```json", footer=r"```\s*"),
    _json_arguments("DeepSeek-V3.1", *_DEEPSEEK, header=rf"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>"),
    _json_arguments(
        "Kimi K2",
        opening=r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>",
        closing=r"<\|tool_call_end\|>(?:\s*<\|tool_calls_section_end\|>)?",
        header=rf"<\|tool_call_begin\|>\s*(?P<id>(?:functions\.)?{_NAME}:\d+)\s*<\|tool_call_argument_begin\|>",
    ),
    _json_arguments(
        "Gemma 4",
        opening=r"<\|tool_call>",
        closing=r"<tool_call\|>",
        header=rf"<\|tool_call>call:{_NAME}",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    _json_arguments(
        "Mistral 3",
        opening=r"\[TOOL_CALLS\]",
        closing=r"(?=\[TOOL_CALLS\])|\Z",
        header=rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\])?(?P<id>[\w:]*)\[ARGS\]",
    ),
    _whole_json("Mistral 7B", r"\[TOOL_CALLS\]", r"\Z"),
    _whole_json("Nemotron-H", "<TOOLCALL>", "</TOOLCALL>"),
)
