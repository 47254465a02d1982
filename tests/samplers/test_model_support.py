"""Models that a server would sample wrongly: their refusals and settings, and the check of a server's first draws."""

import json
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import gemma, published
from support.commands import history, train
from support.own_servers import OwnServers
from support.published import KIMI, MINISTRAL
from support.ranks import new_engine, on_ranks
from support.sampling_server import SamplingServer

from megatron_rl import InputError, start_servers
from megatron_rl.learner.lora.plan import LoraOptions
from megatron_rl.learner.plan import ModelPlan
from megatron_rl.models.arguments import Arguments
from megatron_rl.samplers.servers import remote
from megatron_rl.samplers.servers.colocated import sampler as colocated
from megatron_rl.samplers.servers.colocated.for_engine import _check_against_trainer
from megatron_rl.samplers.servers.model_support import vllm_settings
from megatron_rl.samplers.servers.options import ServerOptions

GPT_OSS = "openai/gpt-oss-20b"


def plan_of(name, folder, targets=None):
    config = gemma.CONFIGS[name] if name in gemma.CONFIGS else published.small(name)
    (folder / "config.json").write_text(json.dumps(config))
    lora = None if targets is None else LoraOptions(targets=targets)
    return ModelPlan.resolve(Arguments(hf_model=str(folder)), lora=lora)


@pytest.mark.parametrize(
    ("name", "targets", "reason"), [("4-26B-A4B", None, "router"), ("3-1b", ["lm_head"], "untied")]
)
def test_sglang_is_refused_where_it_would_ignore_new_weights(tmp_path, name, targets, reason):
    plan = plan_of(name, tmp_path, targets)
    for module, options in ((colocated, ServerOptions()), (remote, ServerOptions(urls=["http://127.0.0.1:1"]))):
        module.with_default_weights("vllm", options, plan)
        with pytest.raises(InputError, match=reason):
            module.with_default_weights("sglang", options, plan)


@pytest.mark.parametrize(
    ("name", "takers"),
    [(KIMI, ["sglang"]), (MINISTRAL, ["vllm"]), ("4-31B", ["vllm"]), ("3-1b", ["vllm", "sglang"])],
)
def test_a_server_that_would_not_apply_the_adapter_gets_merged_weights(tmp_path, name, takers):
    plan = plan_of(name, tmp_path, ["o_proj"])
    for kind in remote.SERVERS:
        chosen = colocated.with_default_weights(kind, ServerOptions(), plan).weights
        assert chosen == ("adapter" if kind in takers else "ipc")


def test_vllm_gets_the_settings_that_a_model_needs(tmp_path):
    def settings(name, takes_adapters=False):
        return vllm_settings(plan_of(name, tmp_path).spec, takes_adapters=takes_adapters)

    assert settings(GPT_OSS)[1] == {"VLLM_RELOAD_MODE": "direct"}
    assert json.loads(settings("4-12B", True)[0]["--model-loader-extra-config"]) == {"enable_weights_track": False}
    assert "--model-loader-extra-config" not in settings("4-12B")[0]  # A server without weights would refuse it.
    scale = {"beta": 0.1, "original_max_position_embeddings": 7}
    assert json.loads(settings(MINISTRAL)[0]["--hf-overrides"]) == {"text_config": {"llama_4_scaling": scale}}


def test_a_vllm_in_urls_must_reload_gpt_oss_directly(models, tmp_path):
    with SamplingServer("vllm", models["llama"]) as server:
        options = ServerOptions(urls=[server.url], weights="disk")
        sampler = remote.ServerSampler(remote.SERVERS["vllm"], options, tmp_path, 16, model_type="gpt_oss")
        policy = mock.Mock(export=lambda folder: server._model.save_pretrained(folder))
        with pytest.raises(InputError, match="VLLM_RELOAD_MODE=direct"):
            sampler.update_weights(policy)
        server.info = {"VLLM_RELOAD_MODE": "direct"}
        sampler.update_weights(policy)
    assert server.counts["loads"] == 1


@contextmanager
def servers_that_load_nothing(folder):
    """They keep weights near 0, as a server starts with. Each of 1000 ids is then drawn alike, and is unlikely."""
    config = published.shrunk(published.CONFIGS["Qwen/Qwen3-8B"], vocab_size=1000, num_hidden_layers=1)
    tensors = published.tensors_in(published.write(config, folder))
    published.rewrite(folder, tensors | {"lm_head.weight": 3 * tensors["lm_head.weight"]})

    def break_loading(server):
        def read_files(_):
            for weight in server._model.parameters():
                torch.nn.init.uniform_(weight, -1e-3, 1e-3)

        server._read_files = read_files

    with OwnServers("vllm") as servers:
        servers.on_start = break_loading
        yield servers


def test_a_server_that_loads_nothing_stops_the_run_though_the_probabilities_are_close(tmp_path):
    config = {"hf_model": "model", "tokenizer_type": "NullTokenizer", "vocab_size": 1000, "lr": 1e-2, "seq_length": 16}
    rl = {"prompts": "generated:successors", "rewards": {"regex": {"pattern": "1"}}, "max_new_tokens": 2}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"train_iters": 1, "global_batch_size": 8, "rl": rl}))
    with servers_that_load_nothing(tmp_path / "model") as servers:
        output = train(tmp_path, servers.setting(), config="run.yaml", code=2)
    assert "far apart: their log-probs" in output and not history(tmp_path / "run")


def sample_from(folder, command):
    engine = new_engine(str(folder / "model"))
    with start_servers(engine, "vllm", seq_length=16, logs=folder, command=command) as servers:
        engine.sample([[5, 17]], max_new_tokens=1, temperature=0.5, sampler=servers)  # These can't be compared.
        with pytest.raises(InputError, match="have not loaded all"):
            engine.sample([[5, 17]], num_samples=4, max_new_tokens=3, sampler=servers)


def test_the_engine_checks_the_first_draws_of_its_servers(tmp_path):
    with servers_that_load_nothing(tmp_path / "model") as servers:
        on_ranks(1, sample_from, tmp_path, servers.command)


def check_draws_under_a_cut(folder):
    engine = new_engine(folder)

    def sample(shift):
        def sampler(requests):
            drawn = [replace(one, logprobs=[x - shift for x in one.logprobs]) for one in engine.decode(requests)]
            assert _check_against_trainer(engine, requests, drawn)
            return drawn

        engine.sample([[5, 17]], num_samples=4, max_new_tokens=3, top_p=0.1, sampler=sampler)

    sample(0)
    with pytest.raises(InputError, match="differ by 1.00"):
        sample(1)


def test_draws_under_a_cut_are_checked_over_their_kept_ids(models):
    on_ranks(1, check_draws_under_a_cut, models["llama"])
