"""Send a run's metrics and completions to TensorBoard and to Weights & Biases."""

import contextlib
import hashlib
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from megatron_rl.config.load import LoadedConfig

_NAMES = ("hf_model", "optimizer", "lr_decay_style", "aggregation")
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")  # as flags give them


class Dashboard(Protocol):
    """Takes a step's numbers, and completions under a name."""

    def write(self, step: int, metrics: dict[str, float], name: str, completions: Sequence[dict[str, Any]]) -> None: ...


def open_dashboards(loaded: LoadedConfig, run_dir: Path, start: int, stack: contextlib.ExitStack) -> list[Dashboard]:
    """Open the dashboards that the config names, for a run that goes on after `start`. `stack` closes them."""
    dashboards: list[Dashboard] = []
    if loaded.config.tensorboard_dir:
        folder = Path(loaded.config.tensorboard_dir).expanduser()
        is_inherited = loaded.origins.is_from_pretraining("tensorboard_dir")
        dashboards.append(_TensorBoard(folder, run_dir, start, stack, is_inherited=is_inherited))
    if loaded.config.wandb_project:
        dashboards.append(_WandB(loaded, run_dir, stack))
    return dashboards


class _TensorBoard:
    """Writes event files. A resume hides all later steps in their folder, so no other run's files may lie there."""

    def __init__(
        self, folder: Path, run_dir: Path, start: int, stack: contextlib.ExitStack, *, is_inherited: bool
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        run_dir = run_dir.resolve()
        suffix = f"-{hashlib.sha256(bytes(run_dir)).hexdigest()[:8]}"  # It ends the names of this run's files.
        if is_inherited or any(not file.name.endswith(suffix) for file in folder.glob("*tfevents*")):
            folder /= run_dir.name + suffix
        writer = SummaryWriter(str(folder), purge_step=start + 1 if start else None, filename_suffix=suffix)
        self._writer = stack.enter_context(writer)

    def write(self, step: int, metrics: dict[str, float], name: str, completions: Sequence[dict[str, Any]]) -> None:
        for key, value in metrics.items():
            self._writer.add_scalar(key, value, step)
        if completions:
            text = "\n\n".join("\n".join(f"{key}: {_as_text(row[key])}" for key in row) for row in completions)
            # It renders Markdown, in which an indented block is shown as it is.
            self._writer.add_text(name, textwrap.indent(text, "    ", lambda _: True), step)


class _WandB:
    """Uploads numbers alone, unless `rl.wandb_completions` asks for text."""

    def __init__(self, loaded: LoadedConfig, run_dir: Path, stack: contextlib.ExitStack) -> None:
        import wandb

        config = loaded.config
        self._table = wandb.Table
        self._uploads_text = config.rl.wandb_completions
        # By itself the client uploads the output, the command line and changed code, all of which may hold prompts.
        private = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False)
        started = wandb.init(
            project=config.wandb_project,
            name=config.wandb_exp_name,
            entity=config.wandb_entity,
            dir=Path(config.wandb_save_dir or run_dir).expanduser(),
            config=loaded.values if self._uploads_text else _without_text(loaded.values),
            settings=None if self._uploads_text else private,
        )
        self._run = stack.enter_context(started)

    def write(self, step: int, metrics: dict[str, float], name: str, completions: Sequence[dict[str, Any]]) -> None:
        logged: dict[str, object] = dict(metrics)
        if completions and self._uploads_text:
            cells = [[_as_cell(value) for value in row.values()] for row in completions]
            logged[name] = self._table(columns=list(completions[0]), data=cells)
        self._run.log(logged, step=step)


def _without_text(values: Mapping[str, object]) -> dict[str, object]:
    """Keep a config's numbers, switches and names of choices. Any other text may be a prompt or a secret."""
    kept: dict[str, object] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            kept[key] = _without_text(value)
        elif isinstance(value, int | float | None) or key in _NAMES or _NUMBER.fullmatch(str(value)):
            kept[key] = value
    return kept


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _as_cell(value: object) -> object:
    return _as_text(value) if isinstance(value, dict | list) else value
