"""Files of prompts and of samples. Each is checked whole at the start, and then only its index is held."""

import functools
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from megatron_rl.data.generated import open_rows
from megatron_rl.data.tables import column, key
from megatron_rl.data.text import Encoder, Messages, read_text_column
from megatron_rl.errors import InputError, require
from megatron_rl.samples import FIELDS, Sample, as_sample

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    prompt_column: str = "prompt"
    answer_column: str = "answer"
    completion_column: str = "completion"
    messages_column: str = "messages"
    system_prompt: str | None = None
    chat_template: bool = True
    overlong: Literal["skip", "stop"] | None = None  # by default prompts are skipped, and samples stop the run
    shuffle: bool = True  # prompts; samples are read in file order


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    tokens: list[int]
    columns: Mapping[str, Any]
    answer: Any
    where: str


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if str(error).startswith(where) else f"{where}: {error}") from None


def read_prompt(row: Mapping[str, Any], where: str, options: DataOptions, encoder: Encoder) -> Prompt:
    content = read_text_column(row, options.prompt_column, "prompt_column")
    answer = column(row, options.answer_column)
    if answer is None and options.answer_column == "answer":
        answer = column(row, "reward_model.ground_truth")  # verl's layout
    return Prompt(content, encoder.prompt(content), row, answer, where)


def read_sample(row: Mapping[str, Any], where: str, options: DataOptions, encoder: Callable[[], Encoder]) -> Sample:
    """Token ids as they are, or chat or prompt/completion text. Only text loads the tokenizer."""
    fields = {key(name) if key(name) in FIELDS else name: value for name, value in row.items()}
    for name in fields.keys() & set(FIELDS) - {"group"}:
        if isinstance(fields[name], str) and fields[name].strip()[:1] in ("[", ""):  # A CSV cell.
            cells = fields[name].strip().strip("[]")
            fields[name] = cells.split(",") if cells else None
    if fields.get("tokens") is not None:
        return as_sample(fields, where)
    if column(row, options.messages_column) is not None:
        text = read_text_column(row, options.messages_column, "messages_column")
        return as_sample(fields | encoder().conversation(text), where)
    require(
        column(row, options.prompt_column) is not None,
        f"no 'tokens', '{options.messages_column}' or '{options.prompt_column}'; the row has {list(row)[:20]}. Give "
        "token ids, or name the text's columns with rl.prompt_column and rl.completion_column.",
    )
    pair = [read_text_column(row, getattr(options, name), name) for name in ("prompt_column", "completion_column")]
    return as_sample(fields | encoder().exchange(*pair), where)


class Dataset(Generic[T]):
    """The rows that fit `limit` tokens. `inspect` sees each of them once, in order."""

    def __init__(
        self,
        source: str,
        read: Callable[[Mapping[str, Any], str], T],
        length: Callable[[T], int],
        inspect: Callable[[T], None],
        *,
        limit: int,
        overlong: str,
    ) -> None:
        self.table, self._read, self._kept = open_rows(source), read, array("q")
        self._amended: dict[str, Tensor] = {}
        for index, row in enumerate(self.table):
            with located(where := self.table.where(index)):
                item = read(row, where)
                require(
                    length(item) <= limit or overlong == "skip",
                    f"this takes {length(item)} tokens, more than seq_length, {limit}. Raise seq_length, or set "
                    "rl.overlong to skip.",
                )
                if length(item) <= limit:
                    inspect(item)
                    self._kept.append(index)
        self.skipped = len(self.table) - len(self._kept)
        require(
            self._kept,
            f"{source}: every row needs more than seq_length, {limit}. Raise it, or lower rl.max_new_tokens.",
        )

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> T:
        row = self._kept[index]
        item: Any = self._read(self.table[row], self.table.where(row))
        amended = {name: values[index] for name, values in self._amended.items() if not values[index].isnan()}
        return item.updated(**amended) if amended else item

    def amend(self, name: str, indices: Sequence[int], values: Tensor) -> None:
        """Give some samples one more number."""
        self._amended[name] = values.new_full((len(self),), torch.nan).index_put_((torch.tensor(indices),), values)

    def place(self, position: int, seed: int | None = None) -> int:
        """The index at a position of the endless stream of epochs, each shuffled anew if there is a seed."""
        epoch, offset = divmod(position, len(self))
        return offset if seed is None else int(_permutation(seed, epoch, len(self))[offset])


@functools.lru_cache(maxsize=2)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
