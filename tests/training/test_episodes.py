"""Concurrent episodes, rollouts that run ahead of training, and what a failure in either costs."""

import json
import os
import signal

import psutil
import pytest
from support import EXAMPLES
from support.commands import ONE_RANK, TWO_STAGES, Command, gain, history, train, wait_until, write
from support.sampling_server import SamplingServer

from megatron_rl import InputError
from megatron_rl.config.load import load_config

SMALL = ["global_batch_size=8", "rl.group_size=4"]
MINE = """
    import asyncio, itertools, pathlib
    from dataclasses import dataclass
    import torch.distributed as dist
    from megatron_rl import Loss
    from rewards import appears

    calls = itertools.count()
    everyone, last_is_done = asyncio.Barrier(64), asyncio.Event()

    async def one_turn(chat):
        await chat.reply()

    async def meets_the_others(chat):
        number = next(calls)
        await chat.reply(max_new_tokens=1)
        await everyone.wait()
        if number == 0:  # The others must not wait for its second turn.
            await last_is_done.wait()
        chat.add_tool("3")
        await chat.reply(max_new_tokens=1)
        if number == 63:
            last_is_done.set()

    async def uneven(chat):
        reply = await chat.reply(max_new_tokens=1)
        for _ in range(reply.tokens[0] % 3):
            await asyncio.sleep(0.02 * dist.get_rank())
            chat.add_user("1")
            await chat.reply(max_new_tokens=1)

    async def first_gives_three(chat):
        number = next(calls) % 4
        chats = [chat, chat.new("2"), chat.new("3")][: 1 if number else 3]
        await asyncio.gather(*(one.reply(max_new_tokens=1) for one in chats))
        chat.reward = 0 if number else 4
        return chats

    async def fails_or_hangs(chat):
        number = next(calls)
        await chat.reply(max_new_tokens=1)
        chat.reward = 1
        if number == 0:
            raise TimeoutError("the sandbox is gone")
        await asyncio.sleep(1000 * (number == 4))

    async def shrugs(chat):
        try:
            await chat.reply()
        except Exception:
            pass

    async def endless(chat):
        while (await chat.reply()).tokens:
            chat.add_tool("1 2 3")

    def rows(contexts, completions):
        return [
            {"tokens": context + one.tokens, "loss_mask": [0] * len(context) + [1] * len(one.tokens)}
            | {"sampling_logprobs": [0] * len(context) + one.logprobs}
            for context, one in zip(contexts, completions)
        ]

    async def awaited(prompts, sample, tokenizer):
        contexts = [prompt.tokens for prompt in prompts]
        return rows(contexts, await sample(contexts))

    def outgrows(prompts, sample, tokenizer):
        contexts = [prompt.tokens * (20 if number == 0 else 1) for number, prompt in enumerate(prompts)]
        return rows(contexts, sample(contexts))

    def times_out(prompts, sample, tokenizer):
        raise TimeoutError("the sandbox is gone")

    @dataclass(frozen=True, kw_only=True)
    class Meets(Loss):
        def per_token(self, tokens):
            pathlib.Path("training").touch()
            assert appears("judging")
            return 0 * tokens.logprobs
"""
# A file of their own, so that the rewards' process need not import torch.
REWARDS = """
    import itertools, multiprocessing, os, pathlib, signal, time
    from concurrent.futures import ProcessPoolExecutor

    calls = itertools.count()

    def appears(name):
        return any(os.path.exists(name) or time.sleep(0.01) for _ in range(6000))

    def second_rollout_meets_training(completion):
        if next(calls) == 8:
            assert appears("training")
            pathlib.Path("judging").touch()
        return len(completion)

    def fails_in_step_3(completions, trainer_state, **_):
        os.utime("prompts.jsonl")
        assert trainer_state.global_step < 2 or os.path.exists("mended")
        return [len(text) for text in completions]

    pools = []

    def pooled(completion):
        pools or pools.append(ProcessPoolExecutor(1))
        value = pools[0].submit(len, completion).result()
        if os.path.exists("die") and os.environ["RANK"] == "1" and next(calls) == 2:
            time.sleep(1.5)
            os.kill(os.getppid(), signal.SIGKILL)
        return value

    def terminates(completion):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        child.terminate()
        child.join(10)
        return child.exitcode
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, "mine.py", MINE)
    write(tmp_path, "rewards.py", REWARDS)
    rows = [{"prompt": f"{a} {b}", "answer": b} for a in range(7) for b in range(7)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


def step(folder, *options, **more):
    return train(folder, *ONE_RANK, *SMALL, "train_iters=1", *options, **more)


def completions(run, number=1):
    return history(run, f"completions/step_{number:07}.jsonl")


def test_one_turn_is_the_same_however_it_is_written(folder):
    (wanted,) = step(folder)
    assert 0 < wanted["rollout/truncated_fraction"] < 1
    for name, option in (("episode", "rl.episode=mine.py:one_turn"), ("async", "rl.rollout=mine.py:awaited")):
        assert step(folder, option, save=name) == [wanted]


def test_episodes_run_together_and_each_at_its_own_pace(folder):
    (line,) = train(folder, *ONE_RANK, "train_iters=1", "rl.episode=mine.py:meets_the_others")
    assert line["n_loss_tokens"] == 2 * 64
    assert line["policy_drift_abs_p_q90"] < 1e-6


@pytest.mark.slow
def test_uneven_episodes_give_the_same_run_under_any_layout_sampler_and_limit(folder):
    options = ["global_batch_size=12", "rl.group_size=4", "train_iters=2", "rl.episode=mine.py:uneven"]
    wanted = train(folder, *ONE_RANK, *options, "rl.max_concurrent_episodes=1", save="one")
    assert 12 < wanted[0]["n_loss_tokens"] < 36
    for name, others in (("four", [*TWO_STAGES, "--nproc", 4]), ("embedded", [*TWO_STAGES, "rl.sampler=embedded"])):
        found = train(folder, *options, *others, save=name)
        assert found == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in wanted]
        assert completions(folder / name, 2) == completions(folder / "one", 2)


def test_an_episode_of_several_samples_counts_once_in_its_group(folder):
    (line,) = step(folder, "rl.episode=mine.py:first_gives_three", "rl.rewards=null", "rl.advantage=centered")
    assert (line["reward/mean"], line["n_loss_tokens"]) == (1, 12)
    assert line["loss"] == pytest.approx(-(3 * 3 - 3 * 1) / 6)
    assert [(row["advantage"], row["length"]) for row in completions(folder / "run")[:2]] == [(3, 3), (-1, 1)]


def test_an_episode_fails_alone_under_its_policy(folder):
    options = ["rl.episode=mine.py:fails_or_hangs", "rl.rewards=null", "rl.episode_timeout_seconds=2"]
    options += [*ONE_RANK, *SMALL, "train_iters=1", "rl.advantage=centered"]
    runs = {
        one: Command(folder, "train", "tiny", *options, f"rl.on_episode_error={one}", f"save={one}")
        for one in ("stop", "zero", "skip")
    }
    output = runs["stop"].wait(2)
    assert "in fails_or_hangs" in output and "TimeoutError: the sandbox is gone" in output
    for policy, loss in (("zero", -0.25), ("skip", 0)):
        assert "2 episodes or rewards failed" in runs[policy].wait()
        (line,) = history(folder / policy)
        assert (line["rollout/failures"], line["n_loss_tokens"], line["loss"]) == (2, 6, pytest.approx(loss))
        assert "ran past rl.episode_timeout_seconds" in completions(folder / policy)[4]["failure"]


def test_a_rollout_functions_error_has_its_own_traceback(folder):
    output = Command(folder, "train", "tiny", *ONE_RANK, "rl.rollout=mine.py:times_out").wait(2)
    assert "in times_out" in output and "rl.on_episode_error" in output
    assert "free space" not in output


@pytest.mark.parametrize("function", ["rl.episode=mine.py:shrugs", "rl.rollout=mine.py:awaited"])
def test_a_failed_sampler_is_no_episodes_fault(folder, models, function):
    with SamplingServer("sglang", models["llama"]) as server:
        server.drop_every = 1
        sampler = f"rl.sampler.sglang={{urls: ['{server.url}'], retries: 0}}"
        assert "Gave up after 0 retries" in step(folder, sampler, function, "rl.on_episode_error=skip", code=2)


def test_what_outgrows_the_sequence_is_truncated(folder):
    step(folder, "rl.rollout=mine.py:outgrows")
    first, second, *_ = completions(folder / "run")
    assert (first["truncated"], first["length"]) == (True, 0) and second["length"]
    assert step(folder, "rl.episode=mine.py:endless", save="endless")[0]["rollout/truncated_fraction"] == 1


def test_rewards_overlap_training(folder):
    options = ["rl.rewards=rewards.py:second_rollout_meets_training", "rl.losses=[ppo, 'mine.py:Meets']"]
    first, second = step(folder, *options, "rl.max_staleness=1", "train_iters=2")
    assert (first["rollout/staleness_max"], second["rollout/staleness_max"]) == (0, 1)
    assert first["rollout_correction/k3_kl"] < 1e-9 < second["rollout_correction/k3_kl"]
    assert second["rollout_correction/rollout_is_eff_sample_size"] < 1


@pytest.mark.slow
def test_tiny_learns_at_staleness_4(folder):
    lines = train(folder, *TWO_STAGES, "rl.max_staleness=4", "train_iters=40")
    assert [line["rollout/staleness_max"] for line in lines] == [0, 1, 2, 3] + [4] * 36
    assert gain(lines) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("function", ["rl.episode=mine.py:uneven", "rl.rollout=mine.py:awaited"])
@pytest.mark.parametrize("served", [False, True], ids=["sharded", "server"])
def test_running_ahead_goes_with_refills_epochs_and_evaluation(folder, function, served):
    options = [*ONE_RANK, *SMALL, function, "rl.max_staleness=2", "rl.refill_tries=1", "rl.epochs_per_rollout=2"]
    options += ["rl.eval_prompts=generated:successors", "eval_interval=3", "train_iters=8", "--nproc", 2]
    step(folder, "lr=0", save="start")
    Command(folder, "export", "start", "model").wait()
    with SamplingServer("sglang", folder / "model") as server:
        lines = train(folder, *options, *([f"rl.sampler.sglang.urls=['{server.url}']"] if served else []))
    assert 1 <= max(line["rollout/staleness_max"] for line in lines) <= 2
    assert max(line["rollout/groups_drawn"] for line in lines) > 2
    assert [line["step"] for line in history(folder / "run", "eval.jsonl")] == [0, 3, 6, 8]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_prompt_is_lost_or_trained_twice(folder, number):
    options = [
        *ONE_RANK,
        *SMALL,
        "rl.prompts=prompts.jsonl",
        "rl.shuffle=false",
        "rl.max_staleness=3",
        "save_interval=3",
    ]
    command = Command(folder, "train", "tiny", *options, "save=run", "train_iters=24")
    wait_until(lambda: len(history(folder / "run")) >= 4, command)
    os.killpg(command.process.pid, number)
    command.wait(0 if number == signal.SIGTERM else -number)
    assert len(history(folder / "run")) < 20
    train(folder, *options, "train_iters=22", f"rl.max_staleness={int(number == signal.SIGKILL)}")
    trained = [row["prompt"] for n in range(1, 23) for row in completions(folder / "run", n)[::4]]
    assert trained == [f"{a} {b}" for a in range(7) for b in range(7)][:44]


@pytest.mark.slow
def test_a_pending_rollout_resumes_under_another_data_parallel_size(folder):
    options = [*ONE_RANK, *SMALL, "rl.prompts_per_rollout=6", "rl.epochs_per_rollout=2", "rl.losses=[ppo, kl]"]
    options += ["rl.episode=mine.py:uneven", "rl.refill_tries=1"]
    wanted = train(folder, *options, "train_iters=7", save="whole")
    train(folder, *options, "train_iters=1", "--nproc", 2)
    assert len(list((folder / "run" / "iter_0000001").glob("pending-*.tensors"))) == 2
    train(folder, *options, "train_iters=4", "--nproc", 3)  # An update has two groups, so one rank has none.
    assert train(folder, *options, "train_iters=7") == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in wanted]


def test_a_failed_reward_saves_the_steps_before_it(folder):
    options = ["rl.prompts=prompts.jsonl", "rl.rewards=rewards.py:fails_in_step_3", "train_iters=4"]
    assert "Step 2 is saved" in step(folder, *options, code=2)
    assert [path.name for path in (folder / "run").glob("iter_*")] == ["iter_0000002"]
    (folder / "mended").touch()
    assert step(folder, *options) == step(folder, *options, save="whole")


@pytest.mark.parametrize("code", [0, pytest.param(137, marks=pytest.mark.slow)])
def test_a_rewards_process_pool_ends_with_the_run(folder, code):
    if code:
        (folder / "die").touch()
    options = [*TWO_STAGES, *SMALL, "train_iters=1", "rl.rewards=rewards.py:pooled"]
    output = Command(folder, "train", "tiny", *options).wait(code, timeout=90)
    assert ("rank 1 was ended by SIGKILL" in output) == bool(code)
    left = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]
    assert all(process.status() == "zombie" for process in psutil.wait_procs(left, 2)[1])


def test_a_rewards_child_dies_of_terminate(folder):
    assert step(folder, "rl.rewards=rewards.py:terminates")[0]["reward/terminates/mean"] == -signal.SIGTERM


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["rl.rollout=mine.py:one_turn"], "Name a function of one chat in rl.episode"),
        (["rl.episode=mine.py:outgrows"], "not an async function of one chat"),
        (["rl.episode=mine.py:one_turn", "rl.rollout=mine.py:outgrows"], "Set only one"),
        (["rl.episode_timeout_seconds=1"], "it limits calls of rl.episode"),
        (["rl.max_staleness=1", "rl.prompts=null", "rl.samples=s.jsonl"], "nothing is sampled"),
        (["rl.eval={temperature: 0, samples_per_prompt: 2}"], "would be the same"),
    ],
)
def test_what_cannot_work_is_refused(folder, monkeypatch, options, message):
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match=message):
        load_config("tiny", options)


@pytest.mark.slow
def test_the_agent_example_calls_its_tool_and_trains_what_was_drawn(folder):
    options = [f"rl.episode={EXAMPLES}/tool_agent.py:episode", "train_iters=1", "rl.eval_prompts=null", "optimizer=sgd"]
    (line,) = train(folder, *options, *SMALL, config="quickstart")
    assert any("tool\n" in row["completion"] for row in completions(folder / "run"))
    assert line["policy_drift_abs_p_q90"] < 1e-4


@pytest.mark.slow
def test_the_reasoning_gym_example_rewards_the_right_answer(folder, monkeypatch):
    import reasoning_gym_task

    from megatron_rl.rewards.inputs import RewardInput
    from megatron_rl.rewards.scorer import RewardScorer
    from megatron_rl.training.prepare import prepare_run

    (folder / "gym.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in reasoning_gym_task.rows("chain_sum", 4))
    )
    monkeypatch.chdir(folder)
    prepared = prepare_run("grpo", ["rl.prompts=gym.jsonl", f"rl.rewards={EXAMPLES}/reasoning_gym_task.py:verified"])
    prompt = prepared.data["prompts"][0]
    answer = json.loads(prompt.columns["entry"])["answer"]
    responses = [RewardInput(prompt, f"So <answer>{text}</answer>", [1]) for text in (answer, "none")]
    RewardScorer(prepared.config.rl.reward_functions, 60).score(responses, 0)
    assert [response.rewards for response in responses] == [{"verified": 1}, {"verified": 0}]
