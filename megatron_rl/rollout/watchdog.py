"""A time limit on code in the main thread, which leaves `signal.alarm` to that code."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Overdue(BaseException):
    """Not an `Exception`, so that a reward's own `except Exception` can't swallow it."""


class Watchdog:
    """Within `watching`, raises `Overdue` in the main thread once `seconds` have passed since `restart`.

    A thread sends the signal, which also ends a sleep. A timer of CPU time sends it too, since a regular expression
    that backtracks for ever lets no other thread run.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None

    def restart(self) -> None:
        self._deadline = time.monotonic() + self._seconds
        signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds, 1.0)

    def pause(self) -> None:
        self._deadline = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        over = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(over,), daemon=True)
        before = signal.signal(signal.SIGVTALRM, self._interrupt)
        alarm_handler, alarm = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)
        watcher.start()
        try:
            yield
        finally:
            self.pause()
            over.set()
            watcher.join()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, before)
            # An alarm that a failed reward left set would go off in the middle of training.
            signal.setitimer(signal.ITIMER_REAL, *alarm)
            signal.signal(signal.SIGALRM, alarm_handler)

    def _is_overdue(self) -> bool:
        deadline = self._deadline
        return deadline is not None and time.monotonic() > deadline

    def _watch(self, over: threading.Event) -> None:
        while not over.wait(min(self._seconds / 4, 1.0)):
            if self._is_overdue():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    def _interrupt(self, *_: object) -> None:
        if self._is_overdue():
            self._deadline = time.monotonic() + 1.0  # again, should it be caught
            raise Overdue
