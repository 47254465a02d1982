"""`megatron-rl show`: rows as the model gets them. It loads no weights."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, islice, zip_longest
from typing import Any

from rich.console import Console
from rich.text import Text

from megatron_rl.base.errors import printable
from megatron_rl.data.formats import Format, Prompt, Read
from megatron_rl.data.index import Files
from megatron_rl.data.preferences import unpaired
from megatron_rl.data.sources import open_sets
from megatron_rl.data.tables import Row
from megatron_rl.text.tokenizer import Tokenizer, find_tokenizer
from megatron_rl.training.job import Job
from megatron_rl.types.samples import Sample


def show(job: Job, count: int, as_json: bool) -> None:
    """The first rows of the training data that fit. Named sets take equal parts."""
    key = job.rl.training_key
    files, rows_as = Files(open_sets(job.rl.sources[key], job.rl.column_names)), job.format_of(key)
    console = Console(soft_wrap=True, highlight=False)
    sets = [
        _fitting(files.between(start, stop), rows_as, job.seq_length, Console(stderr=True, soft_wrap=True))
        for start, stop in zip(files.set_starts, files.set_starts[1:], strict=False)
    ]
    tokenizer = None if as_json else find_tokenizer(job.config)
    for row, read in _sides(islice(filter(None, chain.from_iterable(zip_longest(*sets))), count)):
        tokens, mask = _tokens_and_mask(read.item)
        if as_json:
            print(json.dumps({"tokens": tokens} if mask is None else {"tokens": tokens, "loss_mask": mask}))
            continue
        loss = f", {sum(map(bool, mask))} with a loss, shown ⟦like this⟧" if mask else ""
        console.print(Text(printable(f"{row.where}: {len(tokens)} tokens{loss}"), "bold"))
        console.print(_text(tokens, mask or [0] * len(tokens), tokenizer))
        if isinstance(read.item, Prompt) and read.item.answer is not None:
            console.print(Text(f"answer: {read.item.answer!r}", "dim"))
        for note in sorted(note.value for note in read.notes):
            console.print(Text(f"note: {note}.", "yellow"))
        console.print()


def _fitting(
    rows: Iterator[tuple[int, Row]], rows_as: Format[Any], limit: int, errors: Console
) -> Iterator[tuple[Row, Read[Any]]]:
    for _, row in rows:
        (read,) = rows_as.read([row])
        if read.item is not None and read.length <= limit:
            yield row, read
        else:
            errors.print(Text(printable(f"{row.where}: not shown, since it is too long for seq_length, {limit}.")))


def _sides(found: Iterator[tuple[Row, Read[Any]]]) -> Iterator[tuple[Row, Read[Any]]]:
    """A preference is shown as its chosen sample, and then its rejected one."""
    for row, read in found:
        sides = unpaired(read.item) if isinstance(read.item, Sample) else [read.item]
        for side, name in zip(sides, (", chosen", ", rejected") if len(sides) == 2 else ("",), strict=True):
            yield replace(row, where=row.where + name), replace(read, item=side)


def _tokens_and_mask(item: Prompt | Sample | None) -> tuple[list[int], list[float] | None]:
    assert item is not None
    if isinstance(item, Prompt):
        return item.tokens, None
    mask = [int(weight) if weight.is_integer() else weight for weight in item["loss_mask"].double().tolist()]
    return item["tokens"].tolist(), mask


def _text(tokens: list[int], mask: list[float], tokenizer: Tokenizer | None) -> Text:
    text, shown, stop = Text(), 0, 0
    for weight, run in groupby(mask):
        stop += len(list(run))
        # Decoded from the start, since a token's text may depend on the one before it.
        if tokenizer is None:
            so_far = " ".join(map(str, tokens[:stop]))
        else:
            so_far = tokenizer.decode(tokens[:stop], clean_up_tokenization_spaces=False)
        piece, shown = printable(so_far[shown:]), len(so_far)
        if weight:
            text.append(f"⟦{piece}⟧" + ("" if weight == 1 else f"×{weight:g}"), "black on green")
        else:
            text.append(piece)
    if tokenizer is not None:
        added = tokenizer.added_tokens_decoder
        text.highlight_words([added[token].content for token in added.keys() & set(tokens)], "bold underline")
    return text
