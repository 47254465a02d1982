"""What any server here needs: the start-up, the check of keys, bodies of limited size, and refusals."""

import asyncio
import ipaddress
import json
import logging
import os
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import pydantic
import pydantic_core
from aiohttp import web

from megatron_rl.base.errors import brief

MAX_BODY_BYTES = 32 * 2**20
KEEP_ALIVE_SECONDS = 2.0  # httpx's clients give up after 5 silent seconds by default.

T = TypeVar("T")
B = TypeVar("B", bound=pydantic.BaseModel)

# aiohttp's messages quote malformed requests, and so could show a key.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


class RefusalError(Exception):
    """A request that is not served. Each wire format has its own way to tell the client."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code


class Body(pydantic.BaseModel):
    """A JSON object in a request. A null is the same as a missing key, since clients send either."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


async def start(routes: Iterable[web.RouteDef], host: str, port: int = 0) -> tuple[web.AppRunner, str]:
    """Serve on the running loop, and return the runner and the URL. A client that hangs up cancels its handler."""
    address = ipaddress.ip_address(host)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, handler_cancellation=True, logger=_SILENT, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=socket.SOMAXCONN).start()
    name = socket.gethostname() if address.is_unspecified else host
    _bypass_proxies(name)
    return runner, f"http://{f'[{name}]' if ':' in name else name}:{runner.addresses[0][1]}"


def owner_of_key(request: web.Request, owners: Mapping[str, T]) -> T:
    """Return what the request's API key stands for. The key is a bearer token, or in the header x-api-key."""
    bearer = request.headers.get("authorization", "").partition(" ")[2]
    for key in (request.headers.get("x-api-key", ""), bearer):
        if key in owners:
            return owners[key]
    raise RefusalError(401, "The API key is wrong, or no longer valid.", "invalid_api_key")


async def read_bytes(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise RefusalError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", "request_too_large") from None
    except web.RequestPayloadError as error:
        raise RefusalError(400, f"The body can't be read: {error}.") from None


async def read_body(request: web.Request, kind: type[B], prepare: Callable[[Any], Any] = lambda given: given) -> B:
    """Read a JSON body, `prepare` it and validate it. A refusal names the first field at fault."""
    try:
        given = pydantic_core.from_json(await read_bytes(request), allow_inf_nan=False)
    except ValueError as error:
        raise RefusalError(400, f"The body is not valid JSON: {error}.") from None
    try:
        return kind.model_validate(prepare(given))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the body"
        problem = "This server doesn't support it" if first["type"] == "extra_forbidden" else first["msg"]
        raise RefusalError(400, f"{place}: {problem}. Got {brief(first['input'])}.") from None


def event_stream(events: Iterable[tuple[str | None, object]]) -> web.Response:
    """Send server-sent events, all at once. Each has a name or None, and its data: text, or a value for JSON."""
    lines = []
    for name, data in events:
        if name:
            lines.append(f"event: {name}\n")
        lines.append(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n")
    return web.Response(text="".join(lines), content_type="text/event-stream")


async def kept_alive(request: web.Request, work: Awaitable[web.Response], *, streams: bool) -> web.StreamResponse:
    """Send the response that `work` makes. While that is slow, send filler, so that the client doesn't time out."""
    kind, filler = ("text/event-stream", b": waiting\n\n") if streams else ("application/json", b" ")
    early = web.StreamResponse(headers={"content-type": kind})
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS)
        while not task.done():
            await early.prepare(request)
            await early.write(filler)
            await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS)
    finally:
        task.cancel()
    if not early.prepared:
        return task.result()
    if not task.exception():
        await early.write((task.result().text or "").encode())
    elif request.transport:  # The status has been sent, so only a broken connection can tell of the error.
        request.transport.abort()
    return early


def _bypass_proxies(host: str) -> None:
    """Keep this process's clients, and its children's, from sending requests for `host` and their keys to a proxy."""
    proxies = urllib.request.getproxies_environment()
    bypassed = proxies.pop("no", "")
    if proxies and not {"*", host} & set(bypassed.split(",")):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{bypassed},{host}".lstrip(",")
