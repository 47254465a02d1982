"""PPO beside score centering on a tiny task, with samples that are four updates old, over several seeds."""

import contextlib
import io
import statistics
import tempfile
from pathlib import Path

from benchmarks.results import new_parser, positive, table, write
from megatron_rl.distributed import launch
from megatron_rl.training import loop
from megatron_rl.training.prepare import prepare_run
from megatron_rl.training.run_folder import read_lines

LOSSES = ("ppo", "score_centered")
SETTINGS = ["tensor_model_parallel_size=1", "pipeline_model_parallel_size=1", "num_layers=1", "vocab_size=16"]
SETTINGS += ["global_batch_size=32", "rl.group_size=8", "rl.max_new_tokens=1", "rl.max_staleness=4"]
LAST_STEPS = 10


def rewards_of(folder, loss, seed, steps):
    """Train `tiny` to name the next number, and return each step's mean reward."""
    save = folder / f"{loss}-{seed}"
    own = [f"rl.losses={loss}", f"seed={seed}", f"train_iters={steps}", f"save={save}"]
    with contextlib.redirect_stdout(io.StringIO()):
        loop.train(prepare_run("tiny", [*SETTINGS, *own]))
    return [line["reward/mean"] for line in read_lines(save / "metrics.jsonl")]


def compare(options):
    seeds, rows = range(1, options.repeats + 1), []
    with tempfile.TemporaryDirectory() as folder:
        for loss in LOSSES:
            runs = [rewards_of(Path(folder), loss, seed, options.steps) for seed in seeds]
            rows.append({"loss": loss, "rewards": runs})
    cells = []
    for row in rows:
        overall = [statistics.fmean(run) for run in row["rewards"]]
        final = [statistics.fmean(run[-LAST_STEPS:]) for run in row["rewards"]]
        summaries = [f"{statistics.fmean(values):.2f} ± {statistics.pstdev(values):.2f}" for values in (overall, final)]
        cells.append([row["loss"], *summaries, ", ".join(f"{value:.2f}" for value in final)])
    header = ["", "reward over all steps", f"in the last {LAST_STEPS}", "the latter, by seed"]
    write(options.out, "staleness", {"rows": rows}, table(header, cells))


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--repeats", type=positive, default=5, help="the number of seeds")
    parser.add_argument("--steps", type=positive, default=70)
    raise SystemExit(launch.run(compare, (parser.parse_args(),), 1, 10, 1))


if __name__ == "__main__":
    main()
