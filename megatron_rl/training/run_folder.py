"""RUN_DIR: whose run it is, its checkpoints, and its logs."""

import errno
import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from safetensors import SafetensorError, safe_open
from torch.distributed.checkpoint import CheckpointException, FileSystemReader

from megatron_rl import ranks
from megatron_rl.config.load import split_overrides
from megatron_rl.data.records import Row
from megatron_rl.errors import InputError, brief, require, warn
from megatron_rl.files import staged
from megatron_rl.models.checkpoint import MANIFEST, TRACKER
from megatron_rl.training import progress
from megatron_rl.training.identity import DATA_FORMAT, as_stored, difference, identity_of
from megatron_rl.training.job import Job

_IDENTITY = "run.json"
_CONFIG = "config.json"
METRICS, EVALUATIONS = "metrics.jsonl", "eval.jsonl"


def step_of(checkpoint: Path) -> int | None:
    return int(checkpoint.name[5:]) if re.fullmatch(r"iter_\d+", checkpoint.name) else None


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first. A checkpoint gets its name only once it is whole."""
    return dict(sorted((step, path) for path in folder.glob("iter_*") if (step := step_of(path)) is not None))


def check_whole(checkpoint: Path) -> None:
    """Refuse a checkpoint that was damaged after it was written, as by a copy that was cut short."""
    if found := _damage(checkpoint):
        whole = _newest_whole(checkpoint.parent)
        then = f"go on from {whole}, the newest whole checkpoint" if whole else "start again: no checkpoint is whole"
        raise InputError(f"{found}. Restore it, or remove the damaged checkpoints to {then}.")


def _newest_whole(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints(folder).values()) if not _damage(path)), None)


def _damage(checkpoint: Path) -> str | None:
    """The first file that is missing or cut. Of the shards, only the sizes are read."""
    path = checkpoint
    try:
        for path in (checkpoint / MANIFEST, checkpoint / "metadata.json"):
            json.loads(path.read_text())
        path = checkpoint / ".metadata"
        sizes: dict[str, int] = {}
        for stored in FileSystemReader(checkpoint).read_metadata().storage_data.values():
            sizes[stored.relative_path] = max(sizes.get(stored.relative_path, 0), stored.offset + stored.length)
        for name, size in sizes.items():
            path = checkpoint / name
            require(path.stat().st_size >= size, f"it has {path.stat().st_size} of {size} bytes")
        path = checkpoint / progress.FILE
        is_a_runs = (checkpoint.parent / _CONFIG).exists()  # `Engine.save_state` alone writes no such file.
        for number in range(json.loads(path.read_text()).get("shares", 0) if is_a_runs else 0):
            tensors, index = progress.share_files(checkpoint, number)
            safe_open(path := tensors, "pt")
            json.loads((path := index).read_text())
    except FileNotFoundError:
        return f"{path} is missing"
    except Exception as error:  # Each reader has errors of its own.
        return f"{path} is damaged ({error})"
    return None


def read_lines(path: Path) -> list[Row]:
    """A last line that a kill cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.is_file() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Remove the broken line.") from None


def _holds_a_line(path: Path) -> bool:
    return path.is_file() and path.read_text().endswith("\n")


def as_it_began(job: Job) -> Job:
    """The `dapo` recipe has gained a length penalty. A run that began without one goes on without it."""
    folder = Path(job.config.save).expanduser()
    if not any(reward.is_length_penalty for reward in job.rl.reward_functions) or not checkpoints(folder):
        return job
    stored = read_lines(folder / _IDENTITY) or [{}]
    if stored[0].get("rl.rewards", {}).keys() != {r.name for r in job.rl.reward_functions if not r.is_length_penalty}:
        return job
    if ranks.is_first():
        warn(
            f"rl.rewards: {folder} began without length_penalty, and goes on so. To use it, set `save` to a new folder."
        )
    overrides, flags = split_overrides(job.overrides)
    return Job(job.name, [*overrides, "rl.rewards.length_penalty=false", "--", *flags])


