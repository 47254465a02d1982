"""Joining the world of ranks, and steps that end the same way on all of them."""

import os
import socket
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.base.errors import InputError, require

T = TypeVar("T")

# Rank, world size and rank on this node: as torchrun, Open MPI, srun and MPICH give them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)

# The number of ranks on this machine, as torchrun, Open MPI and MPICH give it.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_LOOPBACK = "127.0.0.1"

# For a group, the gloo group of the same ranks, which carries its Python objects.
_host_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = weakref.WeakKeyDictionary()
_host_timeout = timedelta(minutes=240)


class SharedError(InputError):
    """An error that every rank raises at the same point, so that they can still act together."""


def launched(environment: Mapping[str, str] = os.environ) -> tuple[int, int, int] | None:
    """Return (rank, world size, local rank) if a launcher started this process. A lone srun task doesn't count."""
    for rank_key, size_key, local_key in _LAUNCHERS:
        if rank_key in environment and size_key in environment:
            size = int(environment[size_key])
            if size > 1 or rank_key == "RANK":
                return int(environment[rank_key]), size, int(environment.get(local_key, 0))
    return None


def join_world(timeout_minutes: float = 10) -> None:
    """Join the default process group, over NCCL with CUDA and gloo without. With no launcher, it has one rank."""
    if dist.is_initialized():
        return
    place = launched()
    rank, size, local_rank = place or (0, 1, 0)
    options: dict[str, Any] = {"rank": rank, "world_size": size, "timeout": timedelta(minutes=timeout_minutes)}
    if size == 1:
        options["store"] = dist.HashStore()
    else:
        # No default: with one, every node would wait on its own localhost.
        require(
            os.environ.get("MASTER_ADDR"),
            f"This is rank {rank} of {size}, but MASTER_ADDR is not set. Set it to the first node's address, on "
            "every node, or use the scripts in launch/.",
        )
        os.environ.setdefault("MASTER_PORT", "29500")
    if _is_one_machine(size):
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
        if size > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # Otherwise torchrun has the store.
            options["store"] = _loopback_store(rank, size, options["timeout"])
    if torch.cuda.is_available():
        # A launcher may show each rank its own GPU alone.
        torch.cuda.set_device(local_rank if torch.cuda.device_count() > 1 else 0)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **options)


def _is_one_machine(size: int) -> bool:
    if size == 1 or os.environ.get("MASTER_ADDR") in (_LOOPBACK, "localhost"):
        return True
    if "RANK" not in os.environ and "OMPI_COMM_WORLD_RANK" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        return os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    return any(os.environ.get(name) == str(size) for name in _LOCAL_SIZES)


