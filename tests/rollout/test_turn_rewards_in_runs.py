"""Rewards for turns in whole runs, and their gradients on the real schedule."""

import json

import pytest
from support.commands import ONE_RANK, TWO_STAGES, history, train, write
from support.oracle import assert_matches, expected, make_samples
from support.ranks import layout, new_engine, on_ranks
from support.turns import plain_advantages

from megatron_rl import InputError, Objective
from megatron_rl.training import pending
from megatron_rl.training.prepare import prepare_run

EPISODES = """
    async def two_chats(chat):
        "Turns 0 and 2 are one sample, and turn 1 is another. Each earns its first token. The first may end it all."
        first = await chat.reply()
        first.reward = first.tokens[0]
        if first.tokens[0] < 2:
            return chat
        aside = chat.new("1")
        second = await aside.reply()
        second.reward = second.tokens[0] or None
        chat.add_user("2")
        third = await chat.reply(max_new_tokens=1)
        third.reward, chat.reward = third.tokens[0], 0.5
        return [aside, chat]

    async def equal_totals(chat):
        first = await chat.reply(max_new_tokens=1)
        chat.add_user("2")
        second = await chat.reply(max_new_tokens=1)
        first.reward, second.reward = first.tokens[0], -first.tokens[0]

    async def text(chat):
        (await chat.reply()).reward = "1"

    async def unmarked(chat):
        (await chat.reply()).reward = 1
        return {name: value for name, value in chat.as_sample().items() if name != "token_turns"}
"""
SMALL = ["global_batch_size=8", "rl.group_size=4", "rl.rewards=null", "train_iters=1"]
CRITIC = ["rl.losses=[ppo, value]", "rl.critic.kind=head"]


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, "mine.py", EPISODES)
    return tmp_path


def pending_samples(checkpoint):
    """The samples of a checkpoint's first pending update, as plain lists."""
    replicas = range(len(list(checkpoint.glob("pending-*.tensors"))))
    found = [pair for number in replicas for pair in pending.read(checkpoint, number, lambda _: True)]
    return [sample.to_json() for batch, sample in found if batch == 0]


@pytest.mark.parametrize(
    ("name", "options", "others"),
    [
        ("grpo", {}, ONE_RANK),
        pytest.param("gae", {"gamma": 0.9, "lam": 0.8}, [*ONE_RANK, *CRITIC, "--nproc", 2], marks=pytest.mark.slow),
    ],
)
def test_each_turn_of_each_sample_gets_its_advantage_and_a_checkpoint_keeps_it(folder, name, options, others):
    advantage = f"rl.advantage={json.dumps({name: options})}"
    (line,) = train(folder, *SMALL, "rl.episode=mine.py:two_chats", "rl.epochs_per_rollout=2", advantage, *others)
    samples = pending_samples(folder / "run" / "iter_0000001")
    earned = {}  # by episode and turn, from the tokens alone
    for sample in samples:
        for token, turn, weight in zip(sample["tokens"], sample["token_turns"], sample["loss_mask"], strict=True):
            if weight:
                earned.setdefault(sample["episode"], {}).setdefault(turn, token)
    rewards = {episode: [turns[turn] for turn in range(len(turns))] for episode, turns in sorted(earned.items())}
    assert {len(turns) for turns in rewards.values()} == {1, 3}
    for sample in samples:
        turns = rewards[sample["episode"]]
        assert (sample["turn_rewards"], sample["reward"]) == (turns, sum(turns) + 0.5 * (len(turns) == 3))
    for sample, wanted in zip(samples, plain_advantages(samples, name, **options), strict=True):
        found = sample["advantages"] if isinstance(sample["advantages"], list) else [sample["advantages"]] * 99
        assert [found[n] for n, weight in enumerate(sample["loss_mask"]) if weight] == pytest.approx(wanted, abs=1e-5)
    assert line["reward/turn_rewards/mean"] == sum(map(sum, rewards.values())) / 8
    rows = history(folder / "run", "completions/step_0000001.jsonl")
    assert [row.get("turn_rewards", [0]) for row in rows] == list(rewards.values())


