"""What has happened on the simulated device."""

import contextlib
import math
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch


@dataclass
class Counts:
    """Each counter's keys are "what @ module:line"."""

    waits: Counter = field(default_factory=Counter)  # of the host, for the device
    launches: Counter = field(default_factory=Counter)

    def __sub__(self, earlier):
        return Counts(self.waits - earlier.waits, self.launches - earlier.launches)


class Ledger:
    def __init__(self):
        self.faults = Counter()  # what CUDA or NCCL would refuse
        self.counts = Counts()
        self.live_bytes = 0
        self.peak_bytes = 0
        self.peak_line = None  # whose allocation reached the peak
        self.capacity = math.inf

    def fault(self, what):
        self.faults[f"{what} @ {_caller()}"] += 1

    def wait(self, what):
        self.counts.waits[f"{what} @ {_caller()}"] += 1

    def launch(self, what):
        self.counts.launches[f"{what} @ {_caller()}"] += 1

    def count(self, work):
        """Run `work`, and return its counts alone."""
        self.counts = Counts()
        work()
        found, self.counts = self.counts, Counts()
        return found

    def reset_peak(self):
        self.peak_bytes = self.live_bytes

    @contextlib.contextmanager
    def expecting_faults(self):
        """Yield a counter for the faults within, which then don't fail the test."""
        before, self.faults = self.faults, Counter()
        try:
            yield self.faults
        finally:
            self.faults = before


LEDGER = Ledger()


class Allocation:
    """Counts some bytes as live for as long as it exists. A storage holds it."""

    size = 0

    def __init__(self, size):
        if LEDGER.live_bytes + size > LEDGER.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.size = size
        LEDGER.live_bytes += size
        if LEDGER.live_bytes > LEDGER.peak_bytes:
            LEDGER.peak_bytes, LEDGER.peak_line = LEDGER.live_bytes, _caller()

    def __del__(self):
        LEDGER.live_bytes -= self.size


def _caller():
    """Find the nearest line outside torch and this package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch", "support.device", "contextlib")):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"
