"""Loss, metrics and every parameter's gradient against the oracle, through the real schedule."""

import math

import pytest
import torch
from support import oracle
from support.oracle import assert_matches, expected, make_samples
from support.parity import AGGREGATIONS, ALL_TERMS, LAYOUTS, MOE_LAYOUTS, check, train
from support.ranks import layout, new_engine, on_ranks


@pytest.mark.parametrize("per_token", [False, True], ids=["mean", "per-token"])
@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout(models, name, packing, per_token):
    model = models["qwen3" if per_token == packing else "llama"]
    options = {"packing": packing, "calculate_per_token_loss": per_token, "chunk_size": 5}
    check(model, make_samples(model), ALL_TERMS, LAYOUTS[name], **options)


@pytest.mark.parametrize("name", ["tp2-sp", "cp2", "pp2-dp2-virtual-overlapped"])
def test_token_budget_with_biases_and_yarn(models, name):
    check(models["qwen2"], make_samples(models["qwen2"]), ALL_TERMS, LAYOUTS[name], max_tokens_per_micro_batch=24)


@pytest.mark.parametrize("term", ALL_TERMS)
@pytest.mark.parametrize("micro_batch_size", [1, 4])
def test_each_term_alone_under_cp_and_dp(models, term, micro_batch_size):
    model = models["llama"]
    check(model, make_samples(model), {term: {}}, layout(cp=2, dp=2), micro_batch_size=micro_batch_size)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("shape", [layout(micro_batch_size=1), layout(micro_batch_size=2), layout(dp=2)])
def test_denominators_are_global(models, aggregation, shape):
    check(models["llama"], make_samples(models["llama"], (2, 99)), ALL_TERMS, shape, aggregation)


def test_mask_may_hold_weights(models):
    samples = [
        s | {"loss_mask": [m * (0.5 + i % 3) for i, m in enumerate(s["loss_mask"])]}
        for s in make_samples(models["llama"])
    ]
    check(models["llama"], samples, ALL_TERMS, layout(cp=2), "seq-mean-token-mean")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["one", "tp2-pp2-cp2-sp", "cp2-dp2-overlapped"])
def test_half_precision(models, name, precision):
    """The tolerance is twice the error that transformers itself makes in that precision, on the same weights."""
    folder, dtype = models["qwen3"], torch.bfloat16 if precision == "bf16" else torch.float16
    options = {precision: True} | ({"initial_loss_scale": 1024} if precision == "fp16" else {})
    samples, losses = make_samples(folder), {"kl": {"estimator": "k2"}, "entropy": {}, "cross_entropy": {}}  # No clip.
    wanted = expected(oracle.load(folder, dtype).float(), samples, losses)
    noise = max(oracle.errors(expected(oracle.load(folder, dtype), samples, losses)[1], wanted[1]).values())
    assert noise < {"bf16": 0.08, "fp16": 0.01}[precision]
    results = on_ranks(LAYOUTS[name][0], train, folder, samples, losses, **LAYOUTS[name][1], **options)
    assert_matches(results, wanted, 2 * noise)
    # Rounding errors cancel in the norm, and a wrong factor does not.
    assert oracle.norm(results[0][1]) == pytest.approx(oracle.norm(wanted[1]), rel=0.01)


def test_a_shard_that_is_all_padding(models):
    check(models["llama"], make_samples(models["llama"]), ALL_TERMS, layout(tp=2), make_vocab_size_divisible_by=64)


def test_temperature_reaches_every_term(models):
    model = models["llama"]
    check(model, make_samples(model, temperature=0.7), ALL_TERMS, layout(tp=2), temperature=0.7)


def first_step(model, samples, **options):
    engine = new_engine(model, **options)
    old = engine.forward(samples)
    samples = [
        {"tokens": s["tokens"], "loss_mask": s["loss_mask"], "advantages": 1.0, "old_logprobs": o}
        for s, o in zip(samples, old, strict=True)
    ]
    return old, engine.forward_backward(samples, {"ppo": {}, "kl": {"estimator": "abs"}})


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("name", ["pp2-dp2-virtual-overlapped", "cp4", "tp2-pp2-cp2-sp"])
def test_logprobs_equal_solo_runs_and_the_first_ratio_is_one(models, name, packing):
    model, (size, options) = models["llama"], LAYOUTS[name]
    samples, reference = make_samples(model), oracle.load(model)
    solo = [
        oracle.logprobs(reference, s["tokens"], 0.7).detach().float() * torch.tensor(s["loss_mask"]) for s in samples
    ]
    for logprobs, metrics in on_ranks(size, first_step, model, samples, temperature=0.7, packing=packing, **options):
        torch.testing.assert_close(logprobs, solo, atol=1e-5, rtol=1e-5)
        assert metrics["mean_ratio"] == pytest.approx(1, abs=1e-6)
        assert metrics["loss/kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("per_token", [False, True])
def test_empty_ranks_and_batches(models, per_token):
    model, shape = models["llama"], layout(pp=2, dp=2, calculate_per_token_loss=per_token)
    samples = make_samples(model)
    check(model, samples[1:3], ALL_TERMS, shape)
    for batch in ([], samples[2:3], [{"tokens": [3], "advantages": 1.0}]):
        for aggregation in ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"):
            for metrics, gradients in on_ranks(
                shape[0], train, model, batch, ALL_TERMS | {"gspo": {}}, aggregation, **shape[1]
            ):
                assert set(metrics.values()) == {0.0}
                assert not any(gradient.any() for gradient in gradients.values())


def test_one_rank_has_far_more_to_do(models):
    """One sample fills the budget alone, and another rank would need five micro-batches for the rest."""
    samples = make_samples(models["llama"], (60, 9, 9, 9, 9, 9, 9))
    check(models["llama"], samples, ALL_TERMS, layout(pp=2, dp=2), max_tokens_per_micro_batch=8)


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf, -1e10])
def test_junk_under_the_mask_changes_nothing(models, junk):
    model, (size, options) = models["llama"], layout(cp=2)
    samples = make_samples(model)
    spoiled = [
        {
            k: v if k in ("tokens", "loss_mask") else [x if m else junk for x, m in zip(v, s["loss_mask"], strict=True)]
            for k, v in s.items()
        }
        for s in samples
    ]
    assert_matches(on_ranks(size, train, model, spoiled, ALL_TERMS, **options), expected(model, samples, ALL_TERMS))


def test_a_huge_log_ratio_stays_finite(models):
    samples = [s | {"old_logprobs": [-200.0] * len(s["tokens"])} for s in make_samples(models["llama"])]
    metrics, gradients = on_ranks(1, train, models["llama"], samples, ALL_TERMS)[0]
    assert metrics["mean_ratio"] == pytest.approx(math.exp(20))
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("name", MOE_LAYOUTS)
def test_moe(models, name, per_token):
    model = models["moe_unnormalized" if per_token else "moe"]
    samples, options = make_samples(model), {"calculate_per_token_loss": per_token}
    check(model, samples, ALL_TERMS, MOE_LAYOUTS[name], packing=per_token, **options)
    # With no advantage, the routers' gradient is the balancing loss's alone.
    idle = [s | {"advantages": [0.0] * len(s["tokens"])} for s in samples]
    options |= {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.5}
    _, gradients = check(model, idle, {"ppo": {}}, MOE_LAYOUTS[name], **options)[0]
    assert gradients["model.layers.0.mlp.gate.weight"].abs().max() > 1e-4
