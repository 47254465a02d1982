"""Tools, parsed replies and rewards for turns on a `Chat`, and how its requests reach the sampler."""

import asyncio
import time

import pytest
from support.chats import SCHEMA, assistant, user
from support.scripted import Scripted
from support.wire import CALL, THOUGHT

from megatron_rl import InputError
from megatron_rl.base.errors import SetupWarning
from megatron_rl.rollout import blocking
from megatron_rl.text.encoder import Encoder


def forecast(city: str):
    """Tells the weather.

    Args:
        city: Where.
    """


@pytest.mark.parametrize("tool", [SCHEMA, SCHEMA["function"], forecast], ids=["schema", "bare schema", "function"])
@pytest.mark.parametrize("on_new", [False, True], ids=["reply", "new"])
def test_tools_reach_the_prompt_and_their_calls_are_parsed(tool, on_new):
    async def episode(chat):
        chat = chat.new("Q", tools=[tool]) if on_new else chat
        reply = await chat.reply(tools=None if on_new else [tool])
        assert (reply.reasoning, reply.content, reply.text) == ("Hm.", "So.", f"{THOUGHT}So.\n{CALL}")
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("forecast", {"city": "Rome", "days": 2})]
        chat.add_tool("21 C")
        second = await chat.reply()
        assert chat.replies == [reply, second]
        return chat

    model = Scripted(f"{THOUGHT}So.\n{CALL}", "Warm.")
    (sample,) = model.samples(episode)
    wanted = model.encoder.template.render([user("Q")], {"tools": [SCHEMA], "add_generation_prompt": True})
    assert model.decode(model.requests[0].tokens) == wanted
    assert sample["transcript"]["completion"][1] == {"role": "tool", "content": "21 C", "name": "forecast"}


def test_other_tools_start_another_sample():
    async def episode(chat):
        await chat.reply(tools=[SCHEMA])
        chat.add_tool("21 C")
        await chat.reply(tools=[])

    model = Scripted(f"{THOUGHT}{CALL}", "Warm.")
    assert model.trained(episode) == [[f"{THOUGHT}{CALL}"], ["Warm."]]
    call = {"function": {"name": "forecast", "arguments": {"city": "Rome", "days": 2}}}
    said = [user("Q"), assistant("", reasoning_content="Hm.", tool_calls=[call]), {"role": "tool", "content": "21 C"}]
    assert model.decode(model.requests[1].tokens) == model.encoder.template.render(said, {"add_generation_prompt": 1})


def test_replies_are_numbered_over_all_chats_and_malformed_calls_are_counted():
    async def episode(chat):
        assert not (await chat.reply(tools=[SCHEMA], max_new_tokens=9)).tool_calls
        assert (await chat.reply()).tool_calls
        second = chat.new("Again.")
        (await second.reply()).reward = 2
        chat.add_tool("21 C")
        await chat.reply()
        return [second, chat]

    model = Scripted(CALL, CALL.removeprefix("<tool_call>")[8:], "<tool_call>{oh}</tool_call>", "Warm.")
    (found,) = model.run(episode)
    assert (found.turn_rewards, found.malformed_calls) == ([None, None, 2, None], 1)
    numbers = [set(sample.per_token("token_turns")[sample.live].tolist()) for sample in found.samples]
    assert numbers == [{2}, {0, 1, 3}]


@pytest.mark.parametrize(
    ("name", "tools", "problem"),
    [
        ("phi3", [SCHEMA], "the chat template writes no tool calls"),
        ("qwen3", SCHEMA, "Give a list of JSON schemas or of functions"),
        ("qwen3", [lambda city: 0], "a docstring with Args"),
    ],
)
def test_tools_that_cannot_work_are_refused(name, tools, problem):
    with pytest.raises(InputError, match=f"row 1: chat.reply: .*{problem}"):
        Scripted(name=name).run(lambda chat: chat.reply(tools=tools))


def test_requests_that_start_together_reach_the_sampler_together():
    waiting = []

    class Batching(Scripted):
        async def generate(self, requests):
            completions = await super().generate(requests)
            await asyncio.sleep(0)
            waiting.append(len(self.requests))
            return completions

    async def episode(chat):
        for _ in range(2):
            time.sleep(0.002)  # The sampler's thread runs meanwhile.
            await chat.reply()

    Batching(lambda request: "A").run(episode, 8)
    assert waiting == [8] * 8 + [16] * 8


def test_chats_side_by_side_draw_the_same_tokens_whichever_is_faster():
    def run(slow):
        async def talk(chat, question):
            chat = chat.new(question)
            await chat.reply()
            await asyncio.sleep(0.05 * (question == slow))
            chat.add_user("More.")
            await chat.reply()
            return chat.as_sample()

        async def episode(chat):
            return await asyncio.gather(talk(chat, "a"), talk(chat, "b"), talk(chat, "b"))

        return [sample["tokens"].tolist() for sample in Scripted(lambda request: str(request.seed)).samples(episode)]

    samples = run("a")
    assert samples == run("b") and samples[1] != samples[2]


def test_no_reward_is_lost_with_a_chat_that_is_not_returned_or_a_turn_without_room():
    async def episode(chat):
        second = chat.new("Again.")
        await second.reply()
        second.add_user("x" * 2**17)
        (await second.reply()).reward, chat.reward = -1, 2
        return second

    model = Scripted("A")
    model.encoder = Encoder(model.encoder.tokenizer, limit=100)
    (found,) = model.run(episode, seq_length=100)
    assert (found.turn_rewards, found.samples[0]["reward"], found.samples[0]["truncated"]) == ([None, -1], 2, True)


def test_an_episode_that_blocks_is_named_and_alone_runs_past_the_time_limit(monkeypatch):
    monkeypatch.setattr(blocking, "WARNING_SECONDS", 0.3)

    async def episode(chat):
        await chat.reply()
        if chat.prompt.columns["row"] == 1:
            time.sleep(1.5)
        await asyncio.sleep(0.01)

    with pytest.warns(SetupWarning, match=r"test_chat_tools.py, line \d+ blocks"):
        before, blocks, after = Scripted(lambda request: "A").run(episode, 3, timeout_seconds=1)
    assert (before.failure, after.failure) == (None, None) and "ran past" in blocks.failure
