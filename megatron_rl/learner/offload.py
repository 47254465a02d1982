"""Move a Learner's tensors off the GPU while a sampler uses it, and bring them back bit for bit."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from megatron.core.optimizer import MegatronOptimizer
from torch import Tensor

from megatron_rl.learner.optimizer import Optimizer
from megatron_rl.schedule.model import Model

Restores = list[Callable[[], object]]  # Each brings back one thing, and may be called again if it failed.


class Offloader:
    """Offloads in two stages, since the policy's weights must stay until a sampler has been sent them.

    `others` lists the weights of the models beside the policy. The Learner calls `onload` before it uses anything.
    """

    def __init__(self, policy: Model, optimizers: Sequence[Optimizer], others: Callable[[], Iterable[Tensor]]) -> None:
        self._policy = policy
        self._optimizers = optimizers
        self._others = others
        self._weights: list[Tensor] = []  # of the policy, while the rest is offloaded
        self._restore_weights: Restores = []
        self._restore_rest: Restores = []

    @property
    def weight_bytes(self) -> int:
        """The memory that `offload_weights` frees on this rank. It is known after `offload`."""
        return sum(weight.nbytes for weight in self._weights)

    def offload(self) -> None:
        """Free the gradients, and move the optimizers and the other models to the host. Every rank must call it."""
        if self._weights:
            return
        self._weights = self._policy.parameters()
        others = list(self._others())
        parameters = {_address(weight) for weight in (*self._weights, *others)}
        for optimizer in self._optimizers:
            self._offload_gradients(optimizer)
            if torch.cuda.is_available() and not optimizer.arguments.optimizer_cpu_offload:
                for part in optimizer.parts:
                    _offload_optimizer(part, parameters, self._restore_rest)
        _offload_storages(others, self._restore_rest)
        torch.cuda.empty_cache()

    def offload_weights(self) -> None:
        """Move the policy's weights to the host too, after `offload`. No rank communicates."""
        _offload_storages(self._weights, self._restore_weights)

    def onload_weights(self) -> None:
        """Bring back the policy's weights alone. No rank communicates."""
        _restore(self._restore_weights)

    def onload(self) -> None:
        """Bring back all that is offloaded. If memory runs out, a later call goes on. No rank communicates."""
        self.onload_weights()
        _restore(self._restore_rest)
        self._weights = []

    def _offload_gradients(self, optimizer: Optimizer) -> None:
        for chunk in optimizer.model.chunks:
            if optimizer.has_gradients:  # Megatron would discard those of a step that is under way.
                buffers = chunk.buffers + chunk.expert_parallel_buffers
                _offload_storages([buffer.grad_data for buffer in buffers], self._restore_rest)
            else:
                chunk.offload_grad_buffers(empty_cache=False)
                self._restore_rest.append(chunk.restore_grad_buffers)


def _restore(restores: Restores) -> None:
    while restores:
        restores[-1]()
        restores.pop()


def _offload_optimizer(optimizer: MegatronOptimizer, parameters: set[int], restores: Restores) -> None:
    """Move an optimizer's moments and master weights to the host. `parameters` has the addresses of models' weights.

    A float32 weight is its own master. Megatron would move it too, which would cut it off from DDP's hooks and buffer.
    """
    groups = optimizer.optimizer.param_groups
    originals = [group["params"] for group in groups]
    masters = [[master for master in original if _address(master) not in parameters] for original in originals]

    def on_masters_alone(move: Callable[[], None]) -> None:
        try:
            for group, own in zip(groups, masters, strict=True):
                group["params"] = own
            move()
        finally:
            for group, original in zip(groups, originals, strict=True):
                group["params"] = original

    restores.append(partial(on_masters_alone, optimizer.restore_from_cpu))
    on_masters_alone(optimizer.offload_to_cpu)


def _offload_storages(tensors: Iterable[Tensor], restores: Restores) -> None:
    """Copy the storages of GPU tensors to the host and empty them. All views of them are valid again once restored.

    Megatron does the same, but only for the distributed optimizer's buffer, which holds no frozen weight.
    """

    def refill(whole: Tensor, copy: Tensor) -> None:
        whole.untyped_storage().resize_(len(copy))
        whole.copy_(copy, non_blocking=True)

    for tensor in tensors:
        if tensor.is_cuda and tensor.untyped_storage().nbytes():  # It is empty if another view of it came first.
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            copy = torch.empty(len(whole), dtype=torch.uint8, pin_memory=True).copy_(whole)
            restores.append(partial(refill, whole, copy))
            whole.untyped_storage().resize_(0)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
