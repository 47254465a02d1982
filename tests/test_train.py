"""The command line from end to end, in real processes."""

import json
import os
import signal
import statistics
import textwrap
import time

import oracle
import psutil
import pytest
import torch
from ranks import Command, on_ranks, use_layout
from safetensors.torch import load_file
from sampling_server import SamplingServer
from test_hooks import EXAMPLES
from test_parity import ALL_TERMS

from megatron_rl.config.load import load_config
from megatron_rl.training.job import Job
from megatron_rl.training.run_folder import read_lines
from megatron_rl.training.verify import compare

ONE_RANK = ["tensor_model_parallel_size=1", "pipeline_model_parallel_size=1"]
TWO_STAGES = ["tensor_model_parallel_size=1"]


def train(folder, *arguments, save="run", config="tiny", code=0):
    output = Command(folder, "train", config, f"save={save}", *arguments).wait(code)
    assert "Warning" not in output
    assert ("Traceback" in output) == (code == 1)
    return output if code else history(folder / save)


def history(run, name="metrics.jsonl"):
    return [{key: value for key, value in line.items() if "second" not in key} for line in read_lines(run / name)]


def gain(lines):
    rewards = [line["reward/mean"] for line in lines]
    return statistics.fmean(rewards[-4:]) - statistics.fmean(rewards[:4])


def write(folder, name, code):
    (folder / name).write_text(textwrap.dedent(code))


def wait_until(condition, command):
    while not condition():
        assert command.process.is_alive(), command.log.read_text()
        time.sleep(0.005)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_tiny_learns_and_its_export_answers(tmp_path):
    lines = train(tmp_path, "rl.eval_prompts=generated:successors", "eval_interval=20", "tensorboard_dir=board")
    assert [line["step"] for line in lines] == list(range(1, 31))
    assert gain(lines) > 0.5
    assert all(line["policy_drift_abs_p_q90"] < 1e-5 for line in lines)
    assert [line["step"] for line in history(tmp_path / "run", "eval.jsonl")] == [0, 20, 30]
    assert len(history(tmp_path / "run", "completions/step_0000030.jsonl")) == 32
    assert (tmp_path / "run" / "progress.png").read_bytes().startswith(b"\x89PNG")
    assert b"reward/mean" in next((tmp_path / "board").iterdir()).read_bytes()
    Command(tmp_path, "export", "run", "model").wait()
    model = oracle.load(tmp_path / "model")
    answers = model.generate(torch.arange(4)[:, None], max_new_tokens=2, do_sample=False, pad_token_id=7)
    assert [[token for token in row if token != 7][-1] for row in answers.tolist()] == [1, 2, 3, 4]


@pytest.mark.parametrize("recipe", ["grpo", "dapo", "gspo", "cispo", "dppo", "topr"])
def test_each_recipe_raises_the_reward_on_the_tiny_task(tmp_path, recipe):
    own = {
        key: value
        for key, value in load_config(recipe).values["rl"].items()
        if key not in load_config("base").values["rl"]
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps({"extends": "tiny", "rl": own}))
    assert gain(train(tmp_path, *ONE_RANK, "train_iters=40", config="recipe.yaml")) > 0.3


def test_an_offline_step_is_the_oracles_and_exports(tmp_path, models):
    samples = oracle.make_samples(models["qwen3"])
    (tmp_path / "samples.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    config = {"hf_model": models["qwen3"], "global_batch_size": 7, "train_iters": 1, "optimizer": "sgd", "lr": 1.0}
    config |= {
        "weight_decay": 0,
        "clip_grad": 0,
        "context_parallel_size": 2,
        "rl": {"samples": "samples.jsonl", "losses": ALL_TERMS},
    }
    (tmp_path / "offline.yaml").write_text(json.dumps(config | {"wandb_project": "test"}))
    Command(tmp_path, "train", "offline.yaml", "--nproc", 4, "save=run", environment={"WANDB_MODE": "offline"}).wait()
    Command(tmp_path, "export", "run", "model").wait()
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (models["qwen3"], tmp_path / "model"))
    metrics, gradients = oracle.expected(models["qwen3"], samples, ALL_TERMS)
    oracle.assert_tensors_match(
        {name: before[name] - after[name] for name in before}, gradients, 1e-4
    )  # Weights round.
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    assert history(tmp_path / "run") == [
        pytest.approx(metrics | {"step": 1, "grad_norm": norm, "lr": 1, "skipped": 0}, rel=1e-5)
    ]
    assert list((tmp_path / "run").glob("wandb/offline-run-*/*.wandb"))


