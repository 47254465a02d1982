"""LoRA against the peft package."""

import json
import shutil
from unittest import mock

import peft
import pytest
import torch
from support import adapters, oracle
from support.adapters import EVERY_LINEAR, adapted
from support.commands import ONE_RANK, Command, gain, train
from support.oracle import assert_matches, make_samples
from support.parity import ALL_TERMS, EP2, LAYOUTS, MOE_LAYOUTS, OVERLAPPED, RECOMPUTED
from support.ranks import layout, new_engine, on_ranks
from support.te import close_te_worlds, on_te_ranks
from support.trees import samples_of

from megatron_rl import InputError
from megatron_rl.training.prepare import prepare_run

SP = {"sequence_parallel": True}
LATENT = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "shared_experts.up_proj")


def step(model, samples, **options):
    engine = new_engine(model, lr=1e-3, **options)
    metrics, gradients = engine.forward_backward(samples, ALL_TERMS), engine.gradients()
    return metrics, gradients, engine.optim_step()["grad_norm"]


def check(model, shape, targets=EVERY_LINEAR, samples=None, run=on_ranks, **options):
    (reference, folder), samples = adapted(model, targets), samples or make_samples(model)
    results = run(shape[0], step, model, samples, lora={"adapter": folder}, **shape[1], **options)
    wanted = adapters.expected(reference, samples, ALL_TERMS)
    assert_matches([result[:2] for result in results], wanted)
    assert results[0][2] == pytest.approx(oracle.norm(wanted[1]), rel=1e-5)  # A replicated factor counts once.


def cases(layouts, quick, slow):
    return [pytest.param(layouts[name], id=name, marks=[pytest.mark.slow] * (name in slow)) for name in quick + slow]


@pytest.mark.parametrize(
    "shape", cases(LAYOUTS, ["one", "tp2", "tp2-sp"], ["tp2-cp2-sp-recomputed", "pp2-dp2-virtual-overlapped"])
)
def test_dense_gradients(models, shape):
    check(models["qwen2"], shape)
    check(models["qwen3"], shape, samples=samples_of(models["qwen3"]), micro_batch_size=6)


@pytest.mark.parametrize(
    "shape", cases(MOE_LAYOUTS, ["ep2-folded-into-tp2"], ["ep2-tp2", "tp2-whole-experts", "ep2-cp2"])
)
def test_experts_gradients(models, shape):
    check(models["moe"], shape)


@pytest.mark.parametrize("targets", [("v_proj",), ("lm_head",), ("layers.3.mlp.up_proj",)])
def test_one_target_alone_on_a_tied_pipeline(models, targets):
    check(models["qwen3"], layout(pp=2, **RECOMPUTED), targets)


def widths_of_head(model):
    from megatron_rl.head.source import Gradients

    widths = []

    def add(sink, *arguments, real=Gradients.add):
        widths.append((sink.source.values.shape[1], sink.sum_WH.shape[1]))
        real(sink, *arguments)

    with mock.patch.object(Gradients, "add", add):
        step(model, make_samples(model), lora={"rank": 2, "targets": ["lm_head"]})
    return set(widths)


def test_an_adapted_output_layer_keeps_the_fused_head_and_sums_only_the_adapters_gradient(models):
    assert on_ranks(1, widths_of_head, models["qwen3"]) == [{(32 + 2, 2)}]


def test_latent_attention(models):
    check(models["deepseek_v3"], layout(tp=2), LATENT)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real fused attention has no float32")
def test_transformer_engines_layers(models):
    engine = {"transformer_impl": "transformer_engine", "run": on_te_ranks}
    check(models["qwen3"], layout(tp=2, **SP), **engine)
    check(models["moe"], layout(tp=2, moe_grouped_gemm=True, **SP), **engine)
    check(models["moe"], layout(dp=2, moe_grouped_gemm=True, **EP2), **engine)
    close_te_worlds()


