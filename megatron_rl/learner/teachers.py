"""The teachers to distil from: their options, whether they fit the student, and the moving average."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from megatron_rl.base.errors import require
from megatron_rl.base.options import fraction
from megatron_rl.learner.state import Reference
from megatron_rl.models import parallelism
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import ModelSpec
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.teacher import Teachers
from megatron_rl.text.tokenizer import find_tokenizer, tokenizer_of
from megatron_rl.weights import checkpoint
from megatron_rl.weights.checkpoint import Entries, Manifest, Stateful


@dataclass(frozen=True, kw_only=True)
class TeacherOptions:
    """The keys under `rl.teacher`."""

    kind: Literal["frozen", "ema", "trust_region"] = "frozen"
    """`frozen` is `hf_model`. `ema` follows the student. `trust_region` mixes its logits with its start's."""
    hf_model: str | None = None
    """A frozen Hugging Face model with the student's tokenizer, of any depth and width."""
    tau: float = 0.05
    """The student's share: of each update of the average, or of the mixed logits."""

    def __post_init__(self) -> None:
        fraction(self, "tau")
        require(
            self.hf_model or self.kind != "frozen", "hf_model: name the teacher, or set kind to ema or trust_region."
        )
        require(not self.hf_model or self.kind == "frozen", f"hf_model: a teacher of kind {self.kind} takes none.")


@dataclass(frozen=True, kw_only=True)
class NamedTeacher:
    """The keys under each name of `rl.teachers`."""

    hf_model: str
    """A frozen Hugging Face model with the student's tokenizer, of any depth and width."""


@dataclass(frozen=True)
class FrozenTeacher:
    """A teacher's folder or hub name, and the spec that was read from there."""

    hf_model: str
    spec: ModelSpec


def frozen_teachers(
    teacher: TeacherOptions | None, teachers: Mapping[str, NamedTeacher] | None
) -> dict[str | None, str]:
    """Return each frozen teacher's `hf_model` by name. A single teacher for all samples is under None."""
    require(not (teacher and teachers), "teachers: `teacher` is set too. Keep one of the two.")
    if teacher and teacher.hf_model:
        return {None: teacher.hf_model}
    return {str(name): options.hf_model for name, options in (teachers or {}).items()}


def teacher_key(name: str | None) -> str:
    """Return the config key that names a frozen teacher's model."""
    return "teacher.hf_model" if name is None else f"teachers.{name}.hf_model"


def check_teacher_fits(a: Arguments, student: ModelSpec, teacher: FrozenTeacher, where: str) -> int:
    """Refuse a teacher that doesn't fit the layout or the student's tokenizer. Return how many ids both have."""
    shape = teacher.spec.shape
    parallelism.check_shards(a, shape, "the teacher")
    stages = a.pipeline_model_parallel_size * (parallelism.virtual_stages(a, student.shape) or 1)
    require(shape.num_layers >= stages, f"{where}: it has fewer layers than the {stages} pipeline stages.")
    ours, theirs = find_tokenizer(a), tokenizer_of(teacher.hf_model, where, a.trust_remote_code)
    require(
        not (ours and theirs) or ours.get_vocab() == theirs.get_vocab(),
        f"{where}: {teacher.hf_model} has another tokenizer than the student, so their ids mean different "
        "things. Choose a teacher of the student's family.",
    )
    if shape.vocab_size == student.shape.vocab_size:
        return shape.vocab_size
    # The two are padded differently, and one model's padding has no counterpart in the other.
    narrowest = min(shape.vocab_size, student.shape.vocab_size)
    tokenizer = ours or theirs
    common = len(tokenizer) if tokenizer else narrowest
    require(common <= narrowest, f"{where}: it has {narrowest} embeddings for {common} ids. Choose another.")
    return common


class MovingAverage(Stateful):
    """The `ema` teacher, if there is one. It averages in float32: in bf16, a small `tau` would round updates away."""

    def __init__(self, options: TeacherOptions | None, build_initial: Callable[[], Model]) -> None:
        self.model = build_initial().frozen() if options and options.kind == "ema" else None
        self._tau = options.tau if options else 0.0
        self._masters = {p: p.detach().float() for p in self.model.parameters()} if self.model else {}

    @property
    def masters(self) -> list[torch.Tensor]:
        """This rank's part of the float32 average."""
        return list(self._masters.values())

    @torch.no_grad()
    def follow(self, student: Model) -> None:
        """Move the average towards the student by `tau`. Every rank must call this."""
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
        """Copy the float32 average into the model that teaches."""
        for parameter, master in self._masters.items():
            parameter.copy_(master)


def teacher_mixtures(
    options: TeacherOptions | None,
    frozen: Mapping[str | None, Model],
    student: Model,
    reference: Reference,
    average: MovingAverage,
) -> Teachers:
    """Give each teacher as the models whose logits it mixes, with their weights in the mixture."""
    if average.model is not None:
        return {None: [(1.0, average.model)]}
    if options is not None and options.kind == "trust_region":
        return {None: [(1 - options.tau, reference.model()), (options.tau, student)]}
    return {name: [(1.0, model)] for name, model in frozen.items()}
