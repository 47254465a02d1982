"""Rewards in worker processes: their order and overlap, their time limit, their crashes, and whole groups."""

import asyncio
import json
import os
import socket
import sys

import psutil
import pytest
import torch
from support import user_rewards
from support.commands import write
from support.ranks import context

from megatron_rl import InputError
from megatron_rl.config.load import load_config
from megatron_rl.data.formats import Prompt
from megatron_rl.rewards.calls import REWARDS
from megatron_rl.rewards.inputs import RewardInput
from megatron_rl.rewards.pool import _ReplyReader
from megatron_rl.rewards.registry import as_rewards
from megatron_rl.rewards.scorer import RewardScorer
from megatron_rl.text.conversation import Conversation

OVERDUE = "no result within rl.reward_timeout_seconds"


def responses_of(texts):
    return [RewardInput(Prompt(Conversation("Q"), [1], {}, None, "row 1"), text, [2]) for text in texts]


def scorer_of(name, seconds=60, options=None, **keywords):
    return RewardScorer(as_rewards({f"{user_rewards.__name__}:{name}": options}), seconds, **keywords)


def scored(scorer, texts, **keywords):
    responses = responses_of(texts)
    scorer.score(responses, 0, **keywords)
    return responses


def values(responses):
    return [response.failure or next(iter(response.rewards.values()), None) for response in responses]


def test_async_rewards_overlap_up_to_the_limit():
    responses = scored(scorer_of("overlaps", concurrency=8), map(str, range(16)))
    assert values(responses) == list(range(16))
    assert max(response.metrics["overlaps/at_once"] for response in responses) == 8


def test_blocking_rewards_overlap_in_workers(tmp_path):
    scorer = scorer_of("meets_three_others", options={"folder": str(tmp_path)}, workers=4)
    assert len({int(pid) for pid in values(scored(scorer, "abcd"))} - {os.getpid()}) == 4


def test_a_reward_is_called_in_order_and_keeps_its_state_until_its_process_ends():
    scorer = scorer_of("counts")
    assert values(scored(scorer, "a" * 100)) == list(range(1, 101))
    _, before, _, *after = values(scored(scorer, ["interrupt", "a", "os._exit", "a", "a"]))
    assert (before, after) == (101, [1, 2])


def test_replies_that_a_worker_sent_before_it_died_are_read():
    async def read_after_a_failed_write():
        ours, theirs = socket.socketpair()
        theirs.sendall(b"first\nsecond\n")
        reader = _ReplyReader(ours)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: protocol, sock=ours)
        theirs.close()
        transport.write(b"one more call")
        return await reader.read()

    assert asyncio.run(read_after_a_failed_write()) == b"first\nsecond\n"


@pytest.mark.parametrize(
    ("reward", "how"),
    [("blocking", how) for how in ("loop in C", "backtrack")]
    + [pytest.param("blocking", "block signals", marks=pytest.mark.slow)]
    + [("awaiting", how) for how in ("await", "swallow", "loop in C")]
    + [pytest.param("awaiting", how, marks=pytest.mark.slow) for how in ("sleep", "thread")],
)
def test_the_time_limit_holds_and_fails_no_other_call(reward, how):
    first, bad, *others = values(scored(scorer_of(reward, seconds=1), ["good", how, "good", "good"]))
    assert OVERDUE in bad
    assert [first, *others] == [1, 1, 1]


@pytest.mark.parametrize(("reward", "workers"), [("blocking", 0), ("blocking", 2), ("awaiting", 0)])
def test_a_reward_that_exits_or_crashes_is_a_failure_like_any_other(reward, workers):
    causes = {
        "os._exit": "its process exited with 0",
        "sys.exit": "SystemExit",
        "segfault": "Segmentation fault",
        "interrupt": "KeyboardInterrupt",
        "cancel": "CancelledError",
        "exit beside a fork": "its process exited with 3",
    }
    found = values(scored(scorer_of(reward, workers=workers), [text for how in causes for text in (how, "good")]))
    assert found[1::2] == [1] * len(causes)
    for failure, (how, cause) in zip(found[::2], causes.items(), strict=True):
        assert failure.startswith(f"row 1: the reward '{reward}' failed on the completion '{how}'")
        assert cause in failure


def test_a_run_that_stops_at_a_failure_does_not_wait_for_the_other_calls():
    bad, *others = values(scored(scorer_of("blocking", seconds=1000), ["interrupt", *["sleep"] * 99], stop_early=True))
    assert "KeyboardInterrupt" in bad
    assert others == [None] * 99


