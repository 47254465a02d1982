"""`megatron-rl train`: check the data, print the plan, and start the ranks."""

import torch

from megatron_rl.commands import check
from megatron_rl.distributed import launch, ranks
from megatron_rl.training import loop
from megatron_rl.training.job import Job
from megatron_rl.training.memory.report import memory_lines
from megatron_rl.training.memory.workload import workload_of
from megatron_rl.training.reporting.terminal import say
from megatron_rl.training.run_folder import RunFolder


def train(job: Job, size: int, timeout_minutes: float, threads: int) -> int:
    """A launcher's ranks share the checking of the data. Local ones start after it, and inherit the result."""
    with job.errors_name_their_file():
        job.check_machine()
    if ranks.launched():
        return launch.run(_announce_and_train, (job, size), size, timeout_minutes, threads)
    if not _announce(job, size):
        return 0
    return launch.run(loop.train, (job,), size, timeout_minutes, threads)


def _announce_and_train(job: Job, size: int) -> None:
    if _announce(job, size):
        loop.train(job)


def _announce(job: Job, size: int) -> bool:
    """Whether there is a step left to take."""
    with job.errors_name_their_file():
        work = workload_of(job, size, on_gpu=torch.cuda.is_available())
        lines = check.plan(job, size) | check.data_lines(job) | memory_lines(work)
        step = ranks.on_first_rank(RunFolder(job).check)
    if step >= (job.config.train_iters or 0):
        say(f"{job.config.save} is already at step {step}. Raise train_iters to go on, or change `save`.")
        return False
    say(check.show(lines))
    return True
