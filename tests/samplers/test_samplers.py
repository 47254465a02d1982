"""The two samplers that run in the training processes."""

import pytest
import torch
from support import oracle
from support.oracle import make_samples
from support.parity import ALL_TERMS, LAYOUTS, MOE_LAYOUTS
from support.ranks import layout, new_engine, on_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from megatron_rl import InputError
from megatron_rl.distributed.ranks import Replica
from megatron_rl.samplers.embedded import EmbeddedSampler
from megatron_rl.samplers.sharded import ShardedSampler
from megatron_rl.text.tokenizer import load_tokenizer
from megatron_rl.types.sampling import SamplingRequest

STOPS = (0, 1, 2, 3, 5)  # 0 is also what pads the prompts.
PROMPTS = [[4, 5, 6], [0, 9], [7] * 6, [8], [4, 5, 6, 7, 8]]
REQUESTS = [
    SamplingRequest(tokens=PROMPTS[i % 5], max_new_tokens=2 + i % 7, temperature=0.7, stop_ids=STOPS, seed=i)
    for i in range(23)
]
CASES = {
    name: ("qwen3", LAYOUTS[name])
    for name in ("one", "pp2-uneven", "tp2-cp2-sp-recomputed", "pp2-dp2-virtual-overlapped")
}
CASES |= {name: ("moe", MOE_LAYOUTS[name]) for name in ("ep2", "ep2-tp2", "ep2-pp2-recomputed", "ep2-cp2")}
CASES |= {"tp2-pp2": ("qwen2", layout(tp=2, pp=2))}


def embedded(engine, batch_size, tokenizer=None):
    sampler = EmbeddedSampler(engine._spec, torch.float32, engine.vocab_size, batch_size, tokenizer)
    sampler.update_weights(engine)
    return sampler


def sample_after_a_large_step(model, samples, **options):
    engine = new_engine(model, lr=0.02, temperature=0.7, **options)
    engine.forward_backward(samples, ALL_TERMS)
    engine.optim_step()
    drawn = engine.decode(REQUESTS, batch_size=5)
    scored = engine.forward([{"tokens": asked.tokens + one.tokens} for asked, one in zip(REQUESTS, drawn, strict=True)])
    others = [embedded(engine, 5).decode(REQUESTS), engine.decode(REQUESTS[::-1])[::-1], engine.decode(REQUESTS[:1])]
    engine.forward_backward(samples, ALL_TERMS)  # Training goes on as before.
    assert engine.decode([]) == [] and not engine.optim_step()["skipped"]
    return drawn, scored, others


SLOW = ("ep2-tp2", "ep2-pp2-recomputed", "ep2-cp2")


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]
)
def test_both_draw_the_same_tokens_from_fresh_weights(models, case):
    name, (size, options) = CASES[case]
    for drawn, scored, others in on_ranks(
        size, sample_after_a_large_step, models[name], make_samples(models[name]), **options
    ):
        assert {one.truncated for one in drawn} == {True, False}
        for request, one, logprobs in zip(REQUESTS, drawn, scored, strict=True):
            torch.testing.assert_close(torch.tensor(one.logprobs), logprobs[-len(one.tokens) :], atol=1e-5, rtol=0)
            assert not set(one.tokens[:-1]) & set(STOPS)
            assert one.truncated == (one.tokens[-1] not in STOPS)
            assert not one.truncated or len(one.tokens) == request.max_new_tokens
        for other in others:
            for theirs, ours in zip(other, drawn, strict=False):
                assert (theirs.tokens, theirs.truncated) == (ours.tokens, ours.truncated)
                assert theirs.logprobs == pytest.approx(ours.logprobs, abs=1e-4)


def largest_tensors(model, **options):
    engine = new_engine(model, **options)
    with Allocations() as allocations:
        engine.sample([[4, 5, 6]], num_samples=4, max_new_tokens=3, stop_ids=(), batch_size=4)
    return allocations.shapes


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.shapes |= {tuple(result.shape)} if torch.is_tensor(result) else set()
        return result


def test_no_rank_holds_more_than_its_shard(models):
    for shapes in on_ranks(4, largest_tensors, models["llama"], **layout(tp=2, pp=2)[1]):
        assert not any({37, 40} & set(shape) for shape in shapes if len(shape) > 1)  # the vocabulary, and padded
        # One of two heads, with its key and its value, in four pages of 16 tokens and in no more.
        assert max(shape for shape in shapes if shape[1:] == (1, 16)) == (64, 1, 16)


def first_tokens(model, distribution, **options):
    drawn = new_engine(model, **options).sample(
        [[4, 5]], num_samples=4000, max_new_tokens=1, batch_size=4000, **distribution
    )
    return [sample["tokens"][-1] for sample in drawn]


