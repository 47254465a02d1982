"""The calls that clients wait for: their results, and the limits on waiting work. All run on one event loop."""

import asyncio
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from megatron_rl.base.errors import InputError, brief
from megatron_rl.server.http import RefusalError
from megatron_rl.service.calls import NotFoundError

MAX_WAITING_CALLS = 4096
MAX_WAITING_BYTES = 2**30
MAX_RESULT_BYTES = 256 * 2**20
POLL_SECONDS = 30.0  # The SDK gives up on a poll after 45 s.

Result = bytes | dict[str, Any]  # protobuf, or JSON
Queue = Literal["training", "sampling"]  # Each has its own limits, so that neither crowds the other out.


def as_refusal(error: Exception) -> RefusalError:
    """Word an error for the client. One that is the server's own is also logged, and has the code `server`."""
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, InputError):
        return RefusalError(404 if isinstance(error, NotFoundError) else 400, str(error))
    logging.getLogger(__name__).error("A call failed.", exc_info=error)
    return RefusalError(422, f"The server failed: {brief(error, 500)}", "server")


class Futures:
    """Runs each request id once, and keeps the latest results, since a reply may be lost."""

    def __init__(self) -> None:
        self._waiting_calls, self._waiting_bytes = Counter[Queue](), Counter[Queue]()
        self._tasks: dict[str, asyncio.Task[Result]] = {}
        self._finished = defaultdict[Queue, deque[tuple[str, int]]](deque)  # each id with its result's size
        self._result_bytes = Counter[Queue]()

    def start(self, request_id: str, queue: Queue, size: int, call: Callable[[], Awaitable[Result]]) -> dict[str, Any]:
        """Start the call unless this is a retry, and return the reply that names its future."""
        if request_id not in self._tasks:
            if self._waiting_calls[queue] >= MAX_WAITING_CALLS or self._waiting_bytes[queue] + size > MAX_WAITING_BYTES:
                raise RefusalError(429, "Too many calls are waiting. Await some before you send more.")
            self._waiting_calls[queue] += 1
            self._waiting_bytes[queue] += size
            self._tasks[request_id] = asyncio.create_task(self._run(request_id, queue, size, call))
        return {"request_id": request_id}

    async def result(self, request_id: str) -> Result:
        if request_id not in self._tasks:
            raise RefusalError(410, f"The result of {brief(request_id)} is no longer kept. The call may have run.")
        finished, _ = await asyncio.wait([self._tasks[request_id]], timeout=POLL_SECONDS)
        if not finished:
            raise RefusalError(408, "The call is not finished. Ask again.")
        return finished.pop().result()

    async def _run(self, request_id: str, queue: Queue, size: int, call: Callable[[], Awaitable[Result]]) -> Result:
        try:
            result = await call()
        except Exception as error:
            refusal = as_refusal(error)
            result = {"error": refusal.message, "category": refusal.code or "user"}
        self._waiting_calls[queue] -= 1
        self._waiting_bytes[queue] -= size
        kept = len(result if isinstance(result, bytes) else str(result)) + 2048  # with the task that holds it
        self._finished[queue].append((request_id, kept))
        self._result_bytes[queue] += kept
        while self._result_bytes[queue] > MAX_RESULT_BYTES and len(self._finished[queue]) > 1:
            oldest, freed = self._finished[queue].popleft()
            del self._tasks[oldest]
            self._result_bytes[queue] -= freed
        return result
