"""Finds the messages that come before each stretch of a sample's loss tokens."""

import unicodedata
from collections.abc import Sequence
from itertools import groupby

from megatron_rl.base.errors import brief, require
from megatron_rl.text.chat_template import Message, Messages
from megatron_rl.text.turns import split_reasoning


def trained_stretches(live: Sequence[bool]) -> list[range]:
    """List the stretches of neighbouring loss tokens. Each is one reply, or the end of one."""
    stretches, start = [], 0
    for is_live, run in groupby(live):
        stop = start + len(list(run))
        if is_live:
            stretches.append(range(start, stop))
        start = stop
    return stretches


def reply_numbers(messages: Messages, count: int) -> list[int]:
    """Return the indices of the `count` trained replies, which are the assistant's last messages with a weight.

    If the messages end before the last reply, its index is their number.
    """
    numbers = [i for i, one in enumerate(messages) if one["role"] == "assistant" and one.get("weight", 1)]
    if messages[-1]["role"] != "assistant":
        numbers.append(len(messages))
    require(
        count <= len(numbers),
        f"its loss_mask has {count} stretches, but its messages have {len(numbers)} replies. A teacher with another "
        "tokenizer reads whole replies, so leave no hole in one.",
    )
    return numbers[len(numbers) - count :]


def opening_of(message: Message, said: str, before: str, end_tokens: Sequence[str]) -> str:
    """Return the words of a reply that come before its loss tokens, and refuse a message that is another reply.

    `said` is the text of the loss tokens, and `before` that of all earlier tokens.
    """
    content = message["content"]
    for token in end_tokens:
        if content.rstrip().endswith(token):
            content = content.rstrip().removesuffix(token)
    if not _squeezed(content).endswith(_squeezed(said)):  # The template has added reasoning or a tool call.
        require(
            _squeezed(split_reasoning(message | {"content": content})[1]) in _squeezed(said),
            f"its loss tokens say {brief(said)}, but the reply in its messages is {brief(content)}. Make "
            "teacher_messages the sample's conversation, and leave no hole in a reply's loss_mask.",
        )
        return ""
    cut = len(content)
    for _ in "".join(said.split()):
        cut = max(len(content[:cut].rstrip()) - 1, 0)
    opening = content[:cut].rstrip() if said[:1].isspace() else content[:cut]
    # The student's template may have dropped those words, as it does an earlier turn's reasoning.
    return opening if opening.strip() and _squeezed(before).endswith(_squeezed(opening)) else ""


def _squeezed(text: str) -> str:
    """Remove what templates and tokenizers change: spaces, the form of characters, and broken ones."""
    return "".join(unicodedata.normalize("NFKC", text).replace("\ufffd", "").split())
