"""A folder's config keys, tensors and other files: what is understood, what is refused, and what is passed on."""

import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle
from support.commands import Command, train
from support.ranks import new_engine, on_ranks

from megatron_rl.base.errors import InputError, MissingHereError, SetupWarning
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import find_model_spec, read_model_spec
from megatron_rl.weights.hf_assets import HFAssets, copy_assets
from megatron_rl.weights.hf_reader import check_weights

YARN = oracle.DEEPSEEKS_YARN
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def changed(models, tmp_path):
    """Copy a small model, with other config values, tensors and files."""

    def change(name, config=(), tensors=(), files=()):
        folder = shutil.copytree(models[name], tmp_path / "source")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | dict(config)))
        save_file(load_file(folder / "model.safetensors") | dict(tensors), folder / "model.safetensors")
        for file, text in dict(files).items():
            (folder / file).write_text(text)
        return str(folder)

    return change


def check(folder):
    spec = read_model_spec(folder)
    check_weights(folder, spec, "hf_model", download=False)
    return spec


@pytest.mark.parametrize("name", oracle.ARCHITECTURES)
def test_all_that_transformers_writes_is_understood(models, name):
    assert check(models[name]).family.model_type == oracle.ARCHITECTURES[name][0]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {"dtype": "q4"}}),
        ("llama", {"_name_or_path": "x", "unsloth_fixed": True, "internal_version": "2", "sliding_window": None}),
        ("qwen2", {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 2, "use_mrope": False}),
        ("moe", {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}),
        ("gpt2", {"n_ctx": 128, "n_special": 0, "_num_labels": 1, "task_specific_params": {"text-generation": {}}}),
        ("gpt_oss", {"experts_per_token": 2, "initial_context_length": 4096}),
        ("deepseek_v3", {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}),
        ("deepseek_v3", {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}}),
        ("qwen3_5", {"attn_output_gate": True, "output_gate_type": "swish", "mtp_num_hidden_layers": 1}),
    ],
)
def test_the_further_keys_of_published_configs_change_nothing(models, changed, name, config):
    assert check(changed(name, config)).shape == read_model_spec(models[name]).shape


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("llama", {"scale_emb": 12, "logits_scaling": 8}, "scale_emb: 12; logits_scaling: 8"),
        ("llama", {"sliding_window": 4}, "sliding_window: 4"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved: True"),
        ("llama", {"is_causal": False}, "is_causal: False"),
        ("llama", {"quantization": {"bits": 4}}, "quantization: "),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.LoopedLlama"}}, "mine.LoopedLlama"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 4}, "layers of type sliding_attention"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen2", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("mistral", {"layer_types": ["full_attention"] * 4}, "a window in some layers"),
        ("moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size: 8"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func: 'softmax'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq: 2"),
        ("deepseek_v3", {"rope_parameters": YARN | {"truncate": False}}, "truncate: false"),
        ("deepseek_v3", {"rope_parameters": YARN | {"rope_type": "default"}}, "factor: 4.0 for RoPE of type default"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type: 'sigmoid'"),
        ("qwen3_5", {"model_type": "qwen3_5", "text_config": {"attn_output_gate": False}}, "attn_output_gate: False"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob: False"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused_by_name(changed, name, config, message):
    with pytest.raises(InputError, match=message):
        read_model_spec(changed(name, config))


def test_a_config_cannot_name_a_kernel_to_download(changed):
    names = ("attn_implementation", "_attn_implementation", "experts_implementation")
    config = read_model_spec(changed("moe", dict.fromkeys(names, "someone/kernel"))).hf_config
    assert "someone/kernel" not in repr(vars(config))


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"model_type": "qwen2_5_vl", "vision_config": {}}, "has a vision or audio model"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "Choose a decoder-only"),
        ({"model_type": "gemma2"}, "add a family"),
    ],
)
def test_another_type_of_model_gets_advice_that_fits_it(changed, config, advice):
    with pytest.raises(InputError, match=advice) as raised:
        read_model_spec(changed("llama", config))
    assert ("Megatron's arguments" in str(raised.value)) == (config["model_type"] == "gemma2")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"files": {"hf_quant_config.json": '{"quantization": {"quant_algo": "NVFP4"}}'}}, "ModelOpt.*NVFP4"),
        ({"tensors": {f"{QUERY}.weight": torch.ones(32, 32).to(torch.float8_e4m3fn)}}, "quantized to F8_E4M3"),
        ({"tensors": {f"{QUERY}.weight": torch.ones(32, 32, dtype=torch.int8)}}, "q_proj.weight quantized to I8"),
        ({"tensors": {f"{QUERY}.weight_scale": torch.ones(1)}}, "no place, such as .*q_proj.weight_scale"),
        ({"tensors": {f"{QUERY}.bias": torch.ones(32)}}, "q_proj.bias"),
        ({"tensors": {f"{QUERY}.lora_A.weight": torch.ones(2, 32)}}, "lora_A"),
        ({"tensors": {"model.layers.1.self_attn.q_norm.weight": torch.ones(8)}}, "q_norm"),
        ({"tensors": {"lm_head.bias": torch.ones(oracle.VOCAB)}}, "lm_head.bias"),
        ({"files": {"adapter_config.json": "{}", "adapter_model.safetensors": ""}}, "holds a PEFT adapter too"),
    ],
)
def test_weights_that_would_give_another_model_are_refused(changed, contents, message):
    with pytest.raises(InputError, match=message) as raised:
        check(changed("llama", **contents))
    assert not isinstance(raised.value, MissingHereError)


