"""Completions for which every reward returns None, rewards that end their process, and held-out rows left out."""

import json

import pytest
from support.commands import ONE_RANK, TWO_STAGES, Command, history, train, write

from megatron_rl.training.run_folder import read_lines

SMALL = ["global_batch_size=8", "rl.group_size=4", "rl.advantage=grpo"]
MINE = """
    import asyncio, logging, os, re, sys

    def abstains(completions, trainer_state, **_):
        steps = [[None, 1, 1, 1, None, 0, 1, 1], [None] * 8, [None, None, None, 1, 0, 0, 0, 1]]
        return steps[trainer_state.global_step]

    def sometimes(completions, **_):
        return [None if place % 4 else 0 for place in range(len(completions))]

    def exits_in_step_2(completions, trainer_state, **_):
        logging.warning("the judge gave up")
        if trainer_state.global_step == 1 and os.environ["RANK"] == "1":
            os._exit(0)
        return [len(text) for text in completions]

    def first_backtracks(completion):
        if not os.path.exists("called"):
            os.mkdir("called")
            re.match(r"(a+)+$", "a" * 60 + "b")
        return len(completion)

    def half_abstains(completions, **_):
        return [None if place % 2 else 1 for place in range(len(completions))]

    async def leave():
        sys.exit(0)

    async def interrupts_or_exits(chat):
        await chat.reply()
        if chat.prompt.answer == "1":
            raise KeyboardInterrupt
        await asyncio.gather(leave())
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, "mine.py", MINE)
    return tmp_path


def advantages(run, step):
    return [row["advantage"] for row in read_lines(run / "completions" / f"step_{step:07}.jsonl")]


def test_an_unscored_completion_leaves_the_baseline_and_the_mean(folder):
    first, second, third = train(folder, *ONE_RANK, *SMALL, "rl.rewards=mine.py:abstains", "train_iters=3")
    wanted = [0, 0, 0, 0, 0, -2 / 3**0.5, 1 / 3**0.5, 1 / 3**0.5]
    assert advantages(folder / "run", 1) == pytest.approx(wanted, abs=1e-5)
    assert (first["reward/mean"], first["reward/unscored"]) == (pytest.approx(5 / 6), 2)
    assert first["rollout/informative_fraction"] == 0.5
    assert "reward/mean" not in second and second["grad_norm"] == 0
    assert advantages(folder / "run", 3) == pytest.approx([0, 0, 0, 0, -0.5, -0.5, -0.5, 1.5], abs=1e-5)
    assert third["reward/mean"] == 0.4


def test_none_beside_another_rewards_number_adds_nothing(folder):
    (line,) = train(folder, *ONE_RANK, *SMALL, "rl.rewards=['mine.py:abstains', 'mine.py:sometimes']", "train_iters=1")
    assert advantages(folder / "run", 1)[:4] == pytest.approx([-1.5, 0.5, 0.5, 0.5], abs=1e-5)
    assert "reward/unscored" not in line


def test_an_estimator_without_groups_does_not_train_on_unscored_completions(folder):
    options = ["rl.rewards=mine.py:abstains", "rl.advantage=reinforce_plus_plus", "rl.max_new_tokens=1"]
    (line,) = train(folder, *ONE_RANK, *SMALL, *options, "train_iters=1")
    assert line["n_loss_tokens"] == 6


def test_a_reward_that_exits_stops_the_run_with_its_steps_saved(folder):
    options = ["rl.rewards=mine.py:exits_in_step_2", "train_iters=3"]
    output = train(folder, *TWO_STAGES, *SMALL, *options, code=2)
    assert "the reward 'exits_in_step_2' failed" in output and "its process exited with 0" in output
    assert "the judge gave up" in output
    assert "Step 1 is saved" in output and len(history(folder / "run")) == 1


@pytest.mark.slow
def test_the_time_limit_holds_while_rollouts_run_ahead(folder):
    options = ["rl.rewards=mine.py:first_backtracks", "rl.reward_timeout_seconds=1", "rl.on_reward_error=zero"]
    lines = train(folder, *ONE_RANK, *SMALL, *options, "rl.max_staleness=1", "train_iters=3")
    assert [line["reward/failures"] for line in lines] == [1, 0, 0]


def test_an_episode_that_is_interrupted_or_exits_is_a_failure_like_any_other(folder):
    rows = [{"prompt": "1", "answer": answer} for answer in "12"]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["rl.prompts=rows.jsonl", "rl.episode=mine.py:interrupts_or_exits", "rl.on_episode_error=zero"]
    Command(folder, "train", "tiny", "save=run", *ONE_RANK, *SMALL, *options, "train_iters=1").wait(timeout=90)
    assert history(folder / "run")[0]["rollout/failures"] == 8


def test_an_evaluation_says_what_it_left_out(folder):
    rows = [{"prompt": prompt, "answer": "1"} for prompt in ("1", "2", "1 " * 300, "2 " * 300)]
    (folder / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["eval", "tiny", *ONE_RANK, "rl.eval_prompts=held.jsonl", "rl.rewards=mine.py:half_abstains", "--json"]
    assert "held.jsonl, line 3" in Command(folder, *options).wait(2)
    output = Command(folder, *options, "rl.overlong=skip", "rl.eval.samples_per_prompt=2").wait()
    metrics = json.loads(output.splitlines()[-1])
    assert (metrics["eval/overlong_rows"], metrics["eval/reward/unscored"], metrics["eval/mean@2"]) == (2, 2, 1)
