"""What a run does when a GPU really runs out of memory: save what it can, and say where and what would help."""

import gc
import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_rl.base import compat
from megatron_rl.base.errors import InputError
from megatron_rl.training.job import Job
from megatron_rl.training.memory.estimate import estimate, with_reserve
from megatron_rl.training.memory.report import advice
from megatron_rl.training.memory.workload import workload_of
from megatron_rl.training.saving import Saver

UPDATE = "the optimizer's step"  # a phase that may leave some weights changed
WAIT_FOR_OTHERS = timedelta(seconds=30)
_LOWER_BY = 0.85  # If the estimate said that it would fit, remedies must take this much of it at most.


@contextmanager
def explaining_out_of_memory(job: Job, saver: Saver | None = None) -> Iterator[None]:
    """Turn CUDA's error into an `InputError` with the phase and the remedies, after saving the last finished step."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        phase = next(iter(getattr(error, "__notes__", ())), "the run")
        cause = ". ".join(str(error).split(". ")[:2]).rstrip(".")
        lines = [f"Rank {dist.get_rank()} ran out of GPU memory in {phase}. {cause}."]
        traceback.clear_frames(error.__traceback__)  # They hold the activations.
        gc.collect()
        torch.cuda.empty_cache()
        if saver is not None and (step := saver.unsaved_step) is not None:
            if phase not in (UPDATE, "saving") and _all_ranks_stopped_alike(job) and _saves(saver):
                lines.append(f"Step {step} is saved.")
            else:
                lines.append(f"Step {step} could not be saved, so the run will go on from its last checkpoint.")
        work = workload_of(job, dist.get_world_size(), on_gpu=True)
        size = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        needed = with_reserve(estimate(work, work.worst).peak)
        lines.append(advice(work, size if needed > size else _LOWER_BY * needed))
        raise InputError("\n".join(lines)) from None


def _all_ranks_stopped_alike(job: Job) -> bool:
    """Say whether every rank ran out of memory after the same collectives. Only then can they save together.

    They meet in the store, since any group may hold a rank that is still waiting in a collective.
    """
    size = dist.get_world_size()
    if size == 1:
        return True
    if job.config.pipeline_model_parallel_size > 1:  # A message between stages may be under way, uncounted.
        return False
    store = compat.world_store()
    keys = [f"out of memory/{rank}" for rank in range(size)]
    store.set(keys[dist.get_rank()], json.dumps(compat.collectives_started()))
    try:
        store.wait(keys, WAIT_FOR_OTHERS)
    except dist.DistStoreError:
        return False
    counts: dict[str, int] = {}
    for key in keys:
        for group, count in json.loads(store.get(key)).items():
            if counts.setdefault(group, count) != count:
                return False
    return True


def _saves(saver: Saver) -> bool:
    try:
        saver.save()
    except (InputError, RuntimeError):  # The first cause matters more, and a checkpoint is whole or absent.
        return False
    return True
