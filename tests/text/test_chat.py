"""Rows in the layouts that data sets come in -> the tokens and the mask."""

import json

import pytest
from support.chats import SCHEMA, as_prompted, as_trained, assistant, byte_tokenizer, calls, encoder, result, user

from megatron_rl import InputError
from megatron_rl.data.columns import DataOptions, sample_of
from megatron_rl.data.tables import Row
from megatron_rl.text.encoder import Encoder
from megatron_rl.text.notes import Note

SYSTEM = {"role": "system", "content": "Be kind."}
EXCHANGE = [SYSTEM, user("Add.\n\n1 2"), assistant("3")]
TWO_TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
TOOL_USE = [user("Q"), calls(), result("Rain"), assistant("Wet.")]


def as_transformers_renders(name, messages, **options):
    return encoder(name).tokenizer.apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), assistant("<think>why</think>It is 42.")]},
        {"prompt": "Q", "completion": "<think>\nwhy</think>It is 42."},
        {"prompt": "Q", "completion": "why</think>It is 42."},
    ],
)
def test_reasoning_that_the_template_drops_from_the_last_turn_is_trained(row):
    text, trained, notes = as_trained(encoder("deepseek_r1_distill"), row)
    assert trained == ["why</think>It is 42.<｜end▁of▁sentence｜>"]
    assert text == as_prompted(encoder("deepseek_r1_distill"), {"prompt": "Q"}) + trained[0]
    assert Note.REASONING_KEPT in notes


def test_reasoning_is_refused_where_the_user_has_turned_thinking_off():
    row = {"prompt": "Q", "completion": "<think>why</think>42", "chat_template_kwargs": {"thinking": False}}
    with pytest.raises(InputError, match="message 2 has reasoning, which the chat template drops"):
        as_trained(encoder("deepseekv3_v5"), row)


def test_text_that_the_template_drops_beside_a_call_is_refused():
    with pytest.raises(InputError, match="drops or rewrites the text of message 2"):
        as_trained(encoder("llama3_1"), {"messages": [user("Q"), calls(content="Let me look.")]})


def test_tool_output_is_not_trained_when_the_template_drops_earlier_reasoning():
    messages = [user("Q"), calls(content="<think>a</think>"), result("A2"), assistant("<think>b</think>A2"), user("A2")]
    _, trained, notes = as_trained(encoder("qwen3"), {"messages": [*messages, assistant("<think>c</think>A2")]})
    assert trained[1:] == ["A2<|im_end|>", "<think>\nc\n</think>\n\nA2<|im_end|>"]
    assert Note.REASONING_DROPPED in notes


@pytest.mark.parametrize("tools", [[SCHEMA], json.dumps([SCHEMA]), [json.dumps(SCHEMA)]])
def test_tools_reach_the_template(tools):
    wanted = as_transformers_renders("qwen2_5", TOOL_USE, tools=[SCHEMA])
    assert as_trained(encoder("qwen2_5"), {"messages": TOOL_USE, "tools": tools})[0] == wanted
    assert wanted.startswith(as_prompted(encoder("qwen2_5"), {"prompt": "Q", "tools": tools}))


def test_a_tools_column_of_another_kind_is_noted():
    assert Note.NOT_TOOLS in as_trained(encoder("qwen2_5"), {"messages": TWO_TURNS, "tools": "calculator"})[2]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_coder", "deepseekv3"])
@pytest.mark.parametrize(
    "call",
    [
        calls(arguments='{"city":"Oslo"}'),
        assistant("", tool_calls=[{"name": "forecast", "arguments": {"city": "Oslo"}}]),
        assistant(None, function_call={"name": "forecast", "arguments": '{"city": "Oslo"}'}),
        {"from": "function_call", "value": '{"name": "forecast", "arguments": {"city": "Oslo"}}'},
    ],
)
def test_tool_calls_read_alike(name, call):
    text = as_trained(encoder(name), {"messages": [user("Q"), call]})[0]
    assert text == as_trained(encoder(name), {"messages": TOOL_USE[:2]})[0]


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"weight": "0.0"}, {"train": False}, {"loss": False}, {"masked": True}, {"step_loss_mask": 0}],
)
def test_a_turn_that_is_marked_has_no_loss(mark):
    text, trained, _ = as_trained(
        encoder("qwen2_5"), {"messages": [user("Q1"), assistant("A1", **mark), *TWO_TURNS[2:]]}
    )
    assert (text, trained) == (as_transformers_renders("qwen2_5", TWO_TURNS), ["A2<|im_end|>"])


def test_a_turns_weight_is_its_loss_mask():
    row = Row({"messages": [user("Q1"), assistant("A1", weight=0.5), *TWO_TURNS[2:]]}, "")
    mask = encoder("qwen2_5").sample(sample_of(row, DataOptions()))["loss_mask"]
    assert [weight for weight in mask if weight] == [0.5] * 3 + [1] * 3


@pytest.mark.parametrize("markup_is_added", [True, False])
def test_no_tag_is_cut_and_the_token_that_ends_a_turn_of_glms_is_trained(markup_is_added):
    trained = as_trained(encoder("glm5_1", markup_is_added), {"messages": TWO_TURNS})[1]
    assert trained == ["A1<|user|>", "</think>A2<|user|>"]


def test_words_that_a_template_adds_to_the_last_question_move_no_mask():
    row = {"messages": TWO_TURNS, "chat_template_kwargs": {"low_effort": True}}
    assert as_trained(encoder("nemotron_3_super"), row)[1] == ["A1<|im_end|>", "A2<|im_end|>"]