@pytest.mark.slow
def test_a_run_is_the_same_under_another_layout_and_across_a_resume(folder):
    options = [*SMALL, "rl.episode=mine.py:two_chats", "rl.epochs_per_rollout=2", "rl.refill_tries=1"]
    wanted = train(folder, *options, *ONE_RANK, "train_iters=3", save="whole")
    train(folder, *options, *TWO_STAGES, "--nproc", 4)
    found = train(folder, *options, *ONE_RANK, "train_iters=3")
    assert found == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in wanted]


def test_a_group_whose_turns_differ_is_informative_though_its_totals_are_equal(folder):
    (line,) = train(folder, *ONE_RANK, *SMALL, "rl.episode=mine.py:equal_totals", "rl.refill_tries=2")
    assert (line["reward/std"], line["rollout/informative_fraction"], line["rollout/groups_drawn"]) == (0, 1, 2)
    assert line["grad_norm"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["rl.episode=mine.py:text"], "reply.reward is '1'"),
        (["rl.episode=mine.py:unmarked"], "need token_turns"),
        pytest.param(
            ["rl.episode=mine.py:two_chats", "rl.advantage=pass_at_k", "--nproc", 2],
            "can't credit",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_cannot_be_credited_stops_every_rank(folder, options, message):
    assert message in train(folder, *ONE_RANK, *SMALL, *options, code=2)


def test_a_files_groups_with_rewards_for_turns_are_refused(folder):
    row = {"tokens": [1, 2, 3], "token_turns": [0, 0, 1], "turn_rewards": [1, 0], "reward": 1, "group": 0}
    row["sampling_logprobs"] = [0, -1, -1]
    (folder / "samples.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    run = prepare_run("tiny", ["rl.prompts=null", "rl.rewards=null", f"rl.samples={folder}/samples.jsonl"])
    with pytest.raises(InputError, match="a file's groups can't have turn_rewards"):
        run.data.read_all()


def gradients_of_own_part(model, samples, advantages, **options):
    engine, results = new_engine(model, lr=0.0, **options), []
    own = samples[engine.data_parallel_rank :: 2]  # Each group lies on both ranks.
    for advantage in advantages:
        metrics = engine.forward_backward(own, Objective("ppo", advantage=advantage), local=True)
        results.append((metrics, engine.gradients()))
        engine.optim_step()
    return results


def test_gradients_match_the_oracles_with_groups_across_ranks(models):
    samples = make_samples(models["llama"], lengths=(9, 29, 7, 13, 5, 18, 11))
    for number, sample in enumerate(samples):
        del sample["advantages"]
        length, turns = len(sample["tokens"]), [(number * turn) % 3 - 0.5 for turn in range(1 + number % 4)]
        sample["token_turns"] = [entry * len(turns) // length for entry in range(length)]
        sample["old_values"] = [entry % 3 / 4 for entry in range(length)]
        sample |= {"turn_rewards": turns, "reward": sum(turns) + number / 4, "group": number // 4}
    cases = {"grpo": {}, "gae": {"gamma": 0.9, "lam": 0.8}}
    size, options = layout(cp=2, dp=2)
    advantages = [{name: own} for name, own in cases.items()]
    results = on_ranks(size, gradients_of_own_part, models["llama"], samples, advantages, **options)
    for (name, own), found in zip(cases.items(), zip(*results, strict=True), strict=True):
        rows = map(iter, plain_advantages(samples, name, **own))
        given = [
            sample
            | {"advantages": [next(row) if weight else 0 for weight in sample["loss_mask"]], "turn_rewards": None}
            for sample, row in zip(samples, rows, strict=True)
        ]
        wanted = expected(models["llama"], given, {"ppo": {}})
        assert_matches([({key: metrics[key] for key in wanted[0]}, gradients) for metrics, gradients in found], wanted)
