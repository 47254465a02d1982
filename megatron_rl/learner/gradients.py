"""Accumulate gradients over the backward passes of one update, and reduce them over the ranks once."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from megatron_rl.schedule.model import Model

_COPY_ENTRIES = 2**26  # How many numbers are copied back from the host at a time.


class GradientBuffers:
    """Manages DDP's float32 buffers. Passes add to them in place, and `reduce` sums them over the ranks once.

    With `overlaps`, a step is expected to have as many passes as the one before, and its last pass reduces during
    backward. Gradients that were reduced too early wait in host memory, since reducing them again would scale them.
    """

    def __init__(self, model: Model, *, overlaps: bool) -> None:
        self.passes = 0
        self._model = model
        self._overlaps = overlaps
        self._expected_passes = 1
        self._is_reduced = False
        self._on_host: list[Tensor] = []

    @property
    def buffers(self) -> list[Any]:
        """DDP's buffers of all chunks, both dense and expert-parallel."""
        return [buffer for chunk in self._model.chunks for buffer in chunk.buffers + chunk.expert_parallel_buffers]

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Add the gradients of the backward pass that runs within. Every rank must enter it."""
        adds_in_place = self.passes > 0 and not self._is_reduced
        if self._is_reduced:
            self._on_host = [buffer.grad_data.to("cpu", copy=True) for buffer in self.buffers]
        if not adds_in_place:
            self._zero()
        reduces = self._must_reduce_each_pass or (self._overlaps and self.passes + 1 == self._expected_passes)
        try:
            with nullcontext() if reduces else self._without_reducing():
                yield
        except BaseException as error:
            self._abandon_reduction()
            self._zero()
            if adds_in_place:
                self.spoil()
                error.add_note("The gradients of this step's earlier passes are lost, so optim_step will skip it.")
            else:
                self._add_from_host()
            raise
        self.passes += 1
        self._is_reduced = reduces
        self._model.after_backward()
        if reduces:
            self._add_from_host()

    def reduce(self) -> None:
        """Sum the gradients over the ranks, unless that is done. Every rank must call it."""
        if self._is_reduced:
            return
        if self._overlaps:
            for chunk in self._model.chunks:
                chunk.start_grad_sync()
        finalize_model_grads(self._model.chunks)
        self._is_reduced = True
        self._model.after_backward()
        self._add_from_host()

    def spoil(self) -> None:
        """Fill the gradients with NaN, so that the next step is skipped."""
        for buffer in self.buffers:
            buffer.grad_data.fill_(math.nan)

    def forget(self) -> None:
        """Let the next pass start a new step."""
        self._expected_passes = self.passes or self._expected_passes
        self.passes = 0
        self._is_reduced = False
        self._on_host = []

    @property
    def _must_reduce_each_pass(self) -> bool:
        config = self._model.config
        # A per-token loss gives each pass its own divisor. A quantized layer overwrites its gradient as a pass begins.
        settings = ("calculate_per_token_loss", "fp8", "fp4", "use_kitchen", "quant_recipe")
        return any(getattr(config, name, None) for name in settings)

    @contextmanager
    def _without_reducing(self) -> Iterator[None]:
        """Keep Megatron's schedule and DDP from reducing the gradients of the pass that runs within."""
        config = self._model.config
        before = config.finalize_model_grads_func, config.no_sync_func
        config.finalize_model_grads_func, config.no_sync_func = (lambda *_, **__: None), nullcontext
        try:
            with ExitStack() as stack:
                for chunk in self._model.chunks:
                    stack.enter_context(chunk.no_sync())
                yield
        finally:
            config.finalize_model_grads_func, config.no_sync_func = before

    def _abandon_reduction(self) -> None:
        """Clear what a failed backward pass left in DDP's buckets, which would otherwise refuse to be zeroed."""
        for chunk in self._model.chunks:
            for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
                if group.grad_reduce_handle is not None:
                    group.grad_reduce_handle.wait()
                    group.grad_reduce_handle = None
                group.per_param_grad_ready_counts = {}

    def _zero(self) -> None:
        for chunk in self._model.chunks:
            chunk.zero_grad_buffer()

    def _add_from_host(self) -> None:
        """Add back any gradients that were reduced earlier in this step and moved to the host."""
        for buffer, earlier in zip(self.buffers, self._on_host, strict=False):
            for part, added in zip(buffer.grad_data.split(_COPY_ENTRIES), earlier.split(_COPY_ENTRIES), strict=True):
                part += added.to(part.device)
        self._on_host = []
