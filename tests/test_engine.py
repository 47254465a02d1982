"""The Engine's weights in and out, its checkpoints, its sampler, and Tinker's data."""

import json
import math
import shutil
from pathlib import Path

import oracle
import pytest
import torch
from oracle import assert_tensors_match, make_samples
from ranks import layout, new_engine, on_ranks, use_layout
from safetensors.torch import load_file
from test_parity import ALL_TERMS, EP2, OVERLAPPED, VIRTUAL

from megatron_rl import InputError, Objective, ranks
from megatron_rl.rollout.sampler import SamplingRequest


def exported(model, samples, out, **options):
    from megatron_rl.models import hugging_face

    hugging_face._FILE_BYTES = 20_000
    engine = new_engine(model, lr=0.0, **options)
    engine.forward_backward(samples, "cross_entropy")
    engine.optim_step()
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


def with_a_bad_gradient(model, samples, **options):
    engine = new_engine(model, lr=1e-2, **options)
    before = engine.forward(samples)
    engine.forward_backward(samples, "cross_entropy")
    if ranks.is_first():
        next(engine._optimizer.chunks[0].parameters()).main_grad[0] = math.nan
    skipped = engine.optim_step()
    torch.testing.assert_close(engine.forward(samples), before, atol=0, rtol=0)
    engine.forward_backward(samples, "cross_entropy")
    return skipped["skipped"], engine.optim_step()["skipped"], engine._reference


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"fp16": True, "initial_loss_scale": 8}], ids=str)
def test_a_non_finite_gradient_is_skipped_everywhere_and_no_reference_is_held(models, options):
    size, shape = layout(pp=2)
    assert (
        on_ranks(size, with_a_bad_gradient, models["llama"], make_samples(models["llama"]), **shape, **options)
        == [(1, 0, None)] * 2
    )


def with_a_custom_loss_of_nan(model, samples, **options):
    engine = new_engine(model, lr=0.1, **options)
    before, skipped = torch.cat(engine.forward(samples)), []
    for factor in (math.nan, 1.0):
        engine.forward_backward_custom(samples, lambda _, logprobs, f=factor: (torch.cat(logprobs).sum() * f, {}))
        skipped.append((engine.optim_step()["skipped"], torch.equal(before, torch.cat(engine.forward(samples)))))
    return skipped


def test_a_custom_loss_without_a_finite_gradient_is_skipped(models):
    size, shape = layout(dp=2, **OVERLAPPED)
    found = on_ranks(size, with_a_custom_loss_of_nan, models["llama"], make_samples(models["llama"]), **shape)
    assert found == [[(1, True), (0, False)]] * 2


def sample_after_a_large_step(model, samples, requests, **options):
    from megatron_rl.rollout.embedded import EmbeddedSampler

    engine = new_engine(model, lr=0.1, temperature=0.7, **options)
    sampler = EmbeddedSampler(engine._config, torch.float32, engine.vocab_size, 5)
    engine.forward_backward(samples, ALL_TERMS)
    engine.optim_step()
    sampler.update_weights(engine)
    drawn = sampler.sample(requests)
    scored = engine.forward(
        [{"tokens": request.tokens + one.tokens} for request, one in zip(requests, drawn, strict=True)]
    )
    return drawn, scored, sampler.sample(requests[::-1])[::-1]


@pytest.mark.parametrize(
    ("name", "shape"), [("qwen3", layout()), ("qwen3", layout(tp=2, dp=2, **OVERLAPPED)), ("moe", layout(dp=2, **EP2))]
)
def test_the_sampler_has_fresh_weights_and_stops_rightly(models, name, shape):
    stops = (0, 1, 2, 3, 5, 8, 13, 21)  # 0 is also what pads the prompts.
    prompts = [[4, 5, 6], [0, 9], [7] * 6]
    requests = [
        SamplingRequest(tokens=prompts[i % 3], max_new_tokens=4, temperature=0.7, stop_ids=stops, seed=i)
        for i in range(24)
    ]
    drawn, scored, again = on_ranks(
        shape[0], sample_after_a_large_step, models[name], make_samples(models[name]), requests, **shape[1]
    )[0]
    assert [one.tokens for one in again] == [one.tokens for one in drawn]
    assert {one.truncated for one in drawn} == {True, False}
    for one, logprobs in zip(drawn, scored, strict=True):
        torch.testing.assert_close(torch.tensor(one.logprobs), logprobs[-len(one.tokens) :], atol=1e-4, rtol=0)
        assert not set(one.tokens[:-1]) & set(stops)
        assert one.truncated == (one.tokens[-1] not in stops)
        assert not one.truncated or len(one.tokens) == 4


