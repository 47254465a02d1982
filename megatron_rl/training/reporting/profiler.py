"""Profile some steps of a run, as Megatron's profiling flags ask."""

import contextlib
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_rl.config.schema import Config


class Profiler(contextlib.ExitStack):
    """Records the steps after `profile_step_start`, through `profile_step_end`, as Megatron's own loop does."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        super().__init__()
        self._config = config
        self._path = run_dir / "profile" / f"rank-{dist.get_rank()}.json.gz"
        self._is_due = config.profile and dist.get_rank() in (config.profile_ranks or [dist.get_rank()])

    def before(self, step: int) -> None:
        """Start or stop recording, if this step is the first inside the range or beyond it."""
        if step > self._config.profile_step_end:
            self.close()
        elif self._is_due and step > self._config.profile_step_start:
            self._is_due = False
            self._begin()

    def _begin(self) -> None:
        if torch.cuda.is_available() and not self._config.use_pytorch_profiler:
            self.enter_context(torch.cuda.profiler.profile())  # for `nsys profile --capture-range=cudaProfilerApi`
            self.enter_context(torch.autograd.profiler.emit_nvtx())
            return
        self._path.parent.mkdir(exist_ok=True)
        self.enter_context(
            torch.profiler.profile(on_trace_ready=lambda done: done.export_chrome_trace(str(self._path)))
        )
