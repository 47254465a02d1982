"""`verify` compares which parameters are trained, as well as their gradients."""

import math

import torch
from support.commands import ONE_RANK, write
from support.ranks import on_ranks, use_layout

from megatron_rl.commands.verify.compare import compare
from megatron_rl.training.prepare import prepare_run

PROVIDER = """
    from megatron.core.models.gpt import GPTModel

    def provider(**arguments):
        model = GPTModel(**arguments)
        model.decoder.layers[0].mlp.linear_fc2.weight.requires_grad_(False)
        model.decoder.final_layernorm.weight.requires_grad_(model.config.tensor_model_parallel_size == 1)
        return model
"""


def errors_of(provider):
    prepared = prepare_run("tiny", [*ONE_RANK, "tensor_model_parallel_size=2", f"rl.model_provider={provider}"])
    use_layout({})
    errors, tolerance = compare(prepared.config, prepared.plan, torch.float32)
    use_layout(prepared.config.engine_options)
    return {name: error for name, error in errors.items() if not error <= tolerance}


def test_a_parameter_that_only_one_layout_trains_is_a_mismatch(tmp_path):
    write(tmp_path, "frozen_norm.py", PROVIDER)
    mismatches = on_ranks(2, errors_of, f"{tmp_path}/frozen_norm.py:provider")
    assert mismatches == [{"decoder.final_layernorm.weight": math.inf}] * 2
