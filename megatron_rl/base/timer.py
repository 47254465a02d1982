"""Where the main thread's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

PHASES = ("sampling", "rewards", "scoring", "training", "weights")


@contextmanager
def naming_phase(name: str) -> Iterator[None]:
    """Note this phase on a lack of GPU memory within it. The first note is the innermost phase."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        error.add_note(name)
        raise


class PhaseTimer:
    """Counts the seconds in each phase of a step. The time of a phase within another counts only for the inner one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._began = time.perf_counter()
        self._seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began, counted = time.perf_counter(), sum(self._seconds.values())
        with torch.profiler.record_function(name), naming_phase(name):
            yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # or its kernels would count for the next phase
        within = sum(self._seconds.values()) - counted
        self._seconds[name] += time.perf_counter() - began - within

    def metrics(self) -> dict[str, float]:
        phases = {f"time/{name}": seconds for name, seconds in self._seconds.items()}
        return phases | {"step_seconds": time.perf_counter() - self._began}
