"""Every chat template in the trl wheel, through plain, reasoning and tool conversations.

trl's `_training` templates mark the assistant's text by hand, so they are an independent reference.
"""

import collections
import json
import re

import pytest
from support.chats import (
    SCHEMA,
    TEMPLATES,
    as_prompted,
    as_trained,
    assistant,
    calls,
    encoder,
    result,
    runs,
    template,
    user,
)

from megatron_rl import InputError
from megatron_rl.text.notes import Note

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
# Each has its rows, and the words that each trained turn must hold, in order.
CONVERSATIONS = {
    "one turn": ([user("Query1"), assistant("Reply1")], [["Reply1"]]),
    "two turns": (
        [user("Query1"), assistant("Reply1"), user("Query2"), assistant("Reply2")],
        [["Reply1"], ["Reply2"]],
    ),
    "think tags": (
        [user("Query1"), assistant("<think>Idea1</think>Reply1"),
         user("Query2"), assistant("<think>Idea2</think>Reply2")],
        [["Reply1"], ["Idea2", "Reply2"]],
    ),
    "reasoning field": ([user("Query1"), assistant("Reply1", reasoning_content="Idea1")], [["Idea1", "Reply1"]]),
    "tool": (
        [user("Query1"), calls(), result("Output1"), assistant("Reply1")],
        [["forecast", "city", "Oslo"], ["Reply1"]],
    ),
    "last call": ([user("Query1"), calls()], [["forecast", "city", "Oslo"]]),
}  # fmt: skip
# trl's version of these ends the last turn with another token, so there is no mask to compare.
RENDERED_OTHERWISE = ("olmo3_instruct", "olmo3_instruct_v2", "olmo3_instruct_v3")


def row_of(messages):
    return {"messages": messages, "tools": [SCHEMA] if any("tool_calls" in m for m in messages) else None}


def can_call_tools(name):
    """By transformers alone, with the arguments in either form."""
    for arguments in ({"city": "Oslo"}, json.dumps({"city": "Oslo"})):
        messages = [user("Query1"), calls(arguments=arguments, content=""), result("Output1")]
        try:
            text = encoder(name).tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:
            continue
        if "Oslo" in text and "Output1" in text:
            return True
    return False


def bare(text):
    """The reference differs from template to template in whether spaces and empty reasoning are trained."""
    return re.sub(r"\s|^\s*(<think>)?\s*</think>|^<think>", "", text)


def reference(name, messages):
    source = template(f"{name}_training")
    if "'type'" in source and "Query1" not in encoder(name).template._as_given([user("Query1")]):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    tokenizer = encoder(name).tokenizer
    encoded = tokenizer.apply_chat_template(
        messages, tools=row_of(messages)["tools"], chat_template=source, return_assistant_tokens_mask=True
    )
    tokens = encoded["input_ids"]
    return tokenizer.decode(tokens), runs(tokenizer, tokens, encoded["assistant_masks"])


@pytest.mark.parametrize("markup_is_added", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_no_template_gives_a_wrong_mask_and_few_are_refused(markup_is_added):
    outcomes = collections.Counter()
    for name in NAMES:
        chat = encoder(name, markup_is_added)
        for kind, (messages, words) in CONVERSATIONS.items():
            case = f"{name}, {kind}"
            if row_of(messages)["tools"] and not can_call_tools(name):
                with pytest.raises(InputError, match="chat template"):
                    as_trained(chat, row_of(messages))
                continue
            try:
                text, trained, notes = as_trained(chat, row_of(messages))
            except InputError:
                outcomes["refused"] += 1
                continue
            outcomes["right"] += 1
            assert len(trained) == len(words), case
            for turn, wanted in zip(trained, words, strict=True):
                assert re.search(".*".join(wanted) + r".*(<[^<>]+>)\Z", turn, re.DOTALL), case
                assert not re.search(r"Query|Output|Tells the weather|\A[^<]*>", turn), case
            assert all(m["content"] in text for m in messages if m["role"] != "assistant"), case
            assert kind != "think tags" or ("Idea1" in trained[0]) != (Note.REASONING_DROPPED in notes), case
            assert not row_of(messages)["tools"] or ("Tells the" in text) != (Note.TOOLS_DROPPED in notes), case
    assert len(NAMES) >= 100
    assert outcomes["refused"] <= 0.05 * outcomes.total()


def test_the_first_trained_token_follows_the_prompt_that_sampling_uses():
    for name in NAMES:
        messages = [user("Query1"), assistant("<think>\nIdea1\n</think>\n\nReply1")]
        text, (trained,), _ = as_trained(encoder(name), {"messages": messages})
        prompt, before = as_prompted(encoder(name), {"prompt": messages[:1]}), text[: text.rindex(trained)]
        # Some prompts turn thinking off, which a turn with reasoning can't follow.
        off = r"(<think>|</think>|<\|channel>thought|<channel\|>|\s)*\Z"
        assert prompt == before or re.sub(off, "", prompt) == re.sub(off, "", before), name
        assert prompt == before or prompt.rstrip().endswith(("</think>", "<channel|>")), name


@pytest.mark.parametrize("kind", ["one turn", "two turns", "tool"])
@pytest.mark.slow
def test_masks_agree_with_trls_training_templates(kind):
    messages, compared = CONVERSATIONS[kind][0], 0
    messages = [message | {"content": message["content"] or ""} for message in messages]
    for name in NAMES:
        if (TEMPLATES / f"{name}_training.jinja").exists() and (kind != "tool" or can_call_tools(name)):
            text, ours, _ = as_trained(encoder(name), row_of(messages))
            their_text, theirs = reference(name, messages)
            if name in RENDERED_OTHERWISE:
                assert text != their_text, name
                continue
            # trl also trains the end of text that Phi puts after the last turn, which the model stops short of.
            theirs = [re.sub(r"(?<=<\|end\|>)\s*</s>", "", turn) for turn in theirs]
            if (name, kind) == ("diffusion_gemma", "tool"):  # No prompt opens the turn after a tool, so the model does.
                theirs[1] = f"<|turn>model{theirs[1]}"
            assert list(map(bare, ours)) == list(map(bare, theirs)), name
            compared += 1
    assert compared >= 50
