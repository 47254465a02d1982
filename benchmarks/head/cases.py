"""Shapes and cases."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    vocab: int
    dtype: str


@dataclass(frozen=True)
class Case:
    title: str
    half: bool = False
    distill: bool = False


CPU_SHAPE = Shape(4096, 576, 49152, "float32")
GPU_SHAPE = Shape(16384, 4096, 151936, "bfloat16")

CASES = {
    "ppo": Case("PPO with entropy, all tokens"),
    "ppo_half": Case("PPO with entropy, half of the tokens", half=True),
    "jsd": Case("Top-100 JSD with a tail, live teacher", distill=True),
}

# The most by which a loss or a gradient may differ, relative to its norm.
TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
