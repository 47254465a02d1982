"""What a server may ask of the ranks, and what it gets back. A `Call[T]` results in a T.

A caller gives each field its stated type. The service checks the values, and fails a bad call with an `InputError`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import numpy as np

from megatron_rl.base.errors import InputError
from megatron_rl.types.tinker import AdamParams

T = TypeVar("T")

Kind = Literal["weights", "sampler_weights"]
Metadata = Mapping[str, object] | None  # the client's own, as JSON


class NotFoundError(InputError):
    """A call names a model, a checkpoint or a snapshot that doesn't exist, or no longer does."""


@dataclass(frozen=True)
class Checkpoint:
    """The name of what a model has saved. Its `weights` have the optimizer's state, and its `sampler_weights` don't."""

    model: str
    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"tinker://{self.model}/{self.kind}/{self.name}"


@dataclass(frozen=True)
class Snapshot:
    """An unnamed snapshot, which is kept in host memory alone."""

    model: str
    number: int


Source = str | Checkpoint | Snapshot  # of the weights to sample from. Text is the name of the base model or a teacher.


@dataclass(frozen=True, kw_only=True)
class Lora:
    """The adapter that a client asks for. With no `seed`, one is drawn."""

    rank: int
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Describes a model. Its `lora` is None if it trains all of the weights."""

    model: str
    base_model: str
    lora: Lora | None
    user_metadata: Metadata = None


@dataclass(frozen=True, kw_only=True)
class CheckpointInfo:
    """Describes a checkpoint. Times are seconds since the epoch."""

    checkpoint: Checkpoint
    model: ModelInfo
    time: float
    expires_at: float | None
    size_bytes: int
    user_metadata: Metadata = None


@dataclass(frozen=True, kw_only=True)
class Span:
    """A run of a datum's targets, which are a sampled sequence's tokens from `offset` on, or else part of a prompt."""

    length: int
    sequence_id: str | None = None  # None for part of a prompt
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class Datum:
    """Tinker's datum. Each of `loss_fn_inputs` is dense, and has the shape [N], or [N, K] for soft targets."""

    model_input: np.ndarray
    loss_fn_inputs: Mapping[str, np.ndarray]
    spans: Sequence[Span] = ()  # Tinker's `loss_fn_input_spans`, which only `stable_reinforce` reads


@dataclass(frozen=True, kw_only=True)
class PassResult:
    """The float32 log-probs of each datum's `target_tokens`, in their shape, and metrics named `name:reduction`."""

    logprobs: list[np.ndarray]
    metrics: dict[str, float]


@dataclass(frozen=True)
class TopK:
    """The likeliest ids at each position, best first. A position that is not scored has ids of 0 and NaN log-probs."""

    ids: np.ndarray  # int32 [positions, K]
    logprobs: np.ndarray  # float32 [positions, K]


@dataclass(frozen=True, kw_only=True)
class SampledSequence:
    """One completion. Its tokens include the stop id, or the token that completes a stop string."""

    tokens: list[int]
    logprobs: list[float]
    stop_reason: Literal["stop", "length"]
    top_k: TopK | None = None


@dataclass(frozen=True, kw_only=True)
class SampleResult:
    """The completions of one prompt. `prompt_logprobs` is float32 [P], with NaN where a token is not scored."""

    sequences: list[SampledSequence]
    prompt_logprobs: np.ndarray | None = None
    prompt_top_k: TopK | None = None
    target_logprobs: np.ndarray | None = None  # float32 in the shape of `target_ids`, and 0 where those are -1


class Call(Generic[T]):
    """Work for the ranks."""


@dataclass(frozen=True, kw_only=True)
class ModelCall(Call[T]):
    """Work on one model, whose id the caller chooses. Such calls run in the order in which they were submitted."""

    model: str


@dataclass(frozen=True, kw_only=True)
class CreateModel(ModelCall[ModelInfo]):
    """Start a new model. With `serve.full_weights` it trains all of the weights, whatever `lora` says."""

    base_model: str
    lora: Lora | None
    user_metadata: Metadata = None


@dataclass(frozen=True, kw_only=True)
class LoadState(ModelCall[ModelInfo]):
    """Load a checkpoint's weights, with its optimizer's state or with a fresh one. A new `model` is created for it."""

    checkpoint: Checkpoint
    optimizer: bool
    user_metadata: Metadata = None


@dataclass(frozen=True, kw_only=True)
class ForwardBackward(ModelCall[PassResult]):
    """Compute a loss, summed over tokens, and add its gradient to the model's unless `forward_only`."""

    data: Sequence[Datum]
    loss_fn: str
    loss_fn_config: Mapping[str, float | str] = field(default_factory=dict)
    forward_only: bool = False
    problem: str | None = None  # why the server could not read the request. The call fails with it, in its turn.


@dataclass(frozen=True, kw_only=True)
class OptimStep(ModelCall[dict[str, float]]):
    """Apply and clear the model's gradient. The result is the step's metrics."""

    adam: AdamParams


@dataclass(frozen=True, kw_only=True)
class Save(ModelCall[CheckpointInfo]):
    """Write a checkpoint, which is on disk once the result is there."""

    kind: Kind
    name: str
    overwrite: bool = False
    ttl_seconds: float | None = None
    user_metadata: Metadata = None


@dataclass(frozen=True, kw_only=True)
class TakeSnapshot(ModelCall[Snapshot]):
    """Freeze a copy of the model's present weights, without a name."""


@dataclass(frozen=True, kw_only=True)
class UnloadModel(ModelCall[CheckpointInfo | None]):
    """End a model, and free all its memory. With `save`, updates since its last checkpoint are saved as `unloaded`."""

    save: bool = False


@dataclass(frozen=True, kw_only=True)
class DeleteCheckpoint(Call[None]):
    """Remove a checkpoint from the disk."""

    checkpoint: Checkpoint


@dataclass(frozen=True, kw_only=True)
class Generate(Call[SampleResult]):
    """Sample completions of one prompt. Concurrent calls with the same `source` are decoded together."""

    source: Source
    prompt: Sequence[int]
    num_samples: int = 1
    max_tokens: int | None = None  # by default, as many as `seq_length` leaves room for
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    stop: Sequence[str] | Sequence[int] | None = None  # by default, the model's own end tokens
    seed: int | None = None
    prompt_logprobs: bool = False
    topk_prompt_logprobs: int = 0
    prompt_logprobs_last_n: int | None = None
    target_ids: np.ndarray | None = None  # [P - 1, K]: the ids to score after each token, or -1 for none
    topk_sample_logprobs: int = 0
    record_as: Sequence[str] = ()  # For `stable_reinforce`: an id for each sample, by which a `Span` will name it.

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs or self.topk_prompt_logprobs > 0 or self.target_ids is not None
