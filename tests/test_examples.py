"""The programs in examples/ learn."""

import torch
from support import oracle
from support.oracle import assert_matches, make_samples
from support.ranks import layout, new_engine, on_ranks, use_layout


def example(name):
    use_layout({f"{name}_parallel_size": 2})
    return __import__(name).train()


def test_the_plain_loop_example_learns():
    rewards = on_ranks(2, example, "plain_loop")[0]
    assert rewards[0] < 0.3
    assert rewards[-1] > 0.8


def test_the_flow_example_learns():
    rewards = on_ranks(2, example, "flow")[0]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.7


def dpo_example(model, samples, **options):
    import dpo

    engine = new_engine(model, lr=1e-2, **options)
    reference = [torch.tensor(s["reference_logprobs"]) * torch.tensor(s["loss_mask"]) for s in samples]
    first = engine.forward_backward_custom(samples, dpo.dpo_loss(reference)), engine.gradients()
    return first, dpo.train(engine, samples, 3)


def test_the_dpo_example_has_the_exact_gradient(models):
    samples, model, (size, options) = (
        make_samples(models["llama"])[:6],
        oracle.load(models["llama"]),
        layout(pp=2, cp=2),
    )
    gains = [
        (
            (oracle.logprobs(model, s["tokens"]) - torch.tensor(s["reference_logprobs"])) * torch.tensor(s["loss_mask"])
        ).sum()
        for s in samples
    ]
    margins = 0.1 * (torch.stack(gains[::2]) - torch.stack(gains[1::2]))
    loss = torch.log1p(torch.exp(-margins)).mean()
    loss.backward()
    first, history = on_ranks(size, dpo_example, models["llama"], samples, **options)[0]
    assert_matches([first], ({"loss": loss.item(), "margin": margins.mean().item()}, oracle.named(model)))
    assert history[-1]["margin"] > history[0]["margin"] == 0
