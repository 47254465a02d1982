"""JSON over HTTP, and threads that retry it."""

import http.client
import json
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from megatron_rl.errors import InputError, brief

T = TypeVar("T")
R = TypeVar("R")

CONNECT_SECONDS = 10.0
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 15.0

logger = logging.getLogger(__name__)


class TransientError(Exception):
    """A failure that another attempt may not meet."""


class RefusedError(InputError):
    """The server answered with a status that retrying won't change."""


@dataclass(frozen=True)
class Connection:
    """One TCP connection, never reopened: all its calls reach the same server process, or fail."""

    url: str
    remedy: str
    stream: http.client.HTTPConnection

    def get(self, path: str) -> Any:
        return self._call("GET", path, None)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._call("POST", path, json.dumps(body).encode())

    def _call(self, method: str, path: str, body: bytes | None) -> Any:
        self.stream.request(method, urlsplit(self.url).path + path, body, {"Content-Type": "application/json"})
        response = self.stream.getresponse()
        text = response.read().decode(errors="replace")
        if response.status == 200:
            return json.loads(text) if text else None
        problem = f"{self.url}{path}: HTTP {response.status}, {brief(text, 400)}."
        if response.status >= 500 or response.status in (408, 429):
            raise TransientError(problem)
        raise RefusedError(f"{problem} {self.remedy}")


@contextmanager
def connect(url: str, timeout_seconds: float, remedy: str) -> Iterator[Connection]:
    """Connect directly, with no proxy or redirect. Read replies inside the block, where a wrong shape is reported."""
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        with closing(kind(parts.netloc, timeout=min(timeout_seconds, CONNECT_SECONDS))) as stream:
            stream.auto_open = 0
            stream.connect()
            stream.sock.settimeout(timeout_seconds)
            yield Connection(url, remedy, stream)
    except InputError:
        raise
    except (OSError, http.client.HTTPException) as error:
        raise TransientError(f"{url}: {type(error).__name__}, {error}.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{url}: malformed reply ({type(error).__name__}: {error}). {remedy}") from None


def map_with_retries(function: Callable[[T], R], items: Sequence[T], *, threads: int, retries: int) -> list[R]:
    """`function` of each item, in order. The first lasting failure is raised at once and cancels the rest."""
    pending = list(enumerate(items))[::-1]
    finished: queue.SimpleQueue[tuple[int, R] | BaseException] = queue.SimpleQueue()
    cancelled, warned = threading.Event(), threading.Lock()

    def attempt(item: T) -> R:
        pause, left = FIRST_PAUSE_SECONDS, retries
        while True:
            try:
                return function(item)
            except TransientError as error:
                if left and not cancelled.is_set() and warned.acquire(blocking=False):  # once, not once a thread
                    logger.warning("%s Retrying up to %d times.", error, retries)
                if not left or cancelled.wait(pause):
                    raise InputError(
                        f"{error} Gave up after {retries} retries. "
                        "Check the server and its log, or raise the sampler's retries or timeout_seconds."
                    ) from None
            pause, left = min(2 * pause, LONGEST_PAUSE_SECONDS), left - 1

    def work() -> None:
        while not cancelled.is_set():
            try:
                index, item = pending.pop()
            except IndexError:
                return
            try:
                finished.put((index, attempt(item)))
            except BaseException as error:
                finished.put(error)
                return

    results: dict[int, R] = {}
    try:
        # Daemons, unlike an executor's threads, let the process exit while a server keeps them waiting.
        for _ in range(min(threads, len(items))):
            threading.Thread(target=work, daemon=True).start()
        for _ in items:
            outcome = finished.get()
            if isinstance(outcome, BaseException):
                raise outcome
            results[outcome[0]] = outcome[1]
    finally:
        cancelled.set()
    return [results[index] for index in range(len(items))]
