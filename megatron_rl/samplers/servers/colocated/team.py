"""The ranks that share one server, and their collective ways to start it and to call it."""

import asyncio
import math
import os
import re
import socket
import time
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path

import torch

from megatron_rl.base.errors import InputError, printable, require
from megatron_rl.base.http import TransientError
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.samplers.servers.colocated import sizes
from megatron_rl.samplers.servers.colocated.commands import GPUs
from megatron_rl.samplers.servers.colocated.process import HOST, ServerProcess
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.samplers.servers.server import Server

_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = 30
_LAST_LINES = 20
_LAST_EXCEPTIONS = 5


class Team:
    """This rank's server, and the neighbouring ranks whose GPUs it uses too. Every rank must make it.

    Only a team's first rank has the `process`. All methods but `close` are collectives of all ranks of all teams.
    """

    def __init__(self, kind: type[Server], options: ServerOptions, plan: ModelPlan, log_dir: Path) -> None:
        self._timeout_seconds = options.timeout_seconds
        # torchrun's number of the node tells apart two nodes that have one hostname.
        node = (socket.gethostname(), os.environ.get("GROUP_RANK"))
        self.node = _ranks_with_the_same(node)
        self.gpu_bytes = torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else math.inf
        node_sizes, gpu_sizes = zip(*ranks.all_gather_object((self.node.members, self.gpu_bytes)), strict=True)
        weight_bytes = plan.arguments.dtype.itemsize * plan.spec.parameters()
        size = sizes.tensor_parallel_size(
            options.tensor_parallel_size, plan.spec, weight_bytes, min(gpu_sizes), math.gcd(*node_sizes)
        )
        self.ranks = _ranks_with_the_same((node, self.node.member // size))
        self.process = ServerProcess(log_dir / f"server-{self.ranks.number}.log") if self.ranks.member == 0 else None
        port, key = self.ranks.gather((self.process.port, self.process.key) if self.process else (0, ""))[0]
        self.server = kind(f"http://{HOST}:{port}", options.timeout_seconds, key)
        self._problem = "it stopped."

    @property
    def model_folder(self) -> Path:
        """The folder from which the server reads its model. Only a team's first rank may ask."""
        assert self.process is not None
        return self.process.scratch / "model"

    def measure_gpus(self) -> GPUs | None:
        """Name the team's GPUs as a new process must, and measure their free memory. Return None without GPUs."""
        if not torch.cuda.is_available():
            return None
        index, visible = ranks.device().index, os.environ.get("CUDA_VISIBLE_DEVICES")
        name = visible.split(",")[index].strip() if visible else str(index)
        names, free, total = zip(*self.ranks.gather((name, *torch.cuda.mem_get_info())), strict=True)
        with ranks.all_ranks_raise():
            require(
                len(set(names)) == len(names),
                f"sampler: a server needs the GPUs of {len(names)} ranks, but each rank sees only its own. Let every "
                "rank see all GPUs of its node: under Slurm, leave out --gpus-per-task and --gpu-bind.",
            )
        return GPUs(names=list(names), free_bytes=min(free), total_bytes=min(total))

    def start(self, prepare: Callable[[ServerProcess], tuple[list[str], Mapping[str, str]]], seq_length: int) -> None:
        """Start the server unless it runs, and wait for all servers. `prepare` gives its command and environment."""
        began = time.monotonic()
        with ranks.all_ranks_raise():
            if self.process and not self.process.is_running:
                self.process.stop()
                self.process.start(*prepare(self.process))
                _show(f"Starting the servers: {self.ranks.count} x TP {self.ranks.members}. Log: {self.process.log}")
                event_loop.run(self._wait_until_ready(self.process, seq_length))
        _show(f"The servers are ready after {time.monotonic() - began:.0f} s.")

    def call(self, work: Callable[[Server], Coroutine[object, object, object]]) -> None:
        """Await `work` on each server that runs, and wait for all teams. A server that fails in it is stopped."""
        if self.process and self.process.is_running:
            try:
                with self.server.client.reading():
                    event_loop.run(work(self.server))
            except (TransientError, InputError, OSError) as error:
                self._problem = str(error)
                self.process.stop()
        wait_for_all_ranks()

    def failure(self) -> str | None:
        """Describe a server that doesn't run, with its last lines, or return None if all run."""
        own = self._report(self._problem) if self.process and not self.process.is_running else None
        self._problem = "it stopped."
        return next(filter(None, ranks.all_gather_object(own)), None)

    def close(self) -> None:
        """Stop the server for good, and close this rank's connections to it."""
        event_loop.submit(self.server.client.close())  # An episode that is still running may be blocking the loop.
        if self.process:
            self.process.close()

    async def _wait_until_ready(self, process: ServerProcess, seq_length: int) -> None:
        began = shown = time.monotonic()
        while process.is_running:
            try:
                return await asyncio.wait_for(self.server.check_ready(seq_length), _PROGRESS_SECONDS)
            except (TransientError, TimeoutError):
                await asyncio.sleep(_POLL_SECONDS)
            now = time.monotonic()
            if now - began > self._timeout_seconds:
                raise InputError(self._report(f"it is not ready after timeout_seconds, {self._timeout_seconds:g}."))
            if now - shown > _PROGRESS_SECONDS:
                shown = now
                _show(f"  {now - began:.0f} s: {''.join(process.output()[-1:])[:160]}")
        raise InputError(self._report("it failed to start."))

    def _report(self, problem: str) -> str:
        """Word a problem of this rank's server, with the last exceptions and the last lines of its log."""
        assert self.process is not None
        output = self.process.output()
        # A worker's exception, which is the cause, comes long before the end of the server's shutdown.
        exceptions = list(dict.fromkeys(re.findall(r"\b\w+(?:Error|Exception): .+", "\n".join(output[:-_LAST_LINES]))))
        heading = f"Server {self.ranks.number} on {socket.gethostname()}: {problem} From {self.process.log}:"
        earlier = [*exceptions[-_LAST_EXCEPTIONS:], "..."] if exceptions else []
        return "\n  ".join([heading, *earlier, *output[-_LAST_LINES:]])


def wait_for_all_ranks() -> None:
    """Wait on the host. NCCL's barrier would keep busy the GPUs that the servers need. Every rank must call it."""
    ranks.all_gather_object(None)


def _ranks_with_the_same(label: object) -> ranks.Replica:
    """Group the ranks by their labels, and return this rank's group. Every rank must call it."""
    labels = list(dict.fromkeys(ranks.all_gather_object(label)))
    return ranks.Replica.of(labels.index(label))


def _show(message: str) -> None:
    if ranks.is_first():
        print(printable(message), flush=True)
