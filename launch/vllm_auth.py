"""Middleware that makes a vLLM server ask for VLLM_API_KEY on every route but /health.

vLLM's own check leaves out its development routes, with which anyone could replace the weights. This file needs no
megatron_rl. Put its folder on the server's PYTHONPATH, and pass `--middleware vllm_auth.RequireKey`.
"""

import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class RequireKey:
    """Answers with HTTP 401 unless a request has the key as its bearer token."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        key = os.environ.get("VLLM_API_KEY", "").strip()
        if not key:
            raise RuntimeError("VLLM_API_KEY is not set. Set it to a long random string, here and for the trainer.")
        self._app = app
        self._expected = f"Bearer {key}".encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Unauthorized"})