@pytest.mark.parametrize("cut", [{}, {"top_k": 7}, {"top_p": 0.6}, {"top_k": 12, "top_p": 0.8}], ids=str)
def test_draws_follow_the_distribution_that_transformers_cuts(models, cut):
    scores = oracle.log_distribution(oracle.load(models["llama"]), [4, 5, 0], 0.5)[-1:].detach()
    scores = TopKLogitsWarper(cut.get("top_k", 37))(None, scores)
    wanted = 4000 * TopPLogitsWarper(cut.get("top_p", 1.0))(None, scores)[0].softmax(0)
    drawn = on_ranks(2, first_tokens, models["llama"], cut | {"temperature": 0.5}, **layout(tp=2)[1])[0]
    counts = torch.bincount(torch.tensor(drawn), minlength=37)
    assert not counts[wanted == 0].any()
    assert ((counts - wanted).square() / wanted)[wanted > 0].sum() < 70  # Chi-squared with 36 degrees, at 0.1%.


def greedily_until(model, stop, **options):
    engine = new_engine(model, tokenizer_type="NullTokenizer", vocab_size=37, **options)
    (sample,) = engine.sample([[4, 5]], max_new_tokens=9, temperature=0, stop=stop, stop_ids=())
    request = SamplingRequest(tokens=[4, 5], max_new_tokens=9, temperature=0, stop=tuple(stop), stop_ids=(), seed=1)
    (completion,) = embedded(engine, 1, load_tokenizer(engine._arguments)).decode([request])
    with pytest.raises(InputError, match="greedily"):
        engine.forward_backward([sample | {"advantages": 1.0}], "ppo", on_policy=True)
    engine.forward_backward([sample], "cross_entropy")
    return sample, completion


def test_greedy_decoding_ends_with_the_token_that_completes_a_stop_string(models):
    greedy = (
        oracle.load(models["llama"]).generate(torch.tensor([[4, 5]]), max_new_tokens=9, do_sample=False)[0].tolist()
    )
    stop = f"{greedy[4]} {greedy[5]}"
    end = next(end for end in range(3, 12) if stop in " ".join(map(str, greedy[2:end])))
    for stops, wanted in (([], greedy), (["no such text", stop], greedy[:end])):
        sample, completion = on_ranks(2, greedily_until, models["llama"], stops, **layout(tp=2)[1])[0]
        assert sample["tokens"] == [4, 5, *completion.tokens] == wanted
        assert sample["truncated"] == completion.truncated == (not stops)


def refusals(model):
    engine, messages = new_engine(model), []
    for prompts in (["text"], [[]], [[37]], [4, 5], [[torch.distributed.get_rank()]]):
        with pytest.raises(InputError) as caught:
            engine.sample(prompts, max_new_tokens=1)
        messages.append(str(caught.value))
    return messages


def test_bad_prompts_are_refused_on_every_rank(models):
    for messages in on_ranks(2, refusals, models["llama"]):
        for message, named in zip(messages, ("is text", "empty", "vocabulary", "no list", "differ"), strict=True):
            assert named in message


def ask_unevenly(model, **options):
    """Rank 0 asks three times, and rank 1 once."""
    engine = new_engine(model, **options)
    sampler = ShardedSampler(4, Replica.of(engine.data_parallel_rank))
    sampler.update_weights(engine)
    own = REQUESTS[:3] if torch.distributed.get_rank() == 0 else REQUESTS[3:4]
    drawn = sampler.run_blocking(lambda generate: [generate([request])[0].tokens for request in own])
    return drawn, [one.tokens for one in engine.decode(REQUESTS[:4])]


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", layout(tp=2)[1]), ("llama", layout(cp=2)[1]), ("llama", {}), ("moe", MOE_LAYOUTS["ep2"][1])],
    ids=["tp2", "cp2", "dp2", "ep2"],
)
def test_ranks_may_ask_different_numbers_of_times(models, name, options):
    (first, wanted), (second, _) = on_ranks(2, ask_unevenly, models[name], **options)
    assert first + second == wanted


def attention_backends(model, samples):
    allowed = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                allowed[-1].add(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **kwargs or {})

    engine = new_engine(model, transformer_impl="local")
    sampler = embedded(engine, 1)
    request = SamplingRequest(tokens=[4, 5], max_new_tokens=2, temperature=1.0, stop_ids=(), seed=0)
    for work in (lambda: engine.forward(samples), lambda: sampler.decode([request])):
        allowed.append(set())
        with Recorder():
            work()
    return allowed, torch.backends.cuda.cudnn_sdp_enabled()


def test_attention_keeps_off_cudnn_and_leaves_the_setting_as_it_was(models):
    allowed, afterwards = on_ranks(1, attention_backends, models["llama"], make_samples(models["llama"]))[0]
    assert allowed == [{False}, {False}] and afterwards
