"""Engine.forward_backward on the same samples, packed and in three kinds of padding."""

import statistics
import sys

import torch

from benchmarks.engines import TOLERANCE, VOCAB, small_llama, timed
from benchmarks.results import new_parser, positive, relative_error, table, write
from megatron_rl import Engine

SHORTEST = 16


def make_samples(count, longest):
    """Lengths evenly spread from the shortest to the longest, in random order."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.linspace(SHORTEST, longest, count).long()[torch.randperm(count, generator=generator)]
    return [
        {"tokens": torch.randint(VOCAB, (n,), generator=generator), "loss_mask": (torch.arange(n) > 0).float()}
        for n in lengths.tolist()
    ]


def padded_to(sample, length):
    """The Engine drops trailing tokens that have no loss, so the last one gets a weight too small to matter."""
    missing = length - len(sample["tokens"])
    padded = {name: torch.nn.functional.pad(values, (0, missing)) for name, values in sample.items()}
    if missing:
        padded["loss_mask"][-1] = 1e-8
    return padded


def layouts(samples, size, longest):
    """title -> (packing, samples)."""
    arrivals = [samples[start : start + size] for start in range(0, len(samples), size)]
    in_order = [padded_to(sample, max(len(s["tokens"]) for s in group)) for group in arrivals for sample in group]
    return {
        "packed": (True, samples),
        "sorted by length, then padded (packing=False)": (False, samples),
        "padded to each micro-batch's longest, in arrival order": (False, in_order),
        "padded to seq_length": (False, [padded_to(sample, longest) for sample in samples]),
    }


def measure(options):
    samples = make_samples(options.samples, options.longest)
    model = small_llama(options.hidden, layers=2) | {"micro_batch_size": options.micro_batch_size}
    engines = {packing: Engine(**model, packing=packing) for packing in (True, False)}
    for engine in engines.values():
        timed(engine, samples[:2])
    contenders = layouts(samples, options.micro_batch_size, options.longest)
    seconds, gradients = {title: [] for title in contenders}, {}
    for _ in range(options.repeats):
        for title, (packing, batch) in contenders.items():
            taken, gradients[title] = timed(engines[packing], batch)
            seconds[title].append(taken)
    return [
        {
            "layout": title,
            "seconds": taken,
            "median_seconds": statistics.median(taken),
            "over_packed": statistics.median(taken) / statistics.median(seconds["packed"]),
            "error": relative_error(gradients[title], gradients["packed"]),
        }
        for title, taken in seconds.items()
    ]


def main():
    parser = new_parser(__doc__)
    defaults = {"samples": 32, "micro_batch_size": 8, "longest": 1024, "hidden": 256, "repeats": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, default=default)
    options = parser.parse_args()
    if options.longest < SHORTEST or options.hidden % 8:
        parser.error(f"--longest must be at least {SHORTEST}, and --hidden a multiple of 8")
    rows = measure(options)
    cells = [[r["layout"], f"{r['median_seconds']:.3f}", f"{r['over_packed']:.2f}", f"{r['error']:.0e}"] for r in rows]
    write(
        options.out,
        "packing",
        {"settings": {name: getattr(options, name) for name in defaults}, "rows": rows},
        f"{options.samples} samples with lengths evenly spread from {SHORTEST} to {options.longest:,}, "
        f"{options.micro_batch_size} a micro-batch; 2 layers, hidden {options.hidden}, vocabulary {VOCAB:,}.",
        table(["", "median, s", "x packed", "gradient's relative error"], cells),
        "For the last two rows the samples are padded before the Engine gets them. No row computes logits for padding.",
    )
    if any(row["error"] > TOLERANCE for row in rows):
        sys.exit("The gradients disagree.")


if __name__ == "__main__":
    main()
