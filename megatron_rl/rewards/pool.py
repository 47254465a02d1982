"""Worker processes for rewards, which are killed and replaced when a call overruns or crashes.

Only killing a process ends every kind of call, such as a loop in C that holds the interpreter's lock. A worker is a new
interpreter and no fork of the rank, whose CUDA state and threads would not survive forking.
"""

import asyncio
import contextlib
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from dataclasses import dataclass
from typing import IO

from megatron_rl.base.errors import InputError
from megatron_rl.distributed import event_loop
from megatron_rl.rewards.calls import Call, Reply, Score, timeout_message
from megatron_rl.rewards.worker import CLEANUP_SECONDS, Setup

_PROGRAM = (
    "import sys; descriptor, *sys.path = sys.argv[1:]; del sys.argv[1:]; "
    "from megatron_rl.rewards.worker import main; main(int(descriptor))"
)
_TICK_SECONDS = 0.1
_GRACE_SECONDS = 2 * CLEANUP_SECONDS  # for a worker to report an overrun itself
_IMPORT_SECONDS = 1800  # A reward's file may load a model.
_EXIT_SECONDS = 2  # for idle workers to flush their files at the end of a run

# A worker is killed once nobody holds its stdin open, so the rank's forked children must let go of it.
_WORKER_STDINS: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [pipe.close() for pipe in _WORKER_STDINS])


@dataclass
class _Request:
    """A call that has no reply yet."""

    number: int
    call: Call
    reply: asyncio.Future[Reply]
    window: int  # the most calls that a worker may hold while it holds this one


