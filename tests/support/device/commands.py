"""The command line within a rank of the simulated device, as if a launcher had started it."""

import contextlib
import io
import os
from unittest import mock

import torch.distributed as dist

from megatron_rl.cli import main
from megatron_rl.distributed import launch


def run_command(folder, *arguments):
    """Return the exit code and all that was printed."""
    os.chdir(folder)
    output = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        mock.patch.object(dist, "destroy_process_group"),  # The next command needs the same ranks.
        mock.patch.object(launch, "_exit_at_once"),
    ):
        code = main([str(argument) for argument in arguments])
    return code, output.getvalue()
