"""Tool calls and reasoning are read back from what real chat templates write, as the `renderers` package reads them."""

import functools
import inspect
import json
import random
import re

import pytest
import renderers
import renderers.parsing
from support.chats import TEMPLATES, assistant, byte_tokenizer, template, user
from trl import chat_template_utils as trl_templates

from megatron_rl import InputError
from megatron_rl.base.errors import SetupWarning
from megatron_rl.text.call_formats import ToolCall
from megatron_rl.text.chat_template import ChatTemplate
from megatron_rl.text.replies import ParsedReply, ReplyParser

PROPERTIES = {
    "code": {"type": "string", "description": "What to run."},
    "name": {"type": "string", "description": "Its name."},
    "tries": {"type": "integer", "description": "How often."},
    "quiet": {"type": "boolean", "description": "Whether to print."},
    "limits": {"type": "object", "description": "Its limits."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": "run_code", "description": "Runs code.", "parameters": PARAMETERS}}]
FIRST = {"code": 'if a < b:\n    print("é", {1: [2]})', "name": "007", "tries": 3, "quiet": False}
SECOND = {"limits": {"seconds": 1.5, "paths": ["a", "b"]}}

# trl has no template of these formats.
WRITTEN_HERE = {
    "mistral_3_2": "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}</s>"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}",
    "kimi": "{% for m in messages %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}",
    "nemotron_h": "{% for m in messages %}<SPECIAL_11>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}<TOOLCALL>"
    "{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>{% endif %}<SPECIAL_12>{% endfor %}"
    "{% if add_generation_prompt %}<SPECIAL_11>assistant\n{% endif %}",
}
FORMATS = {
    r"qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_instruct.*|_thinking.*)?|smollm3.*": "Hermes",
    r"qwen3_(5|6|8|coder).*|nemotron_3.*|lfm3.*|minicpmv4_7": "Qwen3-Coder",
    r"glm.*|laguna.*": "GLM",
    r"llama3_[12]": "Llama 3",
    r"gptoss": "Harmony",
    r"deepseekv3(_v[24])?": "DeepSeek-V3",
    r"deepseekv3_v[56]": "DeepSeek-V3.1",
    r"kimi": "Kimi K2",
    r"gemma4.*|diffusion_gemma": "Gemma 4",
    r"mistral_(3_2|large|medium).*": "Mistral 3",
    r"mistral_(7b_v0_3|nemo)": "Mistral 7B",
    r"nemotron_h": "Nemotron-H",
}
NAMES = [*WRITTEN_HERE, *sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "_training" not in path.stem)]


class Model:
    """A chat template on a small tokenizer, with its parser."""

    def __init__(self, name, tokenizer=None, more_tokens=(), response_template=None):
        self.tokenizer = tokenizer or byte_tokenizer(WRITTEN_HERE.get(name) or template(name))
        self.tokenizer.add_tokens(list(more_tokens))
        self.tokenizer.response_template = response_template
        self.template = ChatTemplate(self.tokenizer)
        self.parser = ReplyParser(self.template, self.template.stop_ids)
        self.call_id = "functions.run_code:{}" if name == "kimi" else "call0000{}"

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, **options):
        return self.template.render([user("Query")], {"tools": TOOLS, "add_generation_prompt": True, **options})

    def turn(self, *arguments, content="", reasoning="Idea"):
        """The ids of a prompt, and of the turn that the template writes after it, through its end token."""
        calls = [
            {"id": self.call_id.format(n), "type": "function", "function": {"name": "run_code", "arguments": one}}
            for n, one in enumerate(arguments)
        ]
        message = assistant(content, reasoning_content=reasoning, **({"tool_calls": calls} if calls else {}))
        options = {"tools": TOOLS, "enable_thinking": True, "thinking": True}
        prompt, whole = self.prompt(**options), self.template.render([user("Query"), message], options)
        prompt = self.prompt() if whole.startswith(self.prompt()) and not whole.startswith(prompt) else prompt
        if not whole.startswith(prompt):  # The prompt has reasoning tags that the template leaves out of this turn.
            prompt = re.sub(r"(</?think>|<\|channel>thought|<channel\|>)(\s|</think>|<channel\|>)*\Z", "", prompt)
        assert whole.startswith(prompt)
        end = (calls and self.template.turn_end.call) or self.template.turn_end.reply
        return self.encode(prompt), self.encode(whole[len(prompt) :].partition(end)[0] + end)

    def parse(self, text, tools=TOOLS, **options):
        return self.parser.parse(self.encode(self.prompt(**options)), self.encode(text), tools)


