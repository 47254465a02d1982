"""The plans of the shipped configs."""

import json
import shutil
from dataclasses import replace

import pytest
from support.commands import Command
from support.published import CONFIGS
from support.ranks import new_engine, on_ranks

from megatron_rl import InputError
from megatron_rl.commands import check
from megatron_rl.config.files import shipped_names
from megatron_rl.training.memory.estimate import GIB, estimate, with_reserve
from megatron_rl.training.memory.report import verdict
from megatron_rl.training.memory.workload import workload_of
from megatron_rl.training.prepare import prepare_run

SIZES = {"tiny": (4, 0.0), "llama3_1_8b": (16, 8030), "qwen3_8b": (16, 8191), "qwen3_30b_a3b": (32, 30532)}


@pytest.mark.parametrize("name", [name for name in shipped_names() if name != "qwen3_8b_gsm8k"])
def test_check_passes_every_shipped_config(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    prepared, (world, millions) = prepare_run(name), SIZES.get(name, (1, 134.5))
    assert check.check(prepared, world, gpu_memory=80) == 0
    assert f"ranks  {world} = " in capsys.readouterr().out
    assert prepared.plan.spec.parameters() / 1e6 == pytest.approx(millions, abs=1)
    assert not any(tmp_path.iterdir())


def test_qwen3_8b_fits_one_node_beside_its_own_servers(tmp_path, monkeypatch, capsys):
    """The folder has the name and the config.json of the hub's model."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Qwen/Qwen3-8B").mkdir(parents=True)
    (tmp_path / "Qwen/Qwen3-8B/config.json").write_text(json.dumps(CONFIGS["Qwen/Qwen3-8B"]))
    prepared = prepare_run("qwen3_8b_gsm8k", reads_weights=False)
    assert check.check(prepared, 8, gpu_memory=80) == 0
    output = capsys.readouterr().out
    assert "8 server(s) at TP 1" in output and "server's weights 15.3" in output and "sleeping server" in output
    assert "has no package vllm" in output
    assert check.check(prepared, 8, gpu_memory=24) == 2


def test_a_plan_for_1024_gpus():
    prepared = prepare_run("qwen3_30b_a3b", ["global_batch_size=2048", "num_layers_per_virtual_pipeline_stage=8"])
    plan = check.plan_lines(prepared, 1024)
    assert plan["ranks"] == "1024 = TP 2 x PP 2 x CP 1 x DP 256, with EP 8"
    assert "8 micro-batches" in plan["steps"]
    assert plan["pipeline bubble"].startswith("4%")
    with pytest.raises(InputError, match="a multiple of 16 ranks"):
        check.plan_lines(prepared, 1000)


def held_bytes(model, options):
    engine = new_engine(model, lr=1e-3, make_vocab_size_divisible_by=1, **options)
    engine.forward_backward([{"tokens": [1, 2, 3]}], "cross_entropy")
    engine.optim_step()
    parameters = engine._policy.parameters()
    (part,) = engine._optimizer.parts
    state = [values for held in part.optimizer.state.values() for values in held.values() if values.ndim]
    state += [master for master in part.get_parameters() if options.get("bf16")]
    held = {"weights": parameters, "gradients": [p.main_grad for p in parameters], "optimizer": state}
    return {name: sum(tensor.nbytes for tensor in tensors) for name, tensors in held.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [("moe", {}), ("llama", {"bf16": True, "use_distributed_optimizer": True})],
    ids=["moe", "sharded-bf16"],
)
def test_the_memory_estimate_is_what_an_engine_holds(models, name, options):
    overrides = [f"hf_model={models[name]}", "seq_length=64", *(f"{key}={value}" for key, value in options.items())]
    work = workload_of(
        prepare_run("base", [*overrides, "make_vocab_size_divisible_by=1"]), 2, on_gpu=False, has_data=False
    )
    estimated = estimate(work, work.worst).held
    held = on_ranks(2, held_bytes, models[name], options)[0]
    assert {part: estimated[part] for part in held} == pytest.approx(held, rel=0.02)


@pytest.mark.parametrize(
    ("name", "world", "gib", "overrides"),
    [
        ("qwen3_8b", 16, 24, []),
        ("qwen3_8b", 8, 40, ["rl.sampler=sharded", "rl.rollout_correction=null"]),
        ("qwen3_30b_a3b", 32, 32, []),
    ],
)
def test_a_run_that_does_not_fit_gets_overrides_with_which_it_does(name, world, gib, overrides, capsys):
    assert check.check(prepare_run(name, overrides), world, gib) == 2
    lines = capsys.readouterr().out.partition("the gradient stays the same.\n")[2].splitlines()
    assert 1 <= len(lines) <= 3
    for line in lines:
        assert check.check(prepare_run(name, [*overrides, *line.split()]), world, gib) == 0


def test_where_nothing_fits_it_says_so(capsys):
    assert check.check(prepare_run("qwen3_8b"), 4, 8) == 2
    assert "No layout of these ranks fits" in capsys.readouterr().out


def test_the_peak_is_the_fullest_phase_on_the_datas_own_lengths(tmp_path):
    """8B at TP 2 on 8 GPUs, with prompts of 512 tokens and responses of 4,096."""
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": "7 " * 512, "answer": "1"}) + "\n" for _ in range(4)))
    overrides = ["pipeline_model_parallel_size=1", "tokenizer_type=NullTokenizer", "tokenizer_model=null"]
    overrides += ["seq_length=32768", "rl.max_new_tokens=4096", "rl.sampler=sharded", "rl.rewards=last_number"]
    work = workload_of(prepare_run("qwen3_8b", [*overrides, f"rl.prompts={path}"]), 8, on_gpu=True)
    found = estimate(work, work.worst)
    assert work.worst.longest == 512 + 4096
    assert found.peak - sum(found.held.values()) == max(sum(parts.values()) for parts in found.phases.values())
    # A rollout's tokens would not fit, so the cache takes nearly all that is free.
    assert 68 * GIB < with_reserve(found.peak) < 80 * GIB
    assert "room for 1" in verdict(work, 80 * GIB)[1]
    # With room for all, it follows the tokens: layers x channels x bytes x positions.
    tokens = 36 * 1024 * 2 * work.config.prompts_per_rollout // 4 * (512 + work.config.rl.group_size * 4096)
    cache = estimate(replace(work, gpu_bytes=1000 * GIB), work.worst).phases["sampling"]["sampler's cache"]
    assert tokens < cache < 1.3 * tokens


def test_a_refusal_is_no_note(models, tmp_path):
    folder = shutil.copytree(models["llama"], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    )
    assert "quantiz" in Command(tmp_path, "check", "base", f"hf_model={folder}", "seq_length=64").wait(2)
