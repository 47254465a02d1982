"""The sampler that holds a transformers model."""

import pytest
import torch
from support import oracle
from support.oracle import make_samples
from support.parity import ALL_TERMS, EP2, OVERLAPPED
from support.ranks import layout, new_engine, on_ranks

from megatron_rl.rollout.samplers.interface import SamplingRequest


def sample_after_a_large_step(model, samples, requests, **options):
    from megatron_rl.rollout.samplers.embedded import EmbeddedSampler

    engine = new_engine(model, lr=0.1, temperature=0.7, **options)
    sampler = EmbeddedSampler(engine._architecture, torch.float32, engine.vocab_size, 5)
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
    from megatron_rl.rollout.samplers.embedded import EmbeddedSampler

    engine = new_engine(model)
    sampler = EmbeddedSampler(engine._architecture, torch.float32, engine.vocab_size, 4000)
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
    from megatron_rl.rollout.samplers.embedded import EmbeddedSampler

    allowed = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                allowed[-1].add(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **kwargs or {})

    engine = new_engine(model, transformer_impl="local")
    sampler = EmbeddedSampler(engine._architecture, torch.float32, engine.vocab_size, 1)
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
