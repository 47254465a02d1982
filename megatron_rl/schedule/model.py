"""This rank's part of one model."""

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
    """Chunks as the schedule takes them, one for each virtual stage, wrapped in DDP or not.

    With `overlap_param_gather`, an update leaves the weights stale until a forward pass gathers them. Read them
    through `cores` or `parameters`, which wait for that, and so are collective.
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
        self.balances_experts = False  # Then every token counts, whether it has another loss or not.
        self.replays_routes = False
        self.forward = forward
        self.fused = fused
        self._stale = False
        self._ran_since_backward = False

    @property
    def is_last_stage(self) -> bool:
        return unwrap(self.chunks[-1]).post_process

    def setting(self, name: str) -> int | None:
        """One of `GPTModel`'s own arguments, which a user's model may lack."""
        return getattr(unwrap(self.chunks[0]), name, None)

    def unwrapped_chunks(self) -> list[MegatronModule]:
        """The chunks without their wrappers."""
        self.wait_for_gather()
        return [unwrap(chunk) for chunk in self.chunks]

    def parameters(self) -> list[Tensor]:
        return [parameter for core in self.unwrapped_chunks() for parameter in core.parameters()]

    def frozen(self) -> "Model":
        for chunk in self.chunks:
            chunk.eval().requires_grad_(False)
        return self

    def run(self, chunk: MegatronModule, micro_batch: MicroBatch) -> Output:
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
        """For calls outside the schedule. Dropout and recomputation are off."""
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
        self._stale = False
        self._ran_since_backward = False

    def after_update(self) -> None:
        self._stale = self.chunks[0].ddp_config.overlap_param_gather
        if self._ran_since_backward:  # That pass used up the one overlapped gather that Megatron allows a step.
            self.wait_for_gather()

    def wait_for_gather(self) -> None:
        if self._stale:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
            self._stale = False


@contextmanager
def _without_mtp(core: MegatronModule) -> Iterator[list[Tensor]]:
    """Megatron would add its multi-token prediction loss, on every token. Yields the weights that then lie unused."""
    config = core.config
    layers = getattr(config, "mtp_num_layers", None)
    if layers is None or not hasattr(core, "mtp_process"):
        yield []
        return
    holds_layers = core.mtp_process
    unused = list(core.mtp.parameters()) if holds_layers else []
    if holds_layers and not core.pre_process:
        unused += core.embedding.parameters()
    core.mtp_process, config.mtp_num_layers = False, None
    try:
        yield unused
    finally:
        core.mtp_process, config.mtp_num_layers = holds_layers, layers
