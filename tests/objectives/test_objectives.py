"""Objectives as plain functions: their rules, their errors and the registry."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.reference import read

from megatron_rl import InputError, Metric, Objective, compute_advantages, loss_defaults, masked_mean, masked_sum
from megatron_rl.objectives.advantages import JSD
from megatron_rl.objectives.metrics import Tally
from megatron_rl.types.tinker import as_samples

ON_LOGPROBS = sorted(set(loss_defaults()) - {"distill", "dpo", "entropy", "gaussian_kl", "score_centered", "value"})


@pytest.mark.parametrize("name", ON_LOGPROBS)
@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf, -1e10])
def test_junk_under_the_mask_changes_nothing(name, junk):
    clean, results = read("policy_losses")[0], []
    spoiled = {
        key: value.masked_fill(clean["loss_mask"] == 0, junk) for key, value in clean.items() if key != "loss_mask"
    }
    for inputs in (clean, clean | spoiled):
        loss, metrics = Objective(name)(**inputs | {"logprobs": inputs["logprobs"].requires_grad_()})
        results.append((metrics, torch.autograd.grad(loss, inputs["logprobs"])[0].tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ON_LOGPROBS)
def test_a_log_ratio_of_200_stays_finite(name):
    logprobs, other = torch.tensor([[-1.0, -201.0]] * 2, requires_grad=True), torch.tensor([[-201.0, -1.0]] * 2)
    fields = {"sampling_logprobs": other, "reference_logprobs": other, "advantages": torch.tensor([1.0, -1.0])}
    loss, metrics = Objective(name)(logprobs=logprobs, loss_mask=torch.ones(2, 2), **fields)
    assert torch.autograd.grad(loss, logprobs)[0].isfinite().all()
    assert all(map(math.isfinite, metrics.values()))


def test_masked_sum_and_mean():
    values = torch.tensor([[1.0, math.nan], [3.0, math.inf]], requires_grad=True)
    mask = torch.tensor([[1.0, 0.0], [3.0, 0.0]])
    assert (masked_sum(values, mask).item(), masked_mean(values, mask).item()) == (10, 2.5)
    assert masked_mean(values, mask, dim=0).tolist() == [2.5, 0]
    assert torch.autograd.grad(masked_mean(values, mask), values)[0].tolist() == [[0.25, 0], [0.75, 0]]
    assert masked_sum(torch.ones(1001).bfloat16(), torch.ones(1001, dtype=torch.bool)).item() == 1001


@given(st.lists(st.lists(st.floats(-9, 9), max_size=6), min_size=1, max_size=5).filter(lambda parts: any(parts)))
def test_metrics_are_the_same_for_any_cut(parts):
    tally = Tally()
    for part in parts:
        values = torch.tensor(part, dtype=torch.float64)
        tally.add({kind: Metric(values, kind, q=0.9) for kind in ("sum", "mean", "min", "max", "quantile")})
    whole = torch.tensor([value for part in parts for value in part], dtype=torch.float64)
    wanted = {kind: getattr(whole, kind)().item() for kind in ("sum", "mean", "min", "max")}
    assert tally.reduce() == pytest.approx(wanted | {"quantile": whole.quantile(0.9).item()})


@pytest.mark.parametrize("name", ["centered", "grpo", "rloo"])
def test_equal_rewards_give_exact_zeros_and_a_lone_sample_is_refused(name):
    samples = [{"tokens": [1, 2], "reward": reward, "group": reward} for reward in [0.35] * 8 + [0.1] * 3]
    assert [s["advantages"].item() for s in compute_advantages(samples, name)[0]] == [0.0] * 11
    with pytest.raises(InputError, match="sample 8: no other sample is in its group"):
        compute_advantages(samples[:9], name)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9, 1.0])
def test_the_unbiased_jsd_advantage_converges_and_the_published_one_does_not(share):
    generator = torch.Generator().manual_seed(0)
    teacher, start = (torch.randn(5, 16, generator=generator, dtype=torch.float64).log_softmax(1) for _ in range(2))
    ends = {}
    for estimator in ("unbiased", "trinity"):
        logits, jsd = start.clone(), JSD(estimator=estimator, lambda_coef=share)
        for _ in range(400):  # Exact expected policy gradients.
            student = logits.log_softmax(1)
            pull = student.exp() * -jsd._divergence(student, teacher)
            logits += 4 * (pull - student.exp() * pull.sum(1, keepdim=True))
        ends[estimator] = (teacher.exp() * (teacher - logits.log_softmax(1))).sum(1)
    before = (teacher.exp() * (teacher - start)).sum(1)
    assert (ends["unbiased"] < before / 4).all()
    assert (ends["trinity"] > before).all()


def test_jsd_metrics_and_chunk_size():
    samples = [
        {"tokens": [0] * 4, "sampling_logprobs": [0, -1, -2, s], "teacher_logprobs": [0, -2, -2, -1]} for s in (-1, -5)
    ]
    found, metrics = compute_advantages(samples, {"jsd": {"lambda_coef": 0, "kl_coef": 2, "chunk_size": 2}})
    assert [s["advantages"].tolist() for s in found] == [[0, -2, 0, 0], [0, -2, 0, 8]]
    assert metrics == pytest.approx({"jsd/mean": -1, "jsd/std": math.sqrt(8), "advantages/mean": 2})


def test_bypass_rejects_without_changing_the_denominator():
    inputs = read("policy_losses")[0]
    logprobs = inputs["logprobs"].requires_grad_()
    correction = {"bypass_mode": True, "rollout_rs": "token_k2", "rollout_rs_threshold": 0.1, "rollout_is": "token"}
    plain, bypassed = (
        torch.autograd.grad(Objective("cispo", rollout_correction=c)(**inputs, **old)[0], logprobs)[0]
        for c, old in ((None, {}), (correction, {"old_logprobs": logprobs.detach() + 5}))
    )
    kept = (logprobs - inputs["sampling_logprobs"]).square() / 2 <= 0.1
    assert 0 < (kept * plain != 0).sum() < (plain != 0).sum()
    torch.testing.assert_close(bypassed, plain * kept)


def test_a_correction_needs_real_old_logprobs():
    objective = Objective("ppo", rollout_correction={"rollout_is": "token"})
    fields = {"sampling_logprobs": -torch.ones(1, 2), "advantages": torch.ones(1), "loss_mask": torch.ones(1, 2)}
    with pytest.raises(InputError, match="old_logprobs is missing, and rollout_correction"):
        objective(logprobs=torch.zeros(1, 2), **fields)
    samples = as_samples([{"tokens": [1, 2], "sampling_logprobs": [0, -1], "advantages": 1}])
    with pytest.raises(InputError, match="Fill them in from hooks.logprobs"):
        objective.inputs(given=samples[0]).check(samples[0])


def test_old_logprobs_are_constants_even_if_attached():
    logprobs = torch.tensor([[-1.0, -0.5]], requires_grad=True)
    fields = {"old_logprobs": logprobs, "advantages": torch.ones(1), "loss_mask": torch.ones(1, 2)}
    Objective("ppo")(logprobs=logprobs, **fields)[0].backward()
    assert logprobs.grad.tolist() == [[-0.5, -0.5]]


def test_flow_rejects_a_step_at_a_time():
    logprobs = torch.tensor([[0.0, 3.0]])
    correction = {"bypass_mode": True, "rollout_rs": "seq_mean_k2", "rollout_rs_threshold": 0.1}
    fields = {"sampling_logprobs": torch.zeros(1, 2), "advantages": torch.tensor([9.0]), "loss_mask": torch.ones(1, 2)}
    assert Objective("flow_grpo", rollout_correction=correction)(logprobs=logprobs, **fields)[0].item() == -2.5


@pytest.mark.parametrize(
    ("losses", "options", "message"),
    [
        ("gpso", {}, "Did you mean 'gspo'"),
        ({"ppo": {"clip_high": 1.3}}, {}, "losses.ppo.clip_high: unknown option. Did you mean 'clip_high_threshold'"),
        ({"ppo": {"clip_high_threshold": 0.28}}, {}, "either side of 1"),
        ({"kl": {"estimator": "k4"}}, {}, "losses.kl.estimator: 'k4' is not supported"),
        ({"distill": {"support": "sampled"}}, {}, "losses.distill.alpha"),
        ({}, {}, "at least one loss"),
        ("ppo", {"aggregation": "token_mean"}, "Did you mean 'token-mean'"),
        ("ppo", {"advantage": "rlo"}, "Did you mean 'rloo'"),
        ("importance_sampling", {"rollout_correction": {"bypass_mode": True}}, "clipped ratio"),
        ("ppo", {"rollout_correction": {"rollout_rs": "seq_max_k1", "rollout_rs_threshold": 2}}, "unknown mode"),
        ("ppo", {"rollout_correction": {"rollout_is_threshold": "2_1"}}, "rollout_is_threshold"),
        ("missing.py:Mine", {}, "cannot import missing.py"),
    ],
)
def test_mistakes_are_named(losses, options, message):
    with pytest.raises(InputError, match=message):
        Objective(losses, **options)


def test_defaults_can_be_inspected_and_missing_inputs_are_named():
    assert loss_defaults()["cispo"] == {"weight": 1.0, "clip_low_threshold": 0.0, "clip_high_threshold": 4.0}
    with pytest.raises(InputError, match="reference_logprobs is missing, and the loss 'kl' needs it"):
        Objective("kl")(logprobs=torch.zeros(1, 2), loss_mask=torch.ones(1, 2))
