"""Counts the host memory that kept ids take in this process, so that sampling can stop before the host runs out.

Under top-p, a flat distribution keeps most of the vocabulary: half a terabyte for a million tokens.
"""

import functools
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import torch.distributed as dist

from megatron_rl.base.errors import InputError

_SHARE = 1 / 8  # of a rank's memory. A gather, a training pass and a checkpoint each make copies.
_RANKS_PER_HOST = 8
_LEAST_COUNTED_IDS = 256  # A million smaller sets take a gigabyte at most.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")

_lock = threading.RLock()  # An array may be freed on any thread, even one that holds this.
_held_bytes = 0


def counted(ids: np.ndarray) -> np.ndarray:
    """Return an array of kept ids, which counts as held for as long as it lives."""
    if len(ids) >= _LEAST_COUNTED_IDS:
        _add(ids.nbytes)
        weakref.finalize(ids, _add, -ids.nbytes)
    return ids


def _add(size: int) -> None:
    global _held_bytes
    with _lock:
        _held_bytes += size


def limit_bytes() -> int:
    """Return how much memory kept ids may take on this rank."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    return int(_host_bytes() / min(world, _RANKS_PER_HOST) * _SHARE)


@functools.cache
def _host_bytes() -> int:
    total = psutil.virtual_memory().total
    stated = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    return min(total, int(stated)) if stated.isdigit() else total


def excess(size: int | None = None) -> str | None:
    """Return an error message if kept ids of `size` bytes, by default those that are held now, are over the limit."""
    size = _held_bytes if size is None else size
    return message() if size and size > limit_bytes() else None


def message() -> str:
    """Say that the kept ids are over the limit, and what to do."""
    return (
        f"top_p: the kept ids need over {limit_bytes() / 2**30:.1f} GiB, an eighth of a rank's host memory, since the "
        "model's distribution is flat. Bound them with rl.top_k, or top_k in Engine.sample, such as 1000."
    )


def check(size: int | None = None) -> None:
    """Raise the message of `excess` on this rank alone."""
    if problem := excess(size):
        raise InputError(problem)