class RunFolder:
    """Only rank 0 writes."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.path = Path(job.config.save).expanduser()
        self.scratch = self.path / ".iter_pending"  # for files on their way into a checkpoint
        self._lock: IO[str] | None = None

    def check(self) -> int:
        """The step to resume from, or 0. It changes nothing, and refuses a folder that holds anything else."""
        remedy = "Set `save` to a new folder, or remove this one."
        require(not self.path.is_file(), f"save: {self.path} is a file. {remedy}")
        step = max(checkpoints(self.path), default=0)
        is_ours = step and (self.checkpoint(step) / MANIFEST).is_file()
        if is_ours and not _holds_a_line(self.path / _IDENTITY):
            raise InputError(
                f"save: {self.path / _IDENTITY} is missing or cut, so nothing shows that this is the same run. Restore "
                f"it, or start a new run from the weights with load={_newest_whole(self.path) or 'A_CHECKPOINT'}."
            )
        if not _holds_a_line(self.path / _IDENTITY):
            # A launcher's log may be there already.
            foreign = [p.name for p in self.path.glob("[!.]*") if p.suffix not in (".log", ".out", ".err")]
            require(not foreign, f"save: {self.path} holds {brief(sorted(foreign))}, which is not this run's. {remedy}")
            return 0
        if step:
            check_whole(self.checkpoint(step))
        if step or read_lines(self.path / METRICS):
            stored_config = read_lines(self.path / _CONFIG) or [{}]
            stored = read_lines(self.path / _IDENTITY)[0]
            found = difference(self._job, stored, stored_config[0])
            require(found is None, f"save: {self.path} holds another run: {found} {remedy}")
            if DATA_FORMAT not in stored and (changes := self._job.changed_rows()):
                warn(
                    f"save: {self.path} began under an earlier release. From here on it trains on other tokens, since "
                    f"{'; '.join(changes)}. To train on these from the start, set `save` to a new folder."
                )
        return step

    def claim(self) -> int:
        """`check`, under a lock that lasts as long as this process."""
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / ".lock").open("a")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks at all.
            is_held = error.errno in (errno.EACCES, errno.EAGAIN)
            require(not is_held, f"save: another process is training in {self.path}. Stop it, or choose a new folder.")
        return self.check()

    def begin(self, step: int) -> None:
        """Forget what was logged after the checkpoint, since those steps are about to be taken again."""
        self._replace(_IDENTITY, [identity_of(self._job)])
        self._replace(_CONFIG, [as_stored(self._job.loaded.values)])
        for name in (METRICS, EVALUATIONS):
            if (self.path / name).exists():
                self._replace(name, [line for line in read_lines(self.path / name) if step and line["step"] <= step])
        for leftover in self.path.glob(".iter_*"):
            shutil.rmtree(leftover)
        if step:
            self.saved(step)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"iter_{step:07}"

    def saved(self, step: int) -> None:
        """Older checkpoints go only now that the new one is whole."""
        self._replace(TRACKER, [step])
        config = self._job.config
        keep = config.rl.keep_checkpoints or (1 if config.save_retain_interval else None)
        if keep is None:
            return
        for old, path in list(checkpoints(self.path).items())[:-keep]:
            if not config.save_retain_interval or old % config.save_retain_interval:
                shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")))

    def log(self, name: str, metrics: dict[str, float]) -> None:
        with self.writing(self.path / name), (self.path / name).open("a") as file:
            file.write(
                json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()}) + "\n"
            )
            file.flush()
            os.fsync(file.fileno())

    def keep_completions(self, name: str, completions: Sequence[Row]) -> None:
        if completions:
            self._replace(f"completions/{name}.jsonl", completions)

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Say what a failed write means for the run."""
        try:
            yield
        except (OSError, InputError, SafetensorError, CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
            whole = _newest_whole(self.path)
            then = f"The newest whole checkpoint is {whole}." if whole else "There is no checkpoint yet."
            raise InputError(f"cannot write {path}: {cause}. Check the free space and the quota. {then}") from None

    def _replace(self, name: str, lines: Iterable[object]) -> None:
        with self.writing(self.path / name), staged(self.path / name) as path:
            path.write_text(
                "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines), encoding="utf-8"
            )
