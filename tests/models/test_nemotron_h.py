"""Nemotron-H, from the config.json and the tensor names of its published models."""

import functools
import json
import math

import pytest
import torch
import yaml
from support import ROOT, oracle, published
from support.commands import Command, train
from support.parity import EP2, RECOMPUTED
from support.ranks import layout

from megatron_rl import InputError
from megatron_rl.base import compat
from megatron_rl.models.spec import read_model_spec

slow = pytest.mark.slow
needs_hybrid_model = pytest.mark.skipif(compat.megatron_minor() < 21, reason="needs megatron-core 0.21")

CONFIGS = yaml.safe_load((ROOT / "tests/reference/nemotron_configs.yaml").read_text())
DENSE, NANO, SUPER, ULTRA, LIGHTNING = CONFIGS
PATTERN = "hybrid_override_pattern"


def spec_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return read_model_spec(str(folder))


@pytest.mark.parametrize(("name", "billions"), [(DENSE, 56), (NANO, 32), (SUPER, 121), (ULTRA, 549), (LIGHTNING, 32)])
def test_published_configs_are_read_whole(tmp_path, name, billions):
    spec = spec_of(CONFIGS[name], tmp_path)
    assert round(spec.parameters() / 1e9) == billions and spec.hf_config.time_step_limit[1] == math.inf


@pytest.mark.parametrize(
    "changes",
    [
        {"time_step_limit": [0.001, 100.0]}, {"layer_norm_epsilon": 1e-6}, {"conv_kernel": 3}, {"mamba_d_conv": 3},
        {"use_conv_bias": False}, {"mlp_hidden_act": "silu"}, {"sliding_window": 8}, {"residual_in_fp32": True},
        {"mlp_bias": True}, {"n_shared_experts": 2}, {"tie_word_embeddings": True}, {"attention_head_dim": 64},
    ],
    ids=lambda changes: next(iter(changes)),
)  # fmt: skip
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        spec_of(CONFIGS[NANO] | changes, tmp_path)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        """The four layers from the one before the first attention on, and an MTP layer's tensor where there is one."""
        sizes = {"mamba_num_heads": 8, "mamba_head_dim": 6, "ssm_state_size": 4, "n_groups": 2, "head_dim": 16}
        real = CONFIGS[name]
        optional = {"moe_shared_expert_intermediate_size": 24, "moe_latent_size": 20, "attention_head_dim": 16}
        sizes |= {key: size for key, size in optional.items() if real.get(key)}
        if name == ULTRA:
            sizes["time_step_limit"] = [0.0, math.inf]  # Its 1e308 overflows in transformers' plain torch.
        key, attention = ("layers_block_type", "attention") if "layers_block_type" in real else (PATTERN, "*")
        start = real[key].index(attention) - 1
        folder = tmp_path_factory.mktemp("nemotron")
        published.write(published.shrunk(real, **sizes, **{key: real[key][start : start + 4]}), folder)
        tensors = published.tensors_in(folder)
        assert {"backbone.embeddings.weight", "backbone.layers.0.mixer.A_log", "lm_head.weight"} <= tensors.keys()
        if real.get("num_nextn_predict_layers"):
            published.rewrite(folder, tensors | {"mtp.layers.0.eh_proj.weight": torch.randn(32, 64)})
        return str(folder)

    return folder_of


@needs_hybrid_model
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (DENSE, layout()),
        (LIGHTNING, layout(pp=2, hybrid_layer_pattern="M||*E|M")),
        (SUPER, layout(tp=2, expert_tensor_parallel_size=1, **EP2)),
        pytest.param(NANO, layout(cp=2, **EP2, **RECOMPUTED), marks=slow),
        pytest.param(ULTRA, layout(tp=2, cp=2), marks=slow),
        pytest.param(DENSE, layout(tp=2, pp=2), marks=slow),
    ],
)
def test_gradients_sampler_and_export(folders, name, shape):
    metrics, _ = published.check(folders(name), shape)
    assert metrics["tokens/computed"] < 0.8 * metrics["tokens/given"]


@slow
@needs_hybrid_model
@pytest.mark.parametrize("sampler", ["sharded", "embedded"])
def test_a_run_with_adapters_and_router_replay_is_on_policy_verifies_and_exports(folders, tmp_path, sampler):
    config = {"hf_model": folders(SUPER), "tokenizer_type": "NullTokenizer", "vocab_size": oracle.VOCAB, "lr": 1e-2}
    config |= {"train_iters": 3, "global_batch_size": 16, "micro_batch_size": 16, "seq_length": 16}
    rl = {"prompts": "generated:successors", "rewards": {"regex": {"pattern": "^1"}}, "max_new_tokens": 3}
    rl |= {"group_size": 8, "sampler": sampler, "router_replay": True, "lora": {"rank": 4}}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"rl": rl}))
    lines = train(tmp_path, config="run.yaml")
    assert max(line["policy_drift_abs_p_mean"] for line in lines) < 1e-5
    assert max(line["router/changed_fraction"] for line in lines) == 0
    if sampler == "sharded":
        assert "All agree" in Command(tmp_path, "verify", "run.yaml", "tensor_model_parallel_size=2").wait()
        Command(tmp_path, "export", "run", "out").wait()
        before, after = published.tensors_in(folders(SUPER)), published.tensors_in(tmp_path / "out")
        changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
        assert changed == {f"{name}_proj" for name in (*"qkvo", "in", "up", "down", "fc1_latent", "fc2_latent")}


@slow
@needs_hybrid_model
def test_a_critic_and_a_teacher_are_verified(folders, tmp_path):
    config = {"hf_model": folders(NANO), "tokenizer_type": "NullTokenizer", "vocab_size": oracle.VOCAB, "lr": 1e-2}
    config |= {"train_iters": 1, "global_batch_size": 16, "seq_length": 16, "pipeline_model_parallel_size": 2}
    rl = {"prompts": "generated:successors", "rewards": "last_number", "max_new_tokens": 3, "advantage": "gae"}
    rl |= {"losses": {"ppo": {}, "value": {}, "distill": {}}, "critic": {}, "teacher": {"hf_model": folders(DENSE)}}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"rl": rl}))
    assert "All agree" in Command(tmp_path, "verify", "run.yaml").wait()
