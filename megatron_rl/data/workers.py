"""Runs the parts of one task on this machine's cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_worker_task: Callable[[int], Any]  # set in each worker


def parallel_map(work: Callable[[int, Callable[[], bool]], T], parts: int) -> list[T]:
    """Call `work(part, is_cancelled)` for each part: part 0 in this process, and each other one in a fork.

    The error of the earliest part is raised. `is_cancelled()` then becomes true, and `work` should return soon.
    """
    if parts == 1:
        return [work(0, lambda: False)]
    context = multiprocessing.get_context("fork")
    cancelled = context.Event()

    def task(part: int) -> T:
        return work(part, cancelled.is_set)

    # A fork inherits the initializer's arguments, so the task and its tokenizer are never pickled.
    with ProcessPoolExecutor(parts - 1, context, _start_worker, (task,)) as pool:
        try:
            others = pool.map(_run_part, range(1, parts))
            return [task(0), *others]
        finally:
            cancelled.set()


def _start_worker(task: Callable[[int], object]) -> None:
    global _worker_task
    _worker_task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent cancels the work.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker once its parent is gone. A pool's worker would wait for more work for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_part(part: int) -> Any:
    return _worker_task(part)