def draw_many(model):
    from megatron_rl.rollout.embedded import EmbeddedSampler

    engine = new_engine(model)
    sampler = EmbeddedSampler(engine._config, torch.float32, engine.vocab_size, 4000)
    sampler.update_weights(engine)
    requests = [
        SamplingRequest(tokens=[4, 5], max_new_tokens=1, temperature=0.5, stop_ids=(), seed=i) for i in range(4000)
    ]
    return [one.tokens[0] for one in sampler.sample(requests)]


def test_the_sampler_draws_from_the_whole_tempered_distribution(models):
    wanted = 4000 * oracle.log_distribution(oracle.load(models["llama"]), [4, 5, 0], 0.5)[-1].exp()
    counts = torch.bincount(torch.tensor(on_ranks(1, draw_many, models["llama"])[0]), minlength=37)
    assert ((counts - wanted).square() / wanted).sum() < 70  # Chi-squared with 36 degrees of freedom, at 0.1%.


def attention_backends(model, samples):
    from megatron_rl.rollout.embedded import EmbeddedSampler

    allowed = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                allowed[-1].add(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **kwargs or {})

    engine = new_engine(model, transformer_impl="local")
    sampler = EmbeddedSampler(engine._config, torch.float32, engine.vocab_size, 1)
    sampler.update_weights(engine)
    request = SamplingRequest(tokens=[4, 5], max_new_tokens=2, temperature=1.0, stop_ids=(), seed=0)
    for work in (lambda: engine.forward(samples), lambda: sampler.sample([request])):
        allowed.append(set())
        with Recorder():
            work()
    return allowed, torch.backends.cuda.cudnn_sdp_enabled()


def test_attention_keeps_off_cudnn_and_leaves_the_setting_as_it_was(models):
    allowed, afterwards = on_ranks(1, attention_backends, models["llama"], make_samples(models["llama"]))[0]
    assert allowed == [{False}, {False}] and afterwards


def tinker_loss(data, logprobs_list):
    terms = [
        (logprobs * datum.loss_fn_inputs["weights"].to_torch().float()).sum()
        for datum, logprobs in zip(data, logprobs_list, strict=True)
    ]
    loss = torch.stack(terms).prod() / 100 + logprobs_list[0].square().sum()
    return loss, {"first": terms[0].item()}


def with_tinker(model, data, **options):
    engine, results = new_engine(model, lr=0.0, **options), []
    for objective in (
        tinker_loss,
        Objective("cross_entropy", aggregation="token-sum"),
        Objective("importance_sampling", aggregation="token-sum"),
    ):
        (engine.forward_backward_custom if objective is tinker_loss else engine.forward_backward)(data, objective)
        results.append(engine.gradients())
        engine.optim_step()
    return results


def test_tinker_data_and_loss_functions_run_unchanged(models):
    tinker = pytest.importorskip("tinker")
    model, data = oracle.load(models["llama"]), []
    for s in make_samples(models["llama"], (9, 14)):
        fields = {
            "target_tokens": [*s["tokens"][1:-2], 30, 31],
            "logprobs": s["sampling_logprobs"][1:],
            "advantages": s["advantages"][1:],
        }
        fields["weights"] = [m * (1.5 - i % 3) for i, m in enumerate(s["loss_mask"][1:])]
        fields["mask"] = [1.0] * len(fields["weights"])
        inputs = {key: tinker.TensorData.from_torch(torch.tensor(value)) for key, value in fields.items()}
        data.append(tinker.Datum(model_input=tinker.ModelInput.from_ints(s["tokens"][:-1]), loss_fn_inputs=inputs))
    size, options = layout(cp=2)
    for kind, found in enumerate(on_ranks(size, with_tinker, models["llama"], data, **options)[0]):
        given = [{key: value.to_torch() for key, value in datum.loss_fn_inputs.items()} for datum in data]
        everything = [oracle.log_distribution(model, [*datum.model_input.to_ints(), 0]) for datum in data]
        logprobs = [e.gather(1, g["target_tokens"][:, None])[:, 0] for e, g in zip(everything, given, strict=True)]
        terms = [
            -g["weights"] * (lp if kind == 1 else (lp - g["logprobs"]).exp() * g["advantages"])
            for g, lp in zip(given, logprobs, strict=True)
        ]
        model.zero_grad()
        (torch.cat(terms).sum() if kind else tinker_loss(data, logprobs)[0]).backward()
        assert_tensors_match(found, oracle.named(model))


