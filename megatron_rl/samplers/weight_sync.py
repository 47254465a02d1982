"""The ways in which weights reach the servers. The first rank alone tells the servers of them."""

import asyncio
import re
import shutil
import socket
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from torch import Tensor

from megatron_rl.base.errors import InputError, SetupWarning, require
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.engine import Engine
from megatron_rl.samplers.broadcast import BroadcastGroup
from megatron_rl.samplers.client import RefusedError, Retrying, TransientError, notice
from megatron_rl.samplers.protocols import Generated, Server
from megatron_rl.types.sampling import SamplingRequest

T = TypeVar("T")

LABEL_PREFIX = "megatron-rl-policy-"
_BROADCAST_TRIES = 3


class WeightSync(ABC):
    """Waits on the servers happen within `on_first_rank`, where the other ranks are not inside a GPU's collective."""

    def __init__(self, servers: Sequence[Server], retrying: Retrying) -> None:
        self._servers = servers
        self._retrying = retrying

    @abstractmethod
    def send(self, policy: Engine, label: str) -> None:
        """Collective. Afterwards every server samples from the policy's weights, under this label."""

    async def holds(self, server: Server, label: str) -> bool:
        return await server.label() == label

    async def generate(self, server: Server, request: SamplingRequest, label: str) -> Generated | None:
        """From the weights under this label or newer ones, as the reply shows. None if the server lacks them."""
        return await server.generate(request, None)

    async def of_each(self, work: Callable[[Server], Awaitable[T]]) -> list[T]:
        """With retries."""

        async def attempt(server: Server) -> T:
            with server.client.reading():
                return await work(server)

        return await all_of(self._retrying(partial(attempt, server)) for server in self._servers)


class DiskSync(WeightSync):
    """All ranks export to a folder that is named by the label, and the servers load it."""

    def __init__(self, servers: Sequence[Server], retrying: Retrying, weights_dir: Path, keep: int = 1) -> None:
        super().__init__(servers, retrying)
        self._weights_dir = weights_dir.expanduser().resolve()  # The servers have their own working directory.
        self._written: deque[str] = deque(maxlen=keep)

    def send(self, policy: Engine, label: str) -> None:
        folder = self._weights_dir / label
        if label not in self._written:
            ranks.on_first_rank(self._make_room)
            self._export(policy, folder)
            self._written.append(label)
        ranks.on_first_rank(lambda: self._publish(folder))

    def _make_room(self) -> None:
        try:
            self._weights_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{self._weights_dir}: {error.strerror}. Set weights_dir to a writable folder.") from None

    def _export(self, policy: Engine, folder: Path) -> None:
        # An export's warnings are for users: servers sample without MTP layers, and the correction covers rounding.
        with warnings.catch_warnings(action="ignore", category=SetupWarning):
            policy.export(folder)

    def _publish(self, folder: Path) -> None:
        event_loop.run(self.of_each(partial(self._load, folder=folder)))
        for path in self._weights_dir.iterdir():
            if self._is_old(path.name):
                shutil.rmtree(path, ignore_errors=True)  # NFS refuses while a file is open; the next update tries again

    def _is_old(self, name: str) -> bool:
        return name not in self._written and bool(re.fullmatch(LABEL_PREFIX + r"[0-9a-f]{32}(-\d+)?", name))

    async def _load(self, server: Server, folder: Path) -> None:
        if not await self.holds(server, folder.name):
            await server.pause()
            try:
                await server.load_folder(folder, folder.name)
            except RefusedError as error:
                raise InputError(
                    f"{server.url} did not load {folder}. It must see weights_dir at that very path. {error}"
                ) from None
        await server.resume()


class LoraSync(DiskSync):
    """The LoRA adapter alone, named by the label. A request ends on the adapter that it began with."""

    async def holds(self, server: Server, label: str) -> bool:
        return label in await server.models()

    async def generate(self, server: Server, request: SamplingRequest, label: str) -> Generated | None:
        try:
            return replace(await server.generate(request, label), labels={label})
        except RefusedError:
            if await self.holds(server, label):
                raise
            return None

    def _export(self, policy: Engine, folder: Path) -> None:
        policy.export(folder, adapter=True)

    async def _load(self, server: Server, folder: Path) -> None:
        require(
            LABEL_PREFIX not in await server.label(),
            f"{server.url}: it holds the weights of an earlier run, and not the adapter's base. Restart it.",
        )
        names = await server.models()
        try:
            if folder.name not in names:
                await server.load_adapter(folder, folder.name)
        except RefusedError as error:
            raise InputError(
                f"{server.url} did not load the adapter {folder}. {server.adapter_remedy}, or set the sampler's "
                f"weights to disk, which sends them merged. It must see weights_dir at that very path. {error}"
            ) from None
        for name in filter(self._is_old, names):
            await server.unload_adapter(name)


