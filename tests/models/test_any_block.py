"""Models that Megatron's own arguments describe, with or without a Hugging Face family."""

import pytest
import torch
from support import ROOT
from support.commands import Command, gain, history
from support.plain import VOCAB, plain_model
from support.ranks import layout, new_engine, on_ranks, use_layout

import megatron_rl
from megatron_rl import InputError
from megatron_rl.commands.verify.compare import compare
from megatron_rl.training.prepare import prepare_run

SIZE = "--num-layers 2 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 64"
SIZE += f" --vocab-size {VOCAB} --tokenizer-type NullTokenizer --make-vocab-size-divisible-by 4"
RL = """
save: run
lr: 1.0e-2
min_lr: 0
train_iters: 16
lr_decay_style: constant
rl: {prompts: 'generated:successors', rewards: {regex: {pattern: '^1'}}, group_size: 32, max_new_tokens: 2}
"""
OWN = ROOT / "examples/own_model.py"
EXPERTS = "--num-experts 4 --moe-shared-expert-intermediate-size 8 --moe-layer-freq [0]+[1] --disable-bias-linear"
BLOCKS = {
    "squared-relu": "--squared-relu --apply-layernorm-1p --position-embedding-type rope --rotary-percent 0.5",
    "sinks": "--window-size 5,0 --window-attn-skip-freq 2 --softmax-type off-by-one --position-embedding-type yarn "
    "--rotary-scaling-factor 4 --quick-geglu",
    "latent": f"--multi-latent-attention --q-lora-rank 8 --position-embedding-type rope {EXPERTS} --mtp-num-layers 1 "
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-aux-loss-coeff 0.1",
    "spec": f"--spec {OWN} sandwich_layers",
}


def prepared_run_of(tmp_path, flags, *overrides):
    (tmp_path / "rl.yaml").write_text(RL)
    return prepare_run(
        str(tmp_path / "rl.yaml"), [*overrides, "--", *f"{SIZE} --global-batch-size 128 {flags}".split()]
    )


def engine_of(prepared, **changes):
    use_layout(prepared.config.engine_options)
    return megatron_rl.Engine(**prepared.config.engine_options | changes)


def compared(prepared):
    use_layout({"verify_parallel_size": 2})
    errors, _ = compare(prepared.config, prepared.plan, torch.float32)
    use_layout(prepared.config.engine_options | {"verify_parallel_size": 3})
    return errors


@pytest.mark.parametrize("name", [*BLOCKS, "provider"])
def test_a_model_with_no_family_is_verified_against_one_rank(tmp_path, name):
    flags = BLOCKS.get(name, "") + " --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    prepared = prepared_run_of(tmp_path, flags, *([] if name in BLOCKS else [f"rl.model_provider={OWN}:build"]))
    assert prepared.plan.spec.family is None
    errors = on_ranks(4, compared, prepared)[0]
    assert len(errors) > 10 and max(errors.values()) < 1e-5


def drawn_and_counted(prepared):
    engine = engine_of(prepared)
    samples = engine.sample([[1, 2, 3, 4, 5, 6, 7], [8]], max_new_tokens=6, num_samples=2)
    logprobs = engine.forward(samples)
    engine.forward_backward(samples, "cross_entropy")
    with pytest.raises(InputError, match="needs a Hugging Face family"):
        engine.export("unused")
    return samples, logprobs, sum(gradient.numel() for gradient in engine.gradients().values())


@pytest.mark.parametrize("name", [*BLOCKS, "provider"])
def test_a_model_with_no_family_samples_and_is_counted(tmp_path, name):
    flags = BLOCKS.get(name, "") + " --pipeline-model-parallel-size 2 --init-method-std 0.3"
    prepared = prepared_run_of(tmp_path, flags, *([] if name in BLOCKS else [f"rl.model_provider={OWN}:build"]))
    samples, logprobs, count = on_ranks(2, drawn_and_counted, prepared)[0]
    torch.testing.assert_close([torch.tensor(one["sampling_logprobs"]) for one in samples], logprobs, atol=1e-5, rtol=0)
    assert count == prepared.plan.spec.parameters() + (2 * 32 if name == "spec" else 0)


def with_plain_megatron(folder, save, **settings):
    """Log-probs and MTP weights, after a save or a load by megatron-core alone."""
    from megatron.core import dist_checkpointing

    model = plain_model(gpt={"share_embeddings_and_output_weights": True}, **settings).module.eval()
    if save:
        folder.mkdir()
        dist_checkpointing.save(model.sharded_state_dict(), str(folder))
    else:
        for parameter in model.parameters():
            parameter.data.zero_()
        loaded = dist_checkpointing.load(model.sharded_state_dict(), str(folder))
        assert loaded["checkpoint_version"] == 3
        model.load_state_dict({name: loaded[name] for name in model.state_dict() if name in loaded}, strict=False)
    mtp = {name: parameter.detach().cpu() for name, parameter in model.named_parameters() if name.startswith("mtp.")}
    return megatron_rl.Hooks(model).logprobs([{"tokens": [1, 2, 3, 4]}])[0], mtp


def after_loading(prepared, folder):
    return engine_of(prepared, load=folder).forward([{"tokens": [1, 2, 3, 4]}])[0]


@pytest.mark.slow
def test_megatrons_default_block_trains_from_its_own_script_and_goes_back(tmp_path):
    before, mtp = on_ranks(1, with_plain_megatron, tmp_path / "pretrained", True, mtp_num_layers=1)[0]
    prepared = prepared_run_of(tmp_path, "--no-bias-gelu-fusion")  # The plain model's GELU is the exact one.
    torch.testing.assert_close(
        on_ranks(1, after_loading, prepared, tmp_path / "pretrained")[0], before, atol=1e-5, rtol=0
    )
    flags = f"{SIZE} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --global-batch-size 128"
    flags += " --micro-batch-size 64 --lr 3e-1 --min-lr 3e-2 --train-iters 500000 --mtp-num-layers 1 --load pretrained"
    Command(tmp_path, "train", "rl.yaml", "--", *flags.split()).wait()
    assert gain(history(tmp_path / "run")) > 0.2
    after, kept = on_ranks(1, with_plain_megatron, tmp_path / "run/iter_0000016", False, mtp_num_layers=1)[0]
    torch.testing.assert_close(on_ranks(1, after_loading, prepared, tmp_path / "run")[0], after, atol=1e-5, rtol=0)
    torch.testing.assert_close(kept, mtp, atol=0, rtol=0)
    assert mtp and not torch.allclose(after, before)


def gradients(**options):
    shape = {"num_layers": 3, "hidden_size": 16, "num_attention_heads": 2, "vocab_size": VOCAB, "squared_relu": True}
    engine = new_engine(None, **shape, **options)
    engine.forward_backward([{"tokens": [1, 2, 3, 4, 5]}, {"tokens": [6, 7, 8]}], "cross_entropy")
    return [len(core.decoder.layers) for core in engine._policy.unwrapped_chunks()], engine.gradients()


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        (
            {"pipeline_model_parallel_layout": "E|t*2|t,m|L", "num_virtual_stages_per_pipeline_rank": 2},
            [[0, 1], [2, 0]],
        ),
        ({"account_for_loss_in_pipeline_split": True}, [[2], [1]]),
    ],
)
def test_megatrons_pipeline_layouts(options, layers):
    results = on_ranks(2, gradients, **layout(pp=2)[1], **options)
    assert [held for held, _ in results] == layers
    torch.testing.assert_close(results[0][1], on_ranks(1, gradients)[0][1], atol=1e-6, rtol=1e-5)
