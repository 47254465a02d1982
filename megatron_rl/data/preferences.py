"""A row of prompt, chosen and rejected, as two rows of prompt and completion; and then as two samples."""

from dataclasses import replace

import torch

from megatron_rl.data.conversations import DataOptions
from megatron_rl.data.messages import from_json, without_nulls
from megatron_rl.data.tables import Row, column, key
from megatron_rl.errors import brief, require
from megatron_rl.samples import Sample

_SIDES = ("chosen", "rejected")


def sides_of(row: Row, options: DataOptions) -> list[Row]:
    """Both may be replies to the prompt, or whole conversations that begin alike."""
    sides = [_side(row, name) for name in _SIDES]
    # Data sets often repeat the chosen conversation under `messages`, which would be read in place of either side.
    dropped = {
        *_SIDES,
        "conversations",
        "group",
        "reward",
        key(options.messages_column),
        key(options.completion_column),
    }
    cells = {name: value for name, value in row.cells.items() if key(name) not in dropped}
    chosen, rejected = sides
    if isinstance(chosen, list) and isinstance(rejected, list) and not _is_reply(chosen[0]):
        start = 0
        while start < min(len(chosen), len(rejected)) - 1 and chosen[start] == rejected[start]:
            start += 1
        require(
            start and _is_reply(chosen[start]) and _is_reply(rejected[start]),
            "'chosen' and 'rejected' first differ outside the assistant's turns. Give both the same prompt.",
        )
        cells = {name: value for name, value in cells.items() if key(name) != key(options.prompt_column)}
        cells[options.prompt_column] = chosen[:start]
        sides = [chosen[start:], rejected[start:]]
    return [replace(row, cells=cells | {options.completion_column: side}) for side in sides]


def _side(row: Row, name: str) -> object:
    value = column(row.cells, name)
    if isinstance(value, str) and value.lstrip().startswith("[") and '"role"' in value:
        value = from_json(value)
    require(
        value is not None and value != [] and str(value).strip(),
        f"no value in the column '{name}'; the row has {brief(list(row.cells), 200)}. dpo needs a prompt, 'chosen' "
        "and 'rejected'.",
    )
    value = without_nulls(value) if row.is_padded else value
    return [value] if isinstance(value, dict) else value


def _is_reply(message: object) -> bool:
    return isinstance(message, dict) and message.get("role", message.get("from")) in ("assistant", "gpt")


def unpaired(sample: Sample) -> list[Sample]:
    """A preference as the group of two that dpo reads. Any other sample stays one."""
    if not isinstance(sample.get("rejected"), Sample):
        return [sample]
    chosen = Sample({name: value for name, value in sample.items() if name != "rejected"}, sample.where)
    return [
        chosen.updated(group=sample.where, reward=torch.tensor(1.0, dtype=torch.float64)),
        sample["rejected"].updated(group=sample.where, reward=torch.tensor(0.0, dtype=torch.float64)),
    ]
