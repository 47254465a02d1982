"""Models that are named on the hub: what is downloaded, and what a refusal says."""

import json
import shutil
from unittest import mock

import pytest
from huggingface_hub import constants
from support.fake_hub import NAME, fake_hub

from megatron_rl.base import hub
from megatron_rl.base.errors import InputError, MissingHereError
from megatron_rl.learner.plan import read_folder_spec
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import find_model_spec, read_model_spec
from megatron_rl.training.prepare import check_machine, prepare_run
from megatron_rl.weights.hf_assets import HFAssets
from megatron_rl.weights.hf_reader import check_weights


@pytest.fixture
def server(models, tmp_path):
    """It holds a model with tied embeddings, whose weights decide whether they stay tied."""
    with fake_hub(shutil.copytree(models["qwen3"], tmp_path / "repository"), tmp_path / "cache") as running:
        yield running


def test_a_checkpoint_has_the_hubs_files_even_if_the_hub_fails_later(server, tmp_path):
    generation = {"do_sample": True, "temperature": 0.6, "eos_token_id": [2, 1]}
    (server.folder / "generation_config.json").write_text(json.dumps(generation))
    for name in ("LICENSE", "all_results.json"):
        (server.folder / name).write_text("{}")
    arguments = Arguments(hf_model=NAME)
    assets = HFAssets(arguments, find_model_spec(arguments))
    server.refusal = "Down for maintenance"
    assets.write_in(tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"config.json", "generation_config.json", "LICENSE"}
    assert json.loads((tmp_path / "out/generation_config.json").read_text()) == generation


@pytest.mark.parametrize("is_sharded", [False, True])
def test_weights_are_downloaded_only_when_asked_for(server, is_sharded):
    name = "model-00001-of-00001.safetensors" if is_sharded else "model.safetensors"
    if is_sharded:
        (server.folder / "model.safetensors").rename(server.folder / name)
        (server.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": name}}))
    spec = read_folder_spec(NAME, reads_weights=False)
    check_weights(NAME, spec, "hf_model", download=False)
    assert name not in server.downloads
    check_weights(NAME, spec, "hf_model", download=True)
    assert name in server.downloads


def test_a_plan_downloads_the_weights_of_neither_the_model_nor_its_teacher(server):
    options = [f"hf_model={NAME}", f"rl.teacher.hf_model={NAME}", "rl.losses=distill", "rl.samples=rows.jsonl"]
    prepared = prepare_run(
        "base", [*options, "rl.prompts=null", "rl.rewards=null", "seq_length=16"], reads_weights=False
    )
    check_machine(prepared.config, prepared.plan, download=False)
    assert server.downloads == ["config.json"]


def test_a_repository_of_pickles_is_refused_without_a_download(server):
    (server.folder / "model.safetensors").rename(server.folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickles are not loaded") as raised:
        hub.weight_files(NAME, download=False)
    assert not isinstance(raised.value, MissingHereError)


def test_a_refusal_gives_the_hubs_own_answer(server):
    server.refusal = "Your request to access this repo is awaiting a review"
    with pytest.raises(MissingHereError, match=r"403.*awaiting a review"):
        read_model_spec(NAME)


def test_a_cached_model_works_offline_and_another_is_named_as_missing(server):
    read_model_spec(NAME)
    files = hub.weight_files(NAME)
    hub._list_repository.cache_clear()
    with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
        assert hub.weight_files(NAME) == files
        assert hub.hub_file(NAME, "tokenizer.json", "hf_model") is None
        with pytest.raises(MissingHereError, match=r"(?i)offline"):
            read_model_spec("acme/other")
