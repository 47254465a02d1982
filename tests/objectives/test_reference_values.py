"""What the original implementations return on fixed inputs. Each case in reference/ names its source."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.reference import read

from megatron_rl import Objective, compute_advantages


def cases(name):
    return pytest.mark.parametrize(
        "case", read(name)[1], ids=lambda c: "-".join(map(str, [c.get("name", ""), *c["options"].values()]))
    )


def assert_close(found, wanted):
    torch.testing.assert_close(found.double(), torch.as_tensor(wanted, dtype=torch.float64), atol=1e-6, rtol=1e-6)


def objective_of(case):
    options = {"aggregation": case["aggregation"], "loss_scale_factor": case.get("loss_scale_factor")}
    return Objective({case["name"]: case["options"]}, **options)


@cases("policy_losses")
def test_policy_losses(case):
    inputs, _ = read("policy_losses")
    inputs["logprobs"].requires_grad_()
    loss, metrics = objective_of(case)(**inputs)
    loss.backward()
    assert_close(loss, case["loss"])
    assert_close(inputs["logprobs"].grad, case["grad"])
    assert {name: metrics[name] for name in case.get("metrics", {})} == pytest.approx(case.get("metrics", {}))


@cases("diagnostics")
@pytest.mark.parametrize("loss", ["ppo", "dppo", "topr", "gspo"])
def test_diagnostics(case, loss):
    _, metrics = Objective(loss)(**read("diagnostics")[0])
    assert {name: metrics[name] for name in case["metrics"]} == pytest.approx(case["metrics"])


@cases("advantages")
def test_advantages(case):
    inputs, _ = read("advantages")
    if case["name"] == "jsd":
        names = ("sampling_logprobs", "teacher_logprobs", "loss_mask")
        samples = [
            {"tokens": [0] * 8} | {n: [0, *inputs[n][row].tolist()] for n in names}
            for row in range(len(inputs["loss_mask"]))
        ]
    else:
        samples = [
            {"tokens": [0, 0], "reward": r, "group": g}
            for r, g in zip(inputs["rewards"], inputs["groups"], strict=True)
        ]
    found = torch.stack([s["advantages"] for s in compute_advantages(samples, {case["name"]: case["options"]})[0]])
    assert_close(found[:, 1:] if case["name"] == "jsd" else found, case["advantages"])


@cases("rollout_correction")
def test_rollout_correction(case):
    """At a ratio of 1 and an advantage of -1, each token's gradient is its weight over the denominator."""
    inputs, _ = read("rollout_correction")
    logprobs = inputs["old_logprobs"].clone().requires_grad_()
    objective = Objective("importance_sampling", rollout_correction=case["options"])
    loss, metrics = objective(logprobs=logprobs, advantages=-torch.ones_like(logprobs), **inputs)
    loss.backward()
    mask = torch.tensor(case["mask"], dtype=torch.float64)
    assert_close(logprobs.grad * mask.sum(), mask * torch.tensor(case["weights"] or 1.0, dtype=torch.float64))
    assert metrics["n_loss_tokens"] == mask.sum()
    assert {name: metrics[f"rollout_correction/{name}"] for name in case["metrics"]} == pytest.approx(case["metrics"])


def distill_on_shards(case):
    inputs, _ = read("distillation")
    vocab, group = inputs["student_logits"].shape[-1], dist.group.WORLD
    student, teacher = (
        torch.nn.functional.pad(inputs[name], (0, -vocab % 4), value=100).chunk(group.size(), -1)[group.rank()].clone()
        for name in ("student_logits", "teacher_logits")
    )
    fields = {name: inputs[name] for name in ("loss_mask", "old_logprobs", *case["also_uses"])} | {
        "targets": inputs["targets"].long()
    }
    loss, _ = objective_of(case)(
        logits=student.requires_grad_(), teacher_logits=teacher, group=group, vocab_size=vocab, **fields
    )
    loss.backward()
    return loss.detach(), student.grad


@cases("distillation")
@pytest.mark.parametrize("tp", [1, 2, 4])
def test_distillation(case, tp):
    losses, gradients = zip(*on_ranks(tp, distill_on_shards, case), strict=True)
    wanted = torch.tensor(case["grad"], dtype=torch.float64)
    assert_close(torch.stack(losses), [case["loss"]] * tp)
    assert_close(torch.cat(gradients, -1), torch.nn.functional.pad(wanted, (0, -wanted.shape[-1] % 4)))
