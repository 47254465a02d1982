"""`megatron-rl show`: rows as the model gets them. It loads no weights."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, islice, zip_longest
from typing import Any

from rich.console import Console
from rich.text import Text

from megatron_rl.base.errors import printable
from megatron_rl.config.schema import Config
from megatron_rl.data.formats import Format, ParsedRow, Prompt
from megatron_rl.data.index import Files
from megatron_rl.data.preferences import unpaired
from megatron_rl.data.sources import open_sets
from megatron_rl.data.tables import Row
from megatron_rl.text.tokenizer import Tokenizer, find_tokenizer
from megatron_rl.training.data import RunData
from megatron_rl.types.samples import Sample


def show(config: Config, data: RunData, count: int, as_json: bool) -> None:
    """Print the first `count` rows of the training data that fit `seq_length`. Named sets take turns."""
    key = config.rl.training_key
    files = Files(open_sets(config.rl.sources[key], config.rl.column_names))
    row_format = data.format_of(key)
    console = Console(soft_wrap=True, highlight=False)
    sets = [
        _fitting_rows(files.between(start, stop), row_format, data.seq_length, Console(stderr=True, soft_wrap=True))
        for start, stop in zip(files.set_starts, files.set_starts[1:], strict=False)
    ]
    tokenizer = None if as_json else find_tokenizer(config)
    in_turn = filter(None, chain.from_iterable(zip_longest(*sets)))
    for row, parsed in _sides(islice(in_turn, count)):
        tokens, mask = _tokens_and_mask(parsed.item)
        if as_json:
            print(json.dumps({"tokens": tokens} if mask is None else {"tokens": tokens, "loss_mask": mask}))
            continue
        loss = f", {sum(map(bool, mask))} with a loss, shown ⟦like this⟧" if mask else ""
        console.print(Text(printable(f"{row.where}: {len(tokens)} tokens{loss}"), "bold"))
        console.print(_highlighted(tokens, mask or [0] * len(tokens), tokenizer))
        if isinstance(parsed.item, Prompt) and parsed.item.answer is not None:
            console.print(Text(f"answer: {parsed.item.answer!r}", "dim"))
        for note in sorted(note.value for note in parsed.notes):
            console.print(Text(f"note: {note}.", "yellow"))
        console.print()


def _fitting_rows(
    rows: Iterator[tuple[int, Row]], row_format: Format[Any], limit: int, errors: Console
) -> Iterator[tuple[Row, ParsedRow[Any]]]:
    """Yield the rows of at most `limit` tokens, and report each of the others on `errors`."""
    for _, row in rows:
        (parsed,) = row_format.read([row])
        if parsed.item is not None and parsed.length <= limit:
            yield row, parsed
        else:
            errors.print(Text(printable(f"{row.where}: not shown, since it is too long for seq_length, {limit}.")))


def _sides(found: Iterator[tuple[Row, ParsedRow[Any]]]) -> Iterator[tuple[Row, ParsedRow[Any]]]:
    """Yield each row, but a preference twice: as its chosen sample, and then as its rejected one."""
    for row, parsed in found:
        sides = unpaired(parsed.item) if isinstance(parsed.item, Sample) else [parsed.item]
        names = [", chosen", ", rejected"] if len(sides) == 2 else [""]
        for side, name in zip(sides, names, strict=True):
            yield replace(row, where=row.where + name), replace(parsed, item=side)


def _tokens_and_mask(item: Prompt | Sample | None) -> tuple[list[int], list[float] | None]:
    assert item is not None
    if isinstance(item, Prompt):
        return item.tokens, None
    mask = [int(weight) if weight.is_integer() else weight for weight in item["loss_mask"].double().tolist()]
    return item["tokens"].tolist(), mask


def _highlighted(tokens: list[int], mask: list[float], tokenizer: Tokenizer | None) -> Text:
    """Decode the tokens, and mark the special ones and the stretches that have a loss."""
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