def _loopback_store(rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Open the ranks' store on loopback. Left to itself, torch listens on every interface, with no key."""
    port = int(os.environ["MASTER_PORT"])
    if rank:
        return dist.TCPStore(_LOOPBACK, port, size, timeout=timeout)
    listener = socket.create_server((_LOOPBACK, port))
    return dist.TCPStore(_LOOPBACK, port, size, is_master=True, timeout=timeout, master_listen_fd=listener.detach())


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def to_device(tensor: Tensor) -> Tensor:
    """Copy a tensor to this rank's device through pinned memory, so that the host does not wait for the GPU."""
    target = device()
    return tensor if tensor.device == target else tensor.pin_memory().to(target, non_blocking=True)


def is_first() -> bool:
    return (dist.get_rank() if dist.is_initialized() else (launched() or (0,))[0]) == 0


def set_host_timeout(timeout_minutes: float) -> None:
    """Set how long a rank waits for the others' host work, such as rewards. Every rank must call it."""
    global _host_timeout
    _host_timeout = timedelta(minutes=timeout_minutes)
    _host_groups.clear()
    _add_host_group(cast(dist.ProcessGroup, dist.group.WORLD))


def add_host_groups(groups: Iterable[dist.ProcessGroup]) -> None:
    """Let `all_gather_object` use gloo for the world and for these groups.

    Every rank must call it, with groups of the same kinds.
    Over NCCL, each object would make the host wait for the GPU, and the watchdog would end a rank that waits long.
    """
    if device().type == "cuda":
        for group in (cast(dist.ProcessGroup, dist.group.WORLD), *groups):
            _add_host_group(group)


def _add_host_group(group: dist.ProcessGroup) -> None:
    if group.size() == 1 or group in _host_groups:
        return
    if group is dist.group.WORLD:
        teams = [tuple(range(group.size()))]
    else:
        teams = sorted(set(all_gather_object(tuple(dist.get_process_group_ranks(group)))))
    own, _ = dist.new_subgroups_by_enumeration([list(team) for team in teams], _host_timeout, backend="gloo")
    _host_groups[group] = cast(dist.ProcessGroup, own)  # Every rank is in a team.


def all_gather_object(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return the value of each rank of the group, by default the world. All of them must call it."""
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        return [value]
    group = group or cast(dist.ProcessGroup, dist.group.WORLD)
    values = [value] * group.size()
    dist.all_gather_object(values, value, group=_host_groups.get(group, group))
    return values


@contextmanager
def all_ranks_raise() -> Iterator[None]:
    """If the input or the disk fails one rank within, raise that error on all, so that none is left waiting.

    Every rank must enter it. One all-gather, at its end.
    """
    message = None
    try:
        yield
    except (InputError, OSError) as error:
        message = describe_failure(error)
    raise_first(all_gather_object(message))


def on_first_rank(work: Callable[[], T]) -> T:
    """Call `work` on rank 0 alone, and give every rank its result or its error. Every rank must call it."""
    result, message = None, None
    try:
        result = work() if is_first() else None
    except (InputError, OSError) as error:
        message = describe_failure(error)
    result, message = all_gather_object((result, message))[0]
    raise_first([message])
    return cast(T, result)


def describe_failure(error: InputError | OSError) -> str:
    """Return the message that the other ranks are sent for this error."""
    if isinstance(error, InputError):
        return str(error)
    return f"{error}. Check the path, its permissions and the free space."


def raise_first(messages: Iterable[str | None]) -> None:
    """Raise the first of the ranks' messages, if any rank failed."""
    for message in messages:
        if message is not None:
            raise SharedError(message)


@dataclass(frozen=True)
class Replica:
    """The ranks that hold one copy of the model, and so train on the same samples: those of one DP rank."""

    number: int = 0
    count: int = 1
    member: int = 0  # this rank's place among them
    members: int = 1
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, number: int) -> "Replica":
        """Find this rank's replica, given its DP rank. Every rank must call it."""
        numbers = all_gather_object(number)
        teams = [[rank for rank, found in enumerate(numbers) if found == one] for one in range(max(numbers) + 1)]
        group = None
        if len(teams) > 1 and len(teams[number]) > 1:
            own, _ = dist.new_subgroups_by_enumeration(teams, _host_timeout, backend="gloo")
            group = cast(dist.ProcessGroup, own)  # Every rank is in a team.
        return cls(number, len(teams), teams[number].index(dist.get_rank()), len(teams[number]), group)

    def gather(self, value: T) -> list[T]:
        """Return the value of each rank of this replica. All of them must call it."""
        return [value] if self.members == 1 else all_gather_object(value, self.group)

    def part_of(self, total: int) -> range:
        """Choose this rank's groups out of `total`. Replicas take turns, so that any stretch is spread over all."""
        ours = range(self.number, total, self.count)
        return ours[len(ours) * self.member // self.members : len(ours) * (self.member + 1) // self.members]

    def all_gather_across_dp(self, value: T) -> list[T]:
        """Return one value from each replica, whose ranks all pass the same. Every rank must call it."""
        return [found for own in all_gather_object([value] if self.member == 0 else []) for found in own]
