"""RUN_DIR: whose run it is, its checkpoints, and its logs."""

import errno
import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from megatron_rl.errors import InputError, brief, require
from megatron_rl.models.architecture import describe
from megatron_rl.models.checkpoint import MANIFEST, TRACKER, sync
from megatron_rl.registry import named, short_name
from megatron_rl.rollout.episodes import Episode
from megatron_rl.training.job import Job

_IDENTITY = "run.json"
METRICS, EVALUATIONS = "metrics.jsonl", "eval.jsonl"

# What makes a run this run. The layout, its length, and how often it saves or evaluates may change on a resume.
_FIXED = ("seed", "optimizer", "global_batch_size")
_FIXED_RL = (
    "temperature", "aggregation", "loss_scale_factor", "group_size", "prompts_per_rollout", "epochs_per_rollout",
    "refill_tries", "max_new_tokens", "prompt_column", "answer_column", "completion_column", "messages_column",
    "system_prompt", "chat_template", "shuffle",
)  # fmt: skip
_SCHEDULE = (
    "lr", "min_lr", "lr_decay_style", "lr_decay_iters", "lr_warmup_iters", "lr_warmup_fraction", "lr_warmup_init",
    "lr_wsd_decay_style", "lr_wsd_decay_iters", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "adam_eps",
    "sgd_momentum",
)  # fmt: skip


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first. A checkpoint gets its name only once it is whole."""
    found = [
        path for path in folder.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name) and (path / MANIFEST).is_file()
    ]
    return dict(sorted((int(path.name[5:]), path) for path in found))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is left out."""
    lines = path.read_text().split("\n")[:-1] if path.is_file() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Remove the broken line.") from None


def _identity(job: Job) -> dict[str, Any]:
    config, rl = job.config, job.rl
    identity = {name: getattr(config, name) for name in (*_FIXED, *_SCHEDULE)}
    identity |= {f"rl.{name}": getattr(rl, name) for name in _FIXED_RL}
    for name in ("hf_model", "load"):
        source = getattr(config, name)
        identity[name] = str(Path(source).resolve()) if source and Path(source).exists() else source
    identity["architecture"] = asdict(describe(job.model))
    identity["data"] = job.data["prompts" if rl.prompts else "samples"].table.digest
    identity["rl.losses"] = {name: vars(loss) for name, loss in rl.objective.losses.items()}
    identity["rl.rewards"] = {reward.name: reward.weight for reward in rl.reward_functions}
    identity["rl.teacher"] = rl.teacher and asdict(rl.teacher)
    identity["rl.self_distillation"] = rl.self_distillation and asdict(rl.self_distillation)
    identity["rl.rollout"] = rl.rollout and short_name(rl.rollout)
    as_written = {
        "rl.advantage": {short_name(name): options or {} for name, options in named(rl.advantage)},
        "rl.rollout_correction": rl.rollout_correction,
        "options under rl.rewards": {reward.name: reward.options for reward in rl.reward_functions},
    }
    identity |= {key: json.dumps(value, sort_keys=True, default=str) for key, value in as_written.items()}
    return json.loads(json.dumps(identity, default=str))


def _differs(stored: Any, current: Any) -> bool:
    """An option that a later release adds is no difference."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return any(key not in current or _differs(value, current[key]) for key, value in stored.items())
    return stored != current


class RunFolder:
    """Only rank 0 writes."""

    def __init__(self, job: Job) -> None:
        self._job, self.path = job, Path(job.config.save).expanduser()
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
            stored, current = read_lines(self.path / _IDENTITY)[0], _identity(self._job)
            for key, value in stored.items():
                if key in _SCHEDULE and self._job.config.override_opt_param_scheduler:
                    continue
                hint = " To go on with the new value, set override_opt_param_scheduler." if key in _SCHEDULE else ""
                require(
                    not _differs(value, current[key])
                    and not (key in ("rl.losses", "rl.rewards") and len(value) != len(current[key])),
                    f"save: {self.path} holds another run: its {key} was {brief(value, 200)}, and is now "
                    f"{brief(current[key], 200)}. {remedy}{hint}",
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
        self._replace(_IDENTITY, [_identity(self._job)])
        self._replace("config.json", [json.loads(json.dumps(self._job.loaded.values, default=str))])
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
        for old, path in list(checkpoints(self.path).items())[:-keep] if keep else []:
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
            (self.path / "completions").mkdir(exist_ok=True)
            self._replace(f"completions/{name}.jsonl", lines)

    def _replace(self, name: str, lines: Iterable[Any]) -> None:
        path = self.path / name
        staging = path.with_name(f".{path.name}.partial")
        staging.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8")
        sync(staging)
        staging.replace(path)
