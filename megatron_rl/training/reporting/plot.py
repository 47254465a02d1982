"""Draw a run's curves as progress.png."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from megatron_rl.base.files import staged
from megatron_rl.base.timer import PHASES

_PANELS = {
    "reward/mean": "reward",
    "entropy": "entropy",
    "rollout/response_tokens": "response length (tokens)",
    "grad_norm": "gradient norm",
    "loss": "loss",
}


def plot(path: Path, steps: Sequence[dict[str, Any]], evaluations: Sequence[dict[str, Any]]) -> None:
    """Draw a panel for each main metric that the run has logged, and one for the time of each phase."""
    names = [name for name in _PANELS if any(name in line for line in steps)]
    columns = 3 if len(names) > 3 else 2
    rows = math.ceil((len(names) + 1) / columns)
    figure = Figure(figsize=(4.2 * columns, 3.1 * rows))
    grid = figure.add_gridspec(rows, columns, left=0.06, right=0.98, top=0.93, bottom=0.09, hspace=0.42, wspace=0.24)
    panels = [figure.add_subplot(grid[number]) for number in range(len(names) + 1)]
    for axes, name in zip(panels, names, strict=False):
        _draw_curves(axes, name, steps, evaluations)
    _draw_times(panels[-1], [line for line in steps if "time/training" in line])
    for axes in panels:
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.spines[["top", "right"]].set_visible(False)
    with staged(path) as partial:  # A viewer may be showing it.
        figure.savefig(partial, dpi=100, format="png")


def _draw_curves(axes: Axes, name: str, steps: Sequence[dict[str, Any]], evaluations: Sequence[dict[str, Any]]) -> None:
    """Draw one metric's training curve, and its held-out curve for each set."""
    axes.set_title(_PANELS[name])
    curves = {"training": (steps, name)}
    keys = dict.fromkeys(key for line in evaluations for key in line if key.endswith(f"/{name}"))
    of_named_sets = [key for key in keys if key != f"eval/{name}"]
    for key in of_named_sets or keys:
        label = "held-out " + key.removeprefix("eval/").removesuffix(name).strip("/")
        curves[label.strip()] = (evaluations, key)
    for label, (lines, key) in curves.items():
        if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
            marker = "o" if lines is evaluations else "." if len(points) < 100 else None
            axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=label)
    if len(axes.lines) > 1:
        for text in axes.legend(frameon=False).get_texts():
            text.set_parse_math(False)  # A set's name may hold dollar signs.


def _draw_times(axes: Axes, steps: Sequence[dict[str, Any]]) -> None:
    axes.set_title("seconds a step")
    if steps:
        seconds = [[line[f"time/{phase}"] for line in steps] for phase in PHASES]
        axes.stackplot([line["step"] for line in steps], seconds, labels=PHASES)
        axes.set_ylim(0, 1.4 * max(line["step_seconds"] for line in steps))
        axes.legend(frameon=False, ncols=3, fontsize="small", loc="upper center", columnspacing=1)
