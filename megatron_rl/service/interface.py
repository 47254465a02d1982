"""The service as a server sees it."""

from concurrent.futures import Future
from typing import Protocol, TypeVar

from megatron_rl.service.calls import Call, Checkpoint, CheckpointInfo, ModelInfo, Source
from megatron_rl.service.options import ServeOptions

T = TypeVar("T")


class Service(Protocol):
    """Lives on the first rank. Any thread may call it, and no method waits for the ranks."""

    options: ServeOptions
    seq_length: int  # the most tokens in a datum, or in a prompt with its completion
    base_models: dict[str, str]  # each name with its tokenizer's folder or hub name. Only the first can be trained.

    def submit(self, call: Call[T]) -> Future[T]:
        """Queue a call. An `InputError` in the future is the client's mistake; any other error is the server's."""

    def base_model_of(self, source: Source) -> str:
        """Name the base model of some weights. Raise an `InputError` unless they can be sampled from now."""

    def model_info(self, model: str) -> ModelInfo:
        """Describe a model that exists, or that has a checkpoint. Raise a `NotFoundError` otherwise."""

    def checkpoint_info(self, checkpoint: Checkpoint) -> CheckpointInfo:
        """Describe a checkpoint, or raise a `NotFoundError`."""

    def checkpoints(self, model: str | None = None) -> list[CheckpointInfo]:
        """List the checkpoints of one model, or of all, oldest first."""
