"""Move a Learner's tensors off the GPU while a sampler uses it, and bring them back bit for bit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from megatron.core.optimizer import MegatronOptimizer
from torch import Tensor

from megatron_rl.learner.optimizer import Optimizer
from megatron_rl.schedule.model import Model


class Offloader:
    """Offloads in two stages, since the policy's weights must stay until a sampler has been sent them.

    `others` lists the weights of the models beside the policy. The Learner calls `onload` before it uses anything.
    """

    def __init__(self, policy: Model, optimizers: Sequence[Optimizer], others: Callable[[], Iterable[Tensor]]) -> None:
        self._policy = policy
        self._optimizers = optimizers
        self._others = others
        self._weights: list[Tensor] = []  # of the policy, while the rest is offloaded
        # Closing a stack brings back what was moved under it.
        self._moved_weights, self._moved_rest = ExitStack(), ExitStack()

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
                    self._moved_rest.enter_context(_optimizer_on_host(part, parameters))
        self._moved_rest.enter_context(_on_host(others))
        torch.cuda.empty_cache()

    def offload_weights(self) -> None:
        """Move the policy's weights to the host too, after `offload`. No rank communicates."""
        self._moved_weights.enter_context(_on_host(self._weights))

    def onload_weights(self) -> None:
        """Bring back the policy's weights alone. No rank communicates."""
        self._moved_weights.close()

    def onload(self) -> None:
        """Bring back all that is offloaded. No rank communicates."""
        self.onload_weights()
        self._moved_rest.close()
        self._weights = []

    def _offload_gradients(self, optimizer: Optimizer) -> None:
        for chunk in optimizer.model.chunks:
            if optimizer.has_gradients:  # Megatron would discard those of a step that is under way.
                buffers = chunk.buffers + chunk.expert_parallel_buffers
                self._moved_rest.enter_context(_on_host([buffer.grad_data for buffer in buffers]))
            else:
                chunk.offload_grad_buffers(empty_cache=False)
                self._moved_rest.callback(chunk.restore_grad_buffers)


@contextmanager
def _optimizer_on_host(optimizer: MegatronOptimizer, parameters: set[int]) -> Iterator[None]:
    """Keep an optimizer's moments and master weights on the host. `parameters` has the addresses of models' weights.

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

    on_masters_alone(optimizer.offload_to_cpu)
    try:
        yield
    finally:
        on_masters_alone(optimizer.restore_from_cpu)


@contextmanager
def _on_host(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Empty the storages of GPU tensors, and fill them again at the end, so that all views of them stay valid.

    Megatron does the same, but only for the distributed optimizer's buffer, which holds no frozen weight.
    """
    copies = []
    try:
        for tensor in tensors:
            if tensor.is_cuda and tensor.untyped_storage().nbytes():  # It is empty if another view of it came first.
                whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                copy = torch.empty(len(whole), dtype=torch.uint8, pin_memory=True).copy_(whole)
                copies.append((whole, copy))
                whole.untyped_storage().resize_(0)
        yield
    finally:
        for whole, copy in copies:
            whole.untyped_storage().resize_(len(copy))
            whole.copy_(copy, non_blocking=True)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
