"""Machines that differ from the one that runs the tests."""

import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from support import ROOT

from megatron_rl.base import compat
from megatron_rl.base.errors import SetupWarning
from megatron_rl.head import chunk, torch_kernels


def test_installing_leaves_the_torch_stack_of_nvidias_containers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = {found.name: found.specifier for found in map(Requirement, project["dependencies"])}
    for version in ("2.8.0a0+5228986c39.nv25.06", "2.10.0a0+b558c986e8.nv25.11"):
        assert required["torch"].contains(version, prereleases=True)
    assert "triton" not in required  # There it is named pytorch-triton, which this would overwrite.


@pytest.mark.slow
def test_it_trains_without_triton():
    program = """
import sys
sys.modules["triton"] = None
from megatron_rl import Engine
engine = Engine(num_layers=1, hidden_size=16, num_attention_heads=2, vocab_size=8, lr=0.1)
engine.forward_backward([{"tokens": [1, 2, 3]}], "cross_entropy")
assert engine.optim_step()["grad_norm"] > 0
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_half_precision_products_add_to_a_float32_total():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    left, right = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    total = torch.ones(64, 64, device=device)
    compat.add_product(total, left, right, alpha=0.5)
    torch.testing.assert_close(total.double(), 1 + 0.5 * left.double() @ right.double(), atol=1e-5, rtol=0)


def test_where_triton_cannot_launch_the_torch_kernels_serve_with_a_warning():
    """It can't on a CPU, just as it can't without a C compiler."""
    with pytest.warns(SetupWarning, match="Install Triton and a C compiler"):
        assert chunk.fused_kernels.__wrapped__(torch.device("cpu")) is torch_kernels


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_triton_kernels_serve():
    assert chunk.fused_kernels(torch.device("cuda")) is not torch_kernels
