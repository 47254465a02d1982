"""Splits a preference (prompt, chosen and rejected) into two rows, and later into two samples."""

from dataclasses import replace

import torch

from megatron_rl.base.errors import brief, require
from megatron_rl.data.columns import DataOptions
from megatron_rl.data.tables import Row
from megatron_rl.text.cells import column, is_blank, normalize_name
from megatron_rl.text.chat_template import Messages
from megatron_rl.text.messages import from_json, is_reply, messages_from_text, read_messages, without_nulls
from megatron_rl.text.notes import Note
from megatron_rl.types.samples import Sample

_SIDES = ("chosen", "rejected")


def sides_of(row: Row, options: DataOptions, notes: set[Note]) -> list[Row]:
    """Split a preference in two. Both sides may be replies to the prompt, or whole conversations that begin alike."""
    chosen, rejected = (_side(row, name, notes) for name in _SIDES)
    # Data sets often repeat the chosen conversation under `messages`, which would be read in place of either side.
    dropped = {*_SIDES, "conversations", "group", "reward", normalize_name(options.messages_column)}
    dropped.add(normalize_name(options.completion_column))
    cells = {name: value for name, value in row.cells.items() if normalize_name(name) not in dropped}
    context: Messages | None
    if isinstance(chosen, list) and isinstance(rejected, list) and not is_reply(chosen[0]):
        start = 0
        while start < min(len(chosen), len(rejected)) - 1 and chosen[start] == rejected[start]:
            start += 1
        require(
            start and is_reply(chosen[start]) and is_reply(rejected[start]),
            "'chosen' and 'rejected' first differ outside the assistant's turns. Give both the same prompt.",
        )
        context, chosen, rejected = chosen[:start], chosen[start:], rejected[start:]
    else:
        context = _context(row, options, chosen, notes)
    if context is not None:
        cells = {
            name: value
            for name, value in cells.items()
            if normalize_name(name) != normalize_name(options.prompt_column)
        }
        cells[options.prompt_column] = context
    return [replace(row, cells=cells | {options.completion_column: side}) for side in (chosen, rejected)]


def _side(row: Row, name: str, notes: set[Note]) -> object:
    """Read one side as text or as a list of messages."""
    value = column(row.cells, name)
    require(
        not is_blank(value) or value == "[]",
        f"no value in the column '{name}'; the row has {brief(list(row.cells), 200)}. dpo needs a prompt, 'chosen' "
        "and 'rejected'.",
    )
    if isinstance(value, dict) or is_reply(from_json(value)):
        value = [from_json(value)]
    return _as_messages(row, value, name, notes)


def _context(row: Row, options: DataOptions, chosen: object, notes: set[Note]) -> Messages | None:
    """Find the messages that both sides reply to. Return None if the prompt's column holds them."""
    prompt = column(row.cells, options.prompt_column)
    if is_blank(prompt) and options.prompt_column == DataOptions.prompt_column:
        prompt = column(row.cells, "instruction")
    names = [name for name in (options.messages_column, "conversations") if not is_blank(column(row.cells, name))]
    if not names:
        require(
            not is_blank(prompt),
            f"'chosen' and 'rejected' have no prompt; the row has {brief(list(row.cells), 200)}. Name its column with "
            "rl.prompt_column, or give both sides as lists of messages that begin alike.",
        )
        return None
    if not is_blank(prompt) and (not isinstance(prompt, str) or options.prompt_column != DataOptions.prompt_column):
        return None
    context = _as_messages(row, column(row.cells, names[0]), names[0], notes)
    messages = context if isinstance(context, list) else [{"role": "user", "content": str(context)}]
    reply = chosen if isinstance(chosen, list) else [{"role": "assistant", "content": str(chosen)}]
    if len(messages) > len(reply) and messages[-len(reply) :] == reply:
        messages = messages[: -len(reply)]
    if not is_blank(prompt):
        # A prompt that only repeats the last question must not hide the turns before it.
        if len(messages) == 1 or is_reply(messages[-1]) or messages[-1]["content"] != prompt:
            return None
    else:
        require(
            not is_reply(messages[-1]),
            f"the column '{names[0]}' ends with an assistant's turn that is not 'chosen'. Remove that turn; or, if "
            f"both sides continue it, rename the column to {options.prompt_column}.",
        )
    notes.add(Note.CONTEXT)
    return messages


def _as_messages(row: Row, value: object, name: str, notes: set[Note]) -> object:
    """Bring a list of messages into one form, so that it can be compared. Text stays as it is."""
    value = messages_from_text(without_nulls(value) if row.is_padded else value, name)
    return read_messages(value, name, notes) if isinstance(value, list) else value


def unpaired(sample: Sample) -> list[Sample]:
    """Split a preference sample into the group of two that dpo reads. Any other sample is returned alone."""
    if not isinstance(sample.get("rejected"), Sample):
        return [sample]
    chosen = Sample({name: value for name, value in sample.items() if name != "rejected"}, sample.where)
    return [
        chosen.updated(group=sample.where, reward=torch.tensor(1.0, dtype=torch.float64)),
        sample["rejected"].updated(group=sample.where, reward=torch.tensor(0.0, dtype=torch.float64)),
    ]
