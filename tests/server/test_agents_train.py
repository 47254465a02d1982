"""Agents on other people's packages train through the endpoint, and the trainer gets the ids that were sampled."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from support import EXAMPLES, tool_model
from support.commands import ONE_RANK, Command, history, train, write
from support.own_servers import OwnServers
from support.real_servers import command_of
from support.sampling_server import SamplingServer

AGENTS = EXAMPLES / "agents"
SDKS = ["openai_agent", "anthropic_agent", "agents_sdk"]
VERIFIERS = Path(sys.prefix) / "verifiers"
FOUR_RANKS = ["tensor_model_parallel_size=2", "pipeline_model_parallel_size=2"]
CONFIG = """
    hf_model: {model}
    micro_batch_size: 4
    global_batch_size: 12
    seq_length: 1536
    train_iters: 1
    lr: 1.0e-3
    rl:
      prompts: rows.jsonl
      shuffle: false
      group_size: 4
      max_new_tokens: 16
      rewards: last_number
      losses: [ppo, "gap.py:Gap"]
"""
GAP = """
    from dataclasses import dataclass
    from megatron_rl import Loss

    @dataclass(frozen=True, kw_only=True)
    class Gap(Loss):
        needs = ("sampling_logprobs",)

        def per_token(self, tokens):
            with open("gaps.jsonl", "a") as file:
                print(max((tokens.logprobs - tokens.sampling_logprobs).abs().tolist(), default=0), file=file)
            return 0 * tokens.logprobs
"""
ON_SDKS = f"""
    import sys
    sys.path.append({str(AGENTS)!r})
    import agents, agents_sdk, anthropic_agent, openai_agent

    class Refuses(agents.tracing.TracingProcessor):
        def on_trace_start(self, trace):
            open("traced", "w").close()

        on_trace_end = on_span_start = on_span_end = on_trace_start
        shutdown = force_flush = lambda *args, **options: None

    agents.set_trace_processors([Refuses()])

    async def episode(chat):
        await sys.modules[chat.prompt.columns["agent"]].episode(chat)
"""
ON_VERIFIERS = f"""
    import sys
    sys.path[:0] = [{str(VERIFIERS)!r}, {str(AGENTS)!r}]
    from verifiers_env import episode
"""
# verifiers has uv download an environment for its harness. This one names ours instead, which has those packages.
STAND_INS = {
    "uv": 'case "$*" in *--help) echo --script;; python*) echo "$HOME/.local/bin/harness-python";; esac',
    "harness-python": f'PYTHONPATH={shlex.quote(str(VERIFIERS))} exec {shlex.quote(sys.executable)} "$@"',
}
FORKS = """
    import asyncio, httpx

    async def episode(chat):
        async def ask(*messages, **options):
            body = {"messages": messages, **options}
            response = await client.post(f"{chat.base_url}/chat/completions", json=body)
            return response.raise_for_status().json()["choices"][0]["message"]

        async with httpx.AsyncClient(headers={"x-api-key": chat.api_key}, verify=False, timeout=200) as client:
            question, again = ({"role": "user", "content": text} for text in (chat.prompt.content, "Again."))
            first, _ = await asyncio.gather(ask(question), ask(again))
            await ask(question, first, again, n=2)
        chat.replies[-2].reward = float("3" in chat.replies[-2].content)
        chat.reward = 0.5

    def whole(messages):
        assert [message["role"] for message in messages] == ["user", "assistant"] * 2
        return len(messages[-1]["content"]) / 100
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, "run.yaml", CONFIG.format(model=tool_model.save(tmp_path / "model")))
    write(tmp_path, "gap.py", GAP)
    rows = [{"prompt": f"What is 1 + 2, {name}?", "answer": "3", "agent": name, "task": 0} for name in SDKS]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path


def largest_gap(folder):
    """Return the largest difference between a token's log-prob in the trainer and in the sampler, since last asked."""
    gaps = [float(line) for line in (folder / "gaps.jsonl").read_text().split()]
    (folder / "gaps.jsonl").unlink()
    print("largest gap", max(gaps))
    return max(gaps)


def completions(run):
    return history(run, "completions/step_0000001.jsonl")


@pytest.mark.slow
def test_the_agents_on_the_three_sdks_train_alike_under_either_layout(folder):
    write(folder, "mine.py", ON_SDKS)
    for name, layout in (("one", ONE_RANK), ("four", FOUR_RANKS)):
        (line,) = train(folder, "rl.episode=mine.py:episode", *layout, config="run.yaml", save=name)
        assert largest_gap(folder) < 1e-5
        assert "rollout/forks" not in line and "rollout/malformed_tool_calls" not in line and line["grad_norm"] > 0
    rows = completions(folder / "one")
    assert [row["completion"] for row in rows] == [row["completion"] for row in completions(folder / "four")]
    for group in range(len(SDKS)):
        texts = [row["completion"] for row in rows if row["group"] == group]
        assert any(f"<tool_response>\n{total}\n</tool_response>" in text for text in texts for total in (3, 4))
    assert not (folder / "traced").exists()


