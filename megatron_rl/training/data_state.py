"""How far a run is in its data: the trainer's own part of a checkpoint."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from megatron_rl.data.datasets import Dataset
from megatron_rl.distributed import ranks
from megatron_rl.training import pending as pending_files
from megatron_rl.types.samples import Sample, as_sample
from megatron_rl.weights import migrations

T = TypeVar("T")

FILE = "data.json"


@dataclass(frozen=True)
class Update:
    """This replica's samples of one step's global batch."""

    samples: list[Sample]
    metrics: dict[str, float]
    on_policy: bool = False
    completions: Sequence[dict[str, Any]] = ()  # to be saved; only a rollout's first update has them
    failures: Sequence[str] = ()


@dataclass
class DataState:
    """A position in the data, and what was taken but is not yet trained. All seeds derive from the position."""

    shuffles: bool
    position: int = 0
    started: list[int] = field(default_factory=list)  # the positions of rollouts under way, which a resume restarts
    pending: list[Update] = field(default_factory=list)  # the unused rest of a rollout

    def copy(self) -> "DataState":
        return replace(self, started=list(self.started), pending=list(self.pending))

    def advance(self, count: int) -> int:
        """Move past the next `count` rows, and return the position of the first."""
        start = self.position
        self.position += count
        return start

    def rows(self, dataset: Dataset[T], position: int, count: int, seed: int) -> list[int]:
        """Return the dataset's indices of the `count` rows from `position` on, shuffled if the run shuffles."""
        return dataset.mixture.indices(position, count, seed if self.shuffles else None)

    def set_pending(self, updates: list[Update]) -> None:
        """Queue new updates, and refuse them if a checkpoint could not store them. Every rank must call this."""
        self.pending = updates
        if len(updates) > 1:  # A rollout's only update is trained before any checkpoint.
            with ranks.all_ranks_raise():
                pending_files.check(sample for batch in self._batches().values() for sample in batch)

    def write_pending(self, scratch: Path, replica: ranks.Replica) -> None:
        """Write this replica's pending samples into `scratch`, if this is the replica's first rank."""
        if replica.member == 0 and self.pending:
            scratch.mkdir(exist_ok=True)
            pending_files.write(scratch, replica.number, list(self._batches().values()))

    def write(self, directory: Path, scratch: Path, replica: ranks.Replica) -> None:
        """Put data.json and every replica's files in a checkpoint. The first rank calls it after `write_pending`."""
        batches = list(self._batches())
        count = replica.count if self.pending else 0
        for number in range(count):
            for path in pending_files.paths(scratch, number):
                path.rename(directory / path.name)
        shutil.rmtree(scratch, ignore_errors=True)
        state = {
            "format_version": migrations.FORMAT_VERSION,
            "position": self.position,
            "started": self.started,
            "pending": [{"batch": batches.index(id(one.samples)), "metrics": one.metrics} for one in self.pending],
            "pending_files": count,
        }
        (directory / FILE).write_text(json.dumps(state))

    def load(self, directory: Path, replica: ranks.Replica) -> None:
        """Restore the state from a checkpoint. Groups are divided over the replicas anew, as the layout may differ."""

        def is_ours(fields: Mapping[str, Any]) -> bool:
            return fields["group"] % replica.count == replica.number

        state = read_state(directory)
        self.position, self.started = state["position"], state["started"]
        batches: dict[int, list[Sample]] = {one["batch"]: [] for one in state["pending"]}
        for batch, rows in enumerate(state.get("samples", [])):
            batches[batch] = [as_sample(fields, str(directory / FILE)) for fields in rows if is_ours(fields)]
        for number in range(state["pending_files"]):
            for batch, sample in pending_files.read(directory, number, is_ours):
                batches[batch].append(sample)
        for samples in batches.values():
            samples.sort(key=lambda sample: sample["group"])
        self.pending = [Update(batches[one["batch"]], one["metrics"]) for one in state["pending"]]

    def _batches(self) -> dict[int, list[Sample]]:
        """Return each pending batch once, by its `id`, though every epoch has an update for it."""
        return {id(update.samples): update.samples for update in self.pending}


def read_state(directory: Path) -> dict[str, Any]:
    """Read a checkpoint's data.json, in today's format."""
    return migrations.data_state(json.loads((directory / FILE).read_text()), directory / FILE)
