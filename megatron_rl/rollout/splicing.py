"""Tokenizes the messages between two of the model's turns, so that the turns themselves keep their sampled ids."""

from collections.abc import Sequence
from itertools import takewhile

from megatron_rl.base.errors import brief, require
from megatron_rl.text.chat_template import NONCE, Message, Messages
from megatron_rl.text.conversation import Conversation
from megatron_rl.text.encoder import Encoder

_TURN_MARKER = f"zq{NONCE}said"  # stands in for the model's turn when the template is rendered


def ids_between_turns(
    encoder: Encoder, prompt: Conversation, messages: Messages, last_token: int, stop_ids: Sequence[int]
) -> list[int]:
    """Return the ids that follow the model's `last_token`: its turn's ending, `messages` and its next turn's start."""
    added = [encoder.literal_text.mark(one, is_environment=one["role"] != "assistant") for one in messages]
    if not encoder.chats and isinstance(prompt.content, str):
        return _encode(encoder, "".join(message["content"] for message in added))
    turn_end = encoder.template.turn_end
    is_result = added[0]["role"] == "tool"
    ending = turn_end.call if is_result else turn_end.earlier
    with_calls = is_result and bool(ending)
    # A template may quote or trim a message, so stand-ins show whether it writes each one.
    stand_ins = [message | {"content": f"zq{NONCE}added{i}z"} for i, message in enumerate(added)]
    written = _after_turn(encoder, prompt, stand_ins, with_calls=with_calls)
    for message, stand_in in zip(messages, stand_ins, strict=True):
        require(
            stand_in["content"] in written or "tool_calls" in message,
            f"chat: the chat template leaves out the {message['role']} message {brief(message['content'])}. Give "
            "it with chat.add_user, or use a template that has this role.",
        )
    text = _after_turn(encoder, prompt, added, with_calls=with_calls)
    if not ending or ending not in text:
        return _encode(encoder, text)
    ids = _encode(encoder, text[text.index(ending) :])
    has_ended = last_token == ids[0] or (last_token in stop_ids and not turn_end.opens_next)
    return ids[len(_encode(encoder, ending)) :] if has_ended else ids


def _after_turn(encoder: Encoder, prompt: Conversation, added: Messages, *, with_calls: bool) -> str:
    """Render the text that follows the model's turn: its ending, the `added` messages and the next turn's start.

    A marker stands in for the model's turn, since the chat template may rewrite that turn.
    """
    before = prompt.messages if prompt.opening is None else prompt.messages[:-1]
    turn: Message = {"role": "assistant", "content": _TURN_MARKER}
    if with_calls:
        results = takewhile(lambda message: message["role"] == "tool", added)
        turn = {"role": "assistant", "content": "", "tool_calls": [_call_for(result) for result in results]}
    rendered = encoder.render_prompt(Conversation([*before, turn, *added], options=prompt.options))
    _, found, after = rendered.rpartition(_TURN_MARKER)
    if not found and with_calls:  # It knows no calls, but may still write any role.
        return _after_turn(encoder, prompt, added, with_calls=False)
    return after if found else ""


def _encode(encoder: Encoder, marked: str) -> list[int]:
    """Tokenize marked text. Markup within a message stays text, so that a tool's output can't end its own turn."""
    unmarked = encoder.literal_text.unmark(marked)
    encoder.check_length(unmarked.text)
    return encoder.encode(unmarked.text, unmarked.literals)


def _call_for(result: Message) -> Message:
    """Make up the tool call that a tool's result answers, since templates expect the pair."""
    function = {"name": result["name"], "arguments": {"x": _TURN_MARKER}}
    return {"id": result["tool_call_id"], "type": "function", "function": function}
