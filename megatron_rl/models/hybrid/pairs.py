"""A pattern such as "*-*E" is a GPT whose layers are each split in two. This translates between the two shapes.

So such a hybrid model has a Hugging Face family, and each of the two loads the other's checkpoints.
"""

import re
from dataclasses import replace

from megatron_rl.models.extra_arguments import PATTERNS
from megatron_rl.models.families.family import Shape
from megatron_rl.models.hybrid.pattern import DENSE, EXPERTS
from megatron_rl.models.layer_spec import layers_of

_PAIRS = re.compile(r"([*+G][-E])+")


def is_in_pairs(pattern: str | None) -> bool:
    """Say whether a pattern alternates between MLPs and the mixers that a GPT can have."""
    return bool(_PAIRS.fullmatch(pattern or ""))


def joined(shape: Shape) -> Shape:
    """Return the GPT that computes what a hybrid model in pairs does. Return any other shape as it is."""
    if not shape.pattern or not is_in_pairs(shape.pattern):
        return shape
    mixers, mlps = shape.pattern[::2], shape.pattern[1::2]
    block = {name: value[::2] if name in PATTERNS else value for name, value in shape.block.items()}
    block |= {"hybrid_layer_pattern": None, "moe_layer_freq": [int(symbol == EXPERTS) for symbol in mlps]}
    if "G" in mixers:
        block["experimental_attention_variant"] = "gated_delta_net"
        block["linear_attention_freq"] = [int(symbol == "G") for symbol in mixers]
    return replace(shape, num_layers=len(mixers), block=block)


def in_pairs(shape: Shape) -> Shape:
    """Return the hybrid model that has each of a GPT's layers as two."""
    pattern = ""
    for layer in layers_of(shape):
        assert layer.mixer is not None
        pattern += f"{layer.mixer.symbol}{EXPERTS if layer.has_experts else DENSE}"
    block = shape.block | {"hybrid_layer_pattern": pattern}
    for name in PATTERNS.keys() & block.keys():
        block[name] = [entry for entry in block[name] for _ in range(2)]
    return replace(shape, num_layers=len(pattern), block=block)
