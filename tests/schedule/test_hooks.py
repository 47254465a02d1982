"""The hooks in a user's own loop."""

import pytest
import torch
from support.oracle import assert_matches, expected, make_samples
from support.parity import ALL_TERMS
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import Hooks, InputError


def through_the_schedule(engine, step, **changes):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    with engine._optimizer.accumulating():
        return get_forward_backward_func()(**step.schedule_arguments | changes)


def own_logprobs(model, batch):
    """Megatron's own cross-entropy gives the log-probs."""
    output = model(batch.input_ids, batch.position_ids, None, labels=batch.targets())
    return -output if model.module.post_process else output


def with_hooks(model, samples, losses, hook_options, fixed_shapes, **options):
    engine = new_engine(model, **options)
    chunks = engine._policy.chunks
    chunks[0].config.variable_seq_lengths = not fixed_shapes
    step = Hooks(chunks, micro_batch_size=3, vocab_size=engine.vocab_size, **hook_options).step(
        samples, losses, num_microbatches=4
    )
    through_the_schedule(engine, step)
    return step.metrics(), engine.gradients()


@pytest.mark.parametrize("hook_options", [{}, {"packing": True}, {"fused": False}, {"one_pass": False}], ids=str)
@pytest.mark.parametrize(
    "shape", [layout(tp=2, pp=2, sequence_parallel=True), layout(pp=2, cp=2, num_layers_per_virtual_pipeline_stage=1)]
)
def test_every_kind_of_head_with_fixed_pipeline_shapes(models, shape, hook_options):
    samples = make_samples(models["qwen3"])
    results = on_ranks(shape[0], with_hooks, models["qwen3"], samples, ALL_TERMS, hook_options, True, **shape[1])
    assert_matches(results, expected(models["qwen3"], samples, ALL_TERMS))


def test_a_model_that_returns_logprobs(models):
    samples, (size, options) = make_samples(models["wide"]), layout(tp=2, pp=2)
    results = on_ranks(size, with_hooks, models["wide"], samples, "ppo", {"forward": own_logprobs}, False, **options)
    metrics, gradients = expected(models["wide"], samples, {"ppo": {}}, vocab=48)
    del metrics["entropy"]
    assert_matches(results, (metrics, gradients))


def with_changed_logits(model, samples):
    engine = new_engine(model)
    core = engine._policy.chunks[0].module
    core.register_forward_hook(lambda module, args, logits: logits / 0.7)
    result = engine.forward_backward(samples, ALL_TERMS), engine.gradients()
    core.register_forward_hook(lambda module, args, logits: 30 * (logits / 30).tanh())
    with pytest.raises(InputError, match="fused=False"):
        engine.forward(samples)
    return result


def test_logit_scaling_is_followed_and_soft_capping_refused(models):
    samples = make_samples(models["llama"])
    assert_matches(
        on_ranks(1, with_changed_logits, models["llama"], samples),
        expected(models["llama"], samples, ALL_TERMS, temperature=0.7),
    )


def rescaled(model, samples):
    engine = new_engine(model)
    step = Hooks(engine._policy.chunks).step(samples, "cross_entropy")

    def forward_step(iterator, model):
        output, loss_func = step.forward_step_func(iterator, model)
        return output, lambda tensor: (lambda loss, report: (loss * 2, report))(*loss_func(tensor))

    with pytest.raises(RuntimeError) as error:
        through_the_schedule(engine, step, forward_step_func=forward_step)
    return str(error.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the check ends the process")
def test_rescaling_the_loss_behind_the_one_pass_head_is_an_error(models):
    assert "one_pass=False" in on_ranks(1, rescaled, models["llama"], make_samples(models["llama"]))[0]
