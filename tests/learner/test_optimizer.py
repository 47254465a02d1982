"""Updates against plain torch's, and steps that must be skipped."""

import math
from unittest import mock

import pytest
import torch
from support import oracle
from support.oracle import expected, make_samples
from support.parity import ALL_TERMS, OVERLAPPED, VIRTUAL
from support.ranks import holds_reference, layout, new_engine, on_ranks

from megatron_rl import InputError, Objective
from megatron_rl.distributed import ranks
from megatron_rl.learner import gradients


def three_steps(model, samples, **options):
    engine = new_engine(model, lr=1e-2, weight_decay=0.0, clip_grad=0.5, adam_eps=1e-3, **options)
    norms = []
    for step in range(3):
        engine.forward_backward(samples, ALL_TERMS)
        if step == 1:
            engine.forward(samples)  # It must not use up the gather that follows the update.
        norms.append(engine.optim_step()["grad_norm"])
    engine.forward(samples)
    return norms, [
        (piece, piece.of_shard(shard.weight).detach().cpu())
        for shard in engine._learner.exporter.shards
        for piece in shard.pieces
    ]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen3", layout(tp=2, pp=2, dp=2, sequence_parallel=True, **OVERLAPPED)),
        ("qwen3", layout(tp=2, pp=2)),
        ("moe", layout(tp=2, sequence_parallel=True, expert_tensor_parallel_size=1, use_distributed_optimizer=True)),
        (
            "moe",
            layout(tp=2, dp=2, sequence_parallel=True, expert_model_parallel_size=2, use_distributed_optimizer=True),
        ),
    ],
)
def test_every_replica_follows_adam_for_three_steps(models, name, shape):
    samples, model = make_samples(models[name]), oracle.load(models[name])
    adam, norms = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-3), []
    for _ in range(3):
        expected(model, samples, ALL_TERMS)
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        adam.step()
    wanted = oracle.named(model, lambda parameter: parameter)
    for found, pieces in on_ranks(shape[0], three_steps, models[name], samples, **shape[1]):
        assert found == pytest.approx(norms, rel=1e-5)
        for piece, shard in pieces:
            torch.testing.assert_close(shard, wanted[piece.name][piece.of_whole()], atol=1e-5, rtol=0)


def twice(model, samples, **options):
    engine = new_engine(model, **options)
    for half in (samples[:3], samples[3:]):
        engine.forward_backward(half, Objective(ALL_TERMS, aggregation="token-sum"))
    return engine.gradients()


@pytest.mark.parametrize("shape", [layout(tp=2, pp=2, sequence_parallel=True), layout(cp=2, dp=2, **OVERLAPPED)])
def test_gradients_accumulate_until_the_step(models, shape):
    samples = make_samples(models["qwen3"])
    found = on_ranks(shape[0], twice, models["qwen3"], samples, calculate_per_token_loss=True, **shape[1])
    oracle.assert_tensors_match(found[0], expected(models["qwen3"], samples, ALL_TERMS, "token-sum")[1])


def in_changing_numbers_of_passes(model, samples, **options):
    """Return each step's gradients, and the number of reductions that it took."""
    engine = new_engine(model, lr=0.0, **options)
    found = []
    for passes, looks_between in ((2, False), (2, False), (1, False), (3, True), (1, False)):
        with mock.patch.object(gradients, "finalize_model_grads", wraps=gradients.finalize_model_grads) as reducing:
            engine._policy.config.finalize_model_grads_func = reducing
            for number in range(passes):
                engine.forward_backward(samples[number::passes], Objective(ALL_TERMS, aggregation="token-sum"))
                if looks_between:
                    engine.gradients()
            found.append((engine.gradients(), reducing.call_count))
        engine.optim_step()
    return found


