"""Gives weights to the servers on the training GPUs. Every rank must call the functions that take a `Team`.

Whole tensors reach every rank over the trainer's own collectives. A server then reads them from its ranks' GPUs by
CUDA IPC, or else from its node's shared memory.
"""

import ctypes
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor
from torch.multiprocessing import reductions

from megatron_rl.base.errors import InputError, SetupWarning
from megatron_rl.distributed import ranks
from megatron_rl.samplers.servers.colocated.team import Team
from megatron_rl.samplers.servers.server import IPCHandles, Server

Bucket = Mapping[str, Tensor]
Links = dict[str, str]  # for each file's name, the path at which the processes of a node can open it

_MFD_CLOEXEC = 1


def can_use_ipc() -> bool:
    """Tell whether this process has GPU memory that others can open. Few containers let them open expandable one."""
    settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    is_plain = not any(word in settings.replace(" ", "") for word in ("expandable_segments:True", "cudaMallocAsync"))
    return torch.cuda.is_available() and is_plain


def send_by_ipc(team: Team, buckets: Iterable[Bucket], version: str) -> None:
    """Have each server copy the buckets straight from its ranks' GPUs, one bucket at a time."""

    async def receive(server: Server, bucket: Bucket, handles: list[IPCHandles | str]) -> None:
        for problem in handles:
            if isinstance(problem, str):
                raise InputError(f"CUDA gives no IPC handle ({problem}).")
        await server.receive_in_place(bucket, [one for one in handles if isinstance(one, IPCHandles)], version)

    team.call(lambda server: server.begin_buckets())
    for bucket in buckets:
        # vLLM keeps a layer's first tensors until it has the rest. torch frees none that a server still holds.
        team.call(partial(receive, bucket=bucket, handles=team.ranks.gather(_handles_of(bucket))))
        torch.cuda.ipc_collect()
    team.call(lambda server: server.end_buckets(version))


def _handles_of(bucket: Bucket) -> IPCHandles | str:
    """Make the handles of a bucket's tensors on this rank's GPU, or return why that is impossible."""
    torch.cuda.synchronize()  # The server reads outside this process's streams.
    gpu_uuid = str(torch.cuda.get_device_properties(ranks.device()).uuid)
    try:
        return IPCHandles(gpu_uuid, {name: reductions.reduce_tensor(tensor)[1] for name, tensor in bucket.items()})
    except RuntimeError as error:
        return str(error)


def send_by_shared_memory(team: Team, buckets: Iterable[Bucket], version: str) -> None:
    """Have each server load the buckets from its node's memory, which holds them until all servers have."""

    async def load(server: Server) -> None:
        link_in(team.model_folder, links)
        await server.load_folder(team.model_folder, version, began_blank=True)

    with in_shared_memory(team, weight_files(team, buckets)) as links:
        team.call(load)


def weight_files(team: Team, buckets: Iterable[Bucket]) -> Iterator[tuple[str, bytes]]:
    """Turn each bucket into a safetensors file with its name. The files are empty except on a node's first rank."""
    for number, bucket in enumerate(buckets):
        content = save({name: tensor.cpu() for name, tensor in bucket.items()}) if team.node.member == 0 else b""
        yield f"model-{number:05}.safetensors", content


@contextmanager
def in_shared_memory(team: Team, files: Iterable[tuple[str, bytes]]) -> Iterator[Links]:
    """Hold files in the memory of each node's first rank, where only this user's processes can open them.

    They have no name in /dev/shm, so its size doesn't limit them, and they are gone when the rank is.
    """
    with ExitStack() as held:
        links = {}
        for name, content in files:
            with ranks.all_ranks_raise():
                if team.node.member == 0:
                    file = held.enter_context(open(_memory_file(), "wb"))
                    file.write(content)
                    file.flush()
                    links[name] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        yield team.node.gather(links)[0]


def _memory_file() -> int:
    # Pythons that were built for an old libc, as conda's and uv's are, lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"weights", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def link_in(folder: Path, links: Links) -> None:
    """Make files in shared memory appear in a folder, in place of any earlier ones."""
    folder.mkdir(exist_ok=True)
    for name, target in links.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(target)


def from_first_rank(write: Callable[[Path], None]) -> dict[str, bytes]:
    """Give every rank the files that `write` makes in a new folder on the first rank. Every rank must call it."""
    with tempfile.TemporaryDirectory(prefix="megatron-rl-") as parent:
        folder = Path(parent) / "files"
        with warnings.catch_warnings(action="ignore", category=SetupWarning):  # They are for a user's export.
            write(folder)
        files = [{str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}]
    dist.broadcast_object_list(files, src=0)
    return files[0]
