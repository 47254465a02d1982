"""What the original implementations return on fixed inputs."""

import json

import torch

from support import ROOT


def read(name):
    data = json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in data["inputs"].items()}, data["cases"]
