"""The lines that a run prints."""

import re
from collections.abc import Mapping

from megatron_rl.base.errors import printable
from megatron_rl.base.timer import PHASES
from megatron_rl.distributed import ranks

Metrics = Mapping[str, float]

_COLUMNS = {
    "reward/mean": "reward {:6.3f}",
    "loss": "loss {:9.3g}",
    "entropy": "entropy {:5.3f}",
    "rollout/response_tokens": "length {:5.1f}",
    "grad_norm": "grad {:8.2e}",
    "step_seconds": "{:6.2f} s",
}
_HELD_OUT = {
    "eval/loss": "held-out loss {:.4g}",
    "eval/kl_to_teacher": "held-out KL to the teacher {:.4f}",
    "eval/overlong_rows": "held-out rows left out, since they don't fit seq_length: {:.0f}",
}


def say(message: str) -> None:
    """Print on the first rank. The message may hold text from data, rewards or servers."""
    if ranks.is_first():
        print(printable(message), flush=True)


def step_line(step: int, last: int, metrics: Metrics, *, with_loss: bool, width: int | None) -> str:
    """What doesn't fit in `width` is left off the end."""
    parts = [f"step {step:{len(str(last))}}/{last}"]
    parts += [
        form.format(metrics[name])
        for name, form in _COLUMNS.items()
        if name in metrics and (with_loss or name != "loss")
    ]
    shares = {phase: metrics[f"time/{phase}"] / metrics["step_seconds"] for phase in PHASES}
    largest = sorted((phase for phase in shares if shares[phase] >= 0.05), key=shares.__getitem__, reverse=True)
    parts += [f"{shares[phase]:3.0%} {phase}" for phase in largest]
    parts.append(f"{metrics['tokens_per_second']:,.0f} tokens/s")
    if "mfu" in metrics:
        parts.append(f"MFU {metrics['mfu']:.0%}")
    while width is not None and len(parts) > 2 and len("  ".join(parts)) > width:
        parts.pop()
    return "  ".join(parts)


def evaluation_lines(metrics: Metrics) -> list[str]:
    """One for each set of prompts, and one for the rest."""
    means = [name for name in metrics if re.search(r"/mean@\d+$", name)]
    lines = []
    for mean in means[1:] if len(means) == 2 else means:  # A lone named set is all of them.
        prefix, _, size = mean.rpartition("mean@")
        line = f"held-out {prefix.removeprefix('eval/').replace('/', ' ')}reward {_with_error(metrics, mean)}"
        for k in dict.fromkeys(("1", size)) if size != "1" else ():
            line += f"  pass@{k} {_with_error(metrics, f'{prefix}pass@{k}')}"
        lines.append(line)
    rest = "  ".join(form.format(metrics[name]) for name, form in _HELD_OUT.items() if name in metrics)
    return [*lines, rest] if rest else lines


def _with_error(metrics: Metrics, name: str) -> str:
    error = metrics.get(f"{name}/stderr")
    return f"{metrics[name]:.3f}" if error is None else f"{metrics[name]:.3f} +- {error:.3f}"
