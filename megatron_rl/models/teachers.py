"""Which teacher to distil from, whether it fits the student, and the moving average."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from megatron_rl.errors import require
from megatron_rl.models import layout
from megatron_rl.models.architecture import HFConfig, read_config
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.tokenizer import find_tokenizer, tokenizer_of
from megatron_rl.options import fraction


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


def fit_teacher(a: Arguments, student: HFConfig, teacher: TeacherOptions | None) -> tuple[HFConfig | None, int]:
    """A frozen teacher's architecture, and the number of ids over which both models' distributions are taken."""
    if teacher is None or teacher.hf_model is None:
        return None, student.vocab_size
    config = read_config(teacher.hf_model, "teacher.hf_model")
    layout.check_shards(a, config, "the teacher")
    stages = a.pipeline_model_parallel_size * (layout.virtual_stages(a, student) or 1)
    require(
        config.num_hidden_layers >= stages, f"teacher.hf_model: it has fewer layers than the {stages} pipeline stages."
    )
    ours, theirs = find_tokenizer(a), tokenizer_of(teacher.hf_model, "teacher.hf_model")
    require(
        not (ours and theirs) or ours.get_vocab() == theirs.get_vocab(),
        f"teacher.hf_model: {teacher.hf_model} has another tokenizer than the student, so their ids mean different "
        "things. Choose a teacher of the student's family.",
    )
    if config.vocab_size == student.vocab_size:
        return config, student.vocab_size
    # They are padded differently, and one model's padding has no counterpart in the other.
    narrowest = min(config.vocab_size, student.vocab_size)
    shared = len(ours or theirs) if ours or theirs else narrowest
    require(shared <= narrowest, f"teacher.hf_model: it has {narrowest} embeddings for {shared} ids. Choose another.")
    return config, shared


class MovingAverage:
    """Kept in float32: in bf16, a small `tau` would round every update away."""

    def __init__(self, chunks: Sequence[Any], tau: float) -> None:
        self.chunks, self._tau = chunks, tau
        self.masters: dict[Tensor, Tensor] = {p: p.detach().float() for chunk in chunks for p in chunk.parameters()}

    @torch.no_grad()
    def follow(self, student: Sequence[Any]) -> None:
        for master, target in zip(self.masters.values(), (p for c in student for p in c.parameters()), strict=True):
            master.lerp_(target.float(), self._tau)
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        for parameter, master in self.masters.items():
            parameter.copy_(master)
