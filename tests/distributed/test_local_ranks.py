"""The ranks that the command starts: how they end, what they print, and where they listen."""

import ipaddress
import json
import subprocess
import sys

import psutil
import pytest
from support.commands import ONE_RANK, TWO_STAGES, Command, write

MINE = """
    import json, logging, os, signal, subprocess, time, warnings
    import psutil
    import torch.distributed as dist
    from megatron_rl.rollout.runner import single_turn

    def is_last():
        return dist.get_rank() == dist.get_world_size() - 1

    def exits_at_once(*arguments):
        return os._exit(0) if is_last() else single_turn(*arguments)

    def dies_with_children(*arguments):
        if is_last():
            subprocess.Popen(["sleep", "100"], start_new_session=True)
            os.kill(os.getpid(), signal.SIGKILL) if os.fork() else time.sleep(100)
        return single_turn(*arguments)

    def speaks_and_lists_sockets(*arguments):
        logging.warning("the judge gave up")
        logging.getLogger("judge").warning("it is slow")
        warnings.warn("it is \\x1b[2Jodd")
        logging.getLogger("megatron.core").warning("a library's line")
        processes = [psutil.Process(), psutil.Process().parent()]
        found = [one.laddr.ip for process in processes for one in process.net_connections() if one.status == "LISTEN"]
        with open(f"listening-{dist.get_rank()}.json", "w") as file:
            json.dump([found, os.environ["NCCL_SOCKET_IFNAME"]], file)
        return single_turn(*arguments)
"""


def run(folder, function, layout, code):
    write(folder, "mine.py", MINE)
    options = [*layout, "train_iters=1", "global_batch_size=16", f"rl.rollout=mine.py:{function}"]
    output = Command(folder, "train", "tiny", *options).wait(code)
    assert not [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(folder)]
    return output


@pytest.mark.parametrize(("layout", "rank"), [(ONE_RANK, 0), (TWO_STAGES, 1)])
def test_a_rank_that_exits_with_0_before_its_work_is_done_has_failed(tmp_path, layout, rank):
    assert f"error: rank {rank} exited with code 0 before" in run(tmp_path, "exits_at_once", layout, 1)


def test_a_killed_rank_leaves_no_process_however_new(tmp_path):
    assert "rank 1 was ended by SIGKILL" in run(tmp_path, "dies_with_children", TWO_STAGES, 137)


def test_the_users_own_messages_are_shown_and_no_librarys(tmp_path):
    """It takes a new interpreter, since most of the libraries' warnings come while they are imported."""
    write(tmp_path, "mine.py", MINE)
    options = [*ONE_RANK, "train_iters=1", "global_batch_size=16", "rl.rollout=mine.py:speaks_and_lists_sockets"]
    command = [sys.executable, "-m", "megatron_rl", "train", "tiny", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=240)
    gave_up, slow, odd, _source_line = result.stderr.splitlines()
    assert gave_up.endswith("the judge gave up") and slow.endswith("it is slow") and odd.endswith("it is \\x1b[2Jodd")
    assert_on_loopback(tmp_path)


def test_nothing_listens_beyond_loopback(tmp_path):
    run(tmp_path, "speaks_and_lists_sockets", TWO_STAGES, 0)
    assert_on_loopback(tmp_path)


def assert_on_loopback(folder):
    files = list(folder.glob("listening-*.json"))
    assert files
    for file in files:
        addresses, nccl_interface = json.loads(file.read_text())
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
        assert nccl_interface == "lo"
