"""How far a run is in its data: the trainer's own part of a checkpoint."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from megatron_rl.data.datasets import Dataset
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

    position: int = 0
    pending: list[Update] = field(default_factory=list)

    def take(self, dataset: Dataset[T], count: int, seed: int | None) -> list[T]:
        first = self.position
        self.position += count
        return [dataset[dataset.place(position, seed)] for position in range(first, self.position)]

    def write(self, directory: Path) -> None:
        pending = [{"samples": [s.to_json() for s in one.samples], "metrics": one.metrics} for one in self.pending]
        (directory / _FILE).write_text(json.dumps({"position": self.position, "pending": pending}, default=str))

    def load(self, directory: Path) -> None:
        path = directory / _FILE
        state = json.loads(path.read_text())
        self.position = state["position"]
        self.pending = [
            Update([as_sample(fields, str(path)) for fields in one["samples"]], one["metrics"])
            for one in state["pending"]
        ]
