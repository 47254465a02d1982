"""Steps of `megatron-rl train`: their speed, and their memory against the plan's."""

import json
import random
import statistics
from unittest import mock

from benchmarks.gpu_check.runner import row
from benchmarks.gpu_check.shapes import QWEN3_1_7B, SMALL
from megatron_rl.distributed import ranks
from megatron_rl.training import loop
from megatron_rl.training.memory.estimate import GIB, estimate
from megatron_rl.training.memory.workload import workload_of
from megatron_rl.training.prepare import prepare_run
from megatron_rl.training.saving import Saver

# Random weights earn it half of the time, so that every group has a gradient.
_REWARD = "def even_length(completion):\n    return len(completion) % 2\n"


def rows(folder, small):
    model, steps, prompts, length, new = (SMALL, 2, 2, 8, 3) if small else (QWEN3_1_7B, 10, 8, 512, 128)
    generator = random.Random(0)
    texts = [" ".join(map(str, generator.choices(range(model["vocab_size"] - 1), k=length))) for _ in range(64)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    (folder / "reward.py").write_text(_REWARD)
    rl = {"prompts": str(folder / "prompts.jsonl"), "rewards": f"{folder / 'reward.py'}:even_length"}
    rl |= {"group_size": 8, "max_new_tokens": new, "max_tokens_per_micro_batch": 8192}
    config = {"global_batch_size": 8 * prompts, "train_iters": steps, "lr": 1e-6, "save": str(folder / "run"), "rl": rl}
    (folder / "run.json").write_text(json.dumps(model | config))

    prepared = prepare_run(str(folder / "run.json"))
    work = workload_of(prepared, 1, on_gpu=True)
    ranks.join_world()
    with mock.patch.object(Saver, "save"):  # Writing 24 GB could take most of this part's time.
        loop.train(prepared)

    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    warm = lines[1:]  # The first step compiles kernels.
    trained = sum(not line["skipped"] and line["grad_norm"] > 0 for line in lines)
    yield row(f"steps with a finite gradient, of {steps}", trained, trained == steps)
    yield row("tokens a second, whole step", statistics.median(line["tokens_per_second"] for line in warm))
    computed = statistics.median(line["tokens/computed"] / line["time/training"] for line in warm)
    yield row("tokens computed a second, in training", computed)
    yield row("MFU in training", statistics.median(line["mfu"] for line in warm) if "mfu" in warm[0] else "unknown GPU")
    peak = max(line["memory/peak_gib"] for line in lines)
    expected, worst = (estimate(work, lengths).peak / GIB / peak for lengths in (work.expected, work.worst))
    yield row("peak memory, GiB", peak)
    yield row("expected memory over the peak", expected, abs(expected - 1) <= 0.25)
    yield row("worst-case memory over the peak", worst, worst >= 1)
