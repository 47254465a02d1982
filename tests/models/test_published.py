"""Each published model, with its own config.json and tensor names, against transformers."""

import json
import re

import pytest
import torch
from support import oracle, published
from support.commands import Command, train
from support.parity import EP2, RECOMPUTED
from support.published import CONFIGS, KIMI, MINISTRAL, QWEN_VL, QWEN_VL_MOE, small, write_published
from support.ranks import layout

from megatron_rl import InputError
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import read_model_spec, with_matching_family
from megatron_rl.text.tokenizer import tokenizer_of
from megatron_rl.weights.hf_assets import HFAssets
from megatron_rl.weights.hf_reader import SafetensorsReader, check_weights

slow = pytest.mark.slow
# The billions of parameters in each text model, as its publisher gives them. MTP layers don't count.
BILLIONS = {
    "meta-llama/Llama-3.1-8B": 8.03, "meta-llama/Llama-3.2-1B-Instruct": 1.24, "Qwen/Qwen2.5-3B-Instruct": 3.09,
    "Qwen/Qwen3-8B": 8.2, "Qwen/Qwen3-30B-A3B": 30.5, "mistralai/Mistral-7B-v0.3": 7.25, "openai/gpt-oss-20b": 20.9,
    "mistralai/Mixtral-8x7B-v0.1": 46.7, "deepseek-ai/DeepSeek-V3": 671, "zai-org/GLM-4.5-Air": 106, MINISTRAL: 3.4,
    "moonshotai/Kimi-K2-Instruct": 1030, KIMI: 1030, QWEN_VL: 1.72, QWEN_VL_MOE: 30.5,
}  # fmt: skip
# One name of each kind that a wrapper's published files have.
NAMES = {
    QWEN_VL: ["model.language_model.layers.0.self_attn.q_norm.weight", "model.visual.merger.norm.weight"],
    QWEN_VL_MOE: ["model.language_model.layers.0.mlp.experts.gate_up_proj", "lm_head.weight"],
    KIMI: [
        "language_model.model.layers.1.mlp.experts.0.up_proj.weight",
        "language_model.lm_head.weight",
        "vision_tower.encoder.blocks.0.wqkv.weight",
        "mm_projector.proj.0.weight",
    ],
    MINISTRAL: ["language_model.model.embed_tokens.weight", "multi_modal_projector.linear_1.weight"],
    "mistralai/Mistral-Small-3.1": ["language_model.lm_head.weight", "vision_tower.ln_pre.weight"],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    return lambda name: str(root / name) if (root / name).exists() else write_published(name, root / name)


def spec_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return read_model_spec(str(folder))


@pytest.mark.parametrize("name", BILLIONS)
def test_the_config_at_full_size_is_understood(tmp_path, name):
    spec = spec_of(CONFIGS[name], tmp_path)
    assert spec.parameters() / 1e9 == pytest.approx(BILLIONS[name], rel=0.01)
    assert spec.has_vision_model == (name in NAMES)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name not in NAMES)) for name in CONFIGS])
def test_gradients_samples_and_export(folders, name):
    assert published.tensors_in(folders(name)).keys() >= set(NAMES.get(name, ()))
    metrics, config = published.check(folders(name), layout())
    assert metrics["tokens/computed"] < 0.8 * metrics["tokens/given"]
    for key in ("model_type", "architectures", "vision_config"):
        assert config.get(key) == small(name).get(key)


@slow
@pytest.mark.parametrize("name", [QWEN_VL, MINISTRAL, QWEN_VL_MOE, KIMI])
def test_wrappers_under_tp_and_pp(folders, name):
    published.check(folders(name), layout(tp=2, pp=2, sequence_parallel=True))


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (QWEN_VL, {}),
        (MINISTRAL, RECOMPUTED),
        (MINISTRAL, {"share_prefixes": False, "recompute_granularity": "selective"}),
        (MINISTRAL, {"share_prefixes": False, "packing": False}),
        (QWEN_VL_MOE, EP2),
        (KIMI, EP2 | {"share_prefixes": False}),
    ],
)
def test_wrappers_under_cp_and_ep(folders, name, options):
    published.check(folders(name), layout(cp=2, **options))


def test_transposed_experts_are_known_even_where_one_tensor_is_square(tmp_path):
    published.write(small(QWEN_VL_MOE, moe_intermediate_size=16), tmp_path)
    held = {"model.language_model.layers.0.mlp.experts.gate_up_proj": torch.randn(4, 32, 32)}
    held["model.language_model.layers.0.mlp.experts.down_proj"] = torch.randn(4, 32, 16)
    for tensors in (held, {name: tensor.mT for name, tensor in held.items()}):
        published.rewrite(tmp_path, tensors)
        reader = SafetensorsReader(str(tmp_path), read_model_spec(str(tmp_path)).family)
        assert torch.equal(
            reader.read("model.layers.0.mlp.experts.1.up_proj.weight"), next(iter(held.values()))[1, 16:]
        )


