"""What a user's loss declares, and the fields that it reads."""

from dataclasses import dataclass

import pytest
import torch

from megatron_rl import InputError, Loss, Objective

LOGPROBS = torch.tensor([[-1.0, -2.0]])


@dataclass(frozen=True, kw_only=True)
class Weighted(Loss):
    field: str

    @property
    def needs(self):
        return (self.field,)

    def per_token(self, tokens):
        return -tokens.logprobs * getattr(tokens, self.field)


def with_field(name, *others):
    logits = torch.zeros(1, 2, 4)
    fields = {"logits": logits, "teacher_logits": logits, "targets": torch.zeros(1, 2, dtype=torch.long)}
    objective = Objective([Weighted(field=name), *others], aggregation="token-sum")
    return objective(loss_mask=torch.ones(1, 2), **fields, **{name: torch.tensor([[3.0, 5.0]])})[1]["loss/Weighted"]


@pytest.mark.parametrize("name", ["share", "distill_share", "shares", "topk_logprobs", "top1", "divergence"])
def test_a_field_of_any_name_has_the_users_values(name):
    assert with_field(name) == pytest.approx(8 * torch.tensor(4.0).log().item())


@pytest.mark.parametrize("name", ["ratio", "log_ratio", "top1", "topk_logprobs"])
def test_a_field_that_one_of_ours_would_replace_is_refused(name):
    with pytest.raises(InputError, match=f"{name}.*another name"):
        with_field(name, "distill")


@dataclass(frozen=True, kw_only=True)
class Unclipped(Loss):
    needs = ("old_logprobs", "advantages")

    def per_token(self, tokens):
        return -tokens.ratio * tokens.advantages


@dataclass(frozen=True, kw_only=True)
class Clipped(Unclipped):
    clips_ratio = True

    def per_token(self, tokens):
        return -tokens.ratio.clamp(max=2) * tokens.advantages


BYPASS = {"bypass_mode": True, "rollout_rs": "token_k2", "rollout_rs_threshold": 0.1}


def test_a_loss_that_declares_its_clip_works_in_bypass_mode():
    logprobs = LOGPROBS.clone().requires_grad_()
    fields = {"sampling_logprobs": torch.tensor([[-1.0, -1.0]]), "advantages": torch.ones(1)}
    Objective(Clipped(), rollout_correction=BYPASS)(logprobs=logprobs, loss_mask=torch.ones(1, 2), **fields)[
        0
    ].backward()
    assert logprobs.grad.tolist() == [[-0.5, 0]]  # The second token is rejected, and still in the denominator.


def test_bypass_mode_tells_other_losses_how_to_declare_one():
    with pytest.raises(InputError, match="clips_ratio = True"):
        Objective(Unclipped(), rollout_correction=BYPASS)
