"""Quantized folders, with the published configs and the libraries' own quantizers, against their decoders."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from support import oracle, published
from support.commands import Command, train
from support.parity import EP2
from support.published import CONFIGS, shrunk
from support.quantized import LINEAR, as_mxfp4, by_compressed_tensors, by_transformers, quantize
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import InputError
from megatron_rl.base.errors import MissingHereError
from megatron_rl.commands.export import export
from megatron_rl.models.spec import read_model_spec
from megatron_rl.weights import export as export_module
from megatron_rl.weights.hf_reader import SafetensorsReader, check_weights

slow = pytest.mark.slow
FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
BLOCK_FP8 = CONFIGS["deepseek-ai/DeepSeek-V3"]["quantization_config"]
KIMIS_INT4 = CONFIGS["moonshotai/Kimi-K2.5"]["text_config"]["quantization_config"]
INT4 = KIMIS_INT4["config_groups"]["group_0"]["weights"]
BY_CHANNEL = FP8 | {"strategy": "channel", "dynamic": False, "observer": "minmax"}
MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
DIVISIBLE = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
TWO_LAYERS = {"num_hidden_layers": 2}
# For each format: the model whose config it has, its sizes, the encoder, the weights that it encodes, and its config.
CASES = {
    # Blocks that divide no weight, and an MTP layer.
    "DeepSeek-V3": (
        "deepseek-ai/DeepSeek-V3",
        {"hidden_size": 160, "intermediate_size": 136},
        by_compressed_tensors(FP8 | {"strategy": "block", "block_structure": [128, 128]}, "weight_scale_inv"),
        LINEAR,
        BLOCK_FP8,
    ),
    "Qwen3-30B-A3B-FP8, with DeepSeek-V3.1's powers of 2": (
        "Qwen/Qwen3-30B-A3B",
        DIVISIBLE,
        by_transformers([128, 128], "ue8m0"),
        LINEAR,
        BLOCK_FP8 | {"scale_fmt": "ue8m0", "modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]},
    ),
    # Stacked and transposed experts.
    "Qwen3-VL-30B-A3B-Instruct-FP8": (
        "Qwen/Qwen3-VL-30B-A3B-Instruct",
        DIVISIBLE | {"moe_intermediate_size": 384},
        by_transformers([128, 128]),
        r"model\.language_model" + LINEAR,
        BLOCK_FP8 | {"ignored_layers": ["lm_head", "model.visual.merger.linear_fc1"]},
    ),
    "Ministral-3-3B-Instruct": (
        "mistralai/Ministral-3-3B-Base-2512",
        {},
        by_transformers(None, also=["activation_scale"]),
        "language_model" + LINEAR,
        {"quant_method": "fp8", "activation_scheme": "static", "dequantize": False, "weight_block_size": None},
    ),
    "GLM-4.5-Air-FP8": (
        "zai-org/GLM-4.5-Air",
        {},
        by_compressed_tensors(BY_CHANNEL),
        r".*_proj\.weight",
        KIMIS_INT4 | {"format": "float-quantized", "config_groups": {"group_0": {"weights": BY_CHANNEL}}},
    ),
    "ModelOpt's Llama-3.1-FP8": (
        "meta-llama/Llama-3.1-8B",
        {},
        by_compressed_tensors(FP8 | {"strategy": "tensor"}, also=["input_scale", "k_scale"]),
        LINEAR,
        None,
    ),
    "gpt-oss-20b": (
        "openai/gpt-oss-20b",
        {"intermediate_size": 96, "hidden_size": 64},
        as_mxfp4,
        r".*experts\..*_proj",
        CONFIGS["openai/gpt-oss-20b"]["quantization_config"],
    ),
    "Kimi-K2.5": (
        "moonshotai/Kimi-K2.5",
        {"moe_intermediate_size": 64, "hidden_size": 64},
        by_compressed_tensors(INT4, scale_dtype=torch.bfloat16),
        r".*\.experts\..*",
        KIMIS_INT4,
    ),
}
MTP = "model.layers.2.self_attn.o_proj.weight"


def write(case, root):
    """Return the quantized folder, and the float32 one that the library decodes it to."""
    name, sizes, encode, pattern, quantization = CASES[case]
    plain = published.write_published(name, root / "plain", **TWO_LAYERS | sizes)
    config = json.loads((root / "plain/config.json").read_text())
    if case == "DeepSeek-V3":
        published.rewrite(plain, published.tensors_in(plain) | {MTP: torch.randn(160, 24)})
    if quantization is None:
        files = {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": MODELOPT}}
        return quantize(plain, root / "quantized", encode, config, pattern, files), plain
    (config["text_config"] if case == "Kimi-K2.5" else config)["quantization_config"] = quantization
    return quantize(plain, root / "quantized", encode, config, pattern), plain


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    return lambda case: made.get(case) or made.setdefault(case, write(case, tmp_path_factory.mktemp("quantized")))


def in_bf16(folder):
    return {name: tensor.bfloat16() for name, tensor in published.tensors_in(folder).items()}


def assert_unquantized(folder, plain):
    assert "quantiz" not in (folder / "config.json").read_text() and not (folder / "hf_quant_config.json").exists()
    torch.testing.assert_close(in_bf16(folder), in_bf16(plain), atol=0, rtol=0)
    assert {tensor.dtype for tensor in published.tensors_in(folder).values()} <= {torch.bfloat16, torch.float32}


@pytest.mark.parametrize("case", CASES)
def test_each_tensor_is_what_the_library_decodes(folders, monkeypatch, case):
    monkeypatch.setattr("megatron_rl.weights.hf_files._CHUNK_VALUES", 5000)  # Chunks then end inside blocks.
    folder, plain = folders(case)
    family = read_model_spec(folder).family
    ours, theirs = (SafetensorsReader(one, family, dtype=torch.float32) for one in (folder, plain))
    ours.check()
    assert ours.files.shapes == theirs.files.shapes
    for name, tensor in published.tensors_in(plain).items():
        for part, view in theirs.views(name, tensor).items():
            assert torch.equal(ours.read(part), view), part


@pytest.mark.parametrize("case", CASES)
def test_the_export_command_writes_a_bf16_copy(folders, tmp_path, monkeypatch, case):
    monkeypatch.setattr(export_module, "_FILE_BYTES", 100_000)
    export(Path(folders(case)[0]), tmp_path / "copy")
    assert_unquantized(tmp_path / "copy", folders(case)[1])
    check_weights(str(tmp_path / "copy"), read_model_spec(str(tmp_path / "copy")), "hf_model", download=False)


@pytest.mark.parametrize(
    "case", ["gpt-oss-20b", "Ministral-3-3B-Instruct", "Qwen3-30B-A3B-FP8, with DeepSeek-V3.1's powers of 2"]
)
def test_transformers_reads_the_test_folders_as_we_do(folders, case):
    folder, plain = folders(case)
    wanted = published.load(plain)
    options = json.loads(Path(folder, "config.json").read_text())["quantization_config"] | {"dequantize": True}
    kind = transformers.Mxfp4Config if case == "gpt-oss-20b" else transformers.FineGrainedFP8Config
    model = type(wanted).from_pretrained(folder, dtype=torch.float32, quantization_config=kind(**options))
    torch.testing.assert_close(model.float().state_dict(), wanted.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        ("gpt-oss-20b", layout()),
        pytest.param("Kimi-K2.5", layout(cp=2, **EP2), marks=slow),
        pytest.param("gpt-oss-20b", layout(cp=2, **EP2), marks=slow),
        pytest.param("GLM-4.5-Air-FP8", layout(tp=2, pp=2, sequence_parallel=True), marks=slow),
    ],
)
def test_gradients_samples_and_export(folders, case, shape):
    folder, plain = folders(case)
    assert "quantiz" not in json.dumps(published.check(folder, shape, reference=plain)[1])


def exported_in_bf16(folder, out, **options):
    with mock.patch.object(export_module, "_FILE_BYTES", 6_000):  # The MTP layer then has a file of its own.
        new_engine(folder, bf16=True, **options).export(out)


def test_a_bf16_run_exports_bf16_with_the_mtp_layer_decoded(folders, tmp_path):
    folder, plain = folders("DeepSeek-V3")
    on_ranks(2, exported_in_bf16, folder, tmp_path / "out", **layout(tp=2, sequence_parallel=True)[1])
    assert_unquantized(tmp_path / "out", plain)
    tensors = published.tensors_in(tmp_path / "out")
    assert all(tensor.dtype == torch.bfloat16 for name, tensor in tensors.items() if "correction_bias" not in name)
    assert (
        json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"].keys() == tensors.keys()
    )


@slow
def test_a_lora_run_with_a_teacher_resumes_and_exports_as_on_the_decoded_folder(folders, tmp_path):
    """The quantized folder is the policy's base, the reference and the teacher, and the embedded sampler copies it."""
    found = []
    for folder in folders("gpt-oss-20b"):
        (place := tmp_path / Path(folder).name).mkdir()
        config = {"hf_model": folder, "tokenizer_type": "NullTokenizer", "vocab_size": oracle.VOCAB, "lr": 1e-2}
        config |= {"train_iters": 2, "global_batch_size": 8, "seq_length": 16, "lr_decay_style": "constant"}
        rl = {"prompts": "generated:successors", "rewards": {"regex": {"pattern": "[12]"}}, "max_new_tokens": 2}
        rl |= {"lora": {"rank": 2}, "teacher": {"hf_model": folder}, "sampler": "embedded", "group_size": 4}
        rl["losses"] = {"grpo": {}, "kl": {}, "distill": {}}
        (place / "run.yaml").write_text(json.dumps(config | {"rl": rl}))
        if not found:
            train(place, "train_iters=1", config="run.yaml")
        train(place, config="run.yaml")
        Command(place, "export", "run", "out").wait()
        assert "quantiz" not in (place / "out/config.json").read_text()
        found.append(published.tensors_in(place / "out"))
    torch.testing.assert_close(*found, atol=0, rtol=0)
    assert not torch.equal(found[0][MTP.replace("2", "0")], published.tensors_in(folder)[MTP.replace("2", "0")])


