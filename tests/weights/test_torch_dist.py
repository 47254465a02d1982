"""Checkpoints whose files hold code, and disks that fill while one is written."""

import os
import pickle

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from support.commands import Command
from support.ranks import on_ranks
from support.released import copy_of

from megatron_rl.distributed import ranks
from megatron_rl.weights import checkpoint, torch_dist


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "command",
    [
        ["train", "run.yaml", "save=run", "train_iters=9"],
        ["train", "run.yaml", "save=new", "load=run"],
        ["eval", "run.yaml", "rl.eval_prompts=prompts.jsonl", "--checkpoint", "run"],
        ["export", "run", "out"],
    ],
    ids=["resume", "load", "eval", "export"],
)
def test_metadata_that_holds_code_is_refused(tmp_path, command):
    folder = copy_of("format-1", tmp_path)
    (folder / "run" / "iter_0000002" / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "unpickled")))
    assert ".metadata is damaged or unsafe (it names 'posix.mkdir'" in Command(folder, *command).wait(2)
    assert not (tmp_path / "unpickled").exists()


def entries_of(values):
    return {"weight": ShardedTensor.from_rank_offsets("weight", values, (0, dist.get_rank(), dist.get_world_size()))}


def load_beside_code(folder):
    """Megatron writes the checkpoint, with code in its common state and in an object."""
    code, own = MakesAFolder(folder / "unpickled"), torch.full((3,), dist.get_rank() + 1.0)
    state = {"layer._extra_state": ShardedObject("layer._extra_state", code, (2,), (dist.get_rank(),)), "args": code}
    dist_checkpointing.save(entries_of(own) | state, str(folder / "checkpoint"), validate_access_integrity=False)
    loaded = torch.zeros(3)
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # as many of Megatron's users have it
    try:
        checkpoint.load(folder / "checkpoint", entries_of(loaded), "load")
    finally:
        del os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"]
    return loaded.tolist()


def test_weights_load_without_the_pickles_beside_them(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    assert on_ranks(2, load_beside_code, tmp_path) == [[1.0] * 3, [2.0] * 3]
    assert not (tmp_path / "unpickled").exists()


def refusal_of_a_save(folder, size):
    with pytest.raises(ranks.SharedError) as raised:
        torch_dist.save(folder, entries_of(torch.ones(size)))
    return str(raised.value)


@pytest.mark.parametrize("size", [1, 2**16])
@pytest.mark.parametrize("name", ["__0_0.distcp", "__1_0.distcp", ".metadata.tmp", "common.pt", "metadata.json"])
def test_a_full_disk_is_named_on_every_rank(tmp_path, name, size):
    (tmp_path / name).symlink_to("/dev/full")
    for message in on_ranks(2, refusal_of_a_save, tmp_path, size):
        assert "No space left on device" in message
