"""The host memory that loading a quantized folder takes, with tensors of the published sizes. `-s` prints it."""

import json
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import published
from support.published import CONFIGS, shrunk
from support.ranks import on_ranks, use_layout

from megatron_rl.learner import plan as plan_module
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import read_model_spec
from megatron_rl.weights.export import blank_model

MIB = 2**20
BUFFERS = 28 * MIB  # Less than any matrix here: the file's mapped pages, the rows being decoded, and torch's code.
FP8 = CONFIGS["deepseek-ai/DeepSeek-V3"]["quantization_config"]
CASES = {
    "FP8": shrunk(CONFIGS["Qwen/Qwen3-8B"] | {"quantization_config": FP8}, hidden_size=4096, intermediate_size=12288),
    "MXFP4": shrunk(CONFIGS["openai/gpt-oss-20b"], hidden_size=2880, intermediate_size=2880),
    "INT4": shrunk(
        CONFIGS["moonshotai/Kimi-K2.5"]["text_config"],
        hidden_size=7168,
        moe_intermediate_size=2048,
        n_routed_experts=4,
        first_k_dense_replace=0,
    ),
}


def encoded(encoding, name, shape):
    """Return tensors of the right types and shapes. Their values don't matter here."""
    if encoding == "MXFP4":
        blocks = torch.ones(shape[0], shape[2], shape[1] // 32, 16, dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full_like(blocks[..., 0], 127)}
    rows, columns = shape
    if encoding == "INT4":
        scales = torch.ones(rows, columns // 32, dtype=torch.bfloat16)
        return {f"{name}_packed": torch.ones(rows, columns // 8, dtype=torch.int32), f"{name}_scale": scales}
    values = torch.full(shape, 56, dtype=torch.uint8).view(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": torch.ones(rows // 128, columns // 128)}


def growth_while_loading(folder):
    """Return the bytes of this rank's shards, by how many more its resident memory peaks, and the seconds."""
    use_layout({})
    plan = plan_module.ModelPlan.resolve(Arguments(hf_model=folder, bf16=True))
    plan.initialize()
    model = plan.build_blank()
    shards = sum(parameter.detach().zero_().nbytes for parameter in model.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, start = psutil.Process().memory_info().rss, time.process_time()
    plan_module._load_folder(model, plan.spec, folder, "hf_model")
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return shards, peak - before, time.process_time() - start


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it reads a Linux host's peak")
@pytest.mark.parametrize("encoding", CASES)
def test_loading_takes_the_shards_and_one_matrix(tmp_path, encoding):
    config = CASES[encoding] | {"num_hidden_layers": 1}
    config |= {"layer_types": ["full_attention"]} if "layer_types" in config else {}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = read_model_spec(str(tmp_path))
    blanks = blank_model(spec, torch.bfloat16, torch.device("meta")).state_dict()
    tensors, largest = {}, 0
    for name, blank in (blanks if encoding == "MXFP4" else spec.family.plain(blanks)).items():
        if blank.nbytes < 8 * MIB:
            tensors[name] = torch.zeros(blank.shape, dtype=torch.bfloat16)
        else:
            tensors |= encoded(encoding, name, blank.shape)
            largest = max(largest, 2 * blank.shape[-2:].numel())
    published.rewrite(tmp_path, tensors)
    ((shards, growth, seconds),) = on_ranks(1, growth_while_loading, str(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    print(f"{encoding}, in MiB: shards {shards / MIB:.0f}, largest matrix {largest / MIB:.0f}", end=", ")
    print(f"peak beyond the shards {growth / MIB:.0f}. Loading took {seconds:.1f} s.")
    assert largest / 2 < growth < largest + BUFFERS