def test_generation_markers_narrow_the_mask_but_keep_the_end_token():
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}Note: {% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    assert as_trained(Encoder(byte_tokenizer(source)), {"messages": TWO_TURNS})[1] == ["A1<|end|>", "A2<|end|>"]


def test_a_template_without_an_end_token_is_noted():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    _, trained, notes = as_trained(Encoder(byte_tokenizer(source)), {"messages": TWO_TURNS})
    assert (trained, notes) == ([" A1", " A2"], {Note.NO_END})


def test_a_rows_template_options_override_the_configs():
    off, on = {"enable_thinking": False}, {"enable_thinking": True}
    wanted = as_transformers_renders("qwen3", [user("Q")], add_generation_prompt=True, **off)
    assert wanted.endswith("</think>\n\n")
    assert as_prompted(encoder("qwen3"), {"prompt": "Q"}, chat_template_kwargs=off) == wanted
    row = {"prompt": "Q", "chat_template_kwargs": json.dumps(off)}
    assert as_prompted(encoder("qwen3"), row, chat_template_kwargs=on) == wanted
    assert as_trained(encoder("qwen3"), row | {"completion": "A"})[1] == ["A<|im_end|>"]


@pytest.mark.parametrize(("prompt", "completion"), [("Q", "A"), ("<s>Q", "A</s>"), ("<s>Q", "A</s>\n")])
def test_raw_text_gets_one_start_and_one_end(prompt, completion):
    raw = Encoder(byte_tokenizer(adds_bos=True), chat_template=False)
    assert as_trained(raw, {"prompt": prompt, "completion": completion})[:2] == ("<s>QA</s>", ["A</s>"])


@pytest.mark.parametrize("chats", [True, False])
def test_the_templates_end_token_is_not_ended_again(chats):
    chat = Encoder(encoder("qwen2_5").tokenizer, chat_template=chats)
    assert as_trained(chat, {"prompt": "Q", "completion": "A<|im_end|>\n"})[1] == ["A<|im_end|>"]


def test_rendered_text_that_goes_into_the_template_again_is_noted():
    row = {"prompt": as_prompted(encoder("qwen2_5"), {"prompt": "Q"}), "completion": "A"}
    assert Note.RENDERED in as_trained(encoder("qwen2_5"), row)[2]


@pytest.mark.parametrize(
    ("name", "opening", "rest", "ending"),
    [
        ("qwen2_5", "Sure:", " 42", "assistant\nSure:"),
        ("llama3_1", "Sure:", " 42", "<|end_header_id|>\n\nSure:"),
        ("qwen3", "<think>\nHm,", " so\n</think>\n\n42", "assistant\n<think>\nHm,"),
        ("deepseek_r1_distill", "<think>\nHm,", " so</think>42", "<｜Assistant｜><think>\nHm,"),
    ],
)
def test_the_assistants_opening_words_are_continued(name, opening, rest, ending):
    row = {"prompt": [user("Q"), assistant(opening)], "completion": rest}
    prompt = as_prompted(encoder(name), row)
    text, (trained,), _ = as_trained(encoder(name), row)
    assert prompt.endswith(ending)
    assert trained.startswith(rest)
    assert text.startswith(prompt + trained)


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be kind.", "messages": EXCHANGE[1:]},
        {"System": "Be kind.", "prompt": "Add.\n\n1 2", "completion": 3},
        {"system": "Be kind.", "instruction": "Add.", "input": "1 2", "output": "3"},
        {"system": "Be kind.", "instruction": "Add.\n\n1 2", "input": "", "output": "3"},
        {
            "conversations": [
                {"from": f, "value": m["content"]} for f, m in zip(["system", "human", "gpt"], EXCHANGE, strict=True)
            ]
        },
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in EXCHANGE]},
        {"messages": json.dumps(EXCHANGE), "system": ""},
    ],
)
def test_layouts_read_alike(row):
    text, trained, _ = as_trained(encoder("qwen2_5"), row)
    assert (text, trained) == (as_transformers_renders("qwen2_5", EXCHANGE), ["3<|im_end|>"])


def test_alpacas_history_is_context():
    row = {"instruction": "Q2", "output": "A2", "history": [["Q1", "A1"]]}
    assert as_trained(encoder("qwen2_5"), row)[:2] == (as_transformers_renders("qwen2_5", TWO_TURNS), ["A2<|im_end|>"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [user([{"type": "image_url"}]), assistant("A")]}, "message 1 .* part of type 'image_url'"),
        ({"messages": [user("Q"), assistant("A", weight=0)]}, "marked as not trained"),
        ({"messages": [user("Q"), assistant("A", weight=-1)]}, "message 2 .* the weight -1"),
        ({"messages": [user("Q"), assistant("A", mask=1)]}, "opposite ways"),
        ({"messages": [{"role": "customer", "content": "Q"}, assistant("A")]}, "drops message 1"),
        ({"conversations": [{"from": "alice", "value": "Q"}]}, "is from 'alice'"),
        ({"messages": TWO_TURNS, "chat_template_kwargs": {"chat_template": "x"}}, "not a variable"),
    ],
)
def test_what_cannot_be_trained_as_meant_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        as_trained(encoder("qwen2_5"), row)


def test_a_conversation_with_its_answer_is_no_prompt():
    with pytest.raises(InputError, match="give the answer away"):
        as_prompted(encoder("qwen2_5"), {"messages": TWO_TURNS})
