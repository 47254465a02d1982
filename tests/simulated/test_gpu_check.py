"""A small form of `make gpu-check`, so that it can't rot while no GPU runs it."""

import json
import subprocess

import pytest
from support.device import on_device

from benchmarks.gpu_check import runner


def on_the_simulated_device(part, path):
    on_device(1, runner.write_rows, part, path, small=True)


def test_every_part_answers(tmp_path, capsys):
    is_well = runner.run_parts(runner.PARTS, tmp_path, on_the_simulated_device)
    rows = json.loads((tmp_path / "gpu_check.json").read_text())["rows"]
    assert is_well, [row for row in rows if row["ok"] is False]
    for part in runner.PARTS:
        assert any(row["part"] == part and row["ok"] for row in rows)
    figures = " ".join(row["what"] for row in rows if isinstance(row["value"], float))
    for wanted in ("tokens a second", "MFU", "peak memory", "tokens sampled", "Megatron's own", "fused cross-entropy"):
        assert wanted in figures
    assert capsys.readouterr().out.count("| --- | --- | --- | --- |") == 1


def test_a_part_that_fails_keeps_its_rows_and_stops_no_other(tmp_path):
    def run(part, path):
        path.write_text(json.dumps(runner.row("first", 1.0, ok=True)) + "\n")
        if part == "parity":
            raise subprocess.TimeoutExpired(part, 170)

    assert not runner.run_parts(["parity", "head"], tmp_path, run)
    rows = json.loads((tmp_path / "gpu_check.json").read_text())["rows"]
    assert [(row["part"], row["ok"]) for row in rows] == [("parity", True), ("parity", False), ("head", True)]


@pytest.mark.slow
def test_a_process_that_fails_is_reported_with_its_last_line(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(RuntimeError, match="exit code 1: gpu-check needs a GPU"):
        runner.run_in_process("head", tmp_path / "rows.jsonl")
