"""The conversation that an episode function is given. Ids are only appended, so the sampled ids are those trained."""

import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from megatron_rl.base.errors import brief, require
from megatron_rl.data.formats import Prompt
from megatron_rl.text.chat_template import NONCE, Message, Messages
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.messages import read_messages
from megatron_rl.types.sampling import Completion

GenerateTurn = Callable[[Sequence[int], int | None], Awaitable[Completion]]  # takes a context and max_new_tokens

_TURN_MARKER = f"zq{NONCE}said"  # stands in for the model's turn when the template is rendered


@dataclass(frozen=True)
class Reply:
    """One turn that the model sampled."""

    text: str  # without its end token
    tokens: list[int]
    truncated: bool  # by `max_new_tokens` or by `seq_length`


class Chat:
    """One episode's conversation, which starts as its prompt. It becomes a sample with a loss on the model's turns.

    `prompt` has the row's `content`, `answer` and `columns`. A `reward` that you set is added to `rl.rewards`.
    """

    reward: float = 0.0  # The sample has it only once the episode has set it.

    def __init__(self, prompt: Prompt, encoder: Encoder, stop_ids: Sequence[int], generate: GenerateTurn) -> None:
        self.prompt = prompt
        self._encoder = encoder
        self._stop_ids = stop_ids
        self._generate = generate
        self._tokens = list(prompt.tokens)
        self._mask = [0] * len(prompt.tokens)
        self._logprobs = [0.0] * len(prompt.tokens)
        self._turns: Messages = []  # the messages that the ids hold after the prompt
        self._unsent: Messages = []
        self._turn_ids: list[int] = []  # of the model's latest turn, which may take several replies
        self._last: Reply | None = None
        self._is_waiting = False

    async def reply(self, *, max_new_tokens: int | None = None) -> Reply:
        """Sample the model's next turn. If no message was added since the last reply, continue that turn."""
        require(
            not self._is_waiting, "chat.reply: this chat is already waiting for a reply. Use chat.new for a second."
        )
        sent = list(self._unsent)
        added = self._ids_between_turns() if sent else []
        self._is_waiting = True
        try:
            sampled = await self._generate(self._tokens + added, max_new_tokens)
        finally:
            self._is_waiting = False
        if sampled.tokens:
            self._tokens += added + sampled.tokens
            self._mask += [0] * len(added) + [1] * len(sampled.tokens)
            self._logprobs += [0.0] * len(added) + sampled.logprobs
            self._record_turn(sent, sampled.tokens)
        self._last = Reply(self._decode(sampled.tokens), sampled.tokens, sampled.truncated)
        return self._last

    def add_user(self, text: str) -> None:
        """Add a message from the user, which the model reads before its next reply."""
        self._add({"role": "user", "content": str(text)})

    def add_tool(self, text: str, *, name: str = "tool") -> None:
        """Add a tool's result. Call this once for each tool call in the model's turn."""
        self._add({"role": "tool", "content": str(text), "name": name, "tool_call_id": f"call{len(self._unsent):05}"})

    def new(self, content: str | Messages) -> "Chat":
        """Start another conversation in this episode, for instance from a summary. Return both chats to train both."""
        content = content if isinstance(content, str) else read_messages(content, "chat.new", set())
        conversation = replace(self.prompt.conversation, content=content, notes=set())
        prompt = replace(self.prompt, conversation=conversation, tokens=self._encoder.prompt(conversation))
        return Chat(prompt, self._encoder, self._stop_ids, self._generate)

    def as_sample(self) -> dict[str, object]:
        """Return the conversation so far as a sample's fields, to which you may add your own."""
        own_reward = {"reward": self.reward} if "reward" in vars(self) else {}
        return {
            "tokens": list(self._tokens),
            "loss_mask": list(self._mask),
            "sampling_logprobs": list(self._logprobs),
            "truncated": self._last is not None and self._last.truncated,
            **own_reward,
            "transcript": copy.deepcopy({"prompt": self.prompt.conversation.messages, "completion": self._turns}),
        }

    def _record_turn(self, sent: Messages, sampled: list[int]) -> None:
        """Keep the messages that went before a reply, and the reply itself, beside their ids."""
        del self._unsent[: len(sent)]  # Others may have been added during the wait.
        if sent or not self._turns:
            self._turns += [{name: value for name, value in one.items() if name != "tool_call_id"} for one in sent]
            self._turns.append({"role": "assistant"})
            self._turn_ids = []
        self._turn_ids += sampled
        self._turns[-1]["content"] = self._decode(self._turn_ids)

    def _decode(self, ids: list[int]) -> str:
        """Decode the model's text, without its end token."""
        return self._encoder.tokenizer.decode(ids[:-1] if ids and ids[-1] in self._stop_ids else ids)

    def _add(self, message: Message) -> None:
        require(self._last, "chat: the model has not spoken yet. Await chat.reply() first, or start with chat.new.")
        self._unsent.append(message)

    def _ids_between_turns(self) -> list[int]:
        """Return the ids between the model's last token and its next."""
        unsent = self._encoder.literal_text.mark(self._unsent, is_environment=True)
        if not self._encoder.chats and isinstance(self.prompt.content, str):
            return self._encode("".join(message["content"] for message in unsent))
        turn_end = self._encoder.template.turn_end
        is_result = unsent[0]["role"] == "tool"
        ending = turn_end.call if is_result else turn_end.earlier
        with_calls = is_result and bool(ending)
        # A template may quote or trim a message, so stand-ins show whether it writes each one.
        stand_ins = [message | {"content": f"zq{NONCE}added{i}z"} for i, message in enumerate(unsent)]
        written = self._after_turn(stand_ins, with_calls=with_calls)
        for message, stand_in in zip(self._unsent, stand_ins, strict=True):
            require(
                stand_in["content"] in written,
                f"chat: the chat template leaves out the {message['role']} message {brief(message['content'])}. Give "
                "it with chat.add_user, or use a template that has this role.",
            )
        text = self._after_turn(unsent, with_calls=with_calls)
        if not ending or ending not in text:
            return self._encode(text)
        ids = self._encode(text[text.index(ending) :])
        has_ended = self._tokens[-1] == ids[0] or (self._tokens[-1] in self._stop_ids and not turn_end.opens_next)
        return ids[len(self._encode(ending)) :] if has_ended else ids

    def _after_turn(self, added: Messages, *, with_calls: bool) -> str:
        """Render the text that follows the model's turn: its ending, the `added` messages and the next turn's start.

        A marker stands in for the model's turn, since the chat template may rewrite that turn.
        """
        conversation = self.prompt.conversation
        before = conversation.messages if conversation.opening is None else conversation.messages[:-1]
        turn: Message = {"role": "assistant", "content": _TURN_MARKER}
        if with_calls:
            calls = [_call_for(message) for message in added if message["role"] == "tool"]
            turn = {"role": "assistant", "content": "", "tool_calls": calls}
        options = {**conversation.options, "add_generation_prompt": True}
        _, found, after = self._encoder.template.render([*before, turn, *added], options).rpartition(_TURN_MARKER)
        if not found and with_calls:  # It knows no calls, but may still write any role.
            return self._after_turn(added, with_calls=False)
        return after if found else ""

    def _encode(self, marked: str) -> list[int]:
        """Tokenize marked text. Markup within a message stays text, so that a tool's output can't end its own turn."""
        unmarked = self._encoder.literal_text.unmark(marked)
        return self._encoder.encode(unmarked.text, unmarked.literals)


def _call_for(result: Message) -> Message:
    """Make up the tool call that a tool's result answers, since templates expect the pair."""
    function = {"name": result["name"], "arguments": {"x": _TURN_MARKER}}
    return {"id": result["tool_call_id"], "type": "function", "function": function}