def test_a_run_resumes_in_mid_rollout_as_if_never_stopped(tmp_path):
    options = [
        "rl.losses=[ppo, kl, distill]",
        "rl.teacher.kind=ema",
        "rl.prompts_per_rollout=3",
        "global_batch_size=16",
        *ONE_RANK,
    ]
    options += ["rl.self_distillation={template: '{solution} {question}', solution_template: '{solution}'}"]
    whole = train(tmp_path, *options, "train_iters=5", save="whole")
    train(tmp_path, *options, "train_iters=2")
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "loss": 9}\n{"step": 4, "lo')  # As a kill would leave it.
    assert train(tmp_path, *options, "train_iters=5") == whole
    assert whole[1]["mean_ratio"] != whole[0]["mean_ratio"] == 1
    assert whole[4]["loss/kl"] > 0 < whole[4]["distill/taught_fraction"]

    before = snapshot(tmp_path / "run")
    assert "holds another run: its seed was 1234" in train(tmp_path, *options, "train_iters=9", "seed=1", code=2)
    for key, value in (("rl.advantage", "rloo"), ("rl.max_new_tokens", 1), ("adam_beta2", 0.5)):
        assert f"its {key} was" in train(tmp_path, *options, "train_iters=9", f"{key}={value}", code=2)
    assert "command line: rl.temprature: unknown" in train(
        tmp_path, *options, "train_iters=9", "rl.temprature=1", code=2
    )
    assert "already at step 5" in Command(tmp_path, "train", "tiny", *options, "save=run", "train_iters=5").wait()
    assert "not this run's" in train(tmp_path, save="whole/completions", code=2)
    assert "nothing is ever overwritten" in Command(tmp_path, "export", "whole", "run").wait(2)
    assert snapshot(tmp_path / "run") == before


def test_replicas_draw_different_samples_that_repeat_under_the_seed(tmp_path):
    (tmp_path / "same.jsonl").write_text('{"prompt": "1", "answer": 2}\n')

    def drawn(save, *arguments):
        lines = train(
            tmp_path,
            *ONE_RANK,
            "rl.prompts=same.jsonl",
            "rl.save_completions=64",
            "train_iters=1",
            *arguments,
            save=save,
        )
        return [line["completion"] for line in history(tmp_path / save, "completions/step_0000001.jsonl")], lines

    (two, lines_of_two), (one, lines_of_one), (other, _) = (
        drawn("two", "--nproc", 2),
        drawn("one"),
        drawn("other", "seed=1"),
    )
    assert two[:32] != two[32:]
    assert two == one != other
    assert lines_of_two[0] == pytest.approx(lines_of_one[0], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(tmp_path, number):
    command = Command(tmp_path, "train", "tiny", *TWO_STAGES, "save=run", "train_iters=100000")
    wait_until(lambda: history(tmp_path / "run"), command)
    if number == signal.SIGTERM:
        assert "another process is training" in train(tmp_path, *ONE_RANK, "train_iters=100000", code=2)
    (os.kill if number == signal.SIGTERM else os.killpg)(command.process.pid, number)  # Ctrl-C reaches the whole group.
    assert "Run the same command to go on" in command.wait()
    last = history(tmp_path / "run")[-1]["step"]
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == [f"iter_{last:07}"]


def test_a_kill_in_mid_write_leaves_the_previous_checkpoint(tmp_path):
    options, run = [*ONE_RANK, "save_interval=1", "rl.keep_checkpoints=1", "ffn_hidden_size=8192"], tmp_path / "run"
    command = Command(tmp_path, "train", "tiny", *options, "save=run", "train_iters=100000")

    def is_writing():
        """Frozen while we look, so that what we see is what the kill leaves."""
        if not any(run.glob("iter_*")) or not any(run.glob(".iter_*.partial/*.distcp")):
            return False
        os.killpg(command.process.pid, signal.SIGSTOP)
        return any(run.glob(".iter_*.partial/*.distcp")) or os.killpg(command.process.pid, signal.SIGCONT)

    wait_until(is_writing, command)
    os.killpg(command.process.pid, signal.SIGKILL)
    command.wait(-signal.SIGKILL)
    (kept,) = run.glob("iter_*")
    last, before = int(kept.name[5:]) + 1, history(run)
    assert len(before) == last
    assert train(tmp_path, *options, f"train_iters={last}") == before
    assert [path.name for path in run.glob("*iter_*")] == [f"iter_{last:07}"]


USER_CODE = """
    import os, signal
    from dataclasses import dataclass
    import torch.distributed as dist
    from megatron_rl import Advantage, Loss, register_advantage

    @dataclass(frozen=True, kw_only=True)
    class Breaks(Loss):
        how: str = "raise"

        def per_token(self, tokens):
            if dist.get_rank() == 3:
                os.kill(os.getpid(), signal.SIGKILL) if self.how == "die" else [][0]
            return -tokens.logprobs

    @register_advantage("above_median")
    @dataclass(frozen=True, kw_only=True)
    class AboveMedian(Advantage):
        def per_group(self, rewards):
            return (rewards > rewards.median()).double()

    def fussy(completion, prompt):
        if prompt == "2" and completion.startswith("0"):
            raise KeyError("no zeros")
        return len(completion)
"""


@pytest.mark.parametrize(
    ("how", "code", "cause"),
    [("raise", 1, "error: rank 3 failed:"), ("die", 137, "error: rank 3 was ended by SIGKILL")],
)
def test_one_failing_rank_ends_all_with_its_cause(tmp_path, how, code, cause):
    write(tmp_path, "mine.py", USER_CODE)
    command = Command(tmp_path, "train", "tiny", f"rl.losses={{'mine.py:Breaks': {{how: {how}}}}}")
    output = command.wait(code, timeout=90)
    assert output[output.index("error:") :].startswith(cause)
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)]


