"""RUN_DIR: whose run it is, its checkpoints, and its logs."""

import errno
import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from megatron_rl import ranks
from megatron_rl.config.load import split_overrides
from megatron_rl.data.records import Row
from megatron_rl.errors import InputError, brief, require, warn
from megatron_rl.files import staged
from megatron_rl.models.checkpoint import MANIFEST, TRACKER
from megatron_rl.rollout.episodes import Episode
from megatron_rl.training.identity import DATA_FORMAT, as_stored, difference, identity_of
from megatron_rl.training.job import Job

_IDENTITY = "run.json"
_CONFIG = "config.json"
METRICS, EVALUATIONS = "metrics.jsonl", "eval.jsonl"


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first. A checkpoint gets its name only once it is whole."""
    found = [
        path for path in folder.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name) and (path / MANIFEST).is_file()
    ]
    return dict(sorted((int(path.name[5:]), path) for path in found))


def read_lines(path: Path) -> list[Row]:
    """A last line that a kill cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.is_file() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Remove the broken line.") from None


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
        self._lock: IO[str] | None = None

    def check(self) -> int:
        """The step to resume from, or 0. It changes nothing, and refuses a folder that holds anything else."""
        remedy = "Set `save` to a new folder, or remove this one."
        require(not self.path.is_file(), f"save: {self.path} is a file. {remedy}")
        if not (self.path / _IDENTITY).is_file():
            # A launcher's log may be there already.
            foreign = [p.name for p in self.path.glob("[!.]*") if p.suffix not in (".log", ".out", ".err")]
            require(not foreign, f"save: {self.path} holds {brief(sorted(foreign))}, which is not this run's. {remedy}")
            return 0
        step = max(checkpoints(self.path), default=0)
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
        with (self.path / name).open("a") as file:
            file.write(
                json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()}) + "\n"
            )
            file.flush()
            os.fsync(file.fileno())

    def keep_completions(self, name: str, episodes: Iterable[Episode]) -> None:
        lines = [
            {
                "prompt": episode.response.prompt.content,
                "completion": episode.response.text,
                "reward": float(episode.sample["reward"]),
                "truncated": bool(episode.sample.get("truncated")),
                "failure": episode.response.failure,
            }
            for episode in episodes
        ]
        if lines:
            self._replace(f"completions/{name}.jsonl", lines)

    def _replace(self, name: str, lines: Iterable[object]) -> None:
        with staged(self.path / name) as path:
            path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8")