class _ReplyReader(asyncio.StreamReader):
    """Reads all that a worker sent before it died. asyncio's own reader drops that once the connection is reset."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(limit=2**30)
        self._connection = connection

    def set_exception(self, exc: BaseException) -> None:
        with contextlib.suppress(OSError):
            while data := self._connection.recv(2**16):
                self.feed_data(data)
        self.feed_eof()


class _Worker:
    """One process, and the requests that it has been sent.

    Its clock counts the ticks of the pool's event loop, so that time in which the rank could not read a reply is not
    held against a call.
    """

    def __init__(self, environment: dict[str, str]) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, it is out of Ctrl-C's reach, and can be killed with all that it started.
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        assert self.process.stdin is not None
        self._stdin = self.process.stdin
        _WORKER_STDINS.add(self._stdin)
        self.writer: asyncio.StreamWriter | None = None  # None while it takes no calls
        self.is_ready = False
        self.is_stuck = False
        self.requests: dict[int, _Request] = {}
        self.began: dict[int, float] = {}  # when each request under way began, oldest first
        self.running: int | None = None  # the request that had control last
        self.clock = 0.0
        self.last_active = 0.0  # when it last spoke, or last had nothing to do

    def has_room(self, request: _Request) -> bool:
        """Tell whether one more request fits within its own window, and within those of the requests held."""
        return all(len(self.requests) < one.window for one in (request, *self.requests.values()))

    async def watch(self, seconds: float) -> None:
        """Kill the process once it has taken too long over its imports or over a call."""
        while not self.is_stuck:
            await asyncio.sleep(_TICK_SECONDS)
            self.clock += _TICK_SECONDS
            if self.is_ready and not self.requests:
                self.last_active = self.clock
            waited = self.clock - next(iter(self.began.values()), self.last_active)
            self.is_stuck = waited > (seconds + _GRACE_SECONDS if self.is_ready else _IMPORT_SECONDS)
        self.kill()

    def kill(self) -> None:
        """Kill the process and all that it started, and end the reading of its replies."""
        if not self._stdin.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self._stdin.close()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class RewardPool:
    """Runs calls in the order given, in `size` processes that each hold up to `window` of them at once."""

    def __init__(self, setup: Setup, environment: dict[str, str], *, size: int, window: int) -> None:
        self._setup = setup
        self._environment = environment
        self._window = window
        self._numbers = itertools.count()
        self._queue: deque[_Request] = deque()
        self._has_work = asyncio.Event()
        self._workers: list[_Worker] = []
        self._error: Exception | None = None  # why no worker can run, which no policy for failures excuses
        self._is_closed = False
        # They start now, so that their imports overlap the first rollout.
        self._supervisors = [event_loop.submit(self._supervise()) for _ in range(size)]

    def submit(self, call: Call, window: int | None = None) -> asyncio.Future[Reply]:
        """Queue a call, from the background loop. Cancelling the future withdraws a call that no worker has yet.

        With a `window`, the call's worker holds no more calls than that at once.
        """
        reply = asyncio.get_running_loop().create_future()
        self._queue.append(_Request(next(self._numbers), call, reply, min(window or self._window, self._window)))
        self._dispatch()
        return reply

    def close(self) -> None:
        """End all workers, from any thread. Idle ones get a moment to exit by themselves."""
        self._is_closed = True
        workers = list(self._workers)
        for worker in workers:
            with contextlib.suppress(OSError):
                worker.socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in workers:
            if worker.is_ready and not worker.requests:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(deadline - time.monotonic())
            worker.kill()
            worker.process.wait()
        for supervisor in self._supervisors:
            supervisor.cancel()

    def _dispatch(self) -> None:
        """Send queued calls, in order, to the workers that have room, or fail them if no worker can run."""
        while self._queue and not self._is_closed:
            request = self._queue[0]
            if self._error and not request.reply.done():
                request.reply.set_exception(self._error)
            if not request.reply.done():
                worker = next((one for one in self._workers if one.writer and one.has_room(request)), None)
                if worker is None or worker.writer is None:
                    self._has_work.set()
                    return
                worker.writer.write(pickle.dumps((request.number, request.call)))
                worker.requests[request.number] = request
            self._queue.popleft()
        self._has_work.clear()

    async def _supervise(self) -> None:
        """Keep one worker alive. One that has ended is replaced when there is work for it."""
        try:
            while not self._is_closed:
                await self._run_worker()
                await self._has_work.wait()
        except Exception as error:
            self._error = error
            self._dispatch()

    async def _run_worker(self) -> None:
        """Start a worker and read its replies until it ends. The calls that it leaves unanswered are queued again."""
        worker = _Worker(self._environment)
        self._workers.append(worker)
        loop, reader = asyncio.get_running_loop(), _ReplyReader(worker.socket)
        transport, protocol = await loop.create_connection(
            lambda: asyncio.StreamReaderProtocol(reader), sock=worker.socket
        )
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        watching = asyncio.create_task(worker.watch(self._setup.seconds))
        try:
            writer.write(pickle.dumps(self._setup))
            await self._read_replies(worker, reader, writer)
            worker.writer = None
            worker.kill()
            while (code := worker.process.poll()) is None:
                await asyncio.sleep(_TICK_SECONDS / 10)
            ending = f"was ended by signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exited with {code}"
            if not worker.is_ready:
                ending = f"took over {_IMPORT_SECONDS} s" if worker.is_stuck else ending
                raise InputError(f"rl.rewards: the process that imports them {ending}. Correct their files.")
            _fail_culprit(worker, timeout_message(self._setup.seconds) if worker.is_stuck else f"its process {ending}")
        finally:
            watching.cancel()
            worker.kill()
            writer.transport.abort()
            self._workers.remove(worker)
            self._queue.extendleft(reversed(worker.requests.values()))
        self._dispatch()

    async def _read_replies(self, worker: _Worker, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Handle a worker's messages until it ends, or until it has finished its calls after an overrun."""
        while (line := await reader.readline()).endswith(b"\n"):
            event, number, value = json.loads(line)
            worker.last_active = worker.clock
            if event == "ready":
                if value is not None:
                    raise InputError(f"{value}\nRewards run in a process of their own, which imports them afresh.")
                worker.is_ready, worker.writer = True, writer
            elif number not in worker.requests:  # It has been given up, or has left a task running.
                continue
            elif event == "running":
                worker.running = number
                worker.began.setdefault(number, worker.clock)
                continue
            else:
                del worker.began[number]
                reply = worker.requests.pop(number).reply
                if not reply.done():
                    reply.set_result(value if isinstance(value, str) else [Score(**fields) for fields in value])
                if value == timeout_message(self._setup.seconds):
                    worker.writer = None  # The call may have left a thread or a subprocess running.
            if worker.writer is None and not worker.requests:
                return
            self._dispatch()


def _fail_culprit(worker: _Worker, cause: str) -> None:
    """Fail the call that ended a worker. The worker's other requests are then sent to the next one.

    If several async calls were under way, none is known to be at fault. The one that had control last runs again by
    itself, and the others beside half as many calls, until the culprit is alone.
    """
    suspects = list(worker.began) or list(worker.requests)[:1]
    if len(suspects) > 1:
        for number in suspects:
            worker.requests[number].window = 1 if number == worker.running else len(suspects) // 2
    elif suspects and not (reply := worker.requests[suspects[0]].reply).done():
        reply.set_result(cause)