def with_weights(weights):
    return KIMIS_INT4 | {"config_groups": {"group_0": {"weights": INT4 | weights}}}


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"load_in_4bit": True}, "load_in_4bit"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        (BLOCK_FP8 | {"fmt": "e5m2"}, "e5m2"),
        (BLOCK_FP8 | {"weight_block_size": [0, 128]}, r"blocks of size \[0, 128\]"),
        (BLOCK_FP8 | {"hadamard": True}, "hadamard"),
        (KIMIS_INT4 | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (KIMIS_INT4 | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (KIMIS_INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (with_weights({"symmetric": False}), "symmetric: False"),
        (with_weights({"actorder": "group"}), "actorder: 'group'"),
        (with_weights({"num_bits": 8}), "num_bits: 8"),
    ],
)
def test_another_format_is_refused_by_name_without_its_weights(tmp_path, quantization, message):
    config = shrunk(CONFIGS["Qwen/Qwen3-8B"]) | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"quantized with .*{message}.*The formats that load") as raised:
        check_weights(str(tmp_path), read_model_spec(str(tmp_path)), "hf_model", download=False)
    assert not isinstance(raised.value, MissingHereError)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale_inv": None}, "has no .*o_proj.weight_scale_inv"),
        ({"weight_scale_inv": torch.ones(1, 1)}, "doesn't fit its quantization config"),
        ({"weight_scale_inv": torch.ones(2, 1, dtype=torch.int32)}, "in I32"),
        ({"weight": torch.ones(160, 24)}, "no place, such as .*weight_scale_inv"),
        ({"weight": torch.ones(160, 12, dtype=torch.int8)}, "quantized to I8"),
        ({"pre_quant_scale": torch.ones(24)}, "no place, such as .*pre_quant_scale"),
    ],
)
def test_tensors_that_dont_fit_the_format_are_refused(folders, tmp_path, change, message):
    folder = str(shutil.copytree(folders("DeepSeek-V3")[0], tmp_path / "model"))
    tensors = published.tensors_in(folder) | {f"model.layers.0.self_attn.o_proj.{end}": t for end, t in change.items()}
    published.rewrite(folder, {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(InputError, match=message):
        check_weights(folder, read_model_spec(folder), "hf_model", download=False)
