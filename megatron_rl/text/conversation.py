"""A conversation as a row gives it, before any chat template is applied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from megatron_rl.text.chat_template import Messages
from megatron_rl.text.notes import Note


@dataclass(frozen=True)
class Conversation:
    """The messages, completion and template options of one row."""

    content: str | Messages  # the prompt, or all of the messages
    completion: str | Messages | None = None  # If there is one, it alone is trained.
    system: str | None = None  # for content that has no system message
    options: Mapping[str, object] = field(default_factory=dict)  # for the chat template, with `tools` among them
    notes: set[Note] = field(default_factory=set)  # Reading and encoding both add to this set.
    column: str | None = None  # where the content came from, if not from the column that the config names

    @property
    def messages(self) -> Messages:
        """The content as a list of messages, with the system message and without the completion."""
        messages = [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content
        if self.system and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    @property
    def tools(self) -> list[dict[str, object]]:
        """The JSON schemas of the tools that the model may call."""
        return cast(list[dict[str, object]], self.options.get("tools") or [])

    @property
    def opening(self) -> str | None:
        """The assistant's first words, if the content ends with an assistant's message to continue."""
        last = self.messages[-1]
        return last["content"] if last["role"] == "assistant" and "tool_calls" not in last else None
