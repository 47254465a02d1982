"""Turns rows into prompts to sample from, or into samples to train on."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from megatron_rl.base.errors import InputError, require
from megatron_rl.data.columns import DataOptions, prompt_of, sample_of
from megatron_rl.data.preferences import sides_of, unpaired
from megatron_rl.data.tables import Row
from megatron_rl.text.cells import column, normalize_name
from megatron_rl.text.chat_template import Messages
from megatron_rl.text.conversation import Conversation
from megatron_rl.text.encoder import Encoder, Overlong, PromptText
from megatron_rl.text.media import media_in
from megatron_rl.text.messages import from_json
from megatron_rl.text.notes import Note
from megatron_rl.types.samples import FIELDS, Sample, as_sample

T = TypeVar("T")
_TEXT_COLUMNS = {"messages", "conversations", "prompt", "instruction", "chosen"}


@dataclass(frozen=True)
class Prompt:
    """A row to sample from. Rollout functions and rewards get it."""

    conversation: Conversation
    tokens: list[int]
    columns: Mapping[str, object]
    answer: object
    where: str
    source: str | None = None  # the name of its data set, or else its `data_source` column

    @property
    def content(self) -> str | Messages:
        """The prompt as the row gives it: text, or a list of messages."""
        return self.conversation.content

    @property
    def teacher(self) -> object:
        """The name of this prompt's teacher, in a run that has several."""
        return column(self.columns, "teacher") or self.source


@dataclass(frozen=True)
class ParsedRow(Generic[T]):
    """The prompt or sample that a row became. `item` is None if the row is too long even to tokenize."""

    item: T | None
    length: int  # the tokens that it needs in a sequence; without an item, a lower bound
    notes: set[Note] = field(default_factory=set)


class Format(Protocol[T]):
    """Turns many rows into items at once. An `InputError` names the row at fault."""

    @property
    def options(self) -> DataOptions: ...

    def read(self, rows: Sequence[Row]) -> list[ParsedRow[T]]: ...


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` before the message of an `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error) if str(error).startswith(where) else f"{where}: {error}") from None


@dataclass(frozen=True)
class PromptFormat:
    """Reads rows as prompts. Each prompt needs room for `max_new_tokens` more tokens."""

    options: DataOptions
    encoder: Encoder
    max_new_tokens: int

    def read(self, rows: Sequence[Row]) -> list[ParsedRow[Prompt]]:
        found: dict[int, ParsedRow[Prompt]] = {}
        conversations: dict[int, Conversation] = {}
        texts: dict[int, PromptText] = {}
        for index, row in enumerate(rows):
            try:
                with located(row.where):
                    _refuse_media(row, self.options)
                    conversations[index] = prompt_of(row, self.options)
                    _refuse_rendered(conversations[index], self.encoder)
                    texts[index] = self.encoder.prompt_text(conversations[index])
            except Overlong as overlong:
                found[index] = ParsedRow(None, overlong.tokens)
        try:
            encoded = self.encoder.tokenize(list(texts.values()))
        except InputError:
            for index, text in texts.items():  # Repeat one by one, to find the row at fault.
                with located(rows[index].where):
                    self.encoder.tokenize([text])
            raise
        for index, tokens in zip(texts, encoded, strict=True):
            row, conversation = rows[index], conversations[index]
            with located(row.where):
                prompt = Prompt(conversation, tokens, row.cells, self._answer(row), row.where, source_of(row))
            if index == 0 or self.encoder.unknown_id in tokens:
                self.encoder.check_round_trip(conversation)
            found[index] = ParsedRow(prompt, len(tokens) + self.max_new_tokens, conversation.notes)
        return [found[index] for index in range(len(rows))]

    def _answer(self, row: Row) -> object:
        """Find a row's reference answer, in the configured column or in verl's layout."""
        answer = column(row.cells, self.options.answer_column)
        if answer is None and self.options.answer_column == DataOptions.answer_column:
            model = from_json(column(row.cells, "reward_model"))  # verl's layout
            answer = column(model if isinstance(model, dict) else {}, "ground_truth")
            return column(row.cells, "reward_model.ground_truth") if answer is None else answer
        return answer


