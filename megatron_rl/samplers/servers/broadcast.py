"""The process group in which the trainer's first rank broadcasts weights to the ranks of all servers."""

import importlib.util
import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.base import compat
from megatron_rl.base.errors import require


class BroadcastGroup(ABC):
    """A process group of the servers' ranks and this process, which is its rank 0 and listens on `host` alone."""

    def __init__(self, host: str, size: int, timeout_seconds: float, *, on_gpu: bool) -> None:
        self.name = f"megatron-rl-{uuid.uuid4().hex}"
        self._host = host
        self._size = size
        self._timeout = timedelta(seconds=timeout_seconds)
        self._on_gpu = on_gpu and torch.cuda.is_available()
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._port = self._listener.getsockname()[1]

    def join_arguments(self, first_rank: int) -> dict[str, object]:
        """Return what a server needs to join the group, with its ranks numbered from `first_rank`."""
        numbering = {"rank_offset": first_rank, "world_size": self._size}
        return {"master_address": self._host, "master_port": self._port, **numbering}

    @abstractmethod
    def form(self) -> None:
        """Form the group, and block until all servers have joined it."""

    @abstractmethod
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Broadcast tensors, and block until all servers have them."""

    @abstractmethod
    def close(self) -> None:
        """Destroy the group, even if a server is gone."""


class TorchGroup(BroadcastGroup):
    """A torch.distributed group, as SGLang joins it: over NCCL if both ends have GPUs, and over gloo if not."""

    _group: dist.ProcessGroup | None = None

    def join_arguments(self, first_rank: int) -> dict[str, object]:
        return super().join_arguments(first_rank) | {"group_name": self.name, "backend": self._backend}

    def form(self) -> None:
        store = dist.TCPStore(
            self._host,
            self._port,
            self._size,
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=self._listener.detach(),
        )
        named = dist.PrefixStore(self.name, store)
        self._group = compat.group_beside_the_world(self._backend, named, self._size, self.name, self._timeout)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        sent = [tensor.contiguous() if self._on_gpu else tensor.cpu().contiguous() for tensor in tensors]
        for work in [dist.broadcast(tensor, 0, self._group, async_op=True) for tensor in sent]:
            cast(dist.Work, work).wait()

    def close(self) -> None:
        if self._group is not None and self._on_gpu:
            self._group.abort()  # An orderly end would wait for the server that is gone.
        if self._group is not None:
            dist.destroy_process_group(self._group)

    @property
    def _backend(self) -> str:
        return "nccl" if self._on_gpu else "gloo"


class VLLMGroup(BroadcastGroup):
    """A group for vLLM's `nccl` transfer, whose handshake only the vllm package speaks."""

    _communicator = None

    def __init__(self, host: str, size: int, timeout_seconds: float, *, on_gpu: bool) -> None:
        require(
            on_gpu and torch.cuda.is_available() and importlib.util.find_spec("vllm"),
            "rl.sampler.vllm.weights: a broadcast to vLLM needs GPUs at both ends, and the vllm package beside the "
            "trainer. Set it to disk.",
        )
        super().__init__(host, size, timeout_seconds, on_gpu=on_gpu)

    def form(self) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self._listener.close()  # vLLM opens the port itself.
        self._communicator = trainer_init(self.join_arguments(1))

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        assert self._communicator is not None
        stream = torch.cuda.current_stream()
        for tensor in tensors:
            self._communicator.broadcast(tensor.contiguous(), src=0, stream=stream)
        stream.synchronize()

    def close(self) -> None:
        if self._communicator is not None:
            self._communicator.destroy()
