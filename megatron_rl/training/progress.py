"""How far a run is in its data: the trainer's own part of a checkpoint."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.data.datasets import Dataset
from megatron_rl.data.records import Row
from megatron_rl.errors import warn
from megatron_rl.samples import Sample, as_sample

T = TypeVar("T")

FILE = "data.json"


@dataclass(frozen=True)
class Update:
    """This replica's samples of one step's global batch."""

    samples: list[Sample]
    metrics: dict[str, float]
    on_policy: bool = False
    completions: Sequence[Row] = ()  # to be saved, if a rollout was drawn for this step
    failures: Sequence[str] = ()


@dataclass
class Progress:
    """A position in the data, and what was taken from it but not yet trained. Randomness follows from these."""

    shuffles: bool
    position: int = 0
    started: list[int] = field(default_factory=list)  # the positions of rollouts under way, which a resume draws again
    pending: list[Update] = field(default_factory=list)  # the unused rest of a rollout

    def copy(self) -> "Progress":
        return replace(self, started=list(self.started), pending=list(self.pending))

    def advance(self, count: int) -> int:
        """The position of the next rows."""
        self.position += count
        return self.position - count

    def rows(self, dataset: Dataset[T], position: int, count: int, seed: int) -> list[int]:
        return dataset.mixture.indices(position, count, seed if self.shuffles else None)

    def write_share(self, scratch: Path, replica: ranks.Replica) -> None:
        """Each replica's first rank writes its pending samples, as tensors."""
        if replica.member or not self.pending:
            return
        tensors: dict[str, Tensor] = {}
        others: list[Row] = []
        for batch, samples in enumerate(self._batches().values()):
            for sample in samples:
                own = {name: value for name, value in sample.items() if isinstance(value, Tensor)}
                tensors |= {f"{len(others)}/{name}": value.contiguous().clone() for name, value in own.items()}
                rest = {name: value for name, value in sample.items() if name not in own}
                others.append({"batch": batch, "tensors": list(own), "fields": rest})
        scratch.mkdir(exist_ok=True)
        tensors_file, index_file = share_files(scratch, replica.number)
        index_file.write_text(json.dumps(others, default=str))
        save_file(tensors, tensors_file)
        tensors_file.chmod(index_file.stat().st_mode)  # safetensors writes for the owner alone.

    def write(self, directory: Path, scratch: Path, replica: ranks.Replica) -> None:
        """On the first rank, after `write_share`."""
        batches = list(self._batches())
        shares = replica.count if self.pending else 0
        for number in range(shares):
            for path in share_files(scratch, number):
                path.rename(directory / path.name)
        shutil.rmtree(scratch, ignore_errors=True)
        pending = [{"batch": batches.index(id(one.samples)), "metrics": one.metrics} for one in self.pending]
        state = {"position": self.position, "shuffles": self.shuffles, "started": self.started}
        (directory / FILE).write_text(json.dumps(state | {"pending": pending, "shares": shares}))

    def load(self, directory: Path, replica: ranks.Replica, *, of_samples: bool) -> None:
        """Groups are dealt out anew, since the layout may have changed."""
        path = directory / FILE
        state = json.loads(path.read_text())
        self.position = state["position"]
        self.started = state.get("started", [])
        # Another order would repeat some rows of this epoch and miss others. Older runs never shuffled samples.
        if of_samples and state.get("shuffles", False) != self.shuffles:
            self.shuffles = not self.shuffles
            if ranks.is_first():
                warn(f"rl.shuffle: this run goes on as it began, {'shuffled' if self.shuffles else 'in file order'}.")
        batches = _read_shares(directory, state.get("shares", 0), replica)
        for one in state["pending"]:
            if "samples" in one:  # Older runs held them as JSON.
                samples = [as_sample(fields, str(path)) for fields in one["samples"] if _is_ours(fields, replica)]
            else:
                samples = batches.setdefault(one["batch"], [])
            self.pending.append(Update(samples, one["metrics"]))

    def _batches(self) -> dict[int, list[Sample]]:
        """Each once, though every epoch has an update for it."""
        return {id(update.samples): update.samples for update in self.pending}


def share_files(directory: Path, number: int) -> tuple[Path, Path]:
    """The first is in the safetensors format, whose own ending would make the folder pass for a model's."""
    return directory / f"pending-{number}.tensors", directory / f"pending-{number}.json"


def _read_shares(directory: Path, shares: int, replica: ranks.Replica) -> dict[int, list[Sample]]:
    batches: dict[int, list[Sample]] = {}
    for number in range(shares):
        tensors_file, index_file = share_files(directory, number)
        with safe_open(tensors_file, "pt") as tensors:
            for place, entry in enumerate(json.loads(index_file.read_text())):
                if _is_ours(entry["fields"], replica):
                    fields = {name: tensors.get_tensor(f"{place}/{name}").clone() for name in entry["tensors"]}
                    batches.setdefault(entry["batch"], []).append(Sample(entry["fields"] | fields, str(tensors_file)))
    return {batch: sorted(samples, key=lambda sample: sample["group"]) for batch, samples in batches.items()}


def _is_ours(fields: Mapping[str, int], replica: ranks.Replica) -> bool:
    return fields["group"] % replica.count == replica.number
