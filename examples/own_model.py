"""A model of your own, in the two ways that Megatron users have one.

megatron-rl train tiny rl.model_provider=examples/own_model.py:build
megatron-rl train tiny 'spec=[examples/own_model.py, sandwich_layers]'
"""

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_layer import TransformerLayer

from megatron_rl import local_layer_spec


class SoftCapped(GPTModel):
    """Its logits stay between -10 and 10."""

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        return 10 * torch.tanh(output / 10) if self.post_process else output


def build(**arguments):
    """Called for each of this rank's pipeline stages, with what `GPTModel` would get."""
    return SoftCapped(**arguments)


class SandwichLayer(TransformerLayer):
    """One more norm, on the layer's output."""

    def __init__(self, config, submodules, **options):
        super().__init__(config, submodules, **options)
        self.output_norm = type(self.input_layernorm)(config, config.hidden_size)

    def forward(self, *args, **kwargs):
        states, context = super().forward(*args, **kwargs)
        return self.output_norm(states), context


def sandwich_layers(config, vp_stage):
    block = local_layer_spec(config, vp_stage=vp_stage)
    for layer in block.layer_specs:
        layer.module = SandwichLayer
    return block
