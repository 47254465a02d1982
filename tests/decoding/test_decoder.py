"""The decoder on real ranks, against transformers: with a full cache, over turns, and across changes of weights."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import gemma, oracle, published
from support.parity import VIRTUAL
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import InputError, SamplingRequest
from megatron_rl.base import compat
from megatron_rl.decoding import sizing
from megatron_rl.decoding.scheduler import Scheduler

PROMPT = [(7 * place + place // 5) % 37 for place in range(41)]
FIRST_TURNS = [
    SamplingRequest(tokens=PROMPT[: (30, 41, 15)[n // 2]], max_new_tokens=(21, 26, 4)[n % 3], stop_ids=(), seed=n)
    for n in range(6)
]


def assert_drawn_by(model, request, completion, start=0, end=None):
    wanted = oracle.logprobs(model, request.tokens + completion.tokens)[len(request.tokens) :]
    assert completion.logprobs[start:end] == pytest.approx(wanted[start:end].tolist(), abs=2e-5)


def two_turns_in_a_small_cache(model, pages, **options):
    """Each request's second turn is added as soon as its first ends."""
    engine = new_engine(model, **options)
    decoder, cache_limits, preempt, preempted = engine.decoder, sizing.cache_limits, Scheduler._preempt, []

    def small(*arguments):
        limits = cache_limits(*arguments)
        return limits._replace(pages=min(pages, limits.pages))

    def noting(scheduler, one):
        preempted.append(bool(one.drawn))
        preempt(scheduler, one)

    routes = {"return_routes": options.get("router_replay", False)}
    # Replicas have different amounts of work.
    firsts = [replace(request, **routes) for request in FIRST_TURNS[engine.data_parallel_rank :]]
    with (
        mock.patch.multiple(sizing, cache_limits=small, MAX_PREFILL_TOKENS=24),
        mock.patch.object(Scheduler, "_preempt", noting),
    ):
        decoder.start(6)
        asked, done = {decoder.add(request): request for request in firsts}, []
        while decoder.has_work():
            for number, completion in decoder.step().items():
                done.append((request := asked[number], completion))
                if request in firsts:
                    second = replace(request, tokens=request.tokens + completion.tokens + [3, 4], max_new_tokens=6)
                    asked[decoder.add(second)] = second
        decoder.release()
    alone = engine.decode([request for request, _ in done], local=True)
    assert [one.tokens for one in alone] == [one.tokens for _, one in done]
    return done, any(preempted)


SP = {"sequence_parallel": True}
CASES = {
    "window-and-sinks": ("gpt_oss", layout()),
    "learned-positions": ("gpt2", layout()),
    "latent": ("deepseek_v3", layout()),
    "recurrent": ("qwen3_5", layout()),
    "recurrent-tp2-pp2": ("qwen3_5", layout(tp=2, pp=2, **SP)),
    "recurrent-mamba-pp2": ("nemotron_h", layout(pp=2)),
    "shared-keys-pp2": ("gemma", layout(pp=2)),
    "latent-tp2": ("deepseek_v3", layout(tp=2, **SP)),
    "routes-pp2-virtual": ("moe", layout(pp=2, router_replay=True, **VIRTUAL)),
    "routes-ep2": ("moe", layout(dp=2, expert_model_parallel_size=2, router_replay=True)),
    "lora-tp2-pp2": ("qwen3", layout(tp=2, pp=2, lora={"rank": 2}, **SP)),
}
SLOW = CASES.keys() - {"learned-positions"}


@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES])
def test_requests_that_wait_or_are_computed_again_draw_what_they_would_have(models, case):
    name, (size, options) = CASES[case]
    if "recurrent" in case and compat.megatron_minor() < 21:
        pytest.skip("needs megatron-core 0.21")
    folder = gemma.folder_of("4-E4B") if name == "gemma" else models[name]
    model = published.load(folder) if name == "gemma" else oracle.load(folder)
    done, was_preempted = on_ranks(size, two_turns_in_a_small_cache, folder, 6, **options)[0]
    assert len(done) == 12 and was_preempted
    for request, completion in done:
        assert_drawn_by(model, request, completion)
        if request.return_routes:
            ids = torch.tensor([request.tokens + completion.tokens[:-1]])
            wanted = torch.stack(model(ids, output_router_logits=True).router_logits, 1).topk(2).indices
            assert torch.equal(torch.tensor(completion.routed_experts).long().sort().values, wanted.sort().values)


def across_changes_of_weights(model, folder):
    """Draw two tokens with each of four sets of weights, which are exported."""
    engine = new_engine(model, lr=0.02)
    decoder, request = engine.decoder, replace(FIRST_TURNS[0], max_new_tokens=8)
    engine.save_state(folder / "state")
    engine.forward_backward([{"tokens": PROMPT}], "cross_entropy")
    scaled = {name: 1.2 * weight for name, weight in oracle.load(model).state_dict().items()}
    changes = [engine.optim_step, lambda: engine.set_weights(scaled), lambda: engine.load_state(folder / "state")]
    number, dropped = decoder.add(request), decoder.add(request)
    for stretch, change in enumerate([*changes, lambda: engine.forward([{"tokens": PROMPT}])]):
        engine.export(folder / str(stretch))
        decoder.start(4)
        finished = decoder.step() | decoder.step()
        decoder.abort(dropped)
        change()
        with pytest.raises(InputError, match="released"):
            decoder.step()
    assert finished.keys() == {number} and not decoder.has_requests and engine._policy.chunks[0].training
    return request, finished[number]


def test_each_token_has_the_log_prob_of_the_weights_that_drew_it(models, tmp_path):
    [(request, completion)] = on_ranks(1, across_changes_of_weights, models["llama"], tmp_path)
    for stretch in range(4):
        assert_drawn_by(oracle.load(tmp_path / str(stretch)), request, completion, 2 * stretch, 2 * stretch + 2)