@dataclass(frozen=True)
class SampleFormat:
    """Reads rows of token ids or of text as samples. Only a row of text loads the tokenizer.

    With `pairs`, a row of text is a preference. It becomes the chosen sample, which holds the other as `rejected`.
    """

    options: DataOptions
    encoder: Callable[[], Encoder]
    pairs: bool = False
    names_teachers: bool = False
    keeps_messages: bool = False  # for a teacher with another tokenizer

    def read(self, rows: Sequence[Row]) -> list[ParsedRow[Sample]]:
        found: list[ParsedRow[Sample]] = []
        for row in rows:
            try:
                with located(row.where):
                    _refuse_media(row, self.options)
                    is_pair = self.pairs and column(row.cells, "tokens") is None
                    parse = self._pair if is_pair else self._sample
                    found.append(parse(row, is_first=not found))
            except Overlong as overlong:
                found.append(ParsedRow(None, overlong.tokens))
        return found

    def _pair(self, row: Row, is_first: bool) -> ParsedRow[Sample]:
        """Read a preference as its chosen sample, with the length of the longer side."""
        notes: set[Note] = set()
        chosen, rejected = (self._sample(side, is_first) for side in sides_of(row, self.options, notes))
        assert chosen.item is not None
        length = max(chosen.length, rejected.length)
        return ParsedRow(chosen.item.updated(rejected=rejected.item), length, notes | chosen.notes | rejected.notes)

    def _sample(self, row: Row, is_first: bool) -> ParsedRow[Sample]:
        """Read one sample. The first of a batch also checks that its text survives the tokenizer."""
        fields = {
            normalize_name(name) if normalize_name(name) in FIELDS else name: value for name, value in row.cells.items()
        }
        for name in fields.keys() & set(FIELDS) - {"group"}:
            value = fields[name]
            if isinstance(value, str) and value.strip()[:1] in ("[", ""):  # A CSV cell.
                cells = value.strip().strip("[]")
                fields[name] = cells.split(",") if cells else None
        if row.source is not None and fields.get("group") is not None:
            fields["group"] = f"{row.source}/{fields['group']}"  # Each set numbers its groups from 0.
        if self.names_teachers:
            fields["teacher"] = column(row.cells, "teacher") or source_of(row)
        notes: set[Note] = set()
        if fields.get("tokens") is None:
            conversation, encoder = sample_of(row, self.options), self.encoder()
            _refuse_rendered(conversation, encoder)
            encoded = encoder.sample(conversation)
            fields |= encoded
            is_plain = isinstance(conversation.content, str) and not self.options.chat_template
            if self.keeps_messages and not is_plain:
                fields["teacher_messages"] = fields.get("teacher_messages") or encoder.trained_messages(conversation)
                fields["chat_template_kwargs"] = dict(conversation.options)
            if is_first or encoder.unknown_id in encoded["tokens"]:
                encoder.check_round_trip(conversation)
            notes = conversation.notes
        sample = as_sample(fields, row.where)
        return ParsedRow(sample, sample.length, notes)


def tokenized(
    items: Iterable[object], encoder: Callable[[], Encoder], place: str, *, keeps_messages: bool = False
) -> list[object]:
    """Turn the rows of text among the Engine's inputs into samples, and split each preference into two.

    Other items pass through. `place` follows a sample's index in error messages.
    """
    require(not isinstance(items, Mapping | str), "Expected a list of samples. Put a single sample in a list.")
    found: list[object] = []
    for index, item in enumerate(items):
        names = (
            {normalize_name(str(name)) for name in item}
            if isinstance(item, Mapping) and item.get("tokens") is None
            else set()
        )
        if isinstance(item, Mapping) and names & _TEXT_COLUMNS:
            rows_as = SampleFormat(DataOptions(), encoder, pairs="chosen" in names, keeps_messages=keeps_messages)
            item = rows_as.read([Row(item, f"sample {index}{place}")])[0].item
        elif isinstance(item, dict):
            with located(f"sample {index}{place}"):
                _refuse_media(Row(item, ""), DataOptions())
        found += unpaired(item) if isinstance(item, Sample) else [item]
    return found


def source_of(row: Row) -> str | None:
    """Return the name of a row's data set, or else its `data_source` column."""
    found = row.source or column(row.cells, "data_source")
    return found if isinstance(found, str) and found else None


def _refuse_media(row: Row, options: DataOptions) -> None:
    """Refuse a row with images, video or sound, which training on its text would silently leave out."""
    name = media_in(row.cells)
    if name is not None and normalize_name(name) not in map(normalize_name, options.column_names):
        raise InputError(
            f"the column '{name}' holds media, and only text is supported. Remove such rows. If the model needn't see "
            "the media, remove the column, or move it into extra_info for your reward."
        )


def _refuse_rendered(conversation: Conversation, encoder: Encoder) -> None:
    """Refuse a prompt to which the chat template would be applied a second time."""
    if isinstance(conversation.content, str) and encoder.is_rendered(conversation.content):
        raise InputError(
            "the prompt has been through the chat template already. Set rl.chat_template to false, or give its "
            "messages."
        )
