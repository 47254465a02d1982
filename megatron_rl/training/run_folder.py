"""The folder that `save` names: which run it holds, its checkpoints, and its logs."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from safetensors import safe_open

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.base.files import lock_folder, staged
from megatron_rl.training import data_state, pending, stored_keys
from megatron_rl.training.identity import as_stored, difference, given_settings, record_of
from megatron_rl.training.prepare import PreparedRun
from megatron_rl.weights import migrations, torch_dist
from megatron_rl.weights.checkpoint import MANIFEST, TRACKER

RECORD = "run.json"
_CONFIG = "config.json"
METRICS, EVALUATIONS = "metrics.jsonl", "eval.jsonl"
AUTOSAVE = "autosave"  # an empty file that marks a checkpoint which was saved by the clock alone


def step_of(checkpoint: Path) -> int | None:
    """Return the step in a name such as iter_0000100, or None for any other name."""
    return int(checkpoint.name[5:]) if re.fullmatch(r"iter_\d+", checkpoint.name) else None


def checkpoints(folder: Path) -> dict[int, Path]:
    """Return a run's checkpoints by step, oldest first. A checkpoint gets its name only once it is whole."""
    found = [(step_of(path), path) for path in folder.glob("iter_*")]
    return dict(sorted((step, path) for step, path in found if step is not None))


def check_whole(checkpoint: Path) -> None:
    """Refuse a checkpoint that was damaged after it was written, as by a copy that was cut short."""
    if found := _find_damage(checkpoint):
        whole = _newest_whole(checkpoint.parent)
        then = f"go on from {whole}, the newest whole checkpoint" if whole else "start again: no checkpoint is whole"
        raise InputError(f"{found}. Restore it, or remove the damaged checkpoints to {then}.")


def _newest_whole(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints(folder).values()) if not _find_damage(path)), None)


def _find_damage(checkpoint: Path) -> str | None:
    """Describe a checkpoint's first missing or truncated file, if any. Of the shards, only the sizes are read."""
    path = checkpoint  # It always names the file that is being read, for the message.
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
        has_data_state = (checkpoint.parent / _CONFIG).exists()  # `Engine.save_state` alone writes no such file.
        for number in range(data_state.read_state(checkpoint)["pending_files"] if has_data_state else 0):
            tensors, index = pending.paths(checkpoint, number)
            path = tensors
            safe_open(path, "pt")
            path = index
            json.loads(path.read_text())
    except FileNotFoundError:
        return f"{path} is missing"
    except InputError as error:
        return str(error).removesuffix(".")
    except Exception as error:  # Each reader has errors of its own.
        return f"{path} is damaged ({error})"
    return None


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Read a file of JSON lines, without a last line that a kill cut short. A missing file has none."""
    lines = path.read_text().split("\n")[:-1] if path.is_file() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Remove the broken line.") from None


def _holds_a_line(path: Path) -> bool:
    return path.is_file() and path.read_text().endswith("\n")


def read_record(folder: Path) -> dict[str, Any] | None:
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
    """A run's folder, which only the first rank writes to."""

    def __init__(self, run: PreparedRun) -> None:
        self._run = run
        self.path = Path(run.config.save).expanduser()
        self.scratch = self.path / ".iter_pending"  # for files on their way into a checkpoint
        self._lock: IO[str] | None = None

    def check(self) -> int:
        """Return the step to resume from, or 0, and refuse a folder that holds anything else. Nothing is written."""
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
            found = difference(self._run, record)
            require(found is None, f"save: {self.path} holds another run: {found} For a new run, set another `save`.")
        return step

    def claim(self) -> int:
        """Lock the folder for as long as this process lives, and return the step to resume from, or 0."""
        self.check()
        self._lock = lock_folder(self.path)
        return self.check()

    def begin(self, step: int) -> None:
        """Record the run, and drop what was logged after `step`, since those steps are about to be taken again."""
        earlier = read_record(self.path)
        first_format = earlier["first_format"] if earlier else migrations.FORMAT_VERSION
        self._replace(RECORD, [record_of(self._run, first_format)])
        self._replace(_CONFIG, [as_stored(self._run.loaded.values)])
        for name in (METRICS, EVALUATIONS):
            if (self.path / name).exists():
                self._replace(name, [line for line in read_lines(self.path / name) if step and line["step"] <= step])
        for leftover in self.path.glob(".iter_*"):
            shutil.rmtree(leftover)
        if step:
            self.saved(step)

    def checkpoint(self, step: int) -> Path:
        """Return the path of a step's checkpoint, whether or not it exists."""
        return self.path / f"iter_{step:07}"

    def saved(self, step: int) -> None:
        """Mark a whole checkpoint as the newest, and only then remove the older ones that are not to be kept."""
        self._replace(TRACKER, [step])
        config = self._run.config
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
            hidden = found[old].with_name(f".{found[old].name}.old")  # A kill must not leave half a checkpoint.
            shutil.rmtree(found[old].rename(hidden))

    def log(self, name: str, metrics: dict[str, float]) -> None:
        """Append one line of metrics to a log, and sync it to the disk. A value that is not finite becomes null."""
        line = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        with self.writing(self.path / name), (self.path / name).open("a") as file:
            file.write(json.dumps(line) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def keep_completions(self, name: str, completions: Sequence[dict[str, Any]]) -> None:
        if completions:
            self._replace(f"completions/{name}.jsonl", completions)

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Turn a failed write of `path` into an error that names the checkpoint from which the run can go on."""
        try:
            yield
        except (OSError, InputError) as error:
            advice = ". Check the free space, the quota and the permissions." if isinstance(error, OSError) else ""
            whole = _newest_whole(self.path)
            then = f"The newest whole checkpoint is {whole}." if whole else "There is no checkpoint yet."
            raise InputError(f"cannot write {path}: {error}{advice} {then}") from None

    def _replace(self, name: str, lines: Iterable[object]) -> None:
        """Write a file of JSON lines, whole or not at all."""
        with self.writing(self.path / name), staged(self.path / name) as path:
            path.write_text(
                "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines), encoding="utf-8"
            )