def three_steps(model, samples, out, **options):
    engine = new_engine(model, lr=1e-2, adam_eps=1e-3, lora={"rank": 2, "targets": list(EVERY_LINEAR)}, **options)
    for _ in range(3):
        engine.forward_backward(samples, {"cross_entropy": {}, "kl": {}})
        engine.optim_step()
    engine.export(out / "adapter", adapter=True)
    engine.export(out / "merged")
    trained = [shard for shard in engine._learner.exporter.shards if shard.weight.requires_grad]
    assert not any(
        hasattr(shard.weight, "main_grad")
        for shard in engine._learner.exporter.shards
        if not shard.weight.requires_grad
    )
    held = [(piece, shard.values(piece).cpu()) for shard in trained for piece in shard.pieces]
    reference = [one["reference_logprobs"] for one in engine.complete(samples, "kl")]
    return held, engine.forward(samples), reference, engine.sample([[1, 2]], max_new_tokens=4)[0]


@pytest.mark.parametrize(
    "shape", [layout(tp=2, pp=2), pytest.param(layout(tp=2, dp=2, **SP, **OVERLAPPED), marks=pytest.mark.slow)]
)
def test_training_from_the_seed_and_both_exports(models, tmp_path, shape):
    model, samples = models["qwen3"], [{"tokens": sample["tokens"]} for sample in make_samples(models["qwen3"])]
    results = on_ranks(shape[0], three_steps, model, samples, tmp_path, **shape[1])
    on_ranks(1, three_steps, model, samples, tmp_path / "alone")
    tensors = adapters.tensors_in(tmp_path / "adapter")
    torch.testing.assert_close(tensors, adapters.tensors_in(tmp_path / "alone/adapter"), atol=1e-5, rtol=0)
    for held, *_ in results:  # Every replica equals the one that was exported.
        assert all(torch.equal(values, tensors[piece.name][piece.of_whole()]) for piece, values in held)
    _, logprobs, reference, drawn = results[0]
    loaded = peft.PeftModel.from_pretrained(oracle.load(model), tmp_path / "adapter")
    for theirs, ours in (
        (loaded, logprobs),
        (oracle.load(tmp_path / "merged"), logprobs),
        (oracle.load(model), reference),
    ):
        wanted = [oracle.logprobs(theirs, sample["tokens"]).float() for sample in samples]
        torch.testing.assert_close(ours, wanted, atol=1e-5, rtol=0)
    assert not torch.allclose(logprobs[1], reference[1], atol=1e-2)
    wanted = oracle.logprobs(loaded, drawn["tokens"])[2:].tolist()
    assert drawn["sampling_logprobs"][2:] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
def test_a_run_learns_resumes_under_another_layout_and_exports(tmp_path):
    options = ["rl.lora={rank: 4, targets: [v_proj, down_proj, lm_head]}", "rl.losses.kl.weight=1e-3", "lr=2e-2"]
    whole = train(tmp_path, *ONE_RANK, *options, "train_iters=16", save="whole")
    assert gain(whole) > 0.2
    train(tmp_path, *options, "train_iters=2")
    resumed = train(tmp_path, *ONE_RANK, *options, "train_iters=4", "rl.sampler=embedded")
    assert [line["loss/kl"] for line in resumed] == pytest.approx(
        [line["loss/kl"] for line in whole[:4]], rel=1e-3, abs=1e-9
    )
    for flags in (["merged"], ["adapter", "--adapter"]):
        Command(tmp_path, "export", "run", *flags).wait()
    assert len(adapters.tensors_in(tmp_path / "adapter")) == 10
    assert oracle.load(tmp_path / "merged").lm_head.weight.isfinite().all()
    assert "All agree" in Command(tmp_path, "verify", "tiny", *options).wait()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"use_dora": True}, "sets use_dora"), ({"r": 4}, "doesn't fit this model"), ({"lora_alpha": ...}, "is damaged")],
)
def test_a_folder_that_would_be_misread_is_refused(models, tmp_path, change, message):
    folder = shutil.copytree(adapted(models["qwen2"])[1], tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text()) | change
    (folder / "adapter_config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
    with pytest.raises(InputError, match=message):
        prepare_run("base", [f"hf_model={models['qwen2']}", "seq_length=64", f"rl.lora.adapter={folder}"])


def test_an_unknown_target_is_named():
    with pytest.raises(InputError, match="rl.lora.targets: .* Did you mean 'q_proj'"):
        prepare_run("tiny", ["rl.lora.targets=[qproj]"])
