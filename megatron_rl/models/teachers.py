"""Which teacher to distil from, whether it fits the student, and the moving average."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from megatron_rl.errors import require
from megatron_rl.models import checkpoint, layout
from megatron_rl.models.architecture import Architecture, read_architecture
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.builder import Builder
from megatron_rl.models.checkpoint import Entries, Manifest, Stateful
from megatron_rl.models.state import Reference
from megatron_rl.models.tokenizer import find_tokenizer, tokenizer_of
from megatron_rl.options import fraction
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.teacher import Teacher


@dataclass(frozen=True, kw_only=True)
class TeacherOptions:
    """`frozen` is `hf_model`. `ema` follows the student at rate `tau`. `trust_region` has the logits
    (1 - tau) x the student's start + tau x the student."""

    kind: Literal["frozen", "ema", "trust_region"] = "frozen"
    hf_model: str | None = None
    tau: float = 0.05

    def __post_init__(self) -> None:
        fraction(self, "tau")
        require(
            self.hf_model or self.kind != "frozen", "hf_model: name the teacher, or set kind to ema or trust_region."
        )
        require(not self.hf_model or self.kind == "frozen", f"hf_model: a teacher of kind {self.kind} takes none.")


def fit_teacher(a: Arguments, student: Architecture, teacher: TeacherOptions | None) -> tuple[Architecture | None, int]:
    """A frozen teacher's architecture, and the number of ids over which both models' distributions are taken."""
    if teacher is None or teacher.hf_model is None:
        return None, student.shape.vocab_size
    architecture = read_architecture(teacher.hf_model, "teacher.hf_model")
    layout.check_shards(a, architecture.shape, "the teacher")
    stages = a.pipeline_model_parallel_size * (layout.virtual_stages(a, student.shape) or 1)
    require(
        architecture.shape.num_layers >= stages,
        f"teacher.hf_model: it has fewer layers than the {stages} pipeline stages.",
    )
    ours, theirs = find_tokenizer(a), tokenizer_of(teacher.hf_model, "teacher.hf_model")
    require(
        not (ours and theirs) or ours.get_vocab() == theirs.get_vocab(),
        f"teacher.hf_model: {teacher.hf_model} has another tokenizer than the student, so their ids mean different "
        "things. Choose a teacher of the student's family.",
    )
    if architecture.shape.vocab_size == student.shape.vocab_size:
        return architecture, student.shape.vocab_size
    # They are padded differently, and one model's padding has no counterpart in the other.
    narrowest = min(architecture.shape.vocab_size, student.shape.vocab_size)
    tokenizer = ours or theirs
    shared = len(tokenizer) if tokenizer else narrowest
    require(shared <= narrowest, f"teacher.hf_model: it has {narrowest} embeddings for {shared} ids. Choose another.")
    return architecture, shared


class MovingAverage(Stateful):
    """The `ema` teacher, if there is one. It is kept in float32: in bf16, a small `tau` would round updates away."""

    def __init__(self, builder: Builder, options: TeacherOptions | None) -> None:
        self.model = builder.initial().frozen() if options and options.kind == "ema" else None
        self._tau = options.tau if options else 0.0
        self._masters = {p: p.detach().float() for p in self.model.parameters()} if self.model else {}

    @torch.no_grad()
    def follow(self, student: Model) -> None:
        if self.model is not None:
            for master, target in zip(self._masters.values(), student.parameters(), strict=True):
                master.lerp_(target.float(), self._tau)
            self._publish()

    def manifest(self) -> Manifest:
        return {"ema": self.model is not None}

    def entries(self) -> Entries:
        return {} if self.model is None else checkpoint.sharded(self.model, "ema.", self._masters)

    def load(self, directory: Path, manifest: Manifest) -> None:
        if self.model is not None:
            prefix = "ema." if manifest["ema"] else ""  # Without one, the average starts from the student.
            checkpoint.load(directory, checkpoint.sharded(self.model, prefix, self._masters), "load_state")
            self._publish()

    @torch.no_grad()
    def _publish(self) -> None:
        for parameter, master in self._masters.items():
            parameter.copy_(master)


def build_teacher(
    options: TeacherOptions | None,
    architecture: Architecture | None,
    builder: Builder,
    student: Model,
    reference: Reference,
    average: MovingAverage,
) -> Teacher | None:
    if options is None:
        return None
    if average.model is not None:
        return [(1.0, average.model)]
    if options.hf_model and architecture:
        return [(1.0, builder.teacher(architecture, options.hf_model))]
    return [(1 - options.tau, reference.model()), (options.tau, student)]
