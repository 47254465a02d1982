"""Text and chat messages -> token ids."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.data.tables import column
from megatron_rl.errors import InputError, brief, require

Messages = list[dict[str, Any]]
_MARKER = "\uf8f1"  # A private-use character.


def read_text_column(row: Mapping[str, Any], name: str, option: str) -> str | Messages:
    """A column of text or of chat messages. In a CSV cell, messages are JSON."""
    value = column(row, name)
    if value is None:
        raise InputError(
            f"no value in the column '{name}'; the row has {brief(list(row), 200)}. Fill it in, or name the right "
            f"column with rl.{option}. A title above the header, or an object around the rows, must go."
        )
    if isinstance(value, str) and value.lstrip().startswith("[") and '"role"' in value:
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return value
    if isinstance(value, str | int | float):
        require(str(value).strip(), f"the column '{name}' is empty. Fill it in, or remove the row.")
        return str(value)
    require(
        isinstance(value, list)
        and value
        and all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in value)
        and all(isinstance(m.get("content"), str) or m.get("tool_calls") for m in value),
        f"the column '{name}' holds {brief(value)}. Give text, or a list of messages with a role and text content.",
    )
    return [{key: item for key, item in message.items() if item is not None} for message in value]


@dataclass(frozen=True)
class Encoder:
    """Text is a user's message if the tokenizer has a chat template and `chat_template` is on."""

    tokenizer: Any
    system_prompt: str | None = None
    chat_template: bool = True

    @property
    def chats(self) -> bool:
        return self.chat_template and bool(self.tokenizer.chat_template)

    def prompt(self, prompt: str | Messages) -> list[int]:
        if isinstance(prompt, str) and not self.chats:
            return self._encode(f"{self.system_prompt}\n\n{prompt}" if self.system_prompt else prompt, True)[
                "input_ids"
            ]
        return self._encode(self._render(self._messages(prompt), reply=True))["input_ids"]

    def exchange(self, prompt: str | Messages, completion: str | Messages) -> dict[str, list[int]]:
        """A sample whose loss lies on the completion and the token that ends it."""
        if isinstance(prompt, str) and isinstance(completion, str) and not self.chats:
            end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
            asked, answered = self.prompt(prompt), self._encode(completion)["input_ids"] + end
            return {"tokens": asked + answered, "loss_mask": [0] * len(asked) + [1] * len(answered)}
        reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        return self.conversation(self._messages(prompt) + reply, last=len(reply))

    def conversation(self, conversation: str | Messages, last: int | None = None) -> dict[str, list[int]]:
        """A sample whose loss lies on the assistant's turns, among the `last` messages if that is given."""
        messages = self._messages(conversation)
        text, spans = self._render(messages), []
        for index in range(len(messages) - last if last else 0, len(messages)):
            if messages[index]["role"] == "assistant":
                spans.append(self._span(text, messages, index))
        require(spans, "no message has the role 'assistant', so there is nothing to train on. Add one.")
        encoded = self._encode(text)
        mask = [int(any(a < end and b > start for start, end in spans)) for a, b in encoded["offset_mapping"]]
        return {"tokens": encoded["input_ids"], "loss_mask": mask}

    def _span(self, text: str, messages: Messages, index: int) -> tuple[int, int]:
        require(index > 0, "the assistant speaks first. Put a user's or system message before it.")
        through = self._render(messages[: index + 1]).rstrip()
        if text.startswith(through):
            return _shared(text, self._render(messages[:index], reply=True)), len(through)
        # Some templates rewrite a turn once it is no longer the last. It lies where a marker in its place does.
        marked = [*messages[:index], {"role": "assistant", "content": _MARKER}, *messages[index + 1 :]]
        before, *after = self._render(marked).split(_MARKER)
        require(
            len(after) == 1 and text.endswith(after[0]),
            f"the chat template rewrites message {index + 1}. Give `tokens` and `loss_mask` yourself.",
        )
        closing = max(
            (len(token) for token in self.tokenizer.get_added_vocab() if after[0].startswith(token)), default=0
        )
        return _shared(text, before), len(text) - len(after[0]) + closing

    def _messages(self, prompt: str | Messages) -> Messages:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system_prompt}, *messages]
        return messages

    def _render(self, messages: Messages, reply: bool = False) -> str:
        require(
            self.tokenizer.chat_template, "these are chat messages, but the tokenizer has no chat template. Give text."
        )
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply)
        except Exception as error:
            raise InputError(f"the chat template refuses these messages: {error}. Correct them.") from None

    def _encode(self, text: str, special: bool = False) -> Any:
        try:
            return self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        except Exception as error:
            raise InputError(f"the tokenizer can't read {brief(text)}: {error}. Correct the text.") from None


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