class BroadcastSync(WeightSync):
    """The first rank gathers a bucket at a time, and broadcasts it to all servers at once."""

    def __init__(self, servers: Sequence[Server], retrying: Retrying, host: str | None, timeout_seconds: float) -> None:
        super().__init__(servers, retrying)
        self._host = host
        self._timeout_seconds = timeout_seconds
        self._group: BroadcastGroup | None = None
        self._held: str | None = None  # the label of the last whole broadcast, if the group is still good
        self._failure = ""

    def send(self, policy: Engine, label: str) -> None:
        for _ in range(_BROADCAST_TRIES):
            is_good = self._stage(self._begin)
            for bucket in policy.weight_buckets():  # to its end, since every rank takes part in each
                is_good = is_good and self._stage(partial(self._send_bucket, bucket, label))
            if is_good and self._stage(partial(self._end, label)):
                return
        failure = ranks.on_first_rank(lambda: self._failure)
        raise ranks.SharedError(
            f"The broadcast of weights failed {_BROADCAST_TRIES} times: {failure} The servers must reach this rank at "
            "broadcast_host, on GPUs of their own. Or set the sampler's weights to disk."
        )

    def _stage(self, work: Callable[[], Coroutine[object, object, None]]) -> bool:
        """Whether it went well. A server that dies breaks the group, so there is nothing to retry but the whole."""

        def attempt() -> bool:
            try:
                event_loop.run(work())
            except (TransientError, RefusedError, RuntimeError) as error:
                self._failure = str(error)
                notice(f"the broadcast of weights failed, and starts again: {error}")
                return False
            return True

        return ranks.on_first_rank(attempt)

    async def _begin(self) -> None:
        held, self._held = self._held, None
        try:
            labels = await self.of_each(lambda server: server.label())  # It waits for one that is restarting.
            await self.of_each(lambda server: server.pause())
        except RefusedError as error:
            raise InputError(str(error)) from None  # such as a wrong key, which no second try will mend
        if set(labels) != {held}:
            await self._regroup()
        await all_of(server.begin_buckets() for server in self._servers)

    async def _regroup(self) -> None:
        old, self._group = self._group, None
        if old is not None:
            old.close()
        await self.of_each(lambda server: server.leave(old))
        facts = await self.of_each(lambda server: server.facts())
        firsts = [1 + sum(one.ranks for one in facts[:number]) for number in range(len(facts) + 1)]
        host = self._host or _address_towards(self._servers[0].url)
        on_gpu = all(one.on_gpu for one in facts)
        try:
            self._group = group = self._servers[0].group_type(host, firsts[-1], self._timeout_seconds, on_gpu=on_gpu)
        except OSError as error:
            raise InputError(f"broadcast_host: cannot listen on {host} ({error}). Give rank 0's address.") from None
        joining = [server.join(group, first) for server, first in zip(self._servers, firsts, strict=False)]
        await all_of([event_loop.in_thread(group.form), *joining])

    async def _send_bucket(self, bucket: Mapping[str, Tensor], label: str) -> None:
        group = self._group
        assert group is not None
        receiving = [server.receive(group, bucket, label) for server in self._servers]
        await all_of([event_loop.in_thread(partial(group.broadcast, bucket.values())), *receiving])

    async def _end(self, label: str) -> None:
        await all_of(server.end_buckets(label) for server in self._servers)
        await all_of(server.resume() for server in self._servers)
        self._held = label


async def all_of(works: Iterable[Awaitable[T]]) -> list[T]:
    """Side by side. The first failure is raised at once, and cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _address_towards(url: str) -> str:
    """This host's own, on the network that leads to a server. Connecting a datagram socket sends nothing."""
    parts = urlsplit(url)
    found = socket.getaddrinfo(parts.hostname, parts.port or 80, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