def test_a_failing_reward_follows_its_policy(tmp_path):
    write(tmp_path, "mine.py", USER_CODE)
    options = [
        "rl.rewards={'mine.py:fussy': {weight: 2}, exact_match: {}}",
        "rl.imports=mine.py",
        "rl.advantage=above_median",
        "train_iters=1",
    ]
    output = train(tmp_path, *options, *TWO_STAGES, code=2)
    assert output.count("generated:successors, row 3: the reward 'fussy' failed on the completion '0") == 1
    zero, skip = (
        train(tmp_path, *options, *ONE_RANK, f"rl.on_reward_error={policy}", save=policy)[0]
        for policy in ("zero", "skip")
    )
    assert zero["n_loss_tokens"] - skip["n_loss_tokens"] == 2 * skip["reward/failures"] > 0
    assert zero["reward/fussy/mean"] > 1 > zero["reward/exact_match/mean"]


ODD_ROLLOUTS = """
    import itertools
    from megatron_rl.rollout.episodes import single_turn

    calls = itertools.count()

    def first_of_four_fails(completion):
        return 1 / bool(next(calls) % 4)

    def only_the_first_wins_and_is_trained(prompts, sample, tokenizer):
        rows = single_turn(prompts, sample, tokenizer)
        masked = [row | {"reward": 0, "loss_mask": [0] * len(row["tokens"])} for row in rows]
        return [row | {"reward": 4} if i % 4 == 0 else masked[i] for i, row in enumerate(rows)]

    def some_advantages(prompts, sample, tokenizer):
        first, *rest = single_turn(prompts, sample, tokenizer)
        return [first | {"advantages": 1.0}, *rest]
"""


def test_who_counts_in_a_groups_baseline(tmp_path):
    write(tmp_path, "odd.py", ODD_ROLLOUTS)
    options = [*ONE_RANK, "train_iters=1", "global_batch_size=8", "rl.group_size=4", "rl.advantage=centered"]
    flaky = ["rl.rewards=odd.py:first_of_four_fails", "rl.on_reward_error=skip", "rl.refill_tries=2"]
    (line,) = train(tmp_path, *options, *flaky, save="flaky")
    assert (line["rollout/informative_fraction"], line["rollout/groups_drawn"], line["grad_norm"]) == (0, 6, 0)
    options += ["rl.rewards=null"]
    (line,) = train(tmp_path, *options, "rl.rollout=odd.py:only_the_first_wins_and_is_trained")
    assert line["loss"] == pytest.approx(-3)
    assert "only some samples" in train(tmp_path, *options, "rl.rollout=odd.py:some_advantages", save="some", code=2)


