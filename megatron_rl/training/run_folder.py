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

from safetensors import safe_open

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.base.files import staged
from megatron_rl.data.readers import Row
from megatron_rl.training import data_state, pending, stored_keys
from megatron_rl.training.identity import as_stored, difference, given_settings, record_of
from megatron_rl.training.job import Job
from megatron_rl.weights import migrations, torch_dist
from megatron_rl.weights.checkpoint import MANIFEST, TRACKER

RECORD = "run.json"
_CONFIG = "config.json"
METRICS, EVALUATIONS = "metrics.jsonl", "eval.jsonl"
AUTOSAVE = "autosave"  # an empty file that marks a checkpoint which was saved by the clock alone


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
        path = checkpoint / torch_dist.METADATA
        path.stat()
        sizes: dict[str, int] = {}
        for stored in torch_dist.read_metadata(checkpoint).storage_data.values():
            sizes[stored.relative_path] = max(sizes.get(stored.relative_path, 0), stored.offset + stored.length)
        for name, size in sizes.items():
            path = checkpoint / name
            if path.stat().st_size < size:
                return f"{path} is damaged (it has {path.stat().st_size} of {size} bytes)"
        path = checkpoint / data_state.FILE
        is_a_runs = (checkpoint.parent / _CONFIG).exists()  # `Engine.save_state` alone writes no such file.
        for number in range(data_state.read_state(checkpoint)["pending_files"] if is_a_runs else 0):
            tensors, index = pending.paths(checkpoint, number)
            safe_open(path := tensors, "pt")
            json.loads((path := index).read_text())
    except FileNotFoundError:
        return f"{path} is missing"
    except InputError as error:
        return str(error).removesuffix(".")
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


def read_record(folder: Path) -> Row | None:
    """Read run.json in today's format, or give None if no run in this folder has taken a step."""
    path = folder / RECORD
    if not _holds_a_line(path) or not (checkpoints(folder) or read_lines(folder / METRICS)):
        return None
    newest = max(checkpoints(folder).values(), default=None)
    stored, config = read_lines(path)[:1], read_lines(folder / _CONFIG) or [{}]
    try:
        record = migrations.run_record(stored[0], path, given_settings(config[0]), newest and newest / data_state.FILE)
        return {key: record[key] for key in stored_keys.RECORD}
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(f"{path} or {_CONFIG} beside it is damaged ({error!r}). Restore it.") from None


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
        if is_ours and not _holds_a_line(self.path / RECORD):
            raise InputError(
                f"save: {self.path / RECORD} is missing or cut, so nothing shows that this is the same run. Restore "
                f"it, or start a new run from the weights with load={_newest_whole(self.path) or 'A_CHECKPOINT'}."
            )
        if not _holds_a_line(self.path / RECORD):
            # A launcher's log may be there already.
            foreign = [p.name for p in self.path.glob("[!.]*") if p.suffix not in (".log", ".out", ".err")]
            require(not foreign, f"save: {self.path} holds {brief(sorted(foreign))}, which is not this run's. {remedy}")
            return 0
        if step:
            check_whole(self.checkpoint(step))
        if record := read_record(self.path):
            found = difference(self._job, record)
            require(found is None, f"save: {self.path} holds another run: {found} For a new run, set another `save`.")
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
        earlier = read_record(self.path)
        first_format = earlier["first_format"] if earlier else migrations.FORMAT_VERSION
        self._replace(RECORD, [record_of(self._job, first_format)])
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
        found = checkpoints(self.path)
        autosaves = {old for old, path in found.items() if (path / AUTOSAVE).exists()}
        # An autosave only insures against a kill, so it goes once newer checkpoints do that, and displaces no other.
        stale = autosaves - set(list(found)[-min(keep or 2, 2) :])
        if keep is not None:
            interval = config.save_retain_interval
            others = [old for old in found if old not in autosaves]
            stale |= {old for old in others[:-keep] if not interval or old % interval}
        for old in sorted(stale):
            shutil.rmtree(found[old].rename(found[old].with_name(f".{found[old].name}.old")))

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
        except (OSError, InputError) as error:
            advice = ". Check the free space, the quota and the permissions." if isinstance(error, OSError) else ""
            whole = _newest_whole(self.path)
            then = f"The newest whole checkpoint is {whole}." if whole else "There is no checkpoint yet."
            raise InputError(f"cannot write {path}: {error}{advice} {then}") from None

    def _replace(self, name: str, lines: Iterable[object]) -> None:
        with self.writing(self.path / name), staged(self.path / name) as path:
            path.write_text(
                "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines), encoding="utf-8"
            )
