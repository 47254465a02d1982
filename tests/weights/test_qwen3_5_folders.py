"""Qwen3.5 as it is published: with two kinds of float32 tensors among bf16 ones, and with a vision model."""

import json
import shutil

import pytest
import torch
from megatron.core import dist_checkpointing
from safetensors.torch import load_file, save_file
from support.ranks import layout, new_engine, on_ranks
from support.te import close_te_worlds, on_te_ranks

from megatron_rl import InputError
from megatron_rl.models.mixers import gated_delta_net
from megatron_rl.models.spec import read_model_spec
from megatron_rl.samplers.embedded import EmbeddedSampler

pytestmark = pytest.mark.skipif(not gated_delta_net.is_in_megatron(), reason="needs megatron-core 0.21")

FLOAT32 = ("A_log", "linear_attn.norm.weight")
SAMPLES = [{"tokens": [3, 1, 4, 1, 5, 9, 2, 6]}, {"tokens": [2, 7, 1, 8]}]


def in_bf16(models, folder, but=FLOAT32):
    shutil.copytree(models["qwen3_5"], folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor if name.endswith(but) else tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return tensors


def step(engine):
    engine.forward_backward(SAMPLES, "cross_entropy")
    engine.optim_step()


def export_and_sampler_weights(folder, out):
    engine = new_engine(folder, bf16=True)
    engine.export(out)
    sampler = EmbeddedSampler(read_model_spec(folder), torch.bfloat16, engine.vocab_size, 1)
    sampler.update_weights(engine)
    return {name: tensor.cpu() for name, tensor in sampler._model.state_dict().items() if name.endswith(FLOAT32)}


@pytest.mark.parametrize("float32", [FLOAT32, ()])
def test_a_bf16_run_exports_and_samples_in_the_sources_precision(models, tmp_path, float32):
    tensors = in_bf16(models, tmp_path / "source", float32)
    (sampled_with,) = on_ranks(1, export_and_sampler_weights, str(tmp_path / "source"), tmp_path / "out")
    # The norm is held less 1, which may cost float32's last bit.
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), tensors, atol=1e-7, rtol=0)
    wanted = {name: tensor.float() for name, tensor in tensors.items() if name.endswith(FLOAT32)}
    torch.testing.assert_close(sampled_with, wanted, atol=1e-7, rtol=0)


def unbroken_and_resumed(folder, out, **options):
    options |= {"bf16": True, "lr": 1e-4, "weight_decay": 0.0}
    unbroken, resumed = new_engine(folder, **options), new_engine(folder, **options)
    step(unbroken)
    unbroken.export(out / "first")
    unbroken.save_state(out / "state")
    resumed.load_state(out / "state")
    for name, engine in {"unbroken": unbroken, "resumed": resumed}.items():
        step(engine)
        engine.export(out / name)


@pytest.fixture(scope="module", autouse=True)
def _close_te_worlds():
    yield
    close_te_worlds()


@pytest.mark.parametrize(
    ("run", "shape"),
    [
        (on_ranks, layout(tp=2)),
        (on_ranks, layout(dp=2, use_distributed_optimizer=True)),
        pytest.param(on_te_ranks, layout(transformer_impl="transformer_engine"), marks=pytest.mark.slow),
    ],
)
def test_the_float32_tensors_take_small_steps_and_resume(models, tmp_path, run, shape):
    tensors = in_bf16(models, tmp_path / "source")
    run(shape[0], unbroken_and_resumed, str(tmp_path / "source"), tmp_path, **shape[1])
    first, unbroken, resumed = (
        load_file(tmp_path / name / "model.safetensors") for name in ("first", "unbroken", "resumed")
    )
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    for name in filter(lambda name: name.endswith(FLOAT32), tensors):
        # Adam's first step moves each entry by lr, which bf16 could not hold.
        assert float((first[name] - tensors[name]).abs().median()) == pytest.approx(1e-4, rel=0.02)


def resumed_from_bf16(folder, out):
    """Save as a release did that held every weight in bf16, and resume from that."""
    from megatron.core.transformer.module import Float16Module

    from megatron_rl.models import build

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "Float16Module", lambda config, model: Float16Module(config, model.bfloat16()))
        earlier = new_engine(folder, bf16=True, lr=1e-4)
    step(earlier)
    earlier.save_state(out / "state")
    stored = dist_checkpointing.load_tensors_metadata(str(out / "state"))
    assert {entry.dtype for key, entry in stored.items() if key.startswith("decoder.")} == {torch.bfloat16}
    resumed = new_engine(folder, bf16=True, lr=1e-4)
    resumed.load_state(out / "state")
    resumed.export(out / "export")
    return [
        weight.main_param.cpu()
        for name, weight in earlier._policy.unwrapped_chunks()[0].named_parameters()
        if "A_log" in name
    ]


def test_a_checkpoint_that_holds_them_in_bf16_resumes_from_its_master_weights(models, tmp_path):
    in_bf16(models, tmp_path / "source")
    (masters,) = on_ranks(1, resumed_from_bf16, str(tmp_path / "source"), tmp_path)
    exported = load_file(tmp_path / "export/model.safetensors")
    torch.testing.assert_close(
        [exported[name] for name in sorted(exported) if "A_log" in name], masters, atol=0, rtol=0
    )


def export_without_source(folder, out):
    engine = new_engine(str(folder))
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"needs its vision model.*has no model\.safetensors"):
        engine.export(out)


def test_an_export_that_would_lack_the_vision_model_is_refused(models, tmp_path):
    folder = shutil.copytree(models["qwen3_5"], tmp_path / "source")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text, "vision_config": {}}))
    on_ranks(1, export_without_source, folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