@pytest.mark.parametrize(
    ("shape", "reductions"),
    [
        (layout(tp=2, pp=2, sequence_parallel=True), [1, 1, 1, 3, 1]),
        (layout(dp=2, **OVERLAPPED), [2, 1, 1, 3, 1]),  # At first it expects one pass, and reduces within that.
        pytest.param(layout(pp=2, dp=2, **VIRTUAL, **OVERLAPPED), [2, 1, 1, 3, 1], marks=pytest.mark.slow),
    ],
)
def test_passes_add_in_place_and_are_reduced_once(models, shape, reductions):
    samples = make_samples(models["qwen3"])
    wanted = expected(models["qwen3"], samples, ALL_TERMS, "token-sum")[1]
    for steps in on_ranks(shape[0], in_changing_numbers_of_passes, models["qwen3"], samples, **shape[1]):
        assert [count for _, count in steps] == reductions
        for found, _ in steps:
            oracle.assert_tensors_match(found, wanted)


def with_a_failing_second_pass(model, samples):
    engine = new_engine(model, lr=1e-2)
    engine.forward_backward(samples, "cross_entropy")
    with (
        mock.patch("megatron_rl.schedule.loss_hook.one_pass", side_effect=KeyError),
        pytest.raises(KeyError) as failure,
    ):
        engine.forward_backward(samples, "cross_entropy")
    return failure.value.__notes__, engine.optim_step()["skipped"]


def test_a_step_that_lost_part_of_its_gradient_is_skipped(models):
    [(notes, skipped)] = on_ranks(1, with_a_failing_second_pass, models["llama"], make_samples(models["llama"]))
    assert skipped and "optim_step will skip it" in notes[0]


def with_a_failure_in_backward(model, samples):
    def fail(_):
        raise torch.OutOfMemoryError

    engine = new_engine(model, micro_batch_size=len(samples), **OVERLAPPED)
    with engine._policy.parameters()[0].register_hook(fail), pytest.raises(torch.OutOfMemoryError):
        engine.forward_backward(samples, ALL_TERMS)
    return engine.forward_backward(samples, ALL_TERMS), engine.gradients()


def test_a_failure_within_an_overlapped_reduction_is_raised_as_it_is_and_leaves_no_trace(models):
    samples = make_samples(models["llama"])
    results = on_ranks(1, with_a_failure_in_backward, models["llama"], samples)
    oracle.assert_matches(results, expected(models["llama"], samples, ALL_TERMS))


def clipped_step(model, samples, **options):
    engine = new_engine(model, lr=1e-2, clip_grad=1e-6, lora={"rank": 2, "targets": ["lm_head"]}, **options)
    before = torch.cat(engine.forward(samples))
    engine.forward_backward(samples, "cross_entropy")
    return engine.optim_step()["grad_norm"] > 1e-6, torch.equal(before, torch.cat(engine.forward(samples)))


def test_a_stage_without_adapters_takes_a_clipped_step(models):
    found = on_ranks(2, clipped_step, models["llama"], make_samples(models["llama"]), pipeline_model_parallel_size=2)
    assert found == [(True, False)] * 2


def with_a_bad_gradient(model, samples, **options):
    engine = new_engine(model, lr=1e-2, **options)
    before = engine.forward(samples)
    engine.forward_backward(samples, "cross_entropy")
    if ranks.is_first():
        next(engine._policy.chunks[0].parameters()).main_grad[0] = math.nan
    skipped = engine.optim_step()
    torch.testing.assert_close(engine.forward(samples), before, atol=0, rtol=0)
    engine.forward_backward(samples, "cross_entropy")
    return skipped["skipped"], engine.optim_step()["skipped"], holds_reference(engine)


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"fp16": True, "initial_loss_scale": 8}], ids=str)
def test_a_non_finite_gradient_is_skipped_everywhere_and_no_reference_is_held(models, options):
    size, shape = layout(pp=2)
    assert (
        on_ranks(size, with_a_bad_gradient, models["llama"], make_samples(models["llama"]), **shape, **options)
        == [(1, 0, False)] * 2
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


def with_fused_optimizers(model):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError) as refusal:
        patch.setattr("megatron_rl.learner.optimizer.USING_PYTORCH_OPTIMIZER", False)
        new_engine(model)
    return str(refusal.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="they can run here")
def test_fused_optimizers_without_a_gpu_get_a_remedy(models):
    assert "Run on a GPU" in on_ranks(1, with_fused_optimizers, models["llama"])[0]
