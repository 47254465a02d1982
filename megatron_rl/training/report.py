"""What rank 0 shows and writes as a run goes: progress, logs, dashboards, completions and a plot."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from megatron_rl import ranks
from megatron_rl.rollout.episodes import Episode
from megatron_rl.training.job import Job
from megatron_rl.training.run_folder import EVALUATIONS, METRICS, RunFolder, read_lines

_SHOWN = {
    "reward/mean": "reward {:.3f}",
    "loss": "loss {:.4g}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "eval/reward/mean": "held-out reward {:.3f}",
    "eval/loss": "held-out loss {:.4g}",
    "eval/kl_to_teacher": "held-out KL to the teacher {:.4f}",
}


def say(message: str) -> None:
    if ranks.is_first():
        print(message, flush=True)


def _summary(metrics: dict[str, float]) -> str:
    return "  ".join(form.format(metrics[name]) for name, form in _SHOWN.items() if name in metrics)


class Report(contextlib.ExitStack):
    """Silent on every rank but the first. Without a terminal, the bar becomes one line a step."""

    def __init__(self, job: Job, folder: RunFolder, start: int) -> None:
        super().__init__()
        self._job, self._folder, self._active = job, folder, ranks.is_first()
        self._dashboards = self._open_dashboards(start) if self._active else []
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        self._bar = Progress(*columns, disable=not (self._active and Console().is_terminal), speed_estimate_period=600)
        self._task = self._bar.add_task("", total=job.config.train_iters, completed=start)
        if not self._bar.disable:
            self.enter_context(self._bar)

    def step(self, metrics: dict[str, float], episodes: Sequence[Episode]) -> None:
        step = int(metrics["step"])
        self._record(METRICS, metrics, f"step_{step:07}", episodes[: self._job.rl.save_completions])
        self._bar.update(self._task, completed=step, description=_summary(metrics))
        if self._bar.disable:
            say(f"step {step}/{self._job.config.train_iters}  {_summary(metrics)}")
        if metrics["skipped"]:
            say(f"step {step}: the gradient was not finite, so every rank skipped the update.")
        if failures := [episode.response.failure for episode in episodes if episode.response.failure]:
            say(f"step {step}: {len(failures)} rewards failed. The first: {failures[0]}")

    def evaluation(self, step: int, metrics: dict[str, float], episodes: Sequence[Episode]) -> None:
        self._record(EVALUATIONS, {"step": step} | metrics, f"eval_{step:07}", episodes)
        say(f"step {step}  {_summary(metrics)}")

    def _record(self, file: str, metrics: dict[str, float], name: str, episodes: Sequence[Episode]) -> None:
        if self._active:
            self._folder.log(file, metrics)
            self._folder.keep_completions(name, episodes)
            for write in self._dashboards:
                write({key: value for key, value in metrics.items() if key != "step"}, int(metrics["step"]))

    def _open_dashboards(self, start: int) -> list[Callable[[dict[str, float], int], Any]]:
        config, dashboards = self._job.config, []
        if config.tensorboard_dir:
            from torch.utils.tensorboard import SummaryWriter

            board = self.enter_context(SummaryWriter(config.tensorboard_dir, purge_step=start + 1 if start else None))
            dashboards.append(lambda metrics, step: [board.add_scalar(*pair, step) for pair in metrics.items()])
        if config.wandb_project:
            import wandb

            folder = config.wandb_save_dir or self._folder.path
            names: Any = {"project": config.wandb_project, "name": config.wandb_exp_name, "entity": config.wandb_entity}
            run = self.enter_context(wandb.init(dir=folder, config=self._job.loaded.values, **names))
            dashboards.append(lambda metrics, step: run.log(metrics, step=step))
        return dashboards

    def plot(self) -> None:
        if not self._active:
            return
        from matplotlib.figure import Figure

        steps, evaluations = (read_lines(self._folder.path / name) for name in (METRICS, EVALUATIONS))
        names = [name for name in ("reward/mean", "loss") if any(name in line for line in steps)]
        figure = Figure(figsize=(5 * len(names), 3.4), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            for label, key, lines in (("training", name, steps), ("held-out", f"eval/{name}", evaluations)):
                if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
                    axes.plot(*zip(*points, strict=True), marker="." if len(points) < 100 else None, label=label)
                    axes.legend()
            axes.set(xlabel="step", title=name)
        figure.savefig(self._folder.path / "progress.png", dpi=120)
