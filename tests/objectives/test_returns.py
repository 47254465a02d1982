"""GAE, REINFORCE++ and pass@k against plain loops."""

import pytest
import torch
from support.critic import plain_gae, rewarded

from megatron_rl import compute_advantages

SAMPLES = rewarded(
    [{"tokens": [1] * len(mask), "loss_mask": mask} for mask in ([0, 1, 1, 0, 0, 1, 0], [0, 0], [0, 1], [0, 1, 1, 1])]
)


def found(samples, advantage, name="advantages"):
    estimated, metrics = compute_advantages(samples, advantage)
    return [sample[name].tolist() for sample in estimated], metrics


def close(rows):
    return [pytest.approx(row, abs=1e-6) for row in rows]


@pytest.mark.parametrize("options", [{}, {"gamma": 0.9, "lam": 0.7, "kl_coef": 0.2}, {"lam": 0, "whiten": False}])
def test_gae_steps_over_the_tokens_of_a_tool(options):
    advantages, returns, explained = plain_gae(SAMPLES, **options)
    assert found(SAMPLES, {"gae": options})[0] == close(advantages)
    assert found(SAMPLES, {"gae": options}, "returns")[0] == close(returns)
    assert found(SAMPLES, {"gae": options})[1]["critic/explained_variance"] == pytest.approx(explained, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"gamma": 0.9, "kl_coef": 0.2}])
def test_reinforce_plus_plus_is_gae_without_values(options):
    bare = [sample | {"old_values": [0] * len(sample["tokens"])} for sample in SAMPLES]
    assert found(SAMPLES, {"reinforce_plus_plus": options})[0] == close(plain_gae(bare, **options)[0])
    means = [(bare[group]["reward"] + bare[group + 2]["reward"]) / 2 for group in (0, 1)]
    centred = [sample | {"reward": sample["reward"] - means[sample["group"]]} for sample in bare]
    assert found(SAMPLES, {"reinforce_plus_plus_baseline": options})[0] == close(plain_gae(centred, **options)[0])


def test_a_batch_without_a_loss_token_gives_zeros():
    assert found([{"tokens": [1, 2], "loss_mask": [0, 0], "reward": 1.0}], "gae")[0] == [[0, 0]]


def test_pass_at_k_rewards_the_best_sample_by_its_lead():
    samples = [{"tokens": [1, 2], "reward": r, "group": n // 3} for n, r in enumerate([0.2, 1.0, 0.5, 1, 1, 0])]
    assert found(samples, {"pass_at_k": {"normalize": False}})[0] == [0, 0.5, 0, 0, 0, 0]
    assert found(samples, "pass_at_k")[0][1] == pytest.approx(
        0.5 / torch.tensor([0.2, 1.0, 0.5]).std().item(), rel=1e-5
    )
