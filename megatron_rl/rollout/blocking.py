"""Notices when an episode blocks the event loop that all of a rank's episodes share.

The others can't go on meanwhile, so that time doesn't count against their time limits. A long wait gets a warning.
"""

import asyncio
import inspect
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_rl.base.errors import warn

WARNING_SECONDS = 10.0
_TICK_SECONDS = 0.05

_Task = asyncio.Task[object] | None


class BlockingWatch:
    """Watches the event loop on which it is made. Run `watch` on another loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._limits: dict[_Task, asyncio.Timeout] = {}

    @contextmanager
    def extending(self, limit: asyncio.Timeout) -> Iterator[None]:
        """Extend the calling task's time limit, which it has entered, whenever other tasks block the loop."""
        self._limits[asyncio.current_task()] = limit
        try:
            yield
        finally:
            del self._limits[asyncio.current_task()]

    async def watch(self) -> None:
        """Keep asking the loop for an answer, and note which task runs while none comes. It ends when cancelled."""
        while True:
            answered = threading.Event()
            blocked: dict[_Task, float] = defaultdict(float)  # seconds, by the task that was running
            self._loop.call_soon_threadsafe(self._answer, answered, blocked)
            while not answered.is_set():
                began = time.monotonic()
                await asyncio.sleep(_TICK_SECONDS)
                if not answered.is_set():
                    blocked[asyncio.current_task(self._loop)] += time.monotonic() - began
                    if sum(blocked.values()) > WARNING_SECONDS:
                        self._warn()
            await asyncio.sleep(_TICK_SECONDS)

    def _answer(self, answered: threading.Event, blocked: dict[_Task, float]) -> None:
        """Extend the limits. The loop calls this before the timers that fell due while it was blocked."""
        answered.set()
        total = sum(blocked.copy().values())
        for task, limit in self._limits.items() if total else ():
            if (deadline := limit.when()) is not None and not limit.expired():
                limit.reschedule(deadline + total - blocked.get(task, 0))

    def _warn(self) -> None:
        """Name the line of the innermost async function that is running, unless it is ours."""
        stack = traceback.walk_stack(sys._current_frames()[self._thread])  # noqa: SLF001
        frame = next((frame for frame, _ in stack if frame.f_code.co_flags & inspect.CO_COROUTINE), None)
        if frame and not frame.f_globals.get("__name__", "").startswith("megatron_rl."):
            warn(
                f"rl.episode: {frame.f_code.co_filename}, line {frame.f_lineno} blocks, and this rank's episodes "
                f"have waited for over {WARNING_SECONDS:g} seconds. Run it as `await asyncio.to_thread(...)`."
            )
