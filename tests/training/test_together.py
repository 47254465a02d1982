"""LoRA, a critic, several teachers, router replay and DPO: in pairs through `verify`, and all in one run."""

import itertools
import json

import pytest
import torch
from support.commands import ONE_RANK, Command, train
from support.ranks import on_ranks, use_layout

from megatron_rl.commands.verify.compare import compare
from megatron_rl.training.prepare import prepare_run

FEATURES = ("lora", "critic", "head", "teachers", "replay", "dpo")


def config_with(folder, models, features, **top):
    rl = {"prompts": "prompts.jsonl", "rewards": "last_number", "group_size": 2, "max_new_tokens": 3, "losses": ["ppo"]}
    if "lora" in features:
        rl["lora"] = {"rank": 4}
    if "critic" in features or "head" in features:
        rl |= {"critic": {"kind": "head" if "head" in features else "model"}, "advantage": "gae"}
        rl["losses"].append("value")
    if "teachers" in features:
        rl["teachers"] = {name: {"hf_model": str(models[name])} for name in ("llama", "qwen3")}
        rl["losses"].append("distill")
    if "dpo" in features:
        rl["losses"].append("dpo")
    rl["router_replay"] = "replay" in features
    config = {"hf_model": str(models["moe"]), "save": "run", "lr": 1e-3, "train_iters": 2, "seq_length": 32}
    config |= {"global_batch_size": 8, "micro_batch_size": 4, "rl": rl}
    (folder / "run.yaml").write_text(json.dumps(config | top))
    return str(folder / "run.yaml")


def worst_error(config, *overrides):
    prepared = prepare_run(config, overrides)
    use_layout(prepared.config.engine_options)
    errors, _ = compare(prepared.config, prepared.plan, torch.float32)
    return max(errors.values()), set(errors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair", [p for p in itertools.combinations(FEATURES, 2) if p != ("critic", "head")], ids="-".join
)
def test_each_pair_matches_plain_autograd(tmp_path, models, pair):
    config = config_with(tmp_path, models, pair, tensor_model_parallel_size=2, sequence_parallel=True)
    error, names = on_ranks(2, worst_error, config)[0]
    assert error < 1e-5
    assert ("critic.value_head" in names) == ("critic" in pair or "head" in pair)
    assert any("lora_B" in name for name in names) == ("lora" in pair)


@pytest.mark.parametrize("kind", ["critic", "head"])
def test_all_at_once_match_plain_autograd(tmp_path, models, kind):
    layout = {"pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2, "moe_aux_loss_coeff": 0.1}
    config = config_with(tmp_path, models, {kind, "lora", "teachers", "replay", "dpo"}, **layout)
    assert on_ranks(4, worst_error, config)[0][0] < 1e-5


@pytest.mark.slow
def test_a_model_without_a_hugging_face_type_verifies_its_critic_and_its_routes():
    options = ["num_experts=4", "moe_router_topk=2", "normalization=LayerNorm", "pipeline_model_parallel_size=1"]
    options += ["rl.router_replay=true", "rl.critic.kind=model", "rl.losses=[ppo, value]", "rl.advantage=gae"]
    error, names = on_ranks(2, worst_error, "tiny", *options)[0]
    assert error < 1e-5
    assert "critic.embedding.word_embeddings.weight" in names


@pytest.mark.slow
def test_verify_notices_routes_that_are_not_replayed(tmp_path, models):
    broken = "from megatron_rl.models.replay import _Replay\n_Replay._targets = lambda self, routes, own: own\n"
    (tmp_path / "own_routes.py").write_text(broken)
    config = config_with(tmp_path, models, {"replay"})
    assert "MISMATCH" in Command(tmp_path, "verify", config, "rl.imports=own_routes.py").wait(1)


@pytest.mark.slow
def test_all_at_once_train_online_and_resume_under_another_layout(tmp_path, models):
    rows = [{"prompt": f"{n} {n + 1}", "answer": n, "teacher": ("llama", "qwen3")[n % 2]} for n in range(1, 9)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "parity.py").write_text("def reward(completion_ids):\n    return sum(completion_ids) % 3\n")
    tokenizer = {"tokenizer_type": "NullTokenizer", "vocab_size": 37}
    config = config_with(tmp_path, models, set(FEATURES) - {"head"}, **tokenizer)
    options = ["rl.rewards=parity.py:reward", "rl.epochs_per_rollout=2", "rl.eval_prompts=prompts.jsonl"]
    plan = Command(tmp_path, "check", config, *options).wait()
    for line in ("adapters  ", "llama: llama", "a value head on a model of its own", "router replay  ", " critic 0."):
        assert line in plan
    whole = train(tmp_path, *options, *ONE_RANK, "train_iters=4", config=config, save="whole")
    assert whole[0].keys() >= {"loss/value", "loss/distill", "dpo/margin", "router/changed_fraction"}
    train(tmp_path, *options, "pipeline_model_parallel_size=2", "train_iters=1", config=config)
    resumed = train(tmp_path, *options, "expert_model_parallel_size=2", "train_iters=4", config=config)
    for line, wanted in zip(resumed, whole, strict=True):
        assert line == pytest.approx(wanted, rel=1e-3, abs=1e-5)
