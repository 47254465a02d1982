"""LoRA where transformers fuses or stacks matrices: GPT-2, and the experts of most recent families."""

import functools
import json
import shutil
import warnings

import peft
import pytest
import torch
from safetensors.torch import save_file
from support import adapters, gemma, oracle, published
from support.commands import Command
from support.parity import EP2
from support.published import KIMI, QWEN_VL_MOE
from support.ranks import layout, new_engine, on_ranks, use_layout
from support.te import close_te_worlds, on_te_ranks

from megatron_rl import InputError
from megatron_rl.commands.export import export
from megatron_rl.learner.lora.plan import LoraOptions, plan_lora
from megatron_rl.learner.lora.stacked import stack
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.mixers import gated_delta_net
from megatron_rl.models.spec import read_model_spec

slow = pytest.mark.slow
TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
SP = {"sequence_parallel": True}
THEIR_TARGETS = {
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True},
    "gpt_oss": {"target_modules": "all-linear", "target_parameters": BOTH},
    "gemma4_moe": {"target_modules": r"model\.language_model\..*(attn|mlp)\.\w+_proj", "target_parameters": BOTH},
    QWEN_VL_MOE: {"target_modules": ["q_proj", "o_proj"], "target_parameters": BOTH},
}


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    @functools.cache
    def folder(name):
        if name in ("qwen3_5_moe", "nemotron_h") and not gated_delta_net.is_in_megatron():
            pytest.skip("needs megatron-core 0.21")
        if name == "gemma4_moe":
            return gemma.folder_of("4-26B-A4B")
        return published.write_published(name, tmp_path_factory.mktemp("model")) if "/" in name else models[name]

    return folder


def plan_of(model, **options):
    return plan_lora(LoraOptions(**options), Arguments(hf_model=model), read_model_spec(model))[0]


def adapted(model, folder, **targets):
    """Return a PEFT model whose B is not 0, and save it."""
    torch.manual_seed(0)
    reference = peft.get_peft_model(published.load(model), peft.LoraConfig(r=3, lora_alpha=5, **targets)).eval()
    for name, parameter in reference.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    reference.save_pretrained(folder)
    return reference


def train_and_export(model, lora, out, **options):
    engine = new_engine(model, lr=2e-2, lora=lora, micro_batch_size=6, **options)
    engine.forward_backward(published.samples(), "cross_entropy")
    gradients = engine.gradients()
    engine.optim_step()
    engine.export(out / "adapter", adapter=True)
    engine.export(out / "merged")
    engine.save_state(out / "state")
    return gradients, engine.forward([{"tokens": TOKENS}])[0]


def assert_exports_give(logprobs, model, out):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        loaded = peft.PeftModel.from_pretrained(published.load(model), out / "adapter")
    for theirs in (loaded, published.load(out / "merged")):
        torch.testing.assert_close(logprobs, oracle.logprobs(theirs, TOKENS).detach().float(), atol=1e-5, rtol=0)


def check(model, targets, shape, out, run=on_ranks):
    reference, lora = adapted(model, out / "theirs", **targets), {"adapter": str(out / "theirs")}
    gradients, logprobs = run(shape[0], train_and_export, model, lora, out, **shape[1])[0]
    oracle.expected(reference, published.samples(), {"cross_entropy": {}})
    wanted = {name: parameter.grad for name, parameter in reference.named_parameters() if "lora_" in name}
    wanted = {name.replace(".default", "").replace(".language_model", ""): one for name, one in wanted.items()}
    oracle.assert_tensors_match(stack(gradients, plan_of(model, **lora).stacks, 3), wanted)
    assert_exports_give(logprobs, model, out)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("gpt2", layout()),
        pytest.param("gpt2", layout(tp=2), marks=slow),
        pytest.param(QWEN_VL_MOE, layout(tp=2, **SP), marks=slow),
        pytest.param("gpt_oss", layout(tp=2, expert_tensor_parallel_size=1, **SP, **EP2), marks=slow),
        pytest.param("gpt_oss", layout(pp=2, cp=2, **EP2), marks=slow),
        pytest.param("gemma4_moe", layout(), marks=slow),
    ],
)
def test_pefts_gradients_and_both_exports(folders, tmp_path, name, shape):
    check(folders(name), THEIR_TARGETS[name], shape, tmp_path)


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real fused attention has no float32")
def test_transformer_engines_layers(folders, tmp_path):
    """GPT-2's LayerNorm is fused into the adapted product, and gpt-oss's experts are grouped."""
    shape = layout(transformer_impl="transformer_engine", moe_grouped_gemm=True)
    for name in ("gpt2", "gpt_oss"):
        check(folders(name), THEIR_TARGETS[name], shape, tmp_path / name, on_te_ranks)
    close_te_worlds()


