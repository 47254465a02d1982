"""How far a run is in its data: the trainer's own part of a checkpoint."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from megatron_rl import ranks
from megatron_rl.data.datasets import Dataset
from megatron_rl.errors import warn
from megatron_rl.rollout.episodes import Episode
from megatron_rl.samples import Sample, as_sample

T = TypeVar("T")

_FILE = "data.json"


@dataclass(frozen=True)
class Update:
    """One step's global batch."""

    samples: list[Sample]
    metrics: dict[str, float]
    on_policy: bool = False
    episodes: Sequence[Episode] = ()  # of the rollout that was drawn for this step, if one was


@dataclass
class Progress:
    """A position in the data, and the unused rest of a rollout. Randomness follows from these and the seed."""

    shuffles: bool
    position: int = 0
    pending: list[Update] = field(default_factory=list)

    def advance(self, dataset: Dataset[T], count: int, seed: int) -> list[int]:
        """The indices of the next rows."""
        first = self.position
        self.position += count
        return dataset.mixture.indices(first, count, seed if self.shuffles else None)

    def write(self, directory: Path) -> None:
        pending = [{"samples": [s.to_json() for s in one.samples], "metrics": one.metrics} for one in self.pending]
        state = {"position": self.position, "shuffles": self.shuffles, "pending": pending}
        (directory / _FILE).write_text(json.dumps(state, default=str))

    def load(self, directory: Path, *, of_samples: bool) -> None:
        path = directory / _FILE
        state = json.loads(path.read_text())
        self.position = state["position"]
        # Another order would repeat some rows of this epoch and miss others. Older runs never shuffled samples.
        if of_samples and state.get("shuffles", False) != self.shuffles:
            self.shuffles = not self.shuffles
            if ranks.is_first():
                warn(f"rl.shuffle: this run goes on as it began, {'shuffled' if self.shuffles else 'in file order'}.")
        self.pending = [
            Update([as_sample(fields, str(path)) for fields in one["samples"]], one["metrics"])
            for one in state["pending"]
        ]
