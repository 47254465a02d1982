"""The parts of a task run in forks, which never outlive it."""

import subprocess
import sys

# Each test has a fresh interpreter, because forking one that has run other tests' threads can hang.
IMPORTS = """
import multiprocessing, os, signal, time
from megatron_rl.base.errors import InputError
from megatron_rl.data.workers import parallel_map
"""


def run(script):
    """Return what a script prints. This waits for every fork too, since each holds the pipe open."""
    return subprocess.run(
        [sys.executable, "-c", IMPORTS + script], stdout=subprocess.PIPE, text=True, timeout=60
    ).stdout


def test_results_keep_their_order_and_the_earliest_error_cancels_the_rest():
    script = """
def work(part, is_cancelled):
    if part in (1, 2):
        time.sleep(0.2 if part == 1 else 0)
        raise InputError(f"part {part}")
    while part == 3 and not is_cancelled():
        time.sleep(0.01)

print(parallel_map(lambda part, _: part * part, 4))
try:
    parallel_map(work, 4)
except InputError as error:
    print(error, multiprocessing.active_children())
"""
    assert run(script) == "[0, 1, 4, 9]\npart 1 []\n"


def test_workers_end_when_their_parent_is_killed():
    script = """
def work(part, is_cancelled):
    if part == 0:
        print(len(multiprocessing.active_children()), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

parallel_map(work, 3)
"""
    assert run(script) == "2\n"
