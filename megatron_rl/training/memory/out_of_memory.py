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
from megatron_rl.config.schema import Config
from megatron_rl.training.memory.estimate import estimate, with_reserve
from megatron_rl.training.memory.report import advice
from megatron_rl.training.memory.workload import workload_of
from megatron_rl.training.prepare import PreparedRun
from megatron_rl.training.saving import Saver

OPTIMIZER_PHASE = "the optimizer's step"  # a phase that may leave some weights changed
WAIT_FOR_OTHERS = timedelta(seconds=30)
_LOWER_BY = 0.85  # If the run should have fitted, a remedy may need at most this fraction of the estimate.


@contextmanager
def explaining_out_of_memory(run: PreparedRun, saver: Saver | None = None) -> Iterator[None]:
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
            if (
                phase not in (OPTIMIZER_PHASE, "saving")
                and _all_ranks_stopped_alike(run.config)
                and _try_to_save(saver)
            ):
                lines.append(f"Step {step} is saved.")
            else:
                lines.append(f"Step {step} could not be saved, so the run will go on from its last checkpoint.")
        work = workload_of(run, dist.get_world_size(), on_gpu=True)
        size = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        needed = with_reserve(estimate(work, work.worst).peak)
        lines.append(advice(work, size if needed > size else _LOWER_BY * needed))
        raise InputError("\n".join(lines)) from None


def _all_ranks_stopped_alike(config: Config) -> bool:
    """Say whether every rank ran out of memory after the same collectives. Only then can they save together.

    They meet in the store, since any group may hold a rank that is still waiting in a collective.
    """
    size = dist.get_world_size()
    if size == 1:
        return True
    if config.pipeline_model_parallel_size > 1:  # A message between stages may be under way, uncounted.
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


def _try_to_save(saver: Saver) -> bool:
    try:
        saver.save()
    except (InputError, RuntimeError):  # The first cause matters more, and a checkpoint is whole or absent.
        return False
    return True