model = functools.cache(Model)


def test_every_template_gets_its_own_format_and_gives_its_calls_back():
    read = 0
    for name in NAMES:
        wanted = next((found for pattern, found in FORMATS.items() if re.fullmatch(pattern, name)), None)
        assert model(name).parser.call_format == wanted, name
        if wanted is None:
            with pytest.raises(InputError, match="tools: the chat template writes no tool calls.*response_template"):
                model(name).parser.require_tools("tools")
        if wanted is None or name.startswith("smollm3"):
            continue
        arguments = [FIRST | SECOND] if wanted in ("Llama 3", "Harmony") else [FIRST, SECOND, {}]
        context, sampled = model(name).turn(*arguments)
        reply = model(name).parser.parse(context, sampled, TOOLS)
        # As JSON, so that False is not 0.
        assert [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in reply.tool_calls] == [
            ("run_code", json.dumps(one, sort_keys=True)) for one in arguments
        ], name
        assert reply.reasoning == ("Idea" if "Idea" in model(name).tokenizer.decode(sampled) else ""), name
        assert (reply.content, reply.malformed_calls) == ("", 0), name
        assert reply == model(name).parser.parse(context, sampled[:-1], TOOLS), name

        context, sampled = model(name).turn(content='{"name": "Answer"}')
        reply = model(name).parser.parse(context, sampled, TOOLS)
        assert (reply.content.strip(), reply.tool_calls, reply.malformed_calls) == ('{"name": "Answer"}', (), 0), name
        read += 1
    assert read >= 60


REFERENCES = {
    "qwen3": "Qwen3Renderer",
    "qwen3_vl": "Qwen3VLRenderer",
    "qwen3_5_think": "Qwen35Renderer",
    "nemotron_3_nano": "Nemotron3Renderer",
    "glm4moe": "GLM45Renderer",
    "glm5": "GLM5Renderer",
    "llama3_2": "Llama3Renderer",
    "deepseekv3_v2": "DeepSeekV3Renderer",
    "kimi": "KimiK2Renderer",
    "gemma4": "Gemma4Renderer",
}


def with_reference(name):
    """Our model, and `renderers`' parser for it. The tokenizer gains the tokens that the latter looks up."""
    if name == "gptoss":  # Its renderer downloads a vocabulary, so its parser is called directly.
        ours = Model(name, more_tokens=["<|constrain|>"])
        names = ("return", "call", "start", "end", "channel", "message", "constrain")
        ids = {f"{one}_id": ours.tokenizer.convert_tokens_to_ids(f"<|{one}|>") for one in names}
        header = ours.encode("<|start|>assistant")
        return ours, lambda sampled, **_: renderers.parsing.parse_gpt_oss(ours.tokenizer, header + sampled, **ids)
    renderer = getattr(renderers, REFERENCES[name])
    looked_up = re.findall(r"_(?:token|required)_id\(\s*[\"'](.+?)[\"'][,)\s]", inspect.getsource(renderer.__init__))
    ours = Model(name, more_tokens=[*looked_up, "<｜begin▁of▁sentence｜>"])
    return ours, renderer(ours.tokenizer).parse_response