def export_adapter(out):
    use_layout({})
    export(out / "state", out / "of-command", adapter=True)


@pytest.mark.parametrize(
    ("name", "targets", "rank"),
    [
        ("gpt_oss", [], 2),
        ("qwen3_5_moe", [], 4),
        pytest.param("gpt_oss", ["1.up_proj", "v_proj"], 4, marks=slow),
        pytest.param(KIMI, [], 4, marks=slow),
        pytest.param("nemotron_h", [], 2, marks=slow),
    ],
)
def test_adapters_from_the_seed_are_exported_stacked(folders, tmp_path, name, targets, rank):
    model = folders(name)
    ((_, logprobs),) = on_ranks(1, train_and_export, model, {"rank": 2, "targets": targets}, tmp_path)
    assert_exports_give(logprobs, model, tmp_path)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == rank
    tensors = adapters.tensors_in(tmp_path / "adapter")
    assert any(tensor.any() for key, tensor in tensors.items() if key.endswith(".experts.base_layer.lora_B.weight"))
    assert plan_of(model, adapter=str(tmp_path / "adapter")).exported_rank == rank
    on_ranks(1, export_adapter, tmp_path)
    torch.testing.assert_close(adapters.tensors_in(tmp_path / "of-command"), tensors, atol=0, rtol=0)


@pytest.mark.parametrize("parameter", BOTH)
def test_a_folder_that_adapts_one_stacked_parameter_is_told_by_its_shapes(folders, tmp_path, parameter):
    adapted(folders("gpt_oss"), tmp_path, target_modules=[], target_parameters=[f"1.mlp.{parameter}"])
    wanted = {f"model.layers.1.mlp.experts.{expert}.{parameter.removeprefix('experts.')}" for expert in range(4)}
    assert plan_of(folders("gpt_oss"), adapter=str(tmp_path)).modules.keys() == wanted


def test_stacked_factors_of_another_shape_are_refused(folders, tmp_path):
    adapted(folders("gpt_oss"), tmp_path / "whole", **THEIR_TARGETS["gpt_oss"])
    folder = shutil.copytree(tmp_path / "whole", tmp_path / "damaged")
    tensors = adapters.tensors_in(tmp_path / "whole")
    tensors["base_model.model.model.layers.2.mlp.experts.lora_A.weight"] = torch.ones(9, 48)
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"layers\.2\.mlp\.experts\.lora_[AB]\.weight, which is no adapter"):
        plan_of(folders("gpt_oss"), adapter=str(folder))


@slow
@pytest.mark.parametrize("name", ["gpt2", "gpt_oss"])
def test_verify_agrees(folders, tmp_path, name):
    config = {"hf_model": folders(name), "tokenizer_type": "NullTokenizer", "vocab_size": oracle.VOCAB}
    config |= {"train_iters": 1, "global_batch_size": 8, "seq_length": 16, "lr": 1e-3}
    rl = {"prompts": "generated:successors", "rewards": {"regex": {"pattern": "1"}}, "max_new_tokens": 2, "lora": True}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"rl": rl}))
    assert "All agree" in Command(tmp_path, "verify", "run.yaml").wait()
