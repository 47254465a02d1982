"""A conversation as a row gives it, before any chat template is applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from megatron_rl.text.chat_template import Messages
from megatron_rl.text.notes import Note


@dataclass(frozen=True)
class Conversation:
    """What a row says, before any template."""

    content: str | Messages  # the prompt, or all of the messages
    completion: str | Messages | None = None  # If there is one, it alone is trained.
    system: str | None = None  # for content that has no system message
    options: Mapping[str, object] = field(default_factory=dict)  # for the chat template, with `tools` among them
    notes: set[Note] = field(default_factory=set)  # Each stage adds to them.
    column: str | None = None  # where the content came from, if not from the column that the config names

    @property
    def messages(self) -> Messages:
        """Without the completion."""
        messages = [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content
        if self.system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    @property
    def tools(self) -> list[dict[str, object]]:
        return cast(list[dict[str, object]], self.options.get("tools") or [])

    @property
    def opening(self) -> str | None:
        """The assistant's first words, if the content ends with them."""
        last = self.messages[-1]
        return last["content"] if last["role"] == "assistant" and "tool_calls" not in last else None
