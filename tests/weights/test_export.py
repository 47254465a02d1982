"""Weights out to a Hugging Face folder."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import oracle
from support.oracle import make_samples
from support.parity import EP2, OVERLAPPED, VIRTUAL
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import InputError


def exported(model, samples, out, **options):
    from megatron_rl.weights import export

    engine = new_engine(model, lr=0.0, **options)
    engine.forward_backward(samples, "cross_entropy")
    engine.optim_step()
    with mock.patch.object(export, "_FILE_BYTES", 20_000):
        engine.export(out)
    with pytest.raises(InputError, match="nothing is ever overwritten"):
        engine.export(out)
    return engine.forward(samples), new_engine(out, **options).forward(samples)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("llama", layout(bf16=True)),
        ("llama", layout(tp=2, dp=2, bf16=True, **OVERLAPPED)),
        ("qwen2", layout(tp=2)),
        ("qwen3", layout(pp=2, **VIRTUAL)),
        ("moe", layout(tp=2, dp=2, sequence_parallel=True, **EP2)),
    ],
)
def test_a_step_at_lr_0_exports_the_file_that_was_loaded(models, tmp_path, name, shape):
    samples, dtype = make_samples(models[name]), torch.bfloat16 if "bf16" in shape[1] else torch.float32
    before, after = on_ranks(shape[0], exported, models[name], samples, tmp_path / "out", **shape[1])[0]
    found = {key: value for path in (tmp_path / "out").glob("*.safetensors") for key, value in load_file(path).items()}
    wanted = {key: value.to(dtype) for key, value in load_file(Path(models[name]) / "model.safetensors").items()}
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
    torch.testing.assert_close(before, after, atol=0, rtol=0)
    tokens = torch.tensor([samples[1]["tokens"]])
    assert oracle.load(tmp_path / "out", "auto").dtype == dtype
    assert torch.equal(
        oracle.load(tmp_path / "out", dtype)(tokens).logits, oracle.load(models[name], dtype)(tokens).logits
    )
