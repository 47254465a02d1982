"""The head's public functions against plain torch on the whole vocabulary."""

import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support.ranks import on_ranks, recorded_collectives

from megatron_rl import InputError, Objective, Projection, logprobs_and_entropy, logprobs_at, top_k_logprobs
from megatron_rl.distributed import ranks

VOCAB = 37


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(ranks.device())


def shard(whole, width, axis=-1, padding=100.0):
    """This rank's part, once padded to `width` with values that would swamp everything if they leaked."""
    extra = list(whole.shape)
    extra[axis] = width - whole.shape[axis]
    padded = torch.cat([whole.detach(), whole.new_full(extra, padding)], axis)
    return padded.chunk(dist.get_world_size(), axis)[dist.get_rank()].clone().requires_grad_()


def all_scores(width, fused):
    hidden, weight = random(3, 5, 8).requires_grad_(), random(VOCAB, 8, seed=1).requires_grad_()
    logits = hidden @ weight.T
    logits.retain_grad()
    targets = torch.arange(15, device=hidden.device).view(3, 5) % 4  # All in the first shard.
    ids, mask = torch.stack([targets, targets, 36 - targets], -1), random(3, 5, seed=2) > -0.5
    everything = (logits / 0.7).log_softmax(-1)
    top = everything.topk(20)
    wanted = [everything.gather(2, targets[..., None])[..., 0] * mask, -(everything.exp() * everything).sum(-1) * mask]
    wanted += [everything.gather(2, ids), top.values]

    own_hidden, own_weight, own_logits = hidden.detach().requires_grad_(), shard(weight, width, 0), shard(logits, width)
    source, before = Projection(own_hidden, own_weight) if fused else own_logits, own_logits.detach().clone()
    options = {"group": dist.group.WORLD, "vocab_size": VOCAB, "temperature": 0.7, "chunk_size": 4}
    top_logprobs, top_ids = top_k_logprobs(source, 20, **options)
    found = [*logprobs_and_entropy(source, targets.masked_fill(~mask, -100), mask=mask, **options)]
    found += [logprobs_at(source, ids, **options), top_logprobs]
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)
    assert torch.equal(top_ids, top.indices)
    for outputs in (wanted, found):
        sum((output * random(*output.shape, seed=3 + i)).sum() for i, output in enumerate(outputs)).backward()
    pairs = [(own_hidden.grad, hidden.grad), (own_weight.grad, shard(weight.grad, width, 0, 0.0))]
    for actual, expected in pairs if fused else [(own_logits.grad, shard(logits.grad, width, padding=0.0))]:
        assert (actual - expected).abs().max() <= 1e-5 * max(1, expected.abs().max())
    return torch.equal(own_logits, before) and own_logits._version == 0


@pytest.mark.parametrize("fused", [False, True], ids=["logits", "fused"])
@pytest.mark.parametrize(("tp", "width"), [(1, 37), (1, 64), (2, 128), (2, 38), (4, 40)])
def test_values_and_gradients_with_the_callers_logits_untouched(tp, width, fused):
    assert all(on_ranks(tp, all_scores, width, fused))


def tied_ids(logits, k):
    own = shard(logits.to(ranks.device()), 320)
    return top_k_logprobs(own, k, group=dist.group.WORLD, vocab_size=logits.shape[1])[1].cpu()


@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("k", [1, 3, 100, 400])
def test_ties_go_to_the_higher_id_at_every_tp_size(tp, k):
    logits = torch.randint(-2, 3, (6, 301), generator=torch.Generator().manual_seed(0)) * 1.0
    logits[0], logits[1, ::2], logits[1, 1::2] = 0.0, -0.0, 0.0
    for ids in on_ranks(tp, tied_ids, logits, k):
        assert torch.equal(ids, logits.sort(dim=1, stable=True).indices.flip(1)[:, :k])


def divergence(student, teacher, **options):
    """Of each row alone."""
    rows = []
    for one, other in zip(student, teacher, strict=True):
        mask = torch.ones(1, 1, device=one.device)
        objective = Objective({"distill": options})
        rows.append(
            objective(
                logits=one[None, None], teacher_logits=other[None, None], targets=mask.long() * 0, loss_mask=mask
            )[0]
        )
    return torch.stack(rows)