@pytest.mark.parametrize(
    ("name", "outer", "text", "message"),
    [
        (QWEN_VL, {"rope_scaling": {"rope_type": "yarn"}}, {}, "rope_scaling: .* outside text_config"),
        (QWEN_VL, {}, {"logits_scaling": 8}, "logits_scaling: 8"),
        (QWEN_VL_MOE, {}, {"norm_topk_prob": False}, "norm_topk_prob: False"),
        (MINISTRAL, {}, {"model_type": "mistral4"}, "text model of type 'mistral4'"),
        (MINISTRAL, {}, {"model_type": "mistral"}, "llama_4_scaling_beta"),
        (KIMI, {"auto_map": {"AutoModelForCausalLM": "mine.Looped"}}, {}, "mine.Looped"),
        (KIMI, {}, {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_a_wrappers_setting_that_would_be_ignored_is_refused(tmp_path, name, outer, text, message):
    with pytest.raises(InputError, match=message):
        spec_of(CONFIGS[name] | outer | {"text_config": CONFIGS[name]["text_config"] | text}, tmp_path)


def test_a_wrappers_tensor_that_is_no_towers_is_refused(tmp_path):
    write_published(MINISTRAL, tmp_path)
    stray = "language_model.model.layers.0.self_attn.q_proj.bias"
    published.rewrite(tmp_path, published.tensors_in(tmp_path) | {stray: torch.ones(64)})
    with pytest.raises(InputError, match=re.escape(stray)):
        check_weights(str(tmp_path), read_model_spec(str(tmp_path)), "hf_model", download=False)


def test_mistral_and_ministral_are_told_apart_by_their_shapes(tmp_path):
    for name, kind in {MINISTRAL: "ministral3", "mistralai/Mistral-7B-v0.1": "mistral"}.items():
        assert with_matching_family(spec_of(CONFIGS[name], tmp_path).shape).kind == kind


def test_kimi_is_read_as_transformers_saves_it(tmp_path):
    tensors = published.tensors_in(published.write(small(KIMI), tmp_path))
    reader = SafetensorsReader(str(tmp_path), read_model_spec(str(tmp_path)).family)
    reader.check()
    stored = tensors["language_model.model.blocks.1.mlp.experts.2.up_proj.weight"]
    assert torch.equal(reader.read("model.layers.1.mlp.experts.2.up_proj.weight"), stored)


def test_kimis_own_code_is_copied_into_an_export_and_never_run(tmp_path):
    folder = write_published(KIMI, tmp_path / "source")
    modules = ["configuration_kimi_k25", "modeling_kimi_k25", "configuration_deepseek", "modeling_deepseek"]
    files = {f"{module}.py": "raise SystemExit('It was run.')\n" for module in [*modules, "tokenization_kimi"]}
    files["tokenizer_config.json"] = json.dumps({"auto_map": {"AutoTokenizer": ["tokenization_kimi.Tokenizer", None]}})
    for name, text in (files | {"tiktoken.model": "IQ== 0\n"}).items():
        (tmp_path / "source" / name).write_text(text)
    HFAssets(Arguments(hf_model=folder), read_model_spec(folder)).write_in(tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files
    with pytest.raises(InputError, match="trust_remote_code"):
        tokenizer_of(folder, "hf_model")


@slow
def test_a_wrapper_trains_verifies_and_is_exported_with_its_tower(folders, tmp_path):
    """The embedded sampler holds the text model alone, and an adapter on the tied output layer unties it."""
    config = {"hf_model": folders(MINISTRAL), "tokenizer_type": "NullTokenizer", "vocab_size": oracle.VOCAB, "lr": 1e-2}
    config |= {"train_iters": 2, "global_batch_size": 16, "seq_length": 16}
    rl = {"prompts": "generated:successors", "rewards": {"regex": {"pattern": "[12]"}}, "max_new_tokens": 9}
    rl |= {"sampler": "embedded", "lora": {"targets": ["q_proj", "lm_head"]}}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"rl": rl}))
    assert max(line["policy_drift_abs_p_mean"] for line in train(tmp_path, config="run.yaml")) < 1e-5
    assert "All agree" in Command(tmp_path, "verify", "run.yaml").wait()
    Command(tmp_path, "export", "run", "out").wait()
    before, after = (published.load(folder).state_dict() for folder in (folders(MINISTRAL), tmp_path / "out"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {
        "lm_head.weight",
        *(f"model.language_model.layers.{n}.self_attn.q_proj.weight" for n in range(4)),
    }
