"""What one PPO step with local=True costs a rank outside the model: seconds, and memory beyond the idle process.

It counts validation, advantages, the plan with shared prefixes, every micro-batch, the loss and the metrics, through
Megatron's schedule. The model's forward pass is a constant. On a GPU the loss would leave the host too.
"""

import os
import resource
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks.results import new_parser, positive, table, write

GROUP = 8


def own_samples(groups, length):
    """An eighth of each is its group's prompt."""
    samples = []
    for group in groups:
        generator = torch.Generator().manual_seed(group)
        prompt = torch.randint(2048, (length // 8,), generator=generator)
        for _ in range(GROUP):
            response = torch.randint(2048, (length - len(prompt),), generator=generator)
            fields = {"tokens": torch.cat([prompt, response]), "loss_mask": torch.arange(length) >= len(prompt)}
            fields["sampling_logprobs"] = -torch.rand(length, generator=generator) - 1.5
            samples.append(fields | {"reward": torch.rand((), generator=generator).item(), "group": group})
    return samples


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def one_rank(rank, size, port, count, length, repeats):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    from benchmarks.engines import small_llama
    from megatron_rl import Engine

    def constant(chunk, batch):
        return (0 * next(chunk.parameters()).flatten()[0].float() - 2).expand(batch.input_ids.shape)

    engine = Engine(**small_llama(32, 1), max_tokens_per_micro_batch=4 * length)
    engine._policy.forward = constant
    idle = peak_gib()
    samples = own_samples(range(rank, count // GROUP, size), length)
    times = []
    for _ in range(repeats):
        start = time.process_time()  # Not the clock: ranks may outnumber cores.
        metrics = engine.forward_backward(samples, "ppo", local=True)
        times.append(time.process_time() - start)
    return {"seconds": statistics.median(times), "gib": peak_gib() - idle, "loss_tokens": metrics["n_loss_tokens"]}


def measure(case, size, count, options):
    """The costliest rank's figures, in new processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(size, get_context("spawn")) as pool:
        runs = [pool.submit(one_rank, rank, size, port, count, options.length, options.repeats) for rank in range(size)]
        found = [run.result() for run in runs]
    return {"case": case, "samples": count // size} | {name: max(one[name] for one in found) for name in found[0]}


def main():
    parser = new_parser(__doc__)
    parser.add_argument("--samples", type=positive, default=8192, help="of the large batch")
    parser.add_argument("--dp", type=positive, default=32, help="ranks that would share the large batch; one is run")
    parser.add_argument("--small-samples", type=positive, default=256, help="of the batch that real ranks share")
    parser.add_argument("--ranks", type=positive, nargs="+", default=[1, 2, 4])
    parser.add_argument("--length", type=positive, default=8192)
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()
    rows = [
        measure(f"one rank's part of {options.samples:,} at DP {options.dp}", 1, options.samples // options.dp, options)
    ]
    for size in options.ranks:
        rows.append(measure(f"{options.small_samples:,} at DP {size}", size, options.small_samples, options))
    cells = [(row["case"], row["samples"], f"{row['seconds']:.2f}", f"{row['gib']:.2f}") for row in rows]
    header = (f"samples of {options.length:,} tokens", "on a rank", "processor seconds a step", "GiB")
    write(options.out, "host_work", {"rows": rows}, table(header, cells))


if __name__ == "__main__":
    main()
