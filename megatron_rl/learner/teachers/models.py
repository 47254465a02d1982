"""The live teachers, as mixtures of models, and the moving average of the student."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from megatron_rl.learner.state import Reference
from megatron_rl.learner.teachers.options import TeacherOptions
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.teacher import Teachers
from megatron_rl.weights import checkpoint
from megatron_rl.weights.checkpoint import Entries, Manifest, Stateful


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
