"""Rewards side by side, and their time limit."""

import asyncio
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_rl.data.conversations import Conversation
from megatron_rl.data.formats import Prompt
from megatron_rl.rollout.judge import Judge
from megatron_rl.rollout.responses import Response
from megatron_rl.rollout.rewards import REWARDS, as_rewards

THREADS = pytest.mark.parametrize("aside", [False, True], ids=["main", "aside"])


@pytest.fixture
def judged(monkeypatch):
    def judge(function, texts, *, aside=False, seconds=20, **options):
        monkeypatch.setitem(REWARDS._entries, "mine", function)
        responses = [Response(Prompt(Conversation("Q"), [1], {}, None, "row 1"), text, [2]) for text in texts]
        score = Judge(as_rewards("mine"), seconds, **options).score
        if aside:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(score, responses, 0).result()
        else:
            score(responses, 0)
        return [response.failure or response.rewards["mine"] for response in responses]

    return judge


@THREADS
def test_async_rewards_overlap_up_to_the_limit(judged, aside):
    barrier, running, most = asyncio.Barrier(8), set(), []

    async def reward(completion):
        running.add(completion)
        most.append(len(running))
        await barrier.wait()
        running.remove(completion)
        return int(completion)

    assert judged(reward, map(str, range(16)), aside=aside, concurrency=8) == list(range(16))
    assert max(most) == 8


@THREADS
def test_blocking_rewards_overlap_in_workers(judged, aside):
    barrier = threading.Barrier(4, timeout=20)
    assert sorted(judged(lambda completion: barrier.wait(), "abcd", aside=aside, workers=4)) == [0, 1, 2, 3]


@THREADS
def test_a_reward_that_keeps_state_is_called_in_order(judged, aside):
    seen = []

    def reward(completion):
        before = len(seen)
        time.sleep(0.002)
        seen.append(asyncio.run(asyncio.sleep(0, completion)))
        return before

    assert judged(reward, "abcde", aside=aside) == [0, 1, 2, 3, 4]
    assert seen == list("abcde")


def sleeps(completion):
    time.sleep(1000 * (completion == "bad"))
    return 1


def spins(completion):
    while completion == "bad":
        pass
    return 1


async def awaits(completion):
    await asyncio.sleep(1000 * (completion == "bad"))
    return 1


def has_its_own_alarm(completion):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(500)
    signal.alarm(0)
    return sleeps(completion)


def backtracks(completion):
    return 1 if completion != "bad" else re.match(r"(a+)+$", "a" * 60 + "b")


@pytest.mark.parametrize(
    ("reward", "aside"),
    [(reward, aside) for reward in (sleeps, spins, awaits) for aside in (False, True)]
    + [(has_its_own_alarm, False), (backtracks, False)],
)
def test_the_time_limit_holds(judged, reward, aside):
    bad, good = judged(reward, ["bad", "good"], aside=aside, seconds=0.2)
    assert "no result within rl.reward_timeout_seconds" in bad
    assert good == 1


@THREADS
def test_a_cancelled_reward_is_a_failure_like_any_other(judged, aside):
    async def reward(completion):
        if completion == "bad":
            raise asyncio.CancelledError
        return 1

    bad, good = judged(reward, ["bad", "good"], aside=aside)
    assert "CancelledError" in bad
    assert good == 1


def test_a_reward_with_signals_is_told_that_it_needs_the_main_thread(judged):
    assert "rl.max_staleness and rl.reward_workers must be 0" in judged(has_its_own_alarm, ["good"], aside=True)[0]
