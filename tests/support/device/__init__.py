"""A simulated CUDA device, on which the package's CUDA branches run without a GPU.

Tensors stay plain CPU tensors. "On the device" is a mark on their storage, so views, parameters, DDP's buffers and
autograd need no subclass.

    ledger.py     what has happened: faults, host waits, launches and live bytes
    placement.py  the mark
    dispatch.py   spreads the mark, and applies CUDA's and NCCL's rules to each operator
    kernels.py    stand-ins for the operators that only CUDA has
    patches.py    makes torch's Python report the device
    with_te.py    Transformer Engine's Python on it

It knows only the rules that are written here. docs/tested.md says what it can't show.
"""

from multiprocessing import forkserver
from unittest import mock

import pytest
import torch

from support import ranks, te
from support.device.ledger import LEDGER

_servers = {False: forkserver.ForkServer(), True: forkserver.ForkServer()}
_servers[False].set_forkserver_preload(["support.device.preload"])
_servers[True].set_forkserver_preload(["support.device.with_te"])


def on_device(size, function, *args, with_te=False, as_rank=None, **kwargs):
    """Return each rank's result of `function`, from new processes with a simulated GPU. Any device fault fails.

    The collectives really run, over gloo. With `as_rank`, one process plays that rank of `size` instead, against peers
    that only echo it: values then mean nothing, but devices and counts hold.
    """
    if torch.cuda.is_available():
        pytest.skip("this machine has a real GPU")
    if with_te and not te.FOLDER.is_dir():
        pytest.skip(f"needs Transformer Engine's wheel in {te.FOLDER}, which `make test` installs")
    with mock.patch.object(forkserver, "connect_to_new_process", _servers[with_te].connect_to_new_process):
        world = ranks.World(size if as_rank is None else 1)
    try:
        return world.run(_without_faults, function, args, kwargs, as_rank, size)
    finally:
        world.close()


def _without_faults(function, args, kwargs, as_rank, size):
    from support.device import patches

    if as_rank is not None:
        patches.play_rank(as_rank, size)
    result = function(*args, **kwargs)
    assert not LEDGER.faults, "\n".join(["CUDA or NCCL would refuse:", *LEDGER.faults])
    return result
