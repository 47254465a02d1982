"""This rank's part of one model, as the schedule and the decoder run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from megatron.core.transformer import MegatronModule
from megatron.core.utils import get_model_config
from torch import Tensor

from megatron_rl.schedule.batching.packing import MicroBatch
from megatron_rl.schedule.output_layer import Hidden, run_chunk, unwrap, with_zero_gradients

Forward = Callable[[MegatronModule, MicroBatch], Tensor | Mapping[str, Tensor]]
Output = Hidden | Tensor | Mapping[str, Tensor]  # A tensor is logits, log-probs, or an earlier stage's activations.


class Model:
    """A model's chunks on this rank, one for each virtual pipeline stage, wrapped in DDP or not.

    With `overlap_param_gather`, an update leaves the weights stale until a forward pass gathers them. Read them through
    `unwrapped_chunks` or `parameters`, which wait for that gather, so that every rank must call them.
    """

    def __init__(
        self,
        chunks: MegatronModule | Sequence[MegatronModule],
        *,
        forward: Forward | None = None,
        fused: bool = True,
    ) -> None:
        self.chunks: list[MegatronModule] = list(chunks) if isinstance(chunks, list | tuple) else [chunks]
        self.config = get_model_config(self.chunks[0])
        self.balances_experts = False  # With a balancing loss every token counts, even one with no other loss.
        self.replays_routes = False
        self.forward = forward
        self.fused = fused
        self._stale = False
        self._ran_since_backward = False

    @property
    def is_last_stage(self) -> bool:
        return unwrap(self.chunks[-1]).post_process

    def setting(self, name: str) -> int | None:
        """Return one of the arguments of Megatron's model class, or None if a user's model lacks it."""
        return getattr(unwrap(self.chunks[0]), name, None)

    def unwrapped_chunks(self) -> list[MegatronModule]:
        """Return the chunks without their wrappers, with current weights. Every rank must call it."""
        self.wait_for_gather()
        return [unwrap(chunk) for chunk in self.chunks]

    def parameters(self) -> list[Tensor]:
        """Return all of this rank's parameters, with current values. Every rank must call it."""
        return [parameter for chunk in self.unwrapped_chunks() for parameter in chunk.parameters()]

    def frozen(self) -> "Model":
        """Put the model in evaluation mode, turn its gradients off, and return it."""
        for chunk in self.chunks:
            chunk.eval().requires_grad_(False)
        return self

    def run(self, chunk: MegatronModule, micro_batch: MicroBatch) -> Output:
        """Run one chunk's forward pass on a micro-batch, without any multi-token prediction layers."""
        self._ran_since_backward = True
        with _without_mtp(unwrap(chunk)) as unused:
            if self.forward is not None:
                output: Output = self.forward(chunk, micro_batch)
            else:
                output = run_chunk(
                    chunk,
                    micro_batch.input_ids,
                    micro_batch.position_ids,
                    micro_batch.packed_seq_params,
                    fused=self.fused,
                )
        if not unused:
            return output
        if isinstance(output, Hidden):
            output.states_SBH = with_zero_gradients(output.states_SBH, chunk, unused)
            return output
        if isinstance(output, Tensor):
            return with_zero_gradients(output, chunk, unused)
        return {**output, "logprobs": with_zero_gradients(output["logprobs"], chunk, unused)}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn dropout and recomputation off, for calls outside the schedule. Every rank must enter it."""
        was_training = self.chunks[0].training
        self.wait_for_gather()
        self._ran_since_backward = True
        with ExitStack() as stack:
            for chunk in self.chunks:
                unwrap(chunk).set_is_first_microbatch()  # Or fp8 layers would keep their copy of the old weights.
                stack.callback(chunk.train, was_training)
                stack.enter_context(_without_mtp(unwrap(chunk.eval())))
            yield

    def after_backward(self) -> None:
        """Note that a training pass has ended, and so has gathered the weights."""
        self._stale = False
        self._ran_since_backward = False

    def after_update(self) -> None:
        """Note that the optimizer has stepped, which may leave the weights stale. Every rank must call it."""
        self._stale = self.chunks[0].ddp_config.overlap_param_gather
        if self._ran_since_backward:  # That pass used up the one overlapped gather that Megatron allows a step.
            self.wait_for_gather()

    def wait_for_gather(self) -> None:
        """All-gather the weights if an update has left them stale. Every rank must call it."""
        if self._stale:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
            self._stale = False


@contextmanager
def _without_mtp(chunk: MegatronModule) -> Iterator[list[Tensor]]:
    """Switch a chunk's multi-token prediction off, and yield the weights that then lie unused.

    Megatron would otherwise add that loss, on every token.
    """
    config = chunk.config
    layers = getattr(config, "mtp_num_layers", None)
    if layers is None or not hasattr(chunk, "mtp_process"):
        yield []
        return
    holds_layers = chunk.mtp_process
    unused = list(chunk.mtp.parameters()) if holds_layers else []
    if holds_layers and not chunk.pre_process:
        unused += chunk.embedding.parameters()
    chunk.mtp_process, config.mtp_num_layers = False, None
    try:
        yield unused
    finally:
        chunk.mtp_process, config.mtp_num_layers = holds_layers, layers
