"""One comparison with the oracle that serves both machines. The real fused attention has no float32."""

import pytest
import torch

from support import oracle
from support.parity import train
from support.rounding import LOSSES, distances, expected_in, samples_without_ties
from support.te import ON_GPU, on_te_ranks

DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def options_for(dtype):
    return {"transformer_impl": "transformer_engine", "bf16": dtype == torch.bfloat16}


class Expected:
    """The oracle's result, to 1e-5; in bf16, to twice the error that transformers itself makes there."""

    def __init__(self, model, samples, losses=LOSSES, *, dtype=DTYPE, teacher=None, aux=0.0):
        self.metrics, self.gradients, self.tolerance = expected_in(
            dtype, model, samples, losses, teacher=teacher, aux=aux
        )
        self.is_exact = dtype == torch.float32

    def assert_matches(self, result, convert=lambda gradients: gradients):
        """One rank's (metrics, gradients). `convert` gives the oracle's gradients that rank's names and shards."""
        (metrics, gradients), wanted = result, convert(self.gradients)
        if self.is_exact:
            oracle.assert_matches([result], (self.metrics, wanted))
            return
        assert {name: metrics[name] for name in self.metrics} == pytest.approx(
            self.metrics, rel=self.tolerance, abs=1e-5
        )
        for name, distance in distances(gradients, wanted).items():
            assert distance <= self.tolerance, f"{name} is off by {distance:.2e}"
        norms = [torch.nn.utils.get_total_norm(tensors.values()).item() for tensors in (gradients, wanted)]
        assert norms[0] == pytest.approx(norms[1], rel=0.01)


def check(model, shape, losses=LOSSES, *, dtype=DTYPE, teacher=None, **options):
    samples, options = samples_without_ties(model), shape[1] | options_for(dtype) | options
    if teacher:
        options["teacher"] = {"hf_model": teacher}
    results = on_te_ranks(shape[0], train, model, samples, losses, **options)
    expected = Expected(model, samples, losses, dtype=dtype, teacher=teacher, aux=options.get("moe_aux_loss_coeff", 0))
    for result in results:
        expected.assert_matches(result)
