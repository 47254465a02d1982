"""Where a tensor is said to lie: a mark on its storage."""

import contextlib
import threading

import torch

from support.device.ledger import Allocation

CUDA = torch.device("cuda", 0)
HOST, DEVICE = "host", "device"
# C++ makes some tensors with another's options, which name the CPU here. They lie wherever they are first used.
EITHER = "either"

_thread = threading.local()


def place_of(tensor):
    if tensor.layout != torch.strided or not torch._C._has_storage(tensor):
        return HOST
    return getattr(tensor.untyped_storage(), "place", HOST)


def put(tensor, place):
    storage = tensor.untyped_storage()
    if place == DEVICE and getattr(storage, "place", None) != DEVICE:
        storage.allocation = Allocation(storage.nbytes())
    storage.place = place
    return tensor


def is_on_device(tensor):
    return not in_kernel() and place_of(tensor) == DEVICE


def names_cuda(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def in_kernel():
    return getattr(_thread, "in_kernel", False)


@contextlib.contextmanager
def kernel():
    """Within, tensors are what they really are, and nothing is checked or counted."""
    before, _thread.in_kernel = in_kernel(), True
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            yield
    finally:
        _thread.in_kernel = before


@contextlib.contextmanager
def operator():
    """Like `kernel`, but cheaper, for where dispatch has already left our mode."""
    _thread.in_kernel = True
    try:
        yield
    finally:
        _thread.in_kernel = False


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []
