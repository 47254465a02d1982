"""Comparing gradients in half precision, where the bound is what rounding costs transformers itself."""

import copy
import functools

import torch

from support import oracle

# None of these clips, so that bf16's rounding can't switch a token's gradient off.
LOSSES = {"kl": {"estimator": "k2"}, "entropy": {"weight": 0.3}, "cross_entropy": {}}
_ROUTING_MARGIN = 0.08


@functools.cache
def samples_without_ties(folder):
    """The oracle's, without any token that is so near a tie between experts that rounding could reroute it."""
    model, samples = oracle.load(folder), copy.deepcopy(oracle.make_samples(folder))
    chosen = getattr(model.config, "num_experts_per_tok", None)
    if chosen and chosen != getattr(model.config, "num_local_experts", None):
        for sample in samples:
            while (position := _first_near_tie(model, sample["tokens"])) is not None:
                sample["tokens"][position] = (sample["tokens"][position] + 1) % oracle.VOCAB
    return samples


@torch.no_grad()
def _first_near_tie(model, tokens):
    logits_LSE = torch.stack(model(torch.tensor([tokens]), output_router_logits=True).router_logits)
    best_LSK = logits_LSE.topk(model.config.num_experts_per_tok + 1).values
    near_S = (best_LSK[..., -2] - best_LSK[..., -1] < _ROUTING_MARGIN).any(0)
    return int(near_S.nonzero()[0]) if near_S.any() else None


def rounded(model, dtype, precision):
    """A copy that computes in `precision`, with the weights that `dtype` can hold. RoPE's buffers stay float32."""
    model = oracle.load(model) if isinstance(model, str) else copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.grad = None
        parameter.data = parameter.data.to(dtype).to(precision)
    return model


def distances(actual, wanted):
    """Each tensor's error by norm. In bf16 the largest entry's error varies threefold between correct programs."""
    assert actual.keys() == wanted.keys()
    floor = max(tensor.norm() for tensor in wanted.values()) / 100
    return {name: float((actual[name].float() - t).norm() / max(t.norm(), floor)) for name, t in wanted.items()}


def expected_in(dtype, model, samples, losses=LOSSES, *, teacher=None, aux=0.0):
    """Return the oracle's metrics and gradients on weights rounded to `dtype`, and the tolerance in that precision."""

    def computed_in(precision):
        parts = [(1, rounded(teacher, dtype, precision))] if teacher else ()
        return oracle.expected(rounded(model, dtype, precision), samples, losses, teacher=parts, aux=aux)

    metrics, gradients = computed_in(torch.float32)
    tolerance = 1e-5 if dtype == torch.float32 else 2 * max(distances(computed_in(dtype)[1], gradients).values())
    assert tolerance < 0.1
    return metrics, gradients, tolerance
