"""A quantized folder, and Ministral 3's scale on its queries, on the CUDA branches in bf16."""

import json

import pytest
from support import published
from support.device import on_device
from support.quantized import LINEAR, by_transformers, quantize

from benchmarks.gpu_check.parity import error_of, gradients_of

ROPE = published.CONFIGS[published.MINISTRAL]["text_config"]["rope_parameters"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"share_prefixes": False, "packing": False}])
def test_ministral_from_fp8(tmp_path, options):
    # The scale is made steep, so that leaving it out would show through bf16's rounding.
    rope = ROPE | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 1.0}
    config = published.CONFIGS[published.MINISTRAL]["text_config"] | {"rope_parameters": rope, "pad_token_id": None}
    plain = published.write(published.shrunk(config, hidden_size=64, num_hidden_layers=2), tmp_path / "plain")
    config = json.loads((tmp_path / "plain/config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    folder = quantize(plain, tmp_path / "fp8", by_transformers(None), config, LINEAR)
    (gradients,) = on_device(1, gradients_of, folder, **options)
    error, tolerance = error_of(plain, gradients)
    assert error <= tolerance
