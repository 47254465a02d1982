"""Sends JSON over HTTP to one server, and retries what fails for a passing reason."""

import asyncio
import functools
import json
import os
import re
import ssl
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import tenacity

from megatron_rl.base.errors import InputError, brief, require

T = TypeVar("T")

_CONNECT_SECONDS = 10.0
_QUIET_SECONDS = 60.0  # between two notices, since every request meets the same outage


class TransientError(Exception):
    """A failure that another attempt may not meet."""


class RefusedError(InputError):
    """The server answered with a status that retrying won't change."""


class GaveUpError(InputError):
    """A `TransientError` has outlasted all retries."""


class Client:
    """An HTTP client of one server. It follows no redirect, uses a proxy only with `use_proxy`, and shows no key.

    Keys come from the environment. A server that the run started has one for all its routes, which is `secret`.
    """

    def __init__(
        self, url: str, timeout_seconds: float, remedy: str, secret: str | None = None, *, use_proxy: bool = False
    ) -> None:
        self._secret = secret
        self._use_proxy = use_proxy
        self.url = url
        self.timeout_seconds = timeout_seconds
        self._remedy = remedy
        # One connection each: a shared httpx pool looks through all of its connections for every request.
        self._idle: list[httpx.AsyncClient] = []

    async def call(self, path: str, body: object = None, *, key: str, retries_500: bool = False) -> Any:
        """Make a request as `send` does, and parse the reply as JSON."""
        content = await self.send(path, body, key=key, retries_500=retries_500)
        return json.loads(content) if content else None

    async def send(self, path: str, body: object = None, *, key: str, retries_500: bool = False) -> bytes:
        """GET a path, or POST `body` to it. `key` names the environment variable with the bearer token, if any."""
        secret = self._secret or os.environ.get(key, "").strip()
        require(secret.isascii() and secret.isprintable(), f"{key}: it holds characters that no key has. Correct it.")
        connection = self._idle.pop() if self._idle else _connection(self._use_proxy)
        try:
            response = await connection.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {secret}"} if secret else {},
                timeout=httpx.Timeout(self.timeout_seconds, connect=min(self.timeout_seconds, _CONNECT_SECONDS)),
            )
        except httpx.RequestError as error:
            self._idle.append(connection)
            raise TransientError(f"{self.url}: no answer ({type(error).__name__}: {error}).") from None
        status = response.status_code
        if status == 500:  # uvicorn then drops the connection without saying so, which would fail the next request.
            await connection.aclose()
        else:
            self._idle.append(connection)
        if status == 200:
            return response.content
        text = response.text.replace(secret, "***") if secret else response.text
        problem = f"{self.url}{path}: HTTP {status}, {brief(text, 400)}."
        if status in (401, 403):
            raise RefusedError(f"{problem} Set {key} to the same key for the server and for every rank.")
        if status in (408, 429) or status > 500 or (status == 500 and retries_500):
            raise TransientError(problem)
        raise RefusedError(f"{problem} {self._remedy}")

    async def close(self) -> None:
        """Close the connections that no request is using."""
        while self._idle:
            await self._idle.pop().aclose()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report the errors of reading a reply within this block as a malformed reply of this server."""
        try:
            yield
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{self.url}: malformed reply ({type(error).__name__}: {error}). {self._remedy}") from None


class Retrying:
    """Repeats a call after a `TransientError`, with pauses that double from 0.1 s to 15 s, and warns at once."""

    def __init__(self, retries: int, whose: str = "sampler") -> None:
        self._retries = retries
        self._whose = whose
        self._next_notice = 0.0

    async def __call__(self, attempt: Callable[[], Awaitable[T]]) -> T:
        attempts = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=tenacity.wait_exponential(multiplier=0.1, max=15),
            before_sleep=self._notice,
            reraise=True,
        )
        try:
            async for one in attempts:
                with one:
                    result = await attempt()
        except TransientError as error:
            raise GaveUpError(
                f"{error} Gave up after {self._retries} retries. "
                f"Check the server and its log, or raise the {self._whose}'s retries or timeout_seconds."
            ) from None
        return result

    def _notice(self, state: tenacity.RetryCallState) -> None:
        if state.outcome and time.monotonic() >= self._next_notice:
            self._next_notice = time.monotonic() + _QUIET_SECONDS
            notice(f"{state.outcome.exception()} Retrying up to {self._retries} times.")


async def gather_or_cancel(works: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of `works` concurrently. The first failure is raised at once, and cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def check_addresses(urls: list[str]) -> None:
    """Refuse `urls` that are not the addresses of different servers."""
    for url in urls:
        require(_is_address(url), f"urls: {brief(url)} is not a server's address. Write it as http://HOST:PORT.")
    require(len({url.rstrip("/") for url in urls}) == len(urls), "urls: a server is listed twice. List each once.")


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return reachable and url.isascii() and not re.search(r"[\s@?#]", url)


def notice(message: str) -> None:
    """Print a warning on this rank's stderr."""
    print(f"warning: {message}", file=sys.stderr, flush=True)


def _connection(use_proxy: bool) -> httpx.AsyncClient:
    # Both servers close a connection that has been idle for 5 s.
    return httpx.AsyncClient(verify=_certificates(), trust_env=use_proxy, limits=httpx.Limits(keepalive_expiry=2))


@functools.cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()
