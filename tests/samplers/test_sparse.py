"""The files of `sparse_disk`. test_real_servers.py gives them to vLLM itself."""

import json

import pytest
import torch
from safetensors import safe_open

from megatron_rl import InputError
from megatron_rl.config.load import load_config
from megatron_rl.samplers.servers.sparse import PatchFiles


def replayed(folder):
    """What a server that started from zeros would hold, and the entries in each file."""
    weight, counts = torch.zeros(8), []
    for path in sorted(folder.iterdir()):
        with safe_open(path, "pt") as file:
            listed = json.loads(file.metadata()["patches"])
            for entry in listed:
                weight[file.get_tensor(f"{entry['group']}.indices")] = file.get_tensor(f"{entry['group']}.values")
        counts.append(sum(entry["count"] for entry in listed))
    return weight.view(2, 4), counts


def test_files_hold_the_changes_until_a_whole_copy_outdates_them(tmp_path):
    files, weight = PatchFiles(tmp_path), torch.ones(2, 4)
    steps = [(0, [8]), (0, [8, 0]), (3, [8, 0, 6]), (1, [8, 0, 6, 2]), (1, [0, 0, 0, 0, 8]), (1, [0, 0, 0, 0, 8, 2])]
    for columns, counts in steps:
        weight[:, :columns] += 1
        files.begin()
        files.add({"weight": weight})
        assert replayed(tmp_path)[0].equal(weight) and replayed(tmp_path)[1] == counts
    resumed = PatchFiles(tmp_path)
    resumed.begin()
    resumed.add({"weight": weight})
    assert replayed(tmp_path)[1] == [0] * 6 + [8]


def test_sglang_is_refused():
    with pytest.raises(InputError, match="only vLLM reads sparse_disk"):
        load_config("tiny", ["rl.sampler={sglang: {urls: ['http://127.0.0.1:1'], weights: sparse_disk}}"])
