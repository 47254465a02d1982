"""Rewards as users write them. Worker processes import this file, so its imports are light."""

import asyncio
import contextlib
import ctypes
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from megatron_rl.rewards.calls import register_reward

seen = []
running = set()
eight = asyncio.Barrier(8)


def misbehave(how):
    if how == "sleep":
        time.sleep(1000)
    elif how == "loop in C":
        sum(range(10**13))
    elif how == "backtrack":
        re.match(r"(a+)+$", "a" * 60 + "b")
    elif how == "block signals":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(1000)
    elif how == "os._exit":
        os._exit(0)
    elif how == "sys.exit":
        sys.exit(0)
    elif how == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif how == "interrupt":
        raise KeyboardInterrupt
    elif how == "cancel":
        raise asyncio.CancelledError
    elif how == "exit beside a fork":
        if os.fork() == 0:
            time.sleep(1000)
        os._exit(3)


def blocking(completion):
    signal.signal(signal.SIGALRM, lambda *_: None)  # Only a main thread may.
    misbehave(completion)
    return 1


async def awaiting(completion):
    await asyncio.sleep(0.01)
    if completion == "await":
        await asyncio.sleep(1000)
    while completion == "swallow":
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1000)
    if completion == "thread":
        await asyncio.to_thread(misbehave, "backtrack")
    misbehave(completion)
    await asyncio.sleep(0.02)
    return 1


async def overlaps(completion):
    running.add(completion)
    at_once = len(running)
    await eight.wait()
    running.remove(completion)
    return {"reward": int(completion), "at_once": at_once}


def meets_three_others(completion, folder):
    Path(folder, completion).touch()
    while len(os.listdir(folder)) < 4:
        time.sleep(0.01)
    return os.getpid()


def counts(completion):
    misbehave(completion)
    seen.append(asyncio.run(asyncio.sleep(0, completion)))
    return len(seen)


def ranks(completions, **_):
    """Rank each four. The first call with a "flaky" completion fails, and so does every call with a "bad" one."""
    seen.append(len(completions))
    if "bad" in completions or ("flaky" in completions and len(seen) == 1):
        raise ConnectionError("the judge is away")
    return [{"reward": place % 4, "feedback": json.dumps(seen)} for place in range(len(completions))]


def evaluates(completions, log_metric):
    log_metric("size", len(completions))
    return json.loads(completions[0]) if len(completions) == 1 else [1 / float(text) for text in completions]


def by_index(completions):
    return dict(enumerate(completions))


def hangs_with_a_child(completion, folder):
    child = subprocess.Popen(["sleep", "1000"])
    Path(folder, "pids.tmp").write_text(json.dumps([os.getpid(), child.pid]))
    Path(folder, "pids.tmp").rename(Path(folder, "pids"))
    misbehave("loop in C")


def is_signalled(completion):
    os.killpg(0, signal.Signals[completion])
    return 1


def writes_without_flushing(completion, path):
    seen.append(open(path, "w"))  # noqa: SIM115
    return seen[-1].write(completion)


def describes_its_process(completion):
    found = {"torch": "torch" in sys.modules, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
    return {"reward": 0, "feedback": json.dumps(found)}


@register_reward("as_in_trl")
def as_in_trl(prompts, completions, completion_ids, level, trainer_state, **kwargs):
    assert len(prompts) == len(completion_ids) == len(kwargs["answer"])
    return [
        len(c[0]["content"]) * n + trainer_state.global_step if c[0]["content"] else None
        for c, n in zip(completions, level, strict=True)
    ]


@register_reward("wrong_key")
def wrong_key(completions):
    return [{"value": 1} for _ in completions]


@register_reward("as_in_verl")
def as_in_verl(data_source, solution_str, ground_truth, extra_info=None):
    right = solution_str == ground_truth and (data_source, extra_info["index"]) == ("gsm8k", 3)
    assert extra_info["rollout_reward_scores"] == {}
    return {"score": 2.0 * right - 1, "reward": 0.25, "turns": extra_info["num_turns"], "pred": solution_str}


@register_reward("reads_all")
def reads_all(completion, messages, truncated):
    return [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"] and truncated