def test_a_failed_batch_is_called_again_for_each_whole_group(capfd):
    responses = scored(scorer_of("ranks"), ["flaky", *"abc", "bad", *"abc", *"abcd"], group_size=4)
    assert json.loads(responses[-1].feedback[0]) == [12, 4, 4, 4]
    assert values(responses[:4]) == values(responses[8:]) == [0, 1, 2, 3]
    assert all("ConnectionError: the judge is away" in response.failure for response in responses[4:8])
    assert "failed on 3 groups at once, with 'ConnectionError" in capfd.readouterr().err


def test_a_lone_group_that_fails_is_never_split():
    assert all("ConnectionError" in one.failure for one in scored(scorer_of("ranks"), ["flaky", *"abc"], group_size=4))


def test_a_failed_episode_leaves_no_hole_in_its_group():
    responses = responses_of(["a", "", *"cd", *"abcd", *[""] * 4])
    for response in responses:
        response.failure = None if response.text else "its episode failed"
    scorer_of("ranks").score(responses, 0, group_size=4)
    assert values(responses) == [0, "its episode failed", 2, 3, 0, 1, 2, 3, *["its episode failed"] * 4]
    assert (responses[0].feedback, responses[1].rewards) == (["[8]"], {})


def test_what_a_batch_reward_returns_is_checked():
    scorer = scorer_of("evaluates")
    good, bad = scored(scorer, ["2", "nan"], group_size=2)
    assert (good.rewards, good.metrics, good.failure) == ({"evaluates": 0.5}, {"evaluates/size": 2}, None)
    assert "it returned nan, not a finite number" in bad.failure
    assert "2 rewards for 1 completions" in scored(scorer, ["[1, 2]"])[0].failure
    assert "it returned 1, not a list" in scored(scorer, ["1"])[0].failure
    assert "not a list" in scored(scorer_of("by_index"), "ab", group_size=2)[0].failure


def test_a_schedulers_signal_to_every_process_fails_no_reward():
    assert values(scored(scorer_of("is_signalled"), ["SIGTERM", "SIGUSR1", "SIGINT"])) == [1, 1, 1]


def rank_with_a_hanging_reward(folder):
    scorer = scorer_of("hangs_with_a_child", seconds=1000, options={"folder": str(folder)})
    scorer_of("blocking").score(responses_of("a"), 0)  # By now the first scorer's worker has been started too.
    writer = os.fork()  # as a checkpoint's writer is, which may outlive its rank
    if writer == 0:
        user_rewards.misbehave("sleep")
    (folder / "writer").write_text(str(writer))
    scored(scorer, "a")


def test_nothing_that_a_reward_started_outlives_a_killed_rank(tmp_path):
    rank = context.Process(target=rank_with_a_hanging_reward, args=(tmp_path,))
    rank.start()
    while not (tmp_path / "pids").exists():
        rank.join(0.02)
        assert rank.is_alive()
    worker, child = map(psutil.Process, json.loads((tmp_path / "pids").read_text()))
    started = {worker, child, *worker.children()}
    rank.kill()
    try:
        for _ in range(300):
            if not (left := [one for one in psutil.wait_procs(started, 0.1)[1] if one.status() != "zombie"]):
                break
        assert not left
    finally:
        psutil.Process(int((tmp_path / "writer").read_text())).kill()


def test_a_worker_flushes_its_files_at_the_end(tmp_path):
    scored(scorer_of("writes_without_flushing", options={"path": str(tmp_path / "log")}), ["kept"])
    assert (tmp_path / "log").read_text() == "kept"


def test_a_worker_needs_no_torch_and_sees_its_ranks_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "current_device", lambda: 1)
        scorer = scorer_of("describes_its_process")
    assert json.loads(scored(scorer, "a")[0].feedback[0]) == {"torch": False, "gpus": "6"}


def test_a_registered_reward_is_found_again_through_the_configs_imports(tmp_path, monkeypatch):
    code = """
        import functools
        from megatron_rl import register_reward

        register_reward("doubled")(functools.partial(lambda completion, factor: factor * len(completion), factor=2))
    """
    write(tmp_path, "mine.py", code)
    monkeypatch.setattr(REWARDS, "_entries", dict(REWARDS))
    monkeypatch.setattr(sys, "path", list(sys.path))
    rl = load_config("tiny", [f"rl.imports={tmp_path}/mine.py", "rl.rewards=doubled"]).config.rl
    assert values(scored(RewardScorer(rl.reward_functions, 60), ["abc"])) == [6]
    (tmp_path / "mine.py").unlink()
    with pytest.raises(InputError, match=r"cannot import .*mine\.py"):
        scored(RewardScorer(rl.reward_functions, 60), "abc")
