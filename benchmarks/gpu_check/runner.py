"""Runs each part in a process of its own, so that a crash or a hang costs only that part's remaining rows."""

import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.results import table, write

# Each is a module with `rows(folder, small)`. Their seconds add up to 10 minutes.
PARTS = {"parity": 170, "grpo": 210, "engine": 110, "head": 110}


def row(what, value, ok=None):
    """`ok` is None for a figure that has no bound."""
    return {"what": what, "value": value, "ok": ok}


def write_rows(part, path, *, small=False):
    with tempfile.TemporaryDirectory() as folder, open(path, "a") as file:
        for found in importlib.import_module(f"benchmarks.gpu_check.{part}").rows(Path(folder), small):
            print(json.dumps(found), file=file, flush=True)


def run_in_process(part, path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--only", part, "--rows", str(path)]
    with open(path.with_suffix(".log"), "w") as log:
        done = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, timeout=PARTS[part])
    if done.returncode:
        last_line = path.with_suffix(".log").read_text().strip().rpartition("\n")[2]
        raise RuntimeError(f"exit code {done.returncode}: {last_line[:200]} (see {path.with_suffix('.log')})")


def run_parts(parts, out, run):
    """Print one table, write it as JSON too, and return whether all is well. `run(part, path)` appends the rows."""
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    for part in parts:
        print(f"Running {part}, for up to {PARTS[part]} s.", flush=True)
        path = out.resolve() / f"gpu_check_{part}.jsonl"
        path.write_text("")
        failure = []
        try:
            run(part, path)
        except Exception as error:
            failure = [row("the rest of this part", str(error).strip().rpartition("\n")[2], ok=False)]
        rows += [{"part": part, **found} for found in [*map(json.loads, path.read_text().splitlines()), *failure]]
        path.unlink()
    verdicts = {True: "ok", False: "FAILED", None: ""}
    cells = [[found["part"], found["what"], _as_text(found["value"]), verdicts[found["ok"]]] for found in rows]
    write(out, "gpu_check", {"rows": rows}, table(["part", "what", "found", ""], cells))
    return all(found["ok"] is not False for found in rows)


def _as_text(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return value
