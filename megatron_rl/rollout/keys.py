"""Gives an episode's chats their API keys, and takes them back when the episode ends."""

import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from megatron_rl.base.errors import require
from megatron_rl.distributed import event_loop
from megatron_rl.distributed.between_loops import await_on
from megatron_rl.rollout.history import History


class Address(NamedTuple):
    """Where a client reaches one chat."""

    base_url: str
    api_key: str


class Endpoint(Protocol):
    """The HTTP server of server/endpoint.py."""

    def open(self, history: History) -> Address: ...
    async def revoke(self, key: str) -> None: ...
    def close(self) -> None: ...


class LazyEndpoint:
    """Starts the endpoint when a chat first asks for its address, so that other runs open no port."""

    def __init__(self, start: Callable[[], Endpoint]) -> None:
        self._start = start
        self._endpoint: Endpoint | None = None
        self._lock = threading.Lock()  # An episode may ask from a thread of its own.

    def get(self) -> Endpoint:
        with self._lock:
            self._endpoint = self._endpoint or self._start()
            return self._endpoint

    def close(self) -> None:
        if self._endpoint:
            self._endpoint.close()


class EpisodeKeys:
    """The API keys of one episode."""

    def __init__(self, endpoint: LazyEndpoint) -> None:
        self._endpoint = endpoint
        self._addresses: dict[History, Address] = {}
        self._has_ended = False
        self._lock = threading.Lock()

    def address_of(self, history: History) -> Address:
        with self._lock:
            require(not self._has_ended, "chat: its episode has ended. Use the chat that this call was given.")
            if history not in self._addresses:
                self._addresses[history] = self._endpoint.get().open(history)
            return self._addresses[history]

    async def revoke(self) -> None:
        """End the keys, and the requests that are still under way. No history changes afterwards."""
        with self._lock:
            self._has_ended = True
        for address in self._addresses.values():
            await await_on(event_loop.loop(), self._endpoint.get().revoke(address.api_key))

    def redacted(self, text: str) -> str:
        """Remove the keys from a text. An exception may quote the command line that gave one to a process."""
        for address in self._addresses.values():
            text = text.replace(address.api_key, "[api_key]")
        return text
