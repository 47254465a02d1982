"""Capped logits in the fused head, against autograd through a plain tanh."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks

from megatron_rl import InputError, Projection, logprobs_and_entropy, top_k_logprobs
from megatron_rl.distributed import ranks
from megatron_rl.head.chunk import Head, Request
from megatron_rl.head.passes import two_pass
from megatron_rl.head.source import Source

VOCAB, TOKENS, TEMPERATURE = 37, 9, 0.7


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(ranks.device())


def shard(weight):
    return torch.cat([weight, weight.new_zeros(3, 8)]).chunk(dist.get_world_size())[dist.get_rank()].detach()


def plain(hidden, weight, scale, cap):
    logits = hidden.double() @ weight.double().T
    return scale * (cap * torch.tanh(logits / cap) if cap else logits) / TEMPERATURE


def compare(teachers, top_k_of):
    hidden, weight = random(TOKENS, 8).requires_grad_(), random(VOCAB, 8, seed=1).requires_grad_()
    rows = torch.arange(TOKENS, device=hidden.device)
    theirs = [(random(TOKENS, 8, seed=2 + n), random(VOCAB, 8, seed=5 + n), *one) for n, one in enumerate(teachers)]
    log_p = plain(hidden, weight, 1.3, 3.0).log_softmax(1)
    log_q = sum(plain(*one) for one in theirs).log_softmax(1)
    ids = torch.cat([rows[:, None] * 4, (log_p if top_k_of == "student" else log_q).topk(5).indices], 1)
    wanted = {
        "logprobs": log_p.gather(1, ids),
        "entropy": -(log_p.exp() * log_p).sum(1),
        "divergence": (log_p.exp() * (log_p - log_q)).sum(1),
        "teacher_logprobs": log_q.gather(1, ids),
    }

    own_hidden, own_weight = hidden.detach().requires_grad_(), shard(weight).requires_grad_()
    options = {"temperature": TEMPERATURE, "chunk_size": 4, "top_k": 5, "top_k_of": top_k_of, "top1": True, "alpha": 1}
    student = Source(own_hidden, own_weight, rows, 1.3, softcap=3.0)
    teacher = [Source(states, shard(matrix), rows, share, softcap=cap) for states, matrix, share, cap in theirs]
    found = two_pass(Head(student, teacher, ids[:, :1], Request(group=dist.group.WORLD, vocab_size=VOCAB, **options)))
    assert torch.equal(found["ids"], ids)
    assert torch.equal(found["top1"], log_p.argmax(1)) and torch.equal(found["teacher_top1"], log_q.argmax(1))
    torch.testing.assert_close({name: found[name].double() for name in wanted}, wanted, atol=1e-5, rtol=1e-5)

    for scores in (wanted, found):
        sum((scores[name] * random(*scores[name].shape, seed=9)).sum() for name in list(wanted)[:3]).backward()
    dist.all_reduce(own_hidden.grad)
    for actual, expected in ((own_hidden.grad, hidden.grad), (own_weight.grad, shard(weight.grad))):
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize("top_k_of", ["student", "teacher"])
@pytest.mark.parametrize(
    "teachers", [[(1.0, 5.0)], [(1.0, None)], [(1.5, 2.0), (-0.5, 4.0), (0.2, None)]], ids=["other cap", "none", "sum"]
)
def test_every_score_and_its_gradient(teachers, top_k_of):
    on_ranks(2, compare, teachers, top_k_of)


def test_logits_that_the_cap_makes_equal_tie_and_have_no_gradient():
    weight = torch.tensor([[9e4], [8e4], [7e4], [-9e4]], device=ranks.device(), requires_grad=True)
    logprobs, ids = top_k_logprobs(Projection(torch.ones_like(weight[:1]), weight, softcap=30.0), 2)
    logprobs.sum().backward()
    assert ids.tolist() == [[2, 1]]
    assert not weight.grad.any()


def test_bf16_keeps_the_gradient_near_the_cap():
    grads = []
    for dtype in (torch.bfloat16, torch.float64):
        hidden = torch.tensor([[112, 128]], dtype=dtype, device=ranks.device(), requires_grad=True)
        logits = Projection(hidden, torch.eye(2).to(hidden), softcap=30.0)
        logprobs_and_entropy(logits, torch.zeros(1, dtype=torch.long, device=hidden.device))[0].backward()
        grads.append(hidden.grad.double())
    torch.testing.assert_close(*grads, atol=0, rtol=1e-2)


def test_a_cap_must_be_positive():
    with pytest.raises(InputError, match="softcap: must be above 0"):
        top_k_logprobs(Projection(torch.ones(1, 2), torch.ones(3, 2), softcap=0.0), 1)
