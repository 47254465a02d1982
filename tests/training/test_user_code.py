"""Users' own losses, rewards and rollouts in a run, and their failures."""

import psutil
import pytest
from support import EXAMPLES
from support.commands import ONE_RANK, TWO_STAGES, Command, train, write

USER_CODE = """
    import os, signal
    from dataclasses import dataclass
    import torch.distributed as dist
    from megatron_rl import Advantage, Loss, register_advantage

    @dataclass(frozen=True, kw_only=True)
    class Breaks(Loss):
        how: str = "raise"

        def per_token(self, tokens):
            if dist.get_rank() == 3:
                os.kill(os.getpid(), signal.SIGKILL) if self.how == "die" else [][0]
            return -tokens.logprobs

    @register_advantage("above_median")
    @dataclass(frozen=True, kw_only=True)
    class AboveMedian(Advantage):
        def per_group(self, rewards):
            return (rewards > rewards.median()).double()
"""
REWARDS = """
    import itertools

    calls = itertools.count()

    def first_of_four_fails(completion):
        return 1 / bool(next(calls) % 4)

    def fussy(completion, prompt):
        if prompt == "2" and completion.startswith("0"):
            raise KeyError("no zeros")
        return len(completion)
"""


@pytest.mark.parametrize(
    ("how", "code", "cause"),
    [("raise", 1, "error: rank 3 failed:"), ("die", 137, "error: rank 3 was ended by SIGKILL")],
)
def test_one_failing_rank_ends_all_with_its_cause(tmp_path, how, code, cause):
    write(tmp_path, "mine.py", USER_CODE)
    command = Command(tmp_path, "train", "tiny", f"rl.losses={{'mine.py:Breaks': {{how: {how}}}}}")
    output = command.wait(code, timeout=90)
    assert output[output.index("error:") :].startswith(cause)
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]


def test_a_failing_reward_follows_its_policy(tmp_path):
    write(tmp_path, "mine.py", USER_CODE)
    write(tmp_path, "rewards.py", REWARDS)
    options = [
        "rl.rewards={'rewards.py:fussy': {weight: 2}, exact_match: {}}",
        "rl.imports=mine.py",
        "rl.advantage=above_median",
        "train_iters=1",
    ]
    output = train(tmp_path, *options, *TWO_STAGES, code=2)
    assert output.count("generated:successors, row 3: the reward 'fussy' failed on the completion '0") == 1
    zero, skip = (
        train(tmp_path, *options, *ONE_RANK, f"rl.on_reward_error={policy}", save=policy)[0]
        for policy in ("zero", "skip")
    )
    assert zero["n_loss_tokens"] - skip["n_loss_tokens"] == 2 * skip["reward/failures"] > 0
    assert zero["reward/fussy/mean"] > 1 > zero["reward/exact_match/mean"]


ODD_ROLLOUTS = """
    from megatron_rl.rollout.runner import single_turn

    def only_the_first_wins_and_is_trained(prompts, sample, tokenizer):
        rows = single_turn(prompts, sample, tokenizer)
        masked = [row | {"reward": 0, "loss_mask": [0] * len(row["tokens"])} for row in rows]
        return [row | {"reward": 4} if i % 4 == 0 else masked[i] for i, row in enumerate(rows)]

    def some_advantages(prompts, sample, tokenizer):
        first, *rest = single_turn(prompts, sample, tokenizer)
        return [first | {"advantages": 1.0}, *rest]
"""


def test_who_counts_in_a_groups_baseline(tmp_path):
    write(tmp_path, "odd.py", ODD_ROLLOUTS)
    write(tmp_path, "rewards.py", REWARDS)
    options = [*ONE_RANK, "train_iters=1", "global_batch_size=8", "rl.group_size=4", "rl.advantage=centered"]
    flaky = ["rl.rewards=rewards.py:first_of_four_fails", "rl.on_reward_error=skip", "rl.refill_tries=2"]
    (line,) = train(tmp_path, *options, *flaky, save="flaky")
    assert (line["rollout/informative_fraction"], line["rollout/groups_drawn"], line["grad_norm"]) == (0, 6, 0)
    options += ["rl.rewards=null"]
    (line,) = train(tmp_path, *options, "rl.rollout=odd.py:only_the_first_wins_and_is_trained")
    assert line["loss"] == pytest.approx(-3)
    assert "only some samples" in train(tmp_path, *options, "rl.rollout=odd.py:some_advantages", save="some", code=2)


def test_tool_tokens_carry_no_loss(tmp_path):
    (line,) = train(
        tmp_path, *ONE_RANK, f"rl.rollout={EXAMPLES}/calculator.py:rollout", "rl.max_new_tokens=1", "train_iters=1"
    )
    assert line["n_loss_tokens"] == 2 * 64
    assert line["policy_drift_abs_p_q90"] < 1e-6
