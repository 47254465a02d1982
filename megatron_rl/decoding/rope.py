"""Spares a decoding step Megatron's unfused RoPE, which computes the same cosines and sines twice in each layer."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.transformer import TransformerConfig, attention
from torch import Tensor


@contextmanager
def shared_cosines() -> Iterator[None]:
    """Make the attention layers of one forward pass share their cosines and sines. No bit of a result changes."""
    cosines_and_sines = functools.cache(_cosines_and_sines)  # A tensor's hash is its identity.

    def rotate(states: Tensor, angles: Tensor, config: TransformerConfig, mscale: float, **options: Any) -> Tensor:
        channels = states.shape[-1]
        has_other_layout = config.rotary_interleaved or config.multi_latent_attention or angles.shape[-1] != channels
        if config.apply_rope_fusion or has_other_layout or options.get("cu_seqlens") is not None:
            return apply_rotary_pos_emb(states, angles, config=config, mscale=mscale, **options)
        cosines, sines = cosines_and_sines(angles, mscale, states.dtype)
        return states.roll(channels // 2, -1).mul_(sines).add_(states * cosines)

    original, attention.apply_rotary_pos_emb = attention.apply_rotary_pos_emb, rotate
    try:
        yield
    finally:
        attention.apply_rotary_pos_emb = original


def _cosines_and_sines(angles: Tensor, scale: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Compute the factors of the channels, and of the channels with their halves swapped."""
    sines = angles.sin() * scale
    sines[..., : angles.shape[-1] // 2].neg_()
    return (angles.cos() * scale).to(dtype), sines.to(dtype)
