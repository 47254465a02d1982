"""Qwen3-Next and Qwen3.5 as they are published, and Megatron's own recurrent modules in a user's model."""

import json

import peft
import pytest
import torch
import yaml
from support import ROOT, adapters, oracle, published
from support.parity import ALL_TERMS, EP2, RECOMPUTED, check, train
from support.ranks import layout, new_engine, on_ranks
from support.trees import assert_shared, samples_of

from megatron_rl import local_layer_spec
from megatron_rl.models.mixers import gated_delta_net
from megatron_rl.models.spec import read_model_spec

pytestmark = pytest.mark.skipif(not gated_delta_net.is_in_megatron(), reason="needs megatron-core 0.21")
slow = pytest.mark.slow

CONFIGS = yaml.safe_load((ROOT / "tests/reference/recurrent_configs.yaml").read_text())
NEXT, DENSE, MOE = CONFIGS
SIZES = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 48, "linear_value_head_dim": 12}
SP = {"sequence_parallel": True}


def write(name, folder):
    sizes = SIZES | ({"linear_num_value_heads": 12} if name == DENSE else {"shared_expert_intermediate_size": 12})
    sizes |= {"num_hidden_layers": 2, "full_attention_interval": 2}
    sizes |= {} if name == NEXT else {"layer_types": ["linear_attention", "full_attention"]}
    published.write(published.shrunk(CONFIGS[name], **sizes), folder, centred_norms=[r"(?<!linear_attn\.)norm\."])
    tensors = published.tensors_in(folder)
    if name == MOE:  # Its files hold a layer's experts stacked.
        tensors = published.load(folder).state_dict()
    # Wide keys and large convolutions keep a query's product with its key away from 0. Near 0 the output norm magnifies
    # rounding, and transformers' own gradients in float32 differ from those in float64 by 4e-5.
    tensors |= {key: 10 * tensor for key, tensor in tensors.items() if "conv1d" in key}
    tensors["mtp.fc.weight"] = torch.randn(32, 64)
    published.rewrite(folder, tensors)
    projection = "model.layers.0.linear_attn.in_proj_qkvz" if name == NEXT else "layers.0.linear_attn.in_proj_qkv"
    assert any(key.endswith(f"{projection}.weight") for key in tensors)
    return str(folder)


@pytest.mark.parametrize(("name", "billions"), [(NEXT, 79.7), (DENSE, 26.9), (MOE, 34.7)])
def test_the_real_config_is_read(tmp_path, name, billions):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    assert read_model_spec(str(tmp_path)).parameters() / 1e9 == pytest.approx(billions, abs=0.05)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param(NEXT, layout(tp=2, **SP), id="next-tp2-sp"),
        pytest.param(DENSE, layout(tp=2), id="dense-tp2", marks=slow),
        pytest.param(NEXT, layout(tp=2, cp=2, **SP, **EP2, **RECOMPUTED), id="next-tp2-cp2-ep2", marks=slow),
        pytest.param(NEXT, layout(pp=2, cp=2, **EP2), id="next-pp2-cp2-ep2", marks=slow),
        pytest.param(MOE, layout(pp=2, cp=2, **EP2), id="moe-pp2-cp2-ep2", marks=slow),
    ],
)
def test_gradients_samples_and_export(tmp_path, name, shape):
    metrics, _ = published.check(write(name, tmp_path), shape)
    assert metrics["tokens/computed"] < 0.8 * metrics["tokens/given"]


@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
def test_unshared_rows_under_cp(models, packing):
    model = models["qwen3_next"]
    check(model, oracle.make_samples(model), ALL_TERMS, layout(cp=2), packing=packing, micro_batch_size=4)


def adapted_and_exported(model, folder, out, **options):
    engine = new_engine(model, lora={"adapter": folder}, micro_batch_size=6, **options)
    engine.export(out / "adapter", adapter=True)
    engine.export(out / "merged")
    return engine.forward_backward(samples_of(model), ALL_TERMS), engine.gradients()


@slow
def test_lora_on_the_interleaved_projections(tmp_path):
    model = write(NEXT, tmp_path / "model")
    reference, folder = adapters.adapted(model, ("in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"))
    results = on_ranks(2, adapted_and_exported, model, folder, tmp_path, **layout(tp=2, **SP)[1])
    oracle.assert_matches(results, adapters.expected(reference, samples_of(model), ALL_TERMS))
    assert_shared(results)
    tokens = samples_of(model)[0]["tokens"]
    read_again = peft.PeftModel.from_pretrained(adapters.base_of(model), tmp_path / "adapter")
    for exported in (read_again, oracle.load(tmp_path / "merged")):
        found, wanted = (oracle.logprobs(one, tokens) for one in (exported, reference))
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def megatrons_layers(config, vp_stage):
    """Megatron's own Gated DeltaNet, built as if flash-linear-attention were there. It can't run its own pass."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    common.HAVE_FLA, gdn.chunk_gated_delta_rule = True, object()
    block = local_layer_spec(config, vp_stage=vp_stage)
    for layer in block.layer_specs[::2]:
        layer.submodules.self_attention.module = gdn.GatedDeltaNet
    return block


@pytest.mark.parametrize("shares", [True, False], ids=["shared", "packed"])
def test_megatrons_own_gated_delta_net(models, shares):
    model, options = models["qwen3_5"], {"micro_batch_size": 6, "share_prefixes": shares}
    results = check(model, samples_of(model), ALL_TERMS, layout(tp=2), spec=[__name__, "megatrons_layers"], **options)
    assert shares == (results[0][0]["tokens/computed"] < results[0][0]["tokens/given"])


def layers_with_a_subclass(config, vp_stage):
    block = local_layer_spec(config, vp_stage=vp_stage)
    mixer = block.layer_specs[0].submodules.self_attention
    mixer.module = type("Changed", (mixer.module,), {"__module__": __name__})
    return block


def test_a_subclass_gets_no_prefix_trees(models):
    model, options = models["qwen3_5"], {"spec": [__name__, "layers_with_a_subclass"]}
    with pytest.raises(AssertionError, match="which your own Changed rules out"):
        on_ranks(1, train, model, samples_of(model), ALL_TERMS, max_tokens_per_micro_batch=64, **options)
