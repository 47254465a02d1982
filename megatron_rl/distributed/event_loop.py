"""The event loops on which requests, rewards and episodes are awaited, beside the main thread's collectives."""

import asyncio
import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from megatron_rl.distributed import ranks

T = TypeVar("T")

_MOST_THREADS = 1024  # for `asyncio.to_thread`, whose own limit would make blocking tools queue


@functools.cache
def loop(name: str = "requests") -> asyncio.AbstractEventLoop:
    """Return the loop of the samplers and the rewards, or another of this name. Each has its own thread."""
    made = asyncio.new_event_loop()
    made.set_default_executor(ThreadPoolExecutor(_MOST_THREADS, initializer=_use, initargs=(ranks.device(),)))
    made.call_soon(_use, ranks.device())
    threading.Thread(target=_run_forever, args=(made,), name=name, daemon=True).start()
    return made


def _run_forever(made: asyncio.AbstractEventLoop) -> None:
    # asyncio lets these two out of a task and through the loop. The task keeps them, for whoever awaits it.
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            made.run_forever()


os.register_at_fork(after_in_child=loop.cache_clear)  # Their threads stay behind.


def submit(work: Coroutine[object, object, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, loop())


def run(work: Coroutine[object, object, T]) -> T:
    return submit(work).result()


async def in_thread(work: Callable[[], T]) -> T:
    """Await a blocking call in a thread that, unlike `asyncio.to_thread`'s, never keeps the process from exiting."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    device = ranks.device()

    def call() -> None:
        try:
            _use(device)
            outcome.set_result(work())
        except BaseException as error:
            # Either would break the event loop that waits for it.
            is_special = isinstance(error, SystemExit | StopIteration)
            outcome.set_exception(RuntimeError(repr(error)) if is_special else error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        if not outcome.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


def _use(device: torch.device) -> None:
    """Make this GPU the thread's current one. Each new thread starts with the node's first."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
