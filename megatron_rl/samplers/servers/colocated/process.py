"""One server's process, with its port on loopback, its key and its log."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

HOST = "127.0.0.1"

_STOP_SECONDS = 30
_TAIL_BYTES = 2**20


class ServerProcess:
    """Starts and stops a server. It keeps the same address and key when it is started again."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self.key = secrets.token_hex(32)
        # Bound but not listening, it keeps other programs off the port and lets the server have it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind((HOST, 0))
        self.port: int = self._reservation.getsockname()[1]
        self._scratch: Path | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    def is_running(self) -> bool:
        return self._watchdog is not None and self._watchdog.poll() is None

    @property
    def scratch(self) -> Path:
        """A folder that only this user can enter, for the server's model and sockets. It goes when the server stops."""
        self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="megatron-rl-"))
        return self._scratch

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Start the server under a watchdog, without waiting for it. A new session keeps Ctrl-C away from both."""
        watchdog = [sys.executable, "-I", "-S", str(Path(__file__).with_name("watchdog.py"))]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._watchdog = subprocess.Popen(
                [*watchdog, str(os.getpid()), str(self.scratch), *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self) -> None:
        """End all of the server's processes, and wait until they are gone, so that their GPU memory is free."""
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                watchdog.wait(_STOP_SECONDS)
            deadline = time.monotonic() + _STOP_SECONDS
            while _has_live_process(watchdog.pid) and time.monotonic() < deadline:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(watchdog.pid, signal.SIGKILL)  # The watchdog itself may have been killed.
                time.sleep(0.05)
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch = None

    def close(self) -> None:
        """Stop the server for good, and give up its port."""
        self.stop()
        self._reservation.close()

    def output(self) -> list[str]:
        """Read the lines that the server has printed since it was last started, or the last MiB of them."""
        try:
            with self.log.open("rb") as log:
                log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text = log.read().decode(errors="replace").replace(self.key, "***")
        except OSError:
            return []
        return [line[:400] for line in text.splitlines() if line.strip()]


def _has_live_process(group: int) -> bool:
    """Tell whether a process group has a process that is no zombie."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False
