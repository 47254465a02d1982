"""The estimate of memory, against the live bytes of real runs on the simulated device."""

import json
import random

import pytest
from support.device import on_device
from support.device.commands import run_command
from support.parity import RECOMPUTED

from megatron_rl.models.mixers import gated_delta_net
from megatron_rl.training.memory.estimate import estimate
from megatron_rl.training.memory.weights import CUBLAS_WORKSPACE
from megatron_rl.training.memory.workload import workload_of
from megatron_rl.training.prepare import prepare_run

VOCAB = 1024
SHAPE = {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
SAMPLES = {"samples": "samples.jsonl", "losses": "ppo"}
PROMPTS = {"prompts": "prompts.jsonl", "rewards": "last_number", "group_size": 4, "max_new_tokens": 8}
BY_ROWS = {"micro_batch_size": 4}
# For each: the number of ranks, the model, Megatron's keys, and those under `rl`.
SET_UPS = {
    "dense": (1, "deep", BY_ROWS, SAMPLES),
    "moe": (1, "moe", BY_ROWS, SAMPLES),
    "delta": (1, "delta", BY_ROWS, SAMPLES),
    "gemma": (1, "gemma", BY_ROWS, SAMPLES),
    "lora": (1, "deep", BY_ROWS, SAMPLES | {"lora": {"rank": 8}}),
    "critic": (1, "dense", BY_ROWS, PROMPTS | {"critic": True, "advantage": "gae", "losses": ["ppo", "value"]}),
    "teacher": (1, "dense", BY_ROWS, SAMPLES | {"losses": "distill", "teacher": "deep"}),
    "recomputed": (1, "deep", BY_ROWS | RECOMPUTED, SAMPLES),
    "tp2": (2, "deep", {"tensor_model_parallel_size": 2, "sequence_parallel": True} | BY_ROWS, SAMPLES),
    "pp2": (2, "deep", {"pipeline_model_parallel_size": 2, "micro_batch_size": 2}, SAMPLES),
    "sampling": (1, "deep", {"global_batch_size": 32}, PROMPTS | {"max_new_tokens": 24}),
    "budget": (1, "deep", {}, SAMPLES | {"max_tokens_per_micro_batch": 512, "losses": ["ppo", "kl"]}),
    "padded": (1, "deep", BY_ROWS, SAMPLES | {"packing": False}),
    "float32": (1, "deep", BY_ROWS | {"bf16": False}, SAMPLES),
    "offloaded": (1, "deep", {"optimizer_cpu_offload": True}, SAMPLES),
    "embedded": (1, "deep", {"global_batch_size": 32}, PROMPTS | {"sampler": "embedded"}),
    "cp2": (2, "deep", {"context_parallel_size": 2} | BY_ROWS, SAMPLES),
    "ep2": (2, "moe", {"expert_model_parallel_size": 2} | BY_ROWS, SAMPLES),
    "dp2": (2, "deep", {"use_distributed_optimizer": True, "overlap_grad_reduce": True}, SAMPLES),
    "virtual": (2, "deep", {"pipeline_model_parallel_size": 2, "num_layers_per_virtual_pipeline_stage": 1}, SAMPLES),
}
QUICK = [("dense", False), ("dense", True), ("sampling", False), ("recomputed", True), ("pp2", False)]


def write_config(folder, model, name):
    _, kind, options, rl = SET_UPS[name]
    generator = random.Random(0)
    samples, prompts = [], []
    for _ in range(16):
        length = generator.randint(100, 200)
        tokens = generator.choices(range(VOCAB - 1), k=length)
        sample = {"tokens": tokens, "loss_mask": [0] * 20 + [1] * (length - 20)}
        samples.append(sample | {"advantages": generator.gauss(0, 1), "sampling_logprobs": [-7.0] * length})
        prompts.append({"prompt": " ".join(map(str, tokens[: length // 2])), "answer": "1"})
    for file, rows in (("samples.jsonl", samples), ("prompts.jsonl", prompts)):
        (folder / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    if "teacher" in rl:
        rl = rl | {"teacher": {"hf_model": model(rl["teacher"], **SHAPE)}}
    config = {"hf_model": model(kind, **SHAPE), "tokenizer_type": "NullTokenizer", "vocab_size": VOCAB, "save": "run"}
    config |= {"global_batch_size": 8, "seq_length": 1024, "train_iters": 2, "lr": 1e-5, "rl": rl}
    (folder / "run.json").write_text(json.dumps(config | options))


def measured_and_estimated(folder, size):
    from support.device import patches
    from support.device.ledger import LEDGER

    patches.skip_the_interpreter()
    peaks = []  # The run resets the peak at each step, for its own metric.
    reset = LEDGER.reset_peak
    LEDGER.reset_peak = lambda: (peaks.append((LEDGER.peak_bytes, LEDGER.peak_line)), reset())
    code, output = run_command(folder, "train", "run.json")
    assert code == 0, output
    work = workload_of(prepare_run("run.json"), size, on_gpu=True)
    return max(*peaks, (LEDGER.peak_bytes, LEDGER.peak_line)), estimate(work, work.expected), estimate(work, work.worst)


@pytest.mark.parametrize(
    ("name", "with_te"),
    [
        pytest.param(name, with_te, marks=() if (name, with_te) in QUICK else pytest.mark.slow)
        for name in SET_UPS
        for with_te in (False, True)
        if not (with_te and name in ("float32", "offloaded", "embedded", "dp2", "virtual", "budget", "critic", "delta"))
        if with_te or name != "gemma"
    ],
)
def test_the_worst_case_is_never_under_the_peak_and_the_expected_one_is_near(
    model, tmp_path, record_property, name, with_te
):
    if name == "delta" and not gated_delta_net.is_in_megatron():
        pytest.skip("needs megatron-core 0.21")
    write_config(tmp_path, model, name)
    size = SET_UPS[name][0]
    results = on_device(size, measured_and_estimated, tmp_path, size, with_te=with_te)
    (peak, line), (_, expected, worst) = max(found[0] for found in results), results[0]
    workspace = CUBLAS_WORKSPACE * with_te  # It would dwarf so small a model, and so make the bound an empty one.
    record_property("ratios", [(found.peak - workspace) / (peak - workspace) for found in (expected, worst)])
    assert worst.peak >= peak, f"the peak is at {line}"
    assert expected.peak - workspace == pytest.approx(peak - workspace, rel=0.25)
