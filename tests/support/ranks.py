"""Real ranks for tests: started once for each world size, then given many cases."""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import socket
import sys
import threading
import traceback

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

# Importing Megatron may start CUDA, which doesn't survive a fork.
context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
multiprocessing.set_forkserver_preload(["support.preload"])
_PR_SET_PDEATHSIG = 1
_PATIENCE_SECONDS = 300 if torch.cuda.is_available() else 90  # Spawned ranks import and compile first.


def free_port():
    """Choose it below the ports that the system hands out, of which gloo takes hundreds meanwhile."""
    while True:
        port = random.SystemRandom().randrange(10000, 32000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


# Each collective, with the argument whose shapes every rank must agree on. An all-to-all's may differ.
_COLLECTIVES = {"allreduce": 0, "broadcast": 0, "allgather": 0, "_allgather_base": 1, "all_gather_single": 1}
_COLLECTIVES |= {"reduce_scatter": 1, "_reduce_scatter_base": 1, "reduce_scatter_single": 1, "alltoall_base": None}


def _exit_with_the_tests():
    if sys.platform == "linux":  # A rank that is paused can't exit by itself.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    multiprocessing.parent_process().join()
    os._exit(1)


def _note_collectives(notes):
    """gloo lets some mismatches pass that would hang NCCL or corrupt its data. The collectives run as they are."""

    def noting(name, method, argument):
        def call(group, *args, **kwargs):
            tensors = [] if argument is None else tree_leaves(args[argument])
            notes.setdefault(group.group_name, []).append((name, [(tuple(t.shape), t.dtype) for t in tensors]))
            return method(group, *args, **kwargs)

        return call

    for name, argument in _COLLECTIVES.items():
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, noting(name, getattr(dist.ProcessGroup, name), argument))


def _assert_same_collectives(notes_by_rank):
    first = {}
    for rank, notes in enumerate(notes_by_rank):
        for group, calls in notes.items():
            other, wanted = first.setdefault(group, (rank, calls))
            for ours, theirs in itertools.zip_longest(calls, wanted):
                assert ours == theirs, f"rank {rank} entered {ours} where rank {other} entered {theirs}"


def _serve(rank, size, port, pipe):
    from megatron_rl import enable_cpu
    from megatron_rl.distributed import ranks

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    enable_cpu()
    ranks.join_world(2)
    notes = {}
    _note_collectives(notes)
    threading.Thread(target=_exit_with_the_tests, daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            message = pipe.recv_bytes()
            notes.clear()
            try:
                function, args, kwargs = pickle.loads(message)
                pipe.send_bytes(pickle.dumps((True, (function(*args, **kwargs), notes))))
            except BaseException:
                pipe.send_bytes(pickle.dumps((False, f"rank {rank}:\n{traceback.format_exc()}")))


class World:
    def __init__(self, size):
        port, self.pipes, self.processes = free_port(), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, size, port, theirs)))
            self.processes[-1].start()
            self.pipes.append(ours)

    def run(self, function, *args, **kwargs):
        self._signal(signal.SIGCONT)
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, timeout=_PATIENCE_SECONDS)
            assert ready, "a rank is left waiting"
            succeeded, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
            assert succeeded, results[ready[0]]
        _assert_same_collectives([results[pipe][1] for pipe in self.pipes])
        if sys.platform == "linux":  # Each gloo group has a thread that polls, and idle worlds have hundreds.
            self._signal(signal.SIGSTOP)
        return [results[pipe][0] for pipe in self.pipes]

    def _signal(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def close(self):
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children():  # megatron-core 0.16 starts one to save.
                    child.kill()
            process.kill()
            process.join()


_worlds = {}
_MOST_THREADS = 150  # Groups that a cache still holds keep their threads, which slow every later test.


def on_ranks(size, function, *args, **kwargs):
    """Every rank's result of `function`. With CUDA each rank has a GPU, and the collectives are NCCL's."""
    if torch.cuda.is_available() and size > torch.cuda.device_count():
        pytest.skip(f"needs {size} GPUs")
    if size in _worlds and psutil.Process(_worlds[size].processes[0].pid).num_threads() > _MOST_THREADS:
        _worlds.pop(size).close()
    if size not in _worlds:
        _worlds[size] = World(size)
    try:
        return _worlds[size].run(function, *args, **kwargs)
    except BaseException:
        _worlds.pop(size).close()
        raise


def close_worlds():
    while _worlds:
        _worlds.popitem()[1].close()


_layout = None


def use_layout(options):
    """Groups are slow to make, so they are kept until a case needs another layout."""
    global _layout
    from megatron.core import parallel_state

    from megatron_rl.distributed import ranks

    layout = {name: value for name, value in options.items() if "parallel_size" in name or "virtual" in name}
    layout = {name: value for name, value in layout.items() if value != 1 or "expert_t" in name or "virtual" in name}
    stages = (options.get("hybrid_layer_pattern") or "").count("|") + 1
    if stages > layout.get("pipeline_model_parallel_size", stages):
        layout["virtual_stages"] = stages
    if layout != _layout:
        parallel_state.destroy_model_parallel()
        # Megatron only forgets its groups, and each gloo group has threads that poll.
        for group in list(dist.distributed_c10d._world.pg_map):
            if group is not dist.group.WORLD:
                dist.destroy_process_group(group)
        ranks._host_groups.clear()
        gc.collect()
        _layout = layout


def new_engine(model, **options):
    from megatron_rl import Engine

    use_layout(options)
    # Float32 on a GPU too, where bf16 is the default.
    return Engine(model, **{"micro_batch_size": 2, "make_vocab_size_divisible_by": 4, "bf16": False, **options})


def layout(tp=1, pp=1, cp=1, dp=1, **options):
    """A world size and the Engine's options."""
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "context_parallel_size": cp}
    return tp * pp * cp * dp, sizes | options


@contextlib.contextmanager
def recorded_collectives():
    """Notes the name and size of every collective that really runs."""
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "c10d":
                calls.append((op.__name__, max(t.numel() for t in tree_leaves(args) if torch.is_tensor(t))))
            return op(*args, **kwargs or {})

    with Recorder():
        yield calls


def holds_reference(engine):
    return any(part.manifest().get("reference") for part in engine._learner.parts)