@pytest.mark.parametrize("name", [*REFERENCES, "gptoss"])
def test_whole_turns_and_turns_cut_anywhere_are_read_as_renderers_reads_them(name):
    ours, reference = with_reference(name)
    is_single = name in ("llama3_2", "gptoss")
    first = {name: value for name, value in FIRST.items() if name != "quiet"}  # It takes Qwen's `False` for bad JSON.
    turns = [ours.turn(first), ours.turn(content="Answer")]
    turns += [] if is_single else [ours.turn(first, SECOND, content="Wait.")]
    for context, sampled in turns:
        for length in [len(sampled), *random.Random(0).sample(range(len(sampled)), min(len(sampled), 40))]:
            reply = ours.parser.parse(context, sampled[:length], TOOLS)
            theirs = reference(sampled[:length], tools=TOOLS, prompt_ids=context)
            wanted = [(call.name, call.arguments) for call in theirs.tool_calls if call.status == "ok"]
            case = ours.tokenizer.decode(sampled[:length])
            if name == "gptoss" and length == len(sampled) - 1:
                continue  # The arguments are whole, and only the end token is missing. We take that for a call.
            assert [(call.name, call.arguments) for call in reply.tool_calls] == wanted, case
            if length == len(sampled):
                assert (reply.content.strip(), reply.reasoning) == (
                    theirs.content.strip(),
                    (theirs.reasoning_content or "").strip(),
                )


GOOD = '<tool_call>\n{"name": "run_code", "arguments": {"tries": "3"}}\n</tool_call>'
GOOD_XML = "<tool_call>\n<function=run_code>\n<parameter=name>\n3\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen3", "<tool_call>7</tool_call>"),
        ("qwen3", "<tool_call></tool_call>"),
        ("qwen3", f"<tool_call>{'[' * 20000}</tool_call>"),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {}}'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n1\n</function>\n</tool_call>"),
        ("qwen3_coder",
         "<tool_call>\n<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n"),
        ("qwen3_coder", '<tool_call>{"name": "f", "arguments": {}}</tool_call>'),
    ],
    ids=lambda value: value[:50],
)  # fmt: skip
def test_a_malformed_call_stays_text_and_spoils_no_other(name, bad):
    good, arguments = (GOOD, {"tries": "3"}) if name == "qwen3" else (GOOD_XML, {"name": "3"})
    reply = model(name).parse(f"Wait.{good}{bad}<|im_end|>")
    assert reply == ParsedReply(f"Wait.{bad}".strip(), "", (ToolCall("run_code", arguments),), 1)


def test_no_shuffled_turn_raises():
    generator = random.Random(0)
    for name in ("qwen3", "qwen3_coder", "glm5", "llama3_1", "gptoss", "deepseekv3", "kimi", "gemma4", "mistral_nemo"):
        context, sampled = model(name).turn(FIRST | SECOND)
        for _ in range(60):
            cuts = [generator.randrange(len(sampled)) for _ in range(3)]
            ids = sampled[: cuts[0]] + sampled[cuts[1] : cuts[1] + 3] + sampled[cuts[2] :]
            reply = model(name).parser.parse(context, ids, TOOLS)
            json.dumps([reply.content, reply.reasoning, *map(vars, reply.tool_calls)], ensure_ascii=False).encode()
            assert "\ufdd0" not in reply.content + reply.reasoning


def test_a_call_counts_only_with_tools_outside_reasoning_and_in_its_own_tokens():
    qwen = model("qwen3")
    assert qwen.parse(f" {GOOD}", tools=None) == ParsedReply(f" {GOOD}")
    assert qwen.parse(f"<think>{GOOD}</think>No") == ParsedReply("No", GOOD)
    spelt = [token for character in f"<think>a</think>{GOOD}" for token in qwen.encode(character)]
    assert qwen.parser.parse([], spelt, TOOLS) == ParsedReply(f"<think>a</think>{GOOD}")
    inner = [
        token for character in '{"name": "f", "arguments": {"a": "</tool_call>"}}' for token in qwen.encode(character)
    ]
    reply = qwen.parser.parse([], qwen.encode("<tool_call>") + inner + qwen.encode("</tool_call>"), TOOLS)
    assert reply.tool_calls == (ToolCall("f", {"a": "</tool_call>"}),)


def test_the_prompt_decides_whether_a_turn_starts_in_its_reasoning():
    qwen = model("qwen3_5_think")
    assert qwen.parse("Idea") == ParsedReply("", "Idea")
    assert qwen.parse("Idea", enable_thinking=False) == ParsedReply("Idea")
    begun = qwen.encode(qwen.prompt() + "Let me see")
    assert qwen.parser.parse(begun, qwen.encode("now</think>Yes")) == ParsedReply("Yes", "now")
    asked = model("qwen3").template.render([user("<think>")], {"add_generation_prompt": True})
    assert model("qwen3").parser.parse(model("qwen3").encode(asked), model("qwen3").encode("Yes")) == ParsedReply("Yes")
    assert model("qwen2_5").parse("<think>Idea</think>Yes") == ParsedReply("<think>Idea</think>Yes")


