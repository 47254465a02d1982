"""The cosines that a decoding step's layers share, against Megatron's own RoPE."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core.transformer import attention

from megatron_rl.decoding.rope import shared_cosines


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("channels", "interleaved", "cosines"), [(8, False, 2), (4, False, 4), (8, True, 4)])
def test_layers_share_their_cosines_and_no_bit_changes(dtype, channels, interleaved, cosines):
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(5, 1, 3, 24, generator=generator).to(dtype)[..., 8:16]
    tables = 100 * torch.randn(2, 5, 1, 1, channels, generator=generator)
    config = SimpleNamespace(apply_rope_fusion=False, rotary_interleaved=interleaved, multi_latent_attention=False)
    options = {"config": config, "cu_seqlens": None, "mscale": 1.3, "cp_group": mock.Mock()}

    def four_layers():
        return torch.stack([attention.apply_rotary_pos_emb(states, angles, **options) for angles in 2 * list(tables)])

    original, wanted = attention.apply_rotary_pos_emb, four_layers()
    with shared_cosines(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        assert torch.equal(four_layers(), wanted)
    assert sum(event.name == "aten::cos" for event in profiler.events()) == cosines
    assert attention.apply_rotary_pos_emb is original
