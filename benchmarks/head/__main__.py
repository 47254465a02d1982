"""Time and peak memory of the output layer, forward and backward, beside its peers."""

import math
import os
import statistics
import sys
from dataclasses import asdict, replace

import torch

from benchmarks.head import launch, report
from benchmarks.head.cases import CASES, CPU_SHAPE, GPU_SHAPE, TOLERANCE, Shape
from benchmarks.head.contenders import CONTENDERS
from benchmarks.results import new_parser, positive


def parse():
    gpus, parser = torch.cuda.device_count(), new_parser(__doc__)
    shape = GPU_SHAPE if gpus else CPU_SHAPE
    for name in ("tokens", "hidden", "vocab"):
        parser.add_argument(f"--{name}", type=positive, default=getattr(shape, name))
    parser.add_argument("--dtype", choices=TOLERANCE, default=shape.dtype)
    parser.add_argument("--repeats", type=positive, default=15 if gpus else 7, help="slow peers and TP 2 get a third")
    parser.add_argument("--tp", type=positive, nargs="+", default=[1] if gpus == 1 else [1, 2])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="ours and the products always run")
    parser.add_argument("--no-memory", action="store_true", help="take times alone")
    options = parser.parse_args()
    if options.tokens % 2 or options.vocab < 256:
        parser.error("--tokens must be even, and --vocab at least 256")
    if any(options.vocab % tp or options.hidden % tp for tp in options.tp):
        parser.error("each --tp must divide --vocab and --hidden")
    if gpus and max(options.tp) > gpus:
        parser.error(f"--tp {max(options.tp)} needs as many GPUs, and there are {gpus}")
    return options


def time_rows(shape, tp, cases, names, repeats):
    rows = []
    for case, results in launch.on_ranks(tp, "timings", shape, cases, names, repeats).items():
        medians = {name: statistics.median(row["seconds"]) for name, row in results.items() if "seconds" in row}
        for name, row in results.items():
            if name in medians:
                row["median_seconds"] = medians[name]
                row |= {f"over_{base}": medians[name] / medians[base] for base in ("products", "ours")}
            if "error" in row:
                row["agrees"] = row["error"] <= TOLERANCE[shape.dtype]
            rows.append({"tp": tp, "case": case, "contender": name, **row})
    return rows


def add_memory(shape, tp, rows):
    """Ours in every case and at ten times the tokens; the peers with all tokens, where they need the most."""
    probes = []
    for row in rows:
        case, name = row["case"], row["contender"]
        if "seconds" in row and name != "products" and (name == "ours" or case == "ppo"):
            probes.append((row, "extra_bytes", (shape, case, name)))
        if (tp, case, name) == (1, "ppo", "ours"):
            probes.append((row, "extra_bytes_at_10x", (replace(shape, tokens=10 * shape.tokens), case, name)))
    # A process's peak only rises, so each probe needs its own. CUDA's allocator can start its count again.
    for group in [probes] if torch.cuda.is_available() else [[probe] for probe in probes]:
        peaks = launch.on_ranks(tp, "memory", [probe for _, _, probe in group])
        for (row, key, _), peak in zip(group, peaks, strict=True):
            row[key] = peak
            print(f"TP {tp}, {CASES[row['case']].title}: {row['contender']} {key} {peak:,}", flush=True)


def main():
    options = parse()
    shape = Shape(options.tokens, options.hidden, options.vocab, options.dtype)
    names = [name for name in CONTENDERS if name in ("products", "ours", *(options.only or CONTENDERS))]
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's advice for tensor parallelism.
    launch.preload(names)
    rows = []
    for tp in options.tp:
        repeats = options.repeats if tp == min(options.tp) else math.ceil(options.repeats / 3)
        new = time_rows(shape, tp, options.cases, names, repeats)
        if not options.no_memory:
            add_memory(shape, tp, new)
        rows += new
    report.write_all(options.out, {"shape": asdict(shape), "tolerance": TOLERANCE[shape.dtype], "rows": rows})
    if differing := sorted({row["contender"] for row in rows if not row.get("agrees", True)}):
        sys.exit(f"The loss or gradients disagree for: {', '.join(differing)}.")


if __name__ == "__main__":
    main()
