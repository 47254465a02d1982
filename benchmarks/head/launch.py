"""Runs a function of `measure` in fresh processes, one for each tensor-parallel rank."""

import json
import multiprocessing
import tempfile
import warnings
from pathlib import Path

import torch


def preload(names):
    """On a CPU, ranks are forked from a process that has only imported. CUDA can't be forked once it is in use."""
    peers = {
        "verl_sharded": ["verl.utils.megatron.tensor_parallel", "torch._inductor.compile_fx"],
        "verl_fused": ["verl.utils.experimental.torch_functional"],
    }
    modules = ["benchmarks.head.measure", *(module for name in names for module in peers.get(name, []))]
    multiprocessing.set_forkserver_preload(modules)


def on_ranks(tp, function, *arguments):
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.start_processes(_rank, (tp, folder, function, arguments), tp, start_method=method)
        return json.loads((folder / "result.json").read_text())


def _rank(rank, tp, folder, function, arguments):
    from benchmarks.head import measure

    warnings.filterwarnings("ignore", module="megatron")
    warnings.filterwarnings("ignore", category=FutureWarning)
    measure.join(rank, tp, folder / "store")
    result = getattr(measure, function)(*arguments)
    if rank == 0:
        (folder / "result.json").write_text(json.dumps(result))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