def test_tool_tokens_carry_no_loss(tmp_path):
    (line,) = train(
        tmp_path, *ONE_RANK, f"rl.rollout={EXAMPLES}/calculator.py:rollout", "rl.max_new_tokens=1", "train_iters=1"
    )
    assert line["n_loss_tokens"] == 2 * 64
    assert line["policy_drift_abs_p_q90"] < 1e-6


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
def test_tiny_learns_through_a_server_that_restarts(tmp_path, kind):
    train(tmp_path, *ONE_RANK, "train_iters=1", "lr=0", save="start")
    Command(tmp_path, "export", "start", "model").wait()
    with SamplingServer(kind, tmp_path / "model") as server:
        server.drop_every = 301
        options = [f"rl.sampler.{kind}={{urls: ['{server.url}'], max_concurrency: 4}}", "train_iters=24", "save=run"]
        command = Command(tmp_path, "train", "tiny", *(TWO_STAGES if kind == "vllm" else ONE_RANK), *options)
        wait_until(lambda: server.counts["requests"] > 64 * 12 + 50, command)
        server.restart()
        command.wait()
    lines = history(tmp_path / "run")
    assert gain(lines) > 0.3
    assert all(line["policy_drift_abs_p_mean"] < 1e-5 for line in lines)  # No sample came from stale weights.


def test_scored_samples_distil_as_the_live_teacher_does(tmp_path, models):
    samples = [{key: s[key] for key in ("tokens", "loss_mask")} for s in oracle.make_samples(models["llama"])]
    samples[1]["teacher_prompt_tokens"] = [3, 4]
    (tmp_path / "plain.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    options = [
        f"hf_model={models['llama']}",
        "global_batch_size=4",
        "train_iters=3",
        "lr=1e-3",
        "rl.losses.distill.top_k=6",
    ]
    live = [*options, "rl.samples=plain.jsonl", f"rl.teacher.hf_model={models['teacher']}"]
    Command(tmp_path, "score", "distill_offline", "scored.jsonl", *live, "pipeline_model_parallel_size=2").wait()
    stored = train(
        tmp_path, *options, "rl.samples=scored.jsonl", "rl.eval_samples=scored.jsonl", config="distill_offline"
    )
    assert stored == [
        pytest.approx(line, rel=1e-4) for line in train(tmp_path, *live, config="distill_offline", save="live")
    ]
    first, last = history(tmp_path / "run", "eval.jsonl")
    assert last["eval/loss"] < first["eval/loss"]
    hotter = [*options, "rl.samples=scored.jsonl", "rl.temperature=2"]
    assert "scored it at temperature 1.0" in train(tmp_path, *hotter, config="distill_offline", save="hot", code=2)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (
            "tiny",
            [
                "rl.losses=[gspo, distill]",
                "rl.teacher.kind=ema",
                "num_layers=4",
                "num_layers_per_virtual_pipeline_stage=1",
            ],
        ),
        ("qwen3_30b_a3b", ["expert_model_parallel_size=2", "pipeline_model_parallel_size=1", "--nproc", 4]),
    ],
)
def test_verify_passes(tmp_path, config, options):
    assert "All agree within 0.0001" in Command(tmp_path, "verify", config, *options).wait()


def _compare_experts(dtype):
    job = Job("qwen3_30b_a3b", [*ONE_RANK, "context_parallel_size=1", "expert_model_parallel_size=2"])
    use_layout(job.config.engine_options)
    return compare(job, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_verify_raises_no_false_alarm_in_half_precision(dtype):
    errors, tolerance = on_ranks(2, _compare_experts, dtype)[0]
    assert 1e-4 < max(errors.values()) <= tolerance


def test_verify_fails_when_a_scale_factor_is_broken(tmp_path):
    broken = """
        from megatron_rl.schedule.scaling import Scaling
        Scaling.hook_factor = property(lambda self: self.num_microbatches * self.dp_size * self.cp_size)
    """
    write(tmp_path, "cp_twice.py", broken)
    output = Command(tmp_path, "verify", "tiny", *ONE_RANK, "context_parallel_size=2", "rl.imports=cp_twice.py").wait(1)
    assert "ok        loss" in output
    assert "1.0e+00  MISMATCH  lm_head.weight" in output