def test_what_models_write_unlike_their_templates_is_read():
    call = (ToolCall("run_code", {"tries": 3}),)
    harmony = (
        "<|channel|>analysis<|message|>Idea<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.run_code <|constrain|>json<|message|>{"tries":3}<|call|>'
    )
    assert model("gptoss").parse(harmony) == ParsedReply("Wait.", "Idea", call)
    llama = '<|python_tag|>{"type": "function", "name": "run_code", "parameters": {"tries": 3}}<|eot_id|>'
    assert model("llama3_1").parse(llama).tool_calls == call
    mistral = model("mistral_medium_3_5").parse('[TOOL_CALLS]run_code[CALL_ID]abcdefghi[ARGS]{"tries": 3}</s>')
    assert mistral.tool_calls == (ToolCall("run_code", {"tries": 3}, "abcdefghi"),)
    for written, kept in (("abcdefghi", "abcdefghi"), ("short", None)):  # The template would refuse the second.
        text = f'[TOOL_CALLS][{{"name": "f", "arguments": {{}}, "id": "{written}"}}]</s>'
        assert model("mistral_nemo").parse(text).tool_calls == (ToolCall("f", {}, kept),)
    assert model("kimi").parser.parse(*model("kimi").turn({}), TOOLS).tool_calls[0].id == "functions.run_code:0"


def test_bare_arguments_get_their_types_through_references_and_keep_their_spaces():
    properties = {
        "point": {"$ref": "#/$defs/Point"},
        "level": {"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "any": {},
        "code": {"type": "string"},
    }
    schema = {"properties": properties, "$defs": {"Point": {"type": "object"}, "Level": {"enum": ["1", "2"]}}}
    written = {"point": '{"x": 1}', "level": "1", "count": "None", "any": "[2]", "code": "    pass\n"}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in written.items())
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    (call,) = (
        model("qwen3_coder").parse(f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>", tools).tool_calls
    )
    assert call.arguments == {"point": {"x": 1}, "level": "1", "count": None, "any": [2], "code": "    pass\n"}


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("qwen3", "qwen3"),
        ("qwen3_5_think", "qwen3_5"),
        ("gptoss", "gptoss"),
        ("gemma4", "gemma4"),
        ("lfm2_2_5", "lfm2_2_5"),
    ],
)
def test_a_tokenizers_own_response_template_is_preferred(name, own):
    chat = Model(name, response_template=getattr(trl_templates, f"{own}_template"))
    assert chat.parser.call_format == "response_template"
    context, sampled = chat.turn({"name": "abcdefgh", "tries": 3})
    reply = chat.parser.parse(context, sampled, TOOLS)
    assert reply == ParsedReply("", "Idea", (ToolCall("run_code", {"name": "abcdefgh", "tries": 3}),))
    cut = chat.parser.parse(context, sampled[: sampled.index(chat.encode("3")[0]) + 1], TOOLS)
    assert (cut.tool_calls, cut.malformed_calls) == ((), 1)
    assert chat.parser.parse(*chat.turn(content="Answer")).content == "Answer"


@pytest.mark.parametrize("own", [None, trl_templates.gemma4_template], ids=["ours", "own"])
def test_gemmas_bare_argument_names_need_not_be_words(own):
    chat = Model("gemma4", response_template=own)
    arguments = {"-i": True, "headers": {"max-age": 3, "$ref": "a.b"}, "name": 'x {a-b: 1, "c-d: 2}'}
    assert chat.parser.parse(*chat.turn(arguments), TOOLS).tool_calls == (ToolCall("run_code", arguments),)


def test_a_response_template_that_does_not_fit_the_chat_template_is_passed_over():
    assert Model("qwen3_coder", response_template=trl_templates.qwen3_template).parser.call_format == "Qwen3-Coder"
    with pytest.warns(SetupWarning, match="response_template can't be read"):
        assert Model("qwen3", response_template={"version": 99}).parser.call_format == "Hermes"