def refusal_of_engine(folder):
    with pytest.raises(InputError) as raised:
        new_engine(folder)
    return str(raised.value)


def test_the_engine_refuses_quantized_tensors_on_every_rank(changed):
    folder = changed("llama", tensors={f"{QUERY}.weight": torch.ones(32, 32).to(torch.float8_e4m3fn)})
    assert all("F8_E4M3" in message for message in on_ranks(2, refusal_of_engine, folder))


def test_tensors_that_take_no_part_in_the_logprobs_are_accepted(changed):
    names = ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight", "model.layers.4.eh_proj.weight"]
    tensors = {name: torch.ones(4) for name in names} | {"mtp.fc.weight": torch.ones(4).to(torch.float8_e4m3fn)}
    assert check(changed("llama", tensors=tensors)).shape.num_layers == 4


def test_only_a_loaders_files_and_the_license_are_passed_on(changed, tmp_path):
    """The tokenizer is code, as Moonlight's and Kimi-K2's are. It is copied, and never run."""
    auto_map = {"AutoTokenizer": ["tokenization_moonshot.TikTokenTokenizer", None]}
    needed = {
        "tokenizer_config.json": json.dumps({"auto_map": auto_map, "tokenizer_class": "TikTokenTokenizer"}),
        "tokenization_moonshot.py": "from .tool_declaration import render\nraise SystemExit('It was run.')\n",
        "tool_declaration.py": "",
        "configuration_deepseek.py": "",
        "tiktoken.model": "IQ== 0\n",
        "LICENSE-MODEL": "",
    }
    private = ["token.txt", "my_training_data.json", "all_results.json", "scratch.py", "tokenize_data.py", "notes.md"]
    config = {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    folder = changed("moonlight", config, files=needed | dict.fromkeys(private, "{}"))
    arguments = Arguments(hf_model=folder)
    assets = HFAssets(arguments, find_model_spec(arguments))
    moved = (tmp_path / "source").rename(tmp_path / "moved")
    assets.write_in(tmp_path / "checkpoint")
    copy_assets(moved, tmp_path / "export", assets.spec)
    for out in (tmp_path / "checkpoint", tmp_path / "export"):
        assert {path.name for path in out.iterdir()} == {"config.json", "generation_config.json", *needed}
        assert {name: (out / name).read_text() for name in needed} == needed


def test_a_run_on_token_ids_saves_and_exports_without_running_the_tokenizers_code(changed, tmp_path):
    files = {
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["tokenization_moonshot.Tokenizer", None]}}),
        "tokenization_moonshot.py": "raise SystemExit('It was run.')\n",
        "tiktoken.model": "IQ== 0\n",
    }
    config = {"hf_model": changed("llama", files=files), "train_iters": 1, "global_batch_size": 1, "lr": 1e-3}
    config["rl"] = {"samples": "rows.jsonl", "losses": "cross_entropy"}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    (tmp_path / "rows.jsonl").write_text('{"tokens": [1, 2, 3]}\n')
    train(tmp_path, config="run.yaml")
    Command(tmp_path, "export", "run", "out").wait()
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files


def export_without_source(folder, out):
    """Return the warnings or the refusal of an export whose source has lost its weights."""
    engine = new_engine(str(folder))
    (folder / "model.safetensors").unlink()
    with warnings.catch_warnings(record=True, action="always", category=SetupWarning) as caught:
        try:
            engine.export(out)
        except InputError as error:
            return str(error)
    return " ".join(str(warning.message) for warning in caught)


def test_an_export_says_when_the_untrained_tensors_are_missing(changed, tmp_path):
    changed("llama", tensors={"mtp.fc.weight": torch.ones(4)})
    (said,) = on_ranks(1, export_without_source, tmp_path / "source", tmp_path / "out")
    assert "lacks any tensors that are not trained" in said and "has no model.safetensors" in said
    assert (tmp_path / "out/model.safetensors").is_file()
