"""Importance weights are on where the sampler differs from the trainer, and never count that gap twice."""

import math
from dataclasses import dataclass

import pytest
import torch

from megatron_rl import Loss, Objective
from megatron_rl.training.prepare import prepare_run

SERVER = "rl.sampler={sglang: {urls: ['http://127.0.0.1:1']}}"


def slope(objective, **fields):
    """The gradient on one token with an advantage of 1, whose probability is 1.5 times the sampler's."""
    logprobs = torch.tensor([[math.log(0.03)]], requires_grad=True)
    sampled = {"old_logprobs": logprobs.detach(), "sampling_logprobs": torch.tensor([[math.log(0.02)]])}
    loss, _ = objective(logprobs=logprobs, advantages=torch.ones(1), loss_mask=torch.ones(1, 1), **sampled, **fields)
    return torch.autograd.grad(loss, logprobs)[0].item()


@pytest.mark.parametrize(
    ("losses", "wanted"),
    [("dppo", -1.5), ("dppo_binary_tv", -1.5), ("dppo_binary_kl", -1.5), ("ppo", -1.5), ("[ppo, dppo]", -3.0)],
)
def test_stale_samples_are_corrected_once(losses, wanted):
    objective = prepare_run("tiny", [f"rl.losses={losses}", "rl.max_staleness=1", SERVER]).config.rl.objective
    assert slope(objective) == pytest.approx(wanted)


@dataclass(frozen=True, kw_only=True)
class OwnRatio(Loss):
    needs = ("sampling_logprobs", "advantages")

    def per_token(self, tokens):
        return -(tokens.logprobs - tokens.sampling_logprobs).exp() * tokens.advantages


@pytest.mark.parametrize("loss", ["dppo", OwnRatio()])
def test_a_ratio_against_the_sampler_gets_only_the_samples_own_weights(loss):
    weights = {"rollout_is": "token"}
    assert slope(Objective(loss, rollout_correction=weights)) == pytest.approx(-1.5)
    own = torch.tensor([2.0])
    assert slope(Objective(loss, rollout_correction=weights), rollout_is_weights=own) == pytest.approx(-3.0)
    assert slope(Objective(loss, rollout_correction=weights | {"rollout_is_all_losses": True})) == pytest.approx(-2.25)


@pytest.mark.parametrize(
    ("overrides", "is_weighted"),
    [
        (["bf16=true", SERVER], True),
        (["fp16=true", SERVER], True),
        (["bf16=true", SERVER, "rl.losses=dppo"], False),
        (["bf16=true", SERVER, "rl.rollout_correction=false"], False),
        (["bf16=false", SERVER], False),
        (["bf16=true"], False),
    ],
)
def test_servers_in_half_precision_get_importance_weights(overrides, is_weighted):
    correction = prepare_run("tiny", overrides).config.rl.objective.correction
    assert (correction and correction.rollout_is) == ("token" if is_weighted else None)
