"""Awaits work on another thread's event loop. Work that starts together arrives together, and so do its results.

A sampler in the training process decodes the requests that it finds waiting. Were they to cross threads one by one, the
scheduling of the threads would decide its batches, and so the rounding of its log-probs.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import TypeVar

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop

_QUIET_ITERATIONS = 16  # An answer takes some iterations of a loop to become the next episode's request.

# By source and target. Only the source's thread changes an entry.
_outboxes: dict[tuple[Loop, Loop], list[Callable[[], object]]] = {}


async def await_on(target: Loop, work: Coroutine[object, object, T]) -> T:
    """Await work that must run on the `target` loop, from any loop. Cancelling this call cancels the work."""
    source = asyncio.get_running_loop()
    if source is target:
        return await work
    finished = asyncio.Event()
    task: asyncio.Task[T]

    def start() -> None:
        nonlocal task
        task = target.create_task(work)
        task.add_done_callback(lambda _: _send(source, finished.set))

    _send(target, start)
    try:
        await finished.wait()
    except asyncio.CancelledError:
        _send(target, lambda: task.cancel())
        raise
    return task.result()


def _send(target: Loop, callback: Callable[[], object]) -> None:
    """Have the target call `callback`, with all the others that this loop sends before it falls quiet."""
    source = asyncio.get_running_loop()
    outbox = _outboxes.setdefault((source, target), [])
    outbox.append(callback)

    def flush_when_quiet(count: int, quiet: int) -> None:
        if quiet < _QUIET_ITERATIONS:
            source.call_soon(flush_when_quiet, len(outbox), quiet + 1 if len(outbox) == count else 0)
        else:
            del _outboxes[source, target]
            target.call_soon_threadsafe(lambda: [send() for send in outbox])

    if len(outbox) == 1:
        flush_when_quiet(1, 0)
