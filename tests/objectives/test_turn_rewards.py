"""Rewards for turns: the formulas as plain loops, and the expected gradient of a policy that decides when to stop."""

import itertools
import math
import random

import pytest
import torch
from support.turns import episode_sample, plain_advantages

from megatron_rl import Advantage, InputError, compute_advantages
from megatron_rl.objectives.advantages import ADVANTAGES

ESTIMATORS = [
    ("centered", {}),
    ("grpo", {}),
    ("rloo", {}),
    ("reinforce_plus_plus", {"gamma": 0.9}),
    ("reinforce_plus_plus_baseline", {"gamma": 0.9}),
    ("gae", {"gamma": 0.9, "lam": 0.8}),
]
NAMES = [name for name, _ in ESTIMATORS]


def found(samples, advantage):
    return [one.per_token("advantages")[one.live].tolist() for one in compute_advantages(samples, advantage)[0]]


def random_samples(seed):
    generator, samples = random.Random(seed), []
    for group in (0, 0, 0, 1, 1, 1, 1):
        rewards = [generator.choice([0, 0, 0.3, -1, 2]) for _ in range(generator.randint(1, 4))]
        samples.append(episode_sample(rewards, generator.random(), group=group, seed=generator.random()))
    return samples


@pytest.mark.parametrize(("name", "options"), ESTIMATORS, ids=NAMES)
def test_each_estimator_follows_its_formula(name, options):
    for seed in range(10):
        samples = random_samples(seed)
        wanted = plain_advantages(samples, name, **options)
        assert found(samples, {name: options}) == [pytest.approx(row, abs=1e-6) for row in wanted]


def test_every_other_estimator_is_refused_or_reads_no_reward():
    ours = {name for name, cls in ADVANTAGES.items() if cls.__module__.startswith("megatron_rl")}
    assert ours - set(NAMES) == {"pass_at_k", "jsd"} and "reward" not in ADVANTAGES["jsd"].needs

    class Mine(Advantage):
        def per_group(self, rewards):
            return rewards

    for advantage in ("pass_at_k", Mine()):
        with pytest.raises(InputError, match="can't credit a reward to a turn"):
            compute_advantages(random_samples(0), advantage)


@pytest.mark.parametrize("name", [*NAMES, "pass_at_k"])
def test_without_a_reward_before_the_last_turn_nothing_changes(name):
    samples = [episode_sample([0] * n + [n / 7], 0.1 * n, group=0, seed=n) for n in range(4)]
    bare = [{key: value for key, value in one.items() if "turn" not in key} for one in samples]
    pairs = zip(compute_advantages(samples, name)[0], compute_advantages(bare, name)[0], strict=True)
    assert all(torch.equal(one["advantages"], other["advantages"]) for one, other in pairs)


@pytest.mark.parametrize("name", ["centered", "rloo"])
def test_a_reward_credits_its_turn_and_those_before_it(name):
    def advantages(second):
        group = [
            episode_sample(rewards, 0, group=0, lengths=[1] * 3) for rewards in ([1, second, 0], [0, 2, 1], [1, 1, 1])
        ]
        return torch.tensor(found(group, name)[0])

    part = 1 if name == "rloo" else 2 / 3
    assert (advantages(3) - advantages(0)).tolist() == pytest.approx([3 * part, 3 * part, 0], abs=1e-6)


def test_equal_turns_give_exact_zeros_and_equal_totals_stay_in_bounds():
    same = [episode_sample([0.1] * 4, 0.7, group=0) for _ in range(7)]
    assert not any(value for row in found(same, "grpo") for value in row)
    swapped = [episode_sample(rewards, 0, group=0, lengths=[1, 1]) for rewards in ([1, 0], [0, 1])]
    assert found(swapped, "grpo") == [pytest.approx([0, -1], abs=1e-5), pytest.approx([0, 1], abs=1e-5)]


@pytest.mark.parametrize(
    ("advantage", "part"), [("rloo", 1), ("centered", 2 / 3), ({"gae": {"whiten": False}}, 1)], ids=str
)
def test_the_expected_gradient_is_exact_when_the_policy_decides_when_to_stop(advantage, part):
    """Sum over every group of three episodes. At each of up to three turns, action 0 stops and action 1 goes on."""
    logits = torch.tensor([[0.3, -0.2], [-0.5, 0.4], [0.1, 0.9]], dtype=torch.float64, requires_grad=True)
    payoffs = [[0.5, 2.0], [3.0, -1.0], [0.25, 1.5]]
    episodes = [(0,), (1, 0), (1, 1, 0), (1, 1, 1)]
    logprobs = {one: logits.log_softmax(1)[range(len(one)), one] for one in episodes}
    rewards = {one: [payoffs[turn][action] for turn, action in enumerate(one)] for one in episodes}
    expected_reward = sum(logprobs[one].sum().exp() * (sum(rewards[one]) + len(one) ** 2) for one in episodes)

    surrogate = 0
    for group in itertools.product(episodes, repeat=3):
        samples = [episode_sample(rewards[one], len(one) ** 2, group=0, lengths=[1] * len(one)) for one in group]
        chance = math.prod(logprobs[one].sum().exp().item() for one in group)
        for one, row in zip(group, found(samples, advantage), strict=True):
            surrogate += chance * (torch.tensor(row, dtype=torch.float64) * logprobs[one]).sum() / 3
    (wanted,) = torch.autograd.grad(expected_reward, logits, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(surrogate, logits)[0], part * wanted, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_turns": None}, "need token_turns"),
        ({"token_turns": [0, 1]}, "need token_turns"),
        ({"turn_rewards": [1]}, "goes past the 1 turns"),
        ({"turn_rewards": [1, math.nan]}, "one finite number for each turn"),
        ({"turn_rewards": 1}, "one finite number for each turn"),
    ],
)
def test_turns_that_do_not_fit_their_sample_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        compute_advantages([episode_sample([1, 2], 0, group=0) | change] * 2)


@pytest.mark.parametrize("has_turns", [False, True])
def test_the_reinforce_baseline_counts_an_episode_of_several_samples_once(has_turns):
    rewards = ([1, 2], [0, 0], [3, 5]) if has_turns else ([3], [0], [8])
    samples = [episode_sample(rewards[n], 0, group=0, seed=i) | {"episode": n} for i, n in enumerate([0, 1, 2, 2, 2])]
    wanted = plain_advantages(samples, "reinforce_plus_plus_baseline", gamma=0.9)
    advantage = {"reinforce_plus_plus_baseline": {"gamma": 0.9}}
    assert found(samples, advantage) == [pytest.approx(row, abs=1e-6) for row in wanted]
    with pytest.raises(InputError, match="another sample of its `episode` has other rewards"):
        found([*samples, samples[0] | {"reward": 9}], advantage)
