"""The output layer's time under top-p and under score centering, over that of PPO on the whole vocabulary."""

import statistics
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.head import measure, steps
from benchmarks.head.cases import CASES, CPU_SHAPE, GPU_SHAPE, Shape
from benchmarks.head.problem import Problem
from benchmarks.results import new_parser, positive, table, write

MEAN_KEPT = 8
TOP_K = 8


def with_kept_ids(sample, vocab, huge=False):
    """Add kept sets of geometric sizes. Their ids are spread evenly, so tokens share fewer than in real text."""
    tokens = sample["tokens"]
    counts = torch.empty(len(tokens)).geometric_(1 / MEAN_KEPT).long().clamp(max=vocab)
    if huge:
        counts[-1] = vocab * 9 // 10
    rows = [(token + torch.arange(n) * (vocab // n)) % vocab for token, n in zip(tokens, counts, strict=True)]
    return sample | {"kept_ids": torch.cat(rows), "kept_counts": counts}


def with_top_k(sample, vocab):
    ids = (sample["tokens"][:, None] + torch.arange(TOP_K) * (vocab // TOP_K)) % vocab
    logprobs = sample["old_logprobs"].clamp(max=-3)[:, None].expand(-1, TOP_K)
    return sample | {"sampling_topk_ids": ids, "sampling_topk_logprobs": logprobs, "sampling_logprobs": logprobs[:, 0]}


VARIANTS = {
    "PPO": ("ppo", lambda sample, vocab: sample),
    f"PPO, {MEAN_KEPT} kept ids on average": ("ppo", with_kept_ids),
    "the same, and each sample has one set of 90% of the vocabulary": (
        "ppo",
        lambda sample, vocab: with_kept_ids(sample, vocab, huge=True),
    ),
    "the same small sets, with the entropy bonus": (["ppo", "entropy"], with_kept_ids),
    f"score_centered, top {TOP_K}": ("score_centered", with_top_k),
}


def main():
    parser, default = new_parser(__doc__), GPU_SHAPE if torch.cuda.is_available() else CPU_SHAPE
    for name in ("tokens", "hidden", "vocab"):
        parser.add_argument(f"--{name}", type=positive, default=getattr(default, name))
    parser.add_argument("--repeats", type=positive, default=7)
    options = parser.parse_args()
    shape = Shape(options.tokens, options.hidden, options.vocab, default.dtype)
    with tempfile.TemporaryDirectory() as folder:
        measure.join(0, 1, Path(folder, "store"))
        problem = Problem(shape, CASES["ppo"])
        runs = {
            title: steps.ours(problem, losses, [add(sample, shape.vocab) for sample in problem.samples])
            for title, (losses, add) in VARIANTS.items()
        }
        seconds = {title: [] for title in runs}
        for _ in range(options.repeats):
            for title, run in runs.items():
                seconds[title].append(measure.timed(run, problem)[0])
        torch.distributed.destroy_process_group()
    medians = {title: statistics.median(times) for title, times in seconds.items()}
    rows = [
        {"variant": title, "seconds": seconds[title], "over_ppo": medians[title] / medians["PPO"]} for title in runs
    ]
    cells = [[row["variant"], f"{medians[row['variant']] * 1000:,.0f}", f"{row['over_ppo']:.2f}"] for row in rows]
    write(
        options.out, "head.sampled", {"shape": asdict(shape), "rows": rows}, table(["", "median, ms", "x PPO"], cells)
    )


if __name__ == "__main__":
    main()
