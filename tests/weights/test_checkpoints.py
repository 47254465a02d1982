"""Checkpoints across layouts, and those of plain megatron-core."""

import pytest
import torch
from support.oracle import make_samples
from support.parity import EP2, OVERLAPPED, VIRTUAL
from support.ranks import layout, new_engine, on_ranks, use_layout

from megatron_rl import InputError
from megatron_rl.distributed import ranks

LOSSES = {"cross_entropy": {}, "kl": {"estimator": "k2"}, "distill": {"top_k": 5}}
SCHEDULE = {
    "lr": 1e-2,
    "train_iters": 6,
    "lr_decay_style": "cosine",
    "adam_eps": 1e-3,
    "teacher": {"kind": "ema", "tau": 0.3},
}


def steps(model, samples, count, load=None, save=None, **options):
    engine, history = new_engine(model, **SCHEDULE | options), []
    if load:
        engine.load_state(load)
    for step in range(count):
        history.append(engine.forward_backward(samples, LOSSES) | engine.optim_step())
        if save and step == 1:
            engine.save_state(save)
    return history


def bare(samples):
    return [{"tokens": s["tokens"], "loss_mask": s["loss_mask"]} for s in samples]


@pytest.mark.parametrize(
    ("name", "options", "saver", "loaders"),
    [
        ("qwen3", {}, layout(tp=2), [layout(pp=2, **VIRTUAL), layout(), layout(dp=2, **OVERLAPPED)]),
        ("llama", {}, layout(tp=2, dp=2, **OVERLAPPED), [layout(pp=2, make_vocab_size_divisible_by=128)]),
        ("llama", {"optimizer": "sgd"}, layout(pp=2), [layout()]),
        ("moe", {}, layout(dp=2, use_distributed_optimizer=True, **EP2), [layout(tp=2, sequence_parallel=True)]),
        ("qwen3", {"bf16": True}, layout(use_distributed_optimizer=True), [layout()]),
        ("qwen3", {"fp16": True, "initial_loss_scale": 64, "loss_scale_window": 3}, layout(), [layout()]),
    ],
)
def test_a_checkpoint_resumes_under_other_layouts(models, tmp_path, name, options, saver, loaders):
    samples = bare(make_samples(models[name]))
    wanted = on_ranks(saver[0], steps, models[name], samples, 4, save=tmp_path / "state", **saver[1], **options)[0]
    assert wanted[2]["loss/kl"] > 0
    for size, shape in loaders:
        found = on_ranks(size, steps, models[name], samples, 2, load=tmp_path / "state", **shape, **options)[0]
        assert found == [pytest.approx(metrics, rel=1e-5, abs=1e-6) for metrics in wanted[2:]]


def plain_checkpoint(directory, tokens, experts):
    """Megatron's own spec, initialisation and save, with nothing of ours but the CPU switch."""
    import torch.nn.functional as F
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    use_layout({"plain_parallel_size": experts})
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    shape = {"num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "num_query_groups": 2}
    block = {"normalization": "RMSNorm", "add_bias_linear": False, "qk_layernorm": bool(experts)}
    config = TransformerConfig(
        **shape, **block, gated_linear_unit=True, activation_func=F.silu, init_method_std=0.3, num_moe_experts=experts
    )
    spec = get_gpt_layer_local_spec(
        num_experts=experts, moe_grouped_gemm=False, normalization="RMSNorm", qk_layernorm=bool(experts)
    )
    model = (
        GPTModel(config, spec, 64, 32, position_embedding_type="rope", share_embeddings_and_output_weights=True)
        .cuda()
        .eval()
    )
    (directory / "iter_0000007").mkdir(parents=True)
    (directory / "latest_checkpointed_iteration.txt").write_text("7")
    dist_checkpointing.save({"model": model.sharded_state_dict(), "iteration": 7}, str(directory / "iter_0000007"))
    ids = torch.tensor([tokens], device=ranks.device())
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)
    logits = model(ids, torch.arange(len(tokens))[None], None)[0, :-1, :37]
    arguments = shape | block | {"swiglu": True, "group_query_attention": True, "position_embedding_type": "rope"}
    return logits.log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].detach().cpu(), arguments | {
        "vocab_size": 37,
        "num_experts": experts,
    }


def from_checkpoint(tokens, **arguments):
    engine, samples = new_engine(None, lr=1e-2, **arguments), [{"tokens": tokens}]
    before = engine.forward(samples)[0][1:]
    engine.forward_backward(samples, "cross_entropy")
    engine.optim_step()
    for wrong in ({"ffn_hidden_size": 32}, {"untie_embeddings_and_output_weights": True}, {"num_layers": 4}):
        with pytest.raises(InputError, match="Describe the model that it holds"):
            new_engine(None, **arguments | wrong)
    return before, engine.forward(samples)[0][1:]


@pytest.mark.parametrize("experts", [None, 4])
def test_a_checkpoint_of_plain_megatron_core_loads_and_trains(tmp_path, experts):
    tokens = [3, 1, 4, 1, 5, 9, 2, 6]
    wanted, arguments = on_ranks(1, plain_checkpoint, tmp_path, tokens, experts)[0]
    size, options = layout(tp=2, sequence_parallel=True)
    before, after = on_ranks(size, from_checkpoint, tokens, load=str(tmp_path), **arguments, **options)[0]
    torch.testing.assert_close(before, wanted, atol=1e-5, rtol=1e-5)
    assert after.sum() > before.sum()
