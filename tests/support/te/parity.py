"""One comparison with the oracle that serves both machines. The real fused attention has no float32."""

import copy
import functools

import pytest
import torch

from support import oracle
from support.parity import train
from support.te import ON_GPU, on_te_ranks

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
# None of these clips, so that bf16's rounding can't switch a token's gradient off.
LOSSES = {"kl": {"estimator": "k2"}, "entropy": {"weight": 0.3}, "cross_entropy": {}}
_ROUTING_MARGIN = 0.08


def options_for(dtype):
    return {"transformer_impl": "transformer_engine", "bf16": dtype == torch.bfloat16}


@functools.cache
def make_samples(folder):
    """The oracle's, without any token that is so near a tie between experts that rounding could reroute it."""
    model, samples = oracle.load(folder), copy.deepcopy(oracle.make_samples(folder))
    if hasattr(model.config, "num_experts_per_tok"):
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


def _rounded(model, dtype, precision):
    """A copy that computes in `precision`, with the weights that `dtype` can hold. RoPE's buffers stay float32."""
    model = oracle.load(model) if isinstance(model, str) else copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.grad = None
        parameter.data = parameter.data.to(dtype).to(precision)
    return model


def _distances(actual, wanted):
    """Each tensor's error by norm. In bf16 the largest entry's error varies threefold between correct programs."""
    assert actual.keys() == wanted.keys()
    floor = max(tensor.norm() for tensor in wanted.values()) / 100
    return {name: float((actual[name].float() - t).norm() / max(t.norm(), floor)) for name, t in wanted.items()}


class Expected:
    """The oracle's result, to 1e-5; in bf16, to twice the error that transformers itself makes there."""

    def __init__(self, model, samples, losses=LOSSES, *, dtype=DTYPE, teacher=None, aux=0.0):
        def computed_in(precision):
            parts = [(1, _rounded(teacher, dtype, precision))] if teacher else ()
            return oracle.expected(_rounded(model, dtype, precision), samples, losses, teacher=parts, aux=aux)

        self.metrics, self.gradients = computed_in(torch.float32)
        self.is_exact = dtype == torch.float32
        self.tolerance = 1e-5 if self.is_exact else 2 * max(_distances(computed_in(dtype)[1], self.gradients).values())
        assert self.tolerance < 0.1

    def assert_matches(self, result, convert=lambda gradients: gradients):
        """One rank's (metrics, gradients). `convert` gives the oracle's gradients that rank's names and shards."""
        (metrics, gradients), wanted = result, convert(self.gradients)
        if self.is_exact:
            oracle.assert_matches([result], (self.metrics, wanted))
            return
        assert {name: metrics[name] for name in self.metrics} == pytest.approx(
            self.metrics, rel=self.tolerance, abs=1e-5
        )
        for name, distance in _distances(gradients, wanted).items():
            assert distance <= self.tolerance, f"{name} is off by {distance:.2e}"
        norms = [torch.nn.utils.get_total_norm(tensors.values()).item() for tensors in (gradients, wanted)]
        assert norms[0] == pytest.approx(norms[1], rel=0.01)


def check(model, shape, losses=LOSSES, *, dtype=DTYPE, teacher=None, **options):
    samples, options = make_samples(model), shape[1] | options_for(dtype) | options
    if teacher:
        options["teacher"] = {"hf_model": teacher}
    results = on_te_ranks(shape[0], train, model, samples, losses, **options)
    expected = Expected(model, samples, losses, dtype=dtype, teacher=teacher, aux=options.get("moe_aux_loss_coeff", 0))
    for result in results:
        expected.assert_matches(result)
