"""Starting local ranks, and ending all of them when one ends badly or a signal comes."""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess

import psutil
import torch
import torch.distributed as dist

from megatron_rl import ranks
from megatron_rl.errors import InputError, SetupWarning

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited", "Connection closed")


def quiet() -> None:
    """Megatron warns of every optional package that is missing. MEGATRON_RL_VERBOSE=1 shows it all."""
    if not os.environ.get("MEGATRON_RL_VERBOSE"):
        warnings.simplefilter("ignore")
        warnings.simplefilter("default", SetupWarning)
        logging.disable(logging.WARNING)
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


class StopRequest:
    """A stop signal asks for a checkpoint at the end of the step. A second Ctrl-C doesn't wait."""

    def __init__(self) -> None:
        self._asked = False
        for number in _STOP_SIGNALS:
            signal.signal(number, self._note)
        # A reward's child must die of `terminate()`, even of one that comes before the child has run at all.
        os.register_at_fork(before=_hold_sigterm, after_in_parent=_release_sigterm, after_in_child=_default_sigterm)

    def _note(self, number: int, _: object) -> None:
        if not self._asked and ranks.is_first():
            os.write(2, b"\nStopping after this step, with a checkpoint.\n")
        self._asked = True
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)

    def on_any_rank(self) -> bool:
        return any(ranks.gather(self._asked))


def _hold_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _default_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _release_sigterm()


def world_size(requested: int | None, fewest: int) -> int:
    """A launcher's count; else `requested`; else every GPU, or on a CPU the fewest that the layout needs."""
    if place := ranks.launched():
        if requested not in (None, place[1]):
            raise InputError(f"--nproc: a launcher has already started {place[1]} ranks. Leave --nproc out.")
        return place[1]
    return requested or torch.cuda.device_count() or fewest


def run(
    work: Callable[..., int | None], arguments: Sequence[object], size: int, timeout_minutes: float, threads: int
) -> int:
    """Run `work` as one of a launcher's ranks, or on `size` new local ones. Returns the exit code."""
    if ranks.launched() or size == 1:
        return _as_rank(work, arguments, timeout_minutes, threads)
    if 0 < torch.cuda.device_count() < size:
        raise InputError(
            f"--nproc: {size} ranks need as many GPUs, and there are {torch.cuda.device_count()}. Use fewer."
        )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(size)}
    context = multiprocessing.get_context("fork") if _can_fork() else multiprocessing.get_context("spawn")
    shared: bytes | tuple = (work, arguments, timeout_minutes, max(1, threads // size))
    if not _can_fork():
        shared = pickle.dumps(shared)  # Unpickling imports Megatron, which must wait until the rank is quiet.
    processes = [
        context.Process(target=_child, args=(environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, shared))
        for rank in range(size)
    ]
    sys.stdout.flush()
    for process in processes:
        process.start()
    descendants: set[psutil.Process] = set()
    try:
        return _supervise(processes, descendants)
    finally:
        for process in processes:
            process.kill()
            process.join()
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()


def _can_fork() -> bool:
    """Forking saves each rank its imports, but CUDA doesn't survive it."""
    return sys.platform == "linux" and not torch.cuda.device_count()


def _supervise(processes: Sequence[BaseProcess], descendants: set[psutil.Process]) -> int:
    """It notes the ranks' `descendants` as it goes, since those of a killed rank can no longer be found."""

    def forward(*_: object) -> None:
        for process in processes:
            process.terminate()

    for number in _STOP_SIGNALS:
        signal.signal(number, forward)
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        descendants.difference_update([found for found in descendants if not found.is_running()])
        for rank in running.values():
            with contextlib.suppress(psutil.Error):
                descendants.update(psutil.Process(processes[rank].pid).children(recursive=True))
        # A rank's forked children hold its sentinel open after its death.
        ended = multiprocessing.connection.wait(list(running), timeout=1)
        for sentinel in [one for one, rank in running.items() if one in ended or not processes[rank].is_alive()]:
            rank = running.pop(sentinel)
            processes[rank].join()
            if (code := processes[rank].exitcode or 0) < 0:
                hint = " Running out of memory is the usual cause." if code == -signal.SIGKILL else ""
                print(f"error: rank {rank} was ended by {signal.Signals(-code).name}.{hint}", file=sys.stderr)
            if code:
                return code if code > 0 else 128 - code
    return 0


def _child(environment: dict[str, str], shared: bytes | tuple) -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    os.environ.update(environment)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    quiet()
    sys.exit(_as_rank(*(pickle.loads(shared) if isinstance(shared, bytes) else shared)))


def _as_rank(work: Callable[..., int | None], arguments: Sequence[object], timeout_minutes: float, threads: int) -> int:
    torch.set_num_threads(threads)
    try:
        ranks.join_world(timeout_minutes)
        code = work(*arguments) or 0
        dist.barrier()
        dist.destroy_process_group()
        return code
    except Exception as error:
        code = _explain(error)
    finally:
        for child in multiprocessing.active_children():  # such as a reward's pool, which exiting would wait for
            child.kill()
    if dist.is_initialized() and dist.get_world_size() > 1:
        sys.stdout.flush()
        os._exit(code)  # An orderly exit could wait for ranks that are inside a collective.
    return code


def _explain(error: Exception) -> int:
    """Print the first cause first. Ranks that only echo it hold back, and are usually ended meanwhile."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    if isinstance(error, InputError):
        time.sleep(2 if rank else 0)
        print(f"error: {error}", file=sys.stderr, flush=True)
        return 2
    if isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER):
        time.sleep(4)
        print(f"error: rank {rank} lost another rank, whose own output has the cause.", file=sys.stderr, flush=True)
        return 1
    print(f"error: rank {rank} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
    return 1
