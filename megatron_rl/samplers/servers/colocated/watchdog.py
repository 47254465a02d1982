"""Runs a server, and ends all of its processes once it exits, its rank is gone, or SIGTERM comes.

Usage: watchdog.py RANK_PID SCRATCH_FOLDER COMMAND..., as the leader of a new process group. It needs no package.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 10  # in which a server can remove its files from /dev/shm


def main(rank_pid: int, scratch: str, command: list[str]) -> None:
    """Run `command` until it is to end, then remove `scratch`, and kill the whole process group."""
    asked_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())
    try:
        server = subprocess.Popen(command)
        # A pipe would not tell of the rank's death, since the rank's forked children hold its end open.
        while os.getppid() == rank_pid and not asked_to_stop.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                print(f"The server exited with code {server.wait(_POLL_SECONDS)}.", flush=True)
                break
        shutil.rmtree(scratch, ignore_errors=True)  # now too, since the run's launcher may kill this process
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_GRACE_SECONDS)
    except OSError as error:
        print(f"The server could not be run: {error}", flush=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