def mistakes(model, damaged):
    engine, messages = new_engine(model), []
    calls = [
        lambda: engine.forward_backward([{"tokens": [1, 2], "sampling_logprobs": [0, -1]}], ["ppo", "kl"]),
        lambda: engine.forward_backward([{"tokens": [1, 2], "advantages": 1, "old_logprobs": [0, math.nan]}]),
        lambda: engine.forward_backward([{"tokens": [1, 2]}], "distill"),
        lambda: engine.optim_step(),
        lambda: engine.load_state(model),
        lambda: new_engine(model, micro_batchsize=2),
        lambda: new_engine(model, hidden_size=64),
        lambda: new_engine(damaged),
        lambda: new_engine(model, load=damaged / "absent"),
        lambda: engine.load_state(damaged.parent),
        lambda: engine.copy_weights({}),
        lambda: engine.forward_backward_custom([{"tokens": [1, 2]}], lambda _, logprobs: logprobs[0].sum()),
        lambda: engine.forward_backward_custom([{"tokens": [1, 2]}], lambda _, logprobs: (logprobs[0].sum(), None)),
        lambda: engine.optim_step(),
    ]
    for call in calls:
        with pytest.raises(InputError) as error:
            call()
        messages.append(str(error.value))
    assert engine._reference is None  # The missing input was named before any pass.
    return messages


def test_mistakes_are_named(models, tmp_path):
    damaged = shutil.copytree(models["llama"], tmp_path / "damaged")
    (damaged / "config.json").write_text(
        json.dumps(json.loads((damaged / "config.json").read_text()) | {"intermediate_size": 64})
    )
    wanted = [
        "sample 0: no 'reward'",
        "old_logprobs[1] is not a finite",
        "needs a live teacher",
        "Call forward_backward first",
    ]
    wanted += ["is a Hugging Face folder", "Did you mean 'micro_batch_size'", "has 32", "config.json implies"]
    wanted += ["set load to null", "no Megatron distributed checkpoint"]
    wanted += ["Pass the state_dict()", "must return", "must return", "there are no gradients"]
    for message, part in zip(on_ranks(1, mistakes, models["llama"], damaged)[0], wanted, strict=True):
        assert part in message


def with_fused_optimizers(model):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError) as refusal:
        patch.setattr("megatron_rl.models.optimizer.USING_PYTORCH_OPTIMIZER", False)
        new_engine(model)
    return str(refusal.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="they can run here")
def test_fused_optimizers_without_a_gpu_get_a_remedy(models):
    assert "Run on a GPU" in on_ranks(1, with_fused_optimizers, models["llama"])[0]


def fused_names(model):
    from megatron_rl.models.shards import layer_pieces

    config = new_engine(model)._config
    pairs = [
        ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight", (32,)),
        ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight", (32,)),
        ("mlp.experts.linear_fc1.weight3", "mlp.experts.local_experts.3.linear_fc1.weight", (32, 32)),
        ("mlp.experts.linear_fc2.weight0", "mlp.experts.local_experts.0.linear_fc2.weight", (32, 16)),
    ]
    return [
        layer_pieces(fused, shape, "", config) == layer_pieces(local, shape, "", config)
        for fused, local, shape in pairs
    ]


def test_transformer_engine_names_map_to_the_same_weights(models):
    assert on_ranks(1, fused_names, models["moe"])[0] == [True] * 4
