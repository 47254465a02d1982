"""`megatron-rl serve` in real processes, on the loopback."""

import contextlib
import os
import signal

from support.service import KEY, start_server


@contextlib.contextmanager
def started(folder, *arguments):
    """Yield the command, with its `url`. It must then end on a signal, with no traceback in its log."""
    command, command.url = start_server(folder, *arguments)
    try:
        yield command
        command.process.terminate()
        output = command.wait(timeout=60)
        assert "Traceback" not in output and KEY not in output, output
    finally:
        if command.process.is_alive():
            os.killpg(command.process.pid, signal.SIGKILL)
