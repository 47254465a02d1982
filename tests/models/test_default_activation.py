"""Megatron's default block has the form of GELU that Megatron's pretraining computes."""

import pytest
import torch
from megatron.core.fusions.fused_bias_gelu import bias_gelu

from megatron_rl.models.arguments import Arguments
from megatron_rl.models.megatron_config import transformer_config
from megatron_rl.models.spec import find_model_spec

SIZES = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": 8}
INPUTS = torch.linspace(-4, 4, 33)


def activations(**flags):
    arguments = Arguments(**SIZES, **flags)
    return transformer_config(arguments, find_model_spec(arguments), [2], use_transformer_engine=False).activation_func(
        INPUTS
    )


def test_the_default_is_that_of_megatrons_fused_kernel():
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(activations(), bias_gelu(torch.zeros(1), INPUTS), atol=1e-6, rtol=0)
    assert find_model_spec(Arguments(**SIZES)).hf_config.activation_function == "gelu_new"


@pytest.mark.parametrize("flag", ["bias_gelu_fusion", "add_bias_linear"])
def test_without_that_kernel_gelu_is_exact(flag):
    assert torch.equal(activations(**{flag: False}), torch.nn.functional.gelu(INPUTS))
