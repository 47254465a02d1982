"""A sampled sequence -> what rewards read: its text, its turns, and the model's final answer."""

import re
from dataclasses import dataclass, field
from itertools import groupby

from megatron_rl.data.formats import Prompt
from megatron_rl.models.chat_template import END_THINK, THINK, Messages
from megatron_rl.models.tokenizer import Tokenizer
from megatron_rl.samples import Sample

_THINK_TAGS = {
    THINK: END_THINK,
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
}
# Models such as gpt-oss reason in a message of its own, and each message has a header.
_REASONING_MESSAGE = re.compile(
    r"(?:<\|channel\|>analysis|to=self<\|message\|>|<\|content_thinking\|>).*?(?:<\|(?:end|eom|end_message)\|>|\Z)",
    re.DOTALL,
)
_HEADER_END = "<|message|>"
_CONTEXT_TOKENS = 16  # enough to hold an opening tag


@dataclass
class Response:
    """A completion on its way through the rewards."""

    prompt: Prompt
    text: str  # all from the model's first token on, tools' output included
    ids: list[int]
    last_turn: str = ""
    final_answer: str = ""  # the last turn, after its reasoning
    turns: Messages = field(default_factory=list)  # what follows the prompt
    generated: int = 0  # how many of the ids are the model's
    truncated: bool = False
    rewards: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # a reward's other numbers, as "REWARD/KEY"
    feedback: list[str] = field(default_factory=list)
    failure: str | None = None

    @property
    def messages(self) -> Messages:
        """The whole conversation. Opening words and their continuation are one message."""
        before, opening = self.prompt.conversation.messages, self.prompt.conversation.opening
        if opening is None or not self.turns:
            return [*before, *self.turns]
        return [*before[:-1], before[-1] | {"content": opening + self.turns[0]["content"]}, *self.turns[1:]]


def read_response(prompt: Prompt, sample: Sample, tokenizer: Tokenizer, stop_ids: tuple[int, ...]) -> Response:
    """Each run of tokens with a loss is a turn of the model's, and what lies between two is a tool's."""

    def decode(ids: list[int], skip_special_tokens: bool = True) -> str:
        said = ids[:-1] if ids and ids[-1] in stop_ids else ids
        return tokenizer.decode(said, skip_special_tokens=skip_special_tokens)

    tokens, live = sample["tokens"].tolist(), sample.live.tolist()
    truncated = bool(sample.get("truncated"))
    if not any(live):
        return Response(prompt, "", [], truncated=truncated)
    first = start = live.index(True)
    turns = []
    for is_live, run in groupby(live[first:]):
        stop = start + len(list(run))
        turns.append({"role": "assistant" if is_live else "tool", "content": decode(tokens[start:stop])})
        if is_live:
            last, last_turn = slice(start, stop), turns[-1]["content"]
        start = stop

    before = tokenizer.decode(tokens[max(0, last.start - _CONTEXT_TOKENS) : last.start]).rstrip()
    opening = (prompt.conversation.opening or "") if last.start == first else ""
    opened = "".join(
        tag for tag, end in _THINK_TAGS.items() if before.endswith(tag) or opening.rfind(tag) > opening.rfind(end)
    )
    # Think tags are often special tokens, which plain decoding would drop.
    marked_up = opened + decode(tokens[last], skip_special_tokens=False)
    answer = after_reasoning(marked_up)
    if answer == marked_up:
        answer = last_turn
    else:
        added = tokenizer.added_tokens_decoder
        for token in added.keys() & set(tokens[last]):
            answer = answer.replace(added[token].content, "") if added[token].special else answer
    text = last_turn if len(turns) == 1 else decode(tokens[first:])
    return Response(prompt, text, tokens[first:], last_turn, answer, turns, sum(live), truncated)


def after_reasoning(text: str) -> str:
    """Reasoning that is never closed runs to the end."""
    answer = text
    for opening, closing in _THINK_TAGS.items():
        answer = answer.rpartition(closing)[2].partition(opening)[0]
    answer = _REASONING_MESSAGE.sub("", answer).rpartition(_HEADER_END)[2]
    return text if answer == text else answer.strip()