@given(
    seed=st.integers(0, 1000),
    k=st.integers(1, 12),
    alpha=st.sampled_from([0, 0.3, 1]),
    spread=st.sampled_from([0.1, 3.0, 30.0]),
)
def test_top_k_with_a_tail_lies_between_zero_and_the_full_divergence(seed, k, alpha, spread):
    student, teacher = (spread * random(3, 12, seed=seed + i).double() for i in range(2))
    full = divergence(student, teacher, support="full", alpha=alpha)
    for support in ("student_top_k", "teacher_top_k"):
        top = divergence(student, teacher, support=support, top_k=k, alpha=alpha)
        assert (top >= 0).all()
        assert (top <= full + 1e-6).all()
        if k == 12:
            torch.testing.assert_close(top, full, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
@pytest.mark.parametrize("options", [{"support": "full"}, {"top_k": 1}, {"top_k": 3}, {"top_k": 3, "add_tail": False}])
def test_divergences_hold_far_down_the_tail_and_in_bf16(alpha, options):
    far = torch.tensor([[0, -200, -math.inf]], device=ranks.device(), requires_grad=True)
    loss = divergence(far, far.detach(), alpha=alpha, **options)
    loss.backward()
    assert loss.item() == 0
    assert far.grad.abs().max() < 1e-6
    student = random(20, 300).bfloat16()
    near = divergence(student, (student + 1e-3 * random(20, 300, seed=1)).bfloat16(), alpha=alpha, **options)
    assert near.min() >= 0
    assert near.max() < 1e-4


def differently_padded(options, fused):
    hidden, weights = random(2, 4, 8), [random(VOCAB, 8, seed=seed) for seed in (1, 2)]
    student, teacher = ((hidden @ weight.T).requires_grad_() for weight in weights)
    batch = {
        "targets": torch.arange(8, device=hidden.device).view(2, 4) * 5,
        "loss_mask": torch.ones_like(hidden[..., 0]),
    }
    objective = Objective({"distill": options})
    wanted, _ = objective(logits=student, teacher_logits=teacher, **batch)
    own = shard(student, 48)
    other = Projection(hidden, shard(weights[1], 40, 0)) if fused else shard(teacher, 40)
    found, _ = objective(logits=own, teacher_logits=other, group=dist.group.WORLD, vocab_size=VOCAB, **batch)
    (wanted + found).backward()
    torch.testing.assert_close(own.grad, shard(student.grad, 48, padding=0.0), atol=1e-6, rtol=1e-5)
    assert teacher.grad is None
    return found.item(), wanted.item()


@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("options", [{"support": "full"}, {"top_k": 5}, {"support": "teacher_top_k", "top_k": 30}])
def test_widths_48_and_40_over_37_ids(tp, options):
    for fused in (False, True):
        for found, wanted in on_ranks(tp, differently_padded, options, fused):
            assert found == pytest.approx(wanted, rel=1e-5)


def test_bf16_keeps_the_gradient_of_a_nearly_certain_token():
    weight = torch.eye(8, device=ranks.device()).bfloat16()
    hidden = (12 * weight[:1]).requires_grad_()
    logprobs_and_entropy(Projection(hidden, weight), torch.zeros(1, dtype=torch.long, device=hidden.device))[
        0
    ].backward()
    assert hidden.grad[0, 0].item() == pytest.approx(7 * math.exp(-12), rel=2e-2)


def traffic(vocab, losses):
    hidden, weight = random(1, 12, 8).requires_grad_(), random(vocab // dist.get_world_size(), 8).requires_grad_()
    ones = torch.ones_like(hidden[..., 0])
    teacher = {"teacher_logits": Projection(hidden.detach(), weight.detach() * 2)} if "distill" in losses else {}
    with recorded_collectives() as forward:
        loss, _ = Objective(losses)(
            logits=Projection(hidden, weight), targets=ones.long(), loss_mask=ones, group=dist.group.WORLD, **teacher
        )
    with recorded_collectives() as backward:
        loss.backward()
    assert backward == [("allreduce_.default", hidden.numel())]
    return [size / 12 for _, size in forward]


@pytest.mark.parametrize("tp", [2, 4])
def test_what_a_token_sends_follows_k_and_tp_and_never_the_vocabulary(tp):
    for vocab in (256, 4096):
        assert on_ranks(tp, traffic, vocab, ["cross_entropy", "entropy"])[0] == [4 * tp]
        assert on_ranks(tp, traffic, vocab, {"distill": {"support": "full"}})[0] == [10 * tp, 2]
        for k in (4, 16):
            assert on_ranks(tp, traffic, vocab, {"distill": {"top_k": k}})[0] == [(10 + 3 * k) * tp]


def test_bad_arguments_are_named():
    logits, targets = torch.zeros(2, 5), torch.tensor([1, 7])
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        logprobs_and_entropy(logits, targets)
    with pytest.raises(InputError, match="fewer than 9"):
        logprobs_and_entropy(logits, targets, vocab_size=9)
    with pytest.raises(InputError, match="Align them"):
        logprobs_and_entropy(logits, targets[:1])
