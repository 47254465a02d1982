"""Sees every operator: it applies CUDA's and NCCL's rules, counts waits and launches, and marks the results."""

import torch
import torch.distributed as dist
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from support.device import kernels
from support.device.ledger import LEDGER
from support.device.placement import DEVICE, EITHER, HOST, in_kernel, names_cuda, operator, place_of, put, tensors_in

GLOO_GROUPS = set()  # their names. Every other group stands for NCCL's.

# Their result, or its size, must reach the host.
_WAITING = {
    "_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount",
    "equal", "allclose",
}  # fmt: skip
_NO_LAUNCH = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "detach", "_unsafe_view", "lift_fresh",
    "set_", "resize_", "promote_types", "_local_scalar_dense",
}  # fmt: skip
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MAY_MIX = {"set_", "_has_compatible_shallow_copy_type"}


class SimulatedDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if in_kernel():
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        inputs = tensors_in([*args, *kwargs.values()])
        if op.namespace == "c10d":
            return _collective(op, name, inputs, args, kwargs)
        if op.namespace.startswith("te_"):  # Transformer Engine registers Python as operators, which we look into.
            with self:
                return OPDEFS[op._name]._init_fn(*args, **kwargs)

        places = [place_of(tensor) for tensor in inputs]
        place = next((place for place in (DEVICE, HOST) if place in places), EITHER)
        kwargs.pop("pin_memory", None)
        if names_cuda(kwargs.get("device")):
            kwargs["device"], place = torch.device("cpu"), DEVICE
        if place == DEVICE:
            _check(op, name, inputs, places, args, kwargs)
            for tensor, found in zip(inputs, places, strict=True):
                if found == EITHER:
                    put(tensor, DEVICE)
        with operator():
            result = (kernels.CUDA_ONLY.get(op, op) if place == DEVICE else op)(*args, **kwargs)
        settled = [tensor for tensor, found in zip(inputs, places, strict=True) if found != EITHER]
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and not any(torch._C._is_alias_of(tensor, old) for old in settled):
                put(tensor, place)
        return result


def _check(op, name, inputs, places, args, kwargs):
    if name == "_to_copy":
        if places[0] == HOST and inputs[0].numel() and not kwargs.get("non_blocking"):
            LEDGER.wait("a blocking copy to the device")
    elif name == "copy_":
        is_blocking = not (len(args) > 2 and args[2])
        is_fill = places[0] == DEVICE and args[1].ndim == 0
        if HOST in places and is_blocking and args[1].numel() and not is_fill:
            LEDGER.wait("a blocking copy")
    elif name in _INDEXING:
        _check_indexing(name, args)
    elif name not in _MAY_MIX:
        # A single number on the host may stand beside device tensors, unless it is written to or joined with them.
        takes_numbers = name not in ("cat", "stack") and not (op._schema.is_mutable and places[:1] == [HOST])
        on_host = [tensor for tensor, place in zip(inputs, places, strict=True) if place == HOST]
        if DEVICE in places and any(tensor.ndim or not takes_numbers for tensor in on_host):
            LEDGER.fault(f"{name}: host and device tensors")
    if name in _WAITING or (op is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        LEDGER.wait(name)
    if kwargs.get("generator") is not None:
        LEDGER.fault(f"{name}: a host generator")
    if not op.is_view and name not in _NO_LAUNCH:
        LEDGER.launch(name)


def _check_indexing(name, args):
    indices, writes = tensors_in(args[1]), name != "index"
    if place_of(args[0]) == HOST:
        LEDGER.fault(f"{name}: a host tensor with device indices or values")
    elif any(place_of(index) == HOST for index in indices):
        LEDGER.wait("indices from the host")
    elif any(index.dtype == torch.bool for index in indices) and not (writes and args[2].numel() == 1):
        LEDGER.wait("a boolean index")
    if writes and place_of(args[2]) == HOST and args[2].ndim:
        LEDGER.fault(f"{name}: values from the host")


def _collective(op, name, inputs, args, kwargs):
    group = next(dist.ProcessGroup.unbox(value) for value in args if isinstance(value, torch.ScriptObject))
    if group.group_name not in GLOO_GROUPS and name != "barrier":
        if any(place_of(tensor) == HOST for tensor in inputs):
            LEDGER.fault(f"NCCL {name}: a host tensor")
        if any(tensor.dtype == torch.int16 for tensor in inputs):
            LEDGER.fault(f"NCCL {name}: int16")
        if not all(tensor.is_contiguous() for tensor in inputs):
            LEDGER.fault(f"NCCL {name}: not contiguous")
        LEDGER.launch(f"NCCL {name}")
    with operator():
        if dist.get_backend() == "fake":
            _echo(name, inputs)
        return op(*args, **kwargs)


def _echo(name, tensors):
    """Fill the output that no peer will."""
    if name == "_allgather_base_":
        tensors[0].detach().view(-1, tensors[1].numel()).copy_(tensors[1].flatten().clone())
    elif name in ("recv_", "alltoall_base_") or "reduce_scatter" in name:
        tensors[0].detach().zero_()
