"""Requests reach the sharded sampler's decoder, and leave it, while others run."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch.distributed as dist
from support.ranks import layout, new_engine, on_ranks

from megatron_rl import InputError, SamplingRequest
from megatron_rl.distributed import event_loop
from megatron_rl.distributed.ranks import Replica
from megatron_rl.samplers.sharded import ShardedSampler

SHORT = SamplingRequest(tokens=[4, 5, 6], max_new_tokens=2, stop_ids=(), seed=0)
ENDLESS = replace(SHORT, max_new_tokens=10**6)


def next_turn(request, completion):
    return replace(request, tokens=[*request.tokens, *completion.tokens, 7], seed=request.seed + 10)


def episodes_and_threads(model, **options):
    engine = new_engine(model, **options)
    sampler = ShardedSampler(8, Replica.of(engine.data_parallel_rank))
    sampler.update_weights(engine)
    firsts = [replace(SHORT, seed=3 * rank + n) for rank in range(dist.get_world_size()) for n in range(3)]
    own = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)

    async def episode(request):
        (completion,) = await sampler.generate([request])
        return (await sampler.generate([next_turn(request, completion)]))[0].tokens

    async def episodes():
        """They end only if no turn waits for the endless request, and if that is aborted."""
        endless = asyncio.ensure_future(sampler.generate([ENDLESS, SHORT] if dist.get_rank() == 0 else []))
        found = await asyncio.gather(*map(episode, firsts[own]))
        endless.cancel()
        with pytest.raises(InputError, match="vocabulary"):
            await sampler.generate([replace(SHORT, tokens=[99])])
        return found

    def in_threads(generate):
        def turns(request):
            return generate([next_turn(request, generate([request])[0])])[0].tokens

        generate([replace(SHORT, max_new_tokens=1 + 3 * dist.get_rank())])
        dist.barrier()  # A rollout function may have collectives of its own between its calls.
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(turns, firsts[own]))

    awaited, threaded = sampler.run_until(event_loop.submit(episodes())), sampler.run_blocking(in_threads)
    wanted = engine.decode(list(map(next_turn, firsts, engine.decode(firsts))))
    return awaited, threaded, [one.tokens for one in wanted[own]]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("llama", layout()),
        ("llama", layout(pp=2)),
        pytest.param("llama", layout(tp=2, cp=2), marks=pytest.mark.slow),
        pytest.param("moe", layout(dp=2, expert_model_parallel_size=2), marks=pytest.mark.slow),
    ],
    ids=["one", "pp2", "tp2-cp2", "ep2"],
)
def test_no_turn_waits_for_another_request_and_a_cancelled_one_is_aborted(models, name, shape):
    for awaited, threaded, wanted in on_ranks(shape[0], episodes_and_threads, models[name], **shape[1]):
        assert awaited == threaded == wanted
