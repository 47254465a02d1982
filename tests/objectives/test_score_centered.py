"""Score centering: TRL's values, and the expected gradients that are its purpose."""

import pytest
import torch
from support.reference import read

from megatron_rl import InputError, Objective

VOCAB = 11


@pytest.mark.parametrize("case", read("score_centering")[1], ids=lambda case: str(case["options"]))
def test_the_loss_and_its_gradient_are_trls(case):
    inputs, _ = read("score_centering")
    inputs |= {name: inputs[name].long() for name in ("targets", "sampling_topk_ids")}
    logits = inputs["logits"].requires_grad_()
    loss, metrics = Objective({"score_centered": case["options"]})(loss_mask=torch.ones(1, 12), **inputs)
    loss.backward()
    assert 0 < metrics["score_centered/masked_fraction"] < 1
    assert loss.item() == pytest.approx(case["loss"], abs=1e-8)
    torch.testing.assert_close(logits.grad, torch.tensor(case["grad"], dtype=torch.float64), atol=1e-8, rtol=0)


def expected_gradient(losses, *, top_k=VOCAB, kept=VOCAB, advantages=1.0, same_tail=False):
    """The gradient at one position, averaged exactly over the draws of a sampler that has drifted from the policy."""
    generator = torch.Generator().manual_seed(0)
    logits_V = torch.randn(VOCAB, generator=generator).double().sort(descending=True).values.requires_grad_()
    drift_V = torch.randn(VOCAB, generator=generator)
    if same_tail:
        drift_V[top_k:] = -4
    sampler_K = (logits_V.detach() + drift_V)[:kept].log_softmax(0)
    top = sampler_K.topk(min(top_k, kept))
    loss, _ = Objective(losses, aggregation="token-sum")(
        logits=logits_V.expand(1, kept, VOCAB),
        targets=torch.arange(kept)[None],
        loss_mask=sampler_K.exp()[None],
        advantages=advantages * torch.ones(1, kept),
        sampling_logprobs=sampler_K[None],
        sampling_topk_ids=top.indices.expand(1, kept, -1),
        sampling_topk_logprobs=top.values.expand(1, kept, -1),
        kept_ids=torch.arange(kept).expand(1, kept, -1) if kept < VOCAB else None,
    )
    return torch.autograd.grad(loss, logits_V)[0]


@pytest.mark.parametrize("options", [{}, {"importance_weights": False}], ids=["weighted", "plain"])
@pytest.mark.parametrize("known", [{}, {"kept": 6}, {"top_k": 3, "same_tail": True}], ids=str)
def test_a_constant_advantage_has_an_expected_gradient_of_zero(options, known):
    assert expected_gradient({"score_centered": options}, **known).abs().max() < 1e-7
    assert expected_gradient("ppo", **known).abs().max() > 1e-2


def test_with_weights_that_mask_nothing_it_is_importance_sampling():
    advantages = torch.linspace(-1, 2, VOCAB)
    found = expected_gradient({"score_centered": {"min_ratio": 0, "max_ratio": 1e6}}, top_k=3, advantages=advantages)
    torch.testing.assert_close(found, expected_gradient("importance_sampling", advantages=advantages))


@pytest.mark.parametrize(
    ("options", "correction", "message"),
    [
        ({"min_ratio": 1.5}, None, "either side of 1"),
        ({"importance_weights": False, "max_ratio": 2}, None, "which are off"),
        ({}, {"rollout_rs": "token_k2", "rollout_rs_threshold": "1"}, "undo score centering"),
        ({}, {"rollout_is": "token", "rollout_is_all_losses": True}, "undo score centering"),
    ],
)
def test_options_that_would_be_ignored_or_undo_it_are_refused(options, correction, message):
    with pytest.raises(InputError, match=message):
        Objective({"score_centered": options}, rollout_correction=correction)
