"""TensorBoard and Weights & Biases."""

import contextlib
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from megatron_rl.data.records import Row
from megatron_rl.training.job import Job


class Dashboard(Protocol):
    """Takes a step's numbers, and completions under a name."""

    def write(self, step: int, metrics: dict[str, float], name: str, completions: Sequence[Row]) -> None: ...


def open_dashboards(job: Job, run: Path, start: int, stack: contextlib.ExitStack) -> list[Dashboard]:
    dashboards: list[Dashboard] = []
    if job.config.tensorboard_dir:
        dashboards.append(_TensorBoard(job.config.tensorboard_dir, start, stack))
    if job.config.wandb_project:
        dashboards.append(_WandB(job, run, stack))
    return dashboards


class _TensorBoard:
    def __init__(self, folder: str, start: int, stack: contextlib.ExitStack) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = stack.enter_context(SummaryWriter(folder, purge_step=start + 1 if start else None))

    def write(self, step: int, metrics: dict[str, float], name: str, completions: Sequence[Row]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step)
        if completions:
            text = "\n\n".join("\n".join(f"{key}: {_as_text(row[key])}" for key in row) for row in completions)
            # It renders Markdown, in which an indented block is shown as it is.
            self._writer.add_text(name, textwrap.indent(text, "    ", lambda _: True), step)


class _WandB:
    def __init__(self, job: Job, run: Path, stack: contextlib.ExitStack) -> None:
        import wandb

        config = job.config
        self._table = wandb.Table
        started = wandb.init(
            project=config.wandb_project,
            name=config.wandb_exp_name,
            entity=config.wandb_entity,
            dir=config.wandb_save_dir or run,
            config=job.loaded.values,
        )
        self._run = stack.enter_context(started)

    def write(self, step: int, metrics: dict[str, float], name: str, completions: Sequence[Row]) -> None:
        logged: dict[str, object] = dict(metrics)
        if completions:
            cells = [[_as_text(v) if isinstance(v, dict | list) else v for v in row.values()] for row in completions]
            logged[name] = self._table(columns=list(completions[0]), data=cells)
        self._run.log(logged, step=step)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
