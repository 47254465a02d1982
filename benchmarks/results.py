"""What the benchmarks share: the machine's description, the measure of agreement, and the result files."""

import argparse
import contextlib
import json
import platform
from importlib import metadata
from pathlib import Path

import torch

PACKAGES = ("torch", "megatron-core", "transformers", "triton", "verl", "trl", "liger-kernel", "cut-cross-entropy")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def new_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="the folder for the results")
    return parser


def hardware():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"


def versions():
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def relative_error(found, wanted):
    """The norm of the difference over the norm of what is wanted. A NaN counts as infinitely far."""
    error = (found.float() - wanted.float()).norm() / wanted.float().norm()
    return error.nan_to_num(nan=torch.inf).item()


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def write(out, name, results, *paragraphs):
    """NAME.json and NAME.md; the latter is printed too."""
    machine = {"hardware": hardware(), "versions": versions()}
    packages = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    markdown = "\n\n".join([*filter(None, paragraphs), f"Measured on {machine['hardware']}, with {packages}."]) + "\n"
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.json").write_text(json.dumps(machine | results, indent=1) + "\n")
    (out / f"{name}.md").write_text(markdown)
    print(f"\n{markdown}\nWritten to {out / name}.*")