@pytest.mark.slow
@pytest.mark.skipif(not (VERIFIERS / ".installed").exists(), reason="`make test-all` installs verifiers.")
def test_an_environment_of_verifiers_trains(folder):
    write(folder, "mine.py", ON_VERIFIERS)
    programs = folder / "home" / ".local" / "bin"  # where verifiers looks first
    programs.mkdir(parents=True)
    for name, script in STAND_INS.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    environment = {"HOME": str(folder / "home")}
    options = ["rl.episode=mine.py:episode", "rl.rewards=null", "global_batch_size=4", "seed=2", *FOUR_RANKS]
    Command(folder, "train", "run.yaml", "save=run", *options, environment=environment).wait()
    (line,) = history(folder / "run")
    assert largest_gap(folder) < 1e-5 and "rollout/forks" not in line
    for row in completions(folder / "run"):
        _, _, last_turn = row["completion"].partition("Now add 1 to that.")
        assert last_turn and row["reward"] == ("3" in last_turn)
    assert 0 < line["reward/mean"] < 1 and line["grad_norm"] > 0


@pytest.mark.slow
def test_forked_episodes_go_with_rewards_replay_evaluation_and_a_resume_in_mid_rollout(folder):
    write(folder, "mine.py", FORKS)
    tool_model.save(folder / "model", experts=True)
    options = ["rl.episode=mine.py:episode", "rl.rewards=mine.py:whole", "rl.router_replay=true", *ONE_RANK]
    options += ["rl.epochs_per_rollout=2", "rl.eval_prompts=rows.jsonl", "global_batch_size=8"]
    options += ["rl.top_k=3", "rl.losses=[score_centered, 'gap.py:Gap']"]
    (first,) = train(folder, *options, config="run.yaml")
    assert largest_gap(folder) < 1e-5 and first["kept_ids_mean"] >= 3
    assert first["score_centered/top_k_mass"] == pytest.approx(1, abs=1e-5)
    assert (first["rollout/forks"], first["router/changed_fraction"]) == (2 * 8, 0)
    rows = completions(folder / "run")
    assert len(rows) == 8 and first["n_loss_tokens"] == sum(row["length"] for row in rows)
    assert all("Again." in row["completion"] and row["advantage"] is not None for row in rows)
    assert history(folder / "run", "eval.jsonl")[0]["eval/reward/whole/mean"] > 0
    _, second = train(folder, *options, "train_iters=2", config="run.yaml")
    assert (second["n_loss_tokens"], second["reward/mean"]) == (first["n_loss_tokens"], first["reward/mean"])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["embedded", "server", "own server"])
def test_the_endpoint_works_with_the_other_samplers_ahead_of_training(folder, sampler):
    write(folder, "mine.py", FORKS)
    with SamplingServer("vllm", folder / "model") as server, OwnServers("vllm") as own:
        choices = {"embedded": "rl.sampler=embedded", "server": f"rl.sampler.vllm.urls=['{server.url}']"}
        choice = choices.get(sampler, own.setting())
        options = ["rl.episode=mine.py:episode", "global_batch_size=4", "rl.max_staleness=1", "train_iters=2", "lr=0"]
        lines = train(folder, *options, choice, *ONE_RANK, config="run.yaml")
    assert largest_gap(folder) < 1e-5
    assert [line["rollout/forks"] for line in lines] == [2 * 4] * 2


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_agents_train_on_a_real_server_that_sleeps_while_they_run_ahead(folder):
    write(folder, "mine.py", ON_SDKS)
    tool_model.save(folder / "model", hidden_size=128)  # vLLM has no kernel for smaller heads.
    sampler = "rl.sampler=" + json.dumps({"vllm": {"command": command_of("vllm")}})
    options = ["rl.episode=mine.py:episode", "rl.max_staleness=1", "train_iters=2", "lr=0", "rl.group_size=2"]
    options += ["save=run", "global_batch_size=6", sampler, *ONE_RANK]
    Command(folder, "train", "run.yaml", *options).wait(timeout=900)
    lines = history(folder / "run")
    assert largest_gap(folder) < 1e-5 and len(lines) == 2 and not any("rollout/forks" in line for line in lines)
    assert any("<tool_response>" in row["completion"] for row in completions(folder / "run"))


def test_self_distillation_is_refused_since_it_would_replace_the_clients_prompt(folder):
    write(folder, "mine.py", FORKS)
    options = ["rl.episode=mine.py:episode", f"hf_model={folder / 'model'}"]
    assert "a client of chat.base_url sends its own" in train(folder, *options, config="self_distill", code=2)


@pytest.mark.parametrize("name", [*SDKS, "verifiers_env"])
def test_the_examples_are_short(name):
    assert len((AGENTS / f"{name}.py").read_text().splitlines()) < 30
