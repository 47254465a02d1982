"""Small models with the config.json and the tensor names of published ones, and their comparison with transformers."""

import copy
import functools
import json
import re
import tempfile
from pathlib import Path

import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from support import ROOT, oracle
from support.ranks import new_engine, on_ranks
from support.trees import FOREST

CONFIGS = yaml.safe_load((ROOT / "tests/reference/published_configs.yaml").read_text())
MINISTRAL, KIMI = "mistralai/Ministral-3-3B-Base-2512", "moonshotai/Kimi-K2.5"
QWEN_VL, QWEN_VL_MOE = "Qwen/Qwen3-VL-2B-Instruct", "Qwen/Qwen3-VL-30B-A3B-Instruct"
# These two are their relatives' configs, with the values that differ.
CONFIGS["zai-org/GLM-4.6"] = CONFIGS["zai-org/GLM-4.5-Air"] | {"use_qk_norm": True, "routed_scaling_factor": 2.5}
CONFIGS["mistralai/Mistral-Small-3.1"] = CONFIGS[MINISTRAL] | {
    "text_config": CONFIGS["mistralai/Mistral-7B-v0.3"] | {"head_dim": 128, "rope_theta": 1e9},
    "tie_word_embeddings": False,
}
_TEXT_SIZES = {
    "vocab_size": oracle.VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 5, "moe_intermediate_size": 12,
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 12, "num_experts_per_tok": 2, "experts_per_token": 2,
    "first_k_dense_replace": 1, "q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}  # fmt: skip
_TOWER_SIZES = {
    "depth": 1, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "head_dim": 8,
    "num_attention_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0], "num_position_embeddings": 4,
}  # fmt: skip


def shrunk(config, tower=(), **sizes):
    """Make a config's sizes small, and keep every other value. `sizes` and `tower` set keys of either model."""
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    small = dict(_TEXT_SIZES)
    if "kv_lora_rank" in text:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if text.get("n_group", 1) > 1:
        small |= {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
    text |= {key: size for key, size in small.items() if text.get(key) is not None} | sizes
    if text.get("layer_types"):
        text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
    if vision := config.get("vision_config"):
        vision |= {key: size for key, size in _TOWER_SIZES.items() if key in vision} | dict(tower)
    for section in (config, text):
        section |= {key: 0 for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in section}
    return config


def _class_and_config(stored):
    """transformers' own class for a config.json, which is never the code that its auto_map names."""
    stored = copy.deepcopy(stored)
    for section in (stored, stored.get("text_config", {}), stored.get("vision_config") or {}):
        for key in ("quantization_config", "_attn_implementation"):
            section.pop(key, None)
    kind = stored["model_type"].replace("kimi_k2", "deepseek_v3") if "text_config" not in stored else None
    config = transformers.CONFIG_MAPPING[kind or stored["model_type"]].from_dict(stored)
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING if kind else transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return classes[type(config)], config


def write(config, folder, centred_norms=()):
    """Write random float32 weights under the names that transformers saves, beside `config` less its quantization.

    Norms' weights lie around 1, or around 0 where their names match a pattern in `centred_norms`.
    """
    model_class, parsed = _class_and_config(config)
    torch.manual_seed(0)
    model = model_class(parsed).float()
    biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for name, parameter in [*model.named_parameters(), *biases]:
        is_scale = "norm" in name and not name.endswith("bias") and not any(re.search(p, name) for p in centred_norms)
        torch.nn.init.normal_(parameter, mean=float(is_scale), std=0.12)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    config = copy.deepcopy(config)
    for section in (config, config.get("text_config", {})):
        section.pop("quantization_config", None)
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def small(name, **sizes):
    """Shrink one of `CONFIGS`."""
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = shrunk(CONFIGS[name], tower=tower if name == KIMI else {}, **sizes)
    if name == MINISTRAL:  # The samples then reach the fourth step of the queries' scale.
        config["text_config"]["rope_parameters"]["original_max_position_embeddings"] = 7
    if name == KIMI:
        config["projection_hidden_size"] = 16
    if name in (QWEN_VL, QWEN_VL_MOE):
        config["text_config"]["rope_scaling"]["mrope_section"] = [4, 2, 2]
    return config


def write_published(name, folder, **sizes):
    """Write one of `CONFIGS`, shrunk, with its publisher's tensors where transformers saves others."""
    tensors = tensors_in(write(small(name, **sizes), folder))
    if name == QWEN_VL_MOE:  # Each expert's matrices are transposed.
        tensors |= {key: tensor.mT for key, tensor in load(folder).state_dict().items() if ".experts." in key}
    if name == KIMI:  # transformers saves the text model's layers under the name of the tower's.
        tensors = {key.replace(".model.blocks.", ".model.layers."): tensor for key, tensor in tensors.items()}
    rewrite(folder, tensors)
    return str(folder)


def tensors_in(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def rewrite(folder, tensors):
    save_file({name: one.contiguous() for name, one in tensors.items()}, Path(folder, "model.safetensors"))


def load(folder):
    """Load the whole model in transformers, with any tower, and require that it finds all of its weights."""
    model_class, config = _class_and_config(transformers.PreTrainedConfig.get_config_dict(folder)[0])
    options = {"config": config, "dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = model_class.from_pretrained(folder, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    model.get_input_embeddings().padding_idx = None  # Or that token's embedding would get no gradient.
    return model.eval()


def samples():
    """Samples that share prefixes, with a weight of its own on each token."""
    generator = torch.Generator().manual_seed(0)
    masks = [[0, *torch.rand(len(tokens) - 1, generator=generator).tolist()] for tokens in FOREST]
    return [{"tokens": list(tokens), "loss_mask": mask} for tokens, mask in zip(FOREST, masks, strict=True)]


def _train_sample_and_export(folder, out, **options):
    engine = new_engine(folder, **{"micro_batch_size": 6} | options)
    metrics = engine.forward_backward(samples(), "cross_entropy")
    sampled = engine.sample([[1, 2, 3, 4, 5, 6, 7, 8], [9]], max_new_tokens=5, num_samples=2)
    engine.export(out)
    return metrics, engine.gradients(), sampled


@functools.lru_cache(maxsize=32)
def _reference(folder, contents):
    """Return transformers' model, metrics and gradients, which all layouts share while the folder's `contents` stay."""
    model = load(folder)
    return model, *oracle.expected(model, samples(), {"cross_entropy": {}})


def check(folder, shape, reference=None, run=on_ranks, **options):
    """Compare gradients and the sampler's log-probs with transformers', and the export with the source.

    `reference` is the folder that transformers reads and the export must equal, if that is not `folder`.
    """
    plain = Path(reference or folder)
    model, wanted_metrics, wanted = _reference(plain, tuple(hash(path.read_bytes()) for path in plain.glob("*.*")))
    source = tensors_in(plain)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        metrics, gradients, sampled = run(shape[0], _train_sample_and_export, folder, out, **shape[1] | options)[0]
        torch.testing.assert_close(tensors_in(out), source, atol=0, rtol=0)
        config = json.loads((out / "config.json").read_text())

    is_text = re.compile(r"model\.language_model\.|lm_head" if "text_config" in config else "").match
    wanted = {name.replace(".language_model.", "."): tensor for name, tensor in wanted.items() if is_text(name)}
    oracle.assert_tensors_match(gradients, wanted)
    torch.testing.assert_close(metrics["loss"], wanted_metrics["loss"], atol=1e-5, rtol=0)
    for sample in sampled:
        logprobs = oracle.logprobs(model, sample["tokens"]).detach().float() * torch.tensor(sample["loss_mask"])
        torch.testing.assert_close(torch.tensor(sample["sampling_logprobs"]), logprobs, atol=1e-5, rtol=0)
    return metrics, config
