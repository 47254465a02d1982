"""Losses, divergences, advantages, corrections, aggregation and metrics. They know nothing of ranks or scale.

It may use head/, types/, distributed/ and base/, and needs no Megatron.

Axis suffixes: N loss tokens, B sequences, T positions, G the samples of a group, K the top-k.
"""

# These register their losses and advantages.
from megatron_rl.objectives import returns  # noqa: F401
from megatron_rl.objectives.losses import (  # noqa: F401
    distill,
    flow,
    policy,
    preference,
    regularizers,
    score_centered,
    value,
)
