"""Drawing tokens from a vocabulary of many blocks. tests/samplers has the cuts, on a model's small one."""

import numpy as np
import torch
import torch.distributed as dist
from support.ranks import on_ranks

from megatron_rl.distributed import ranks
from megatron_rl.head.draw import draw
from megatron_rl.types.sampling import SamplingRequest


def drawn(logits_NW, group=None, **distribution):
    uniforms = np.random.default_rng(0).random(len(logits_NW)).tolist()
    requests = [SamplingRequest(tokens=[0], max_new_tokens=1, stop_ids=(), seed=0, **distribution)] * len(logits_NW)
    return draw(ranks.to_device(logits_NW), uniforms, requests, group).table_NC[:, :2].cpu()


def random_logits(rows, width):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


def test_rounding_seldom_changes_a_token_of_a_large_vocabulary():
    logits_W, noise_W = random_logits(2, 50_000)
    first, second = (drawn(one.expand(200, -1))[:, 0] for one in (logits_W, logits_W + 1e-3 * noise_W))
    assert (first != second).sum() <= 4  # One CDF over all ids changes about 20.


def test_draws_follow_the_distribution_across_blocks():
    ids = torch.arange(0, 600, 15)
    logits_W = torch.full((600,), -torch.inf).index_copy(0, ids, random_logits(1, 40)[0])
    token_N, logprob_N = drawn(logits_W.expand(8000, -1)).unbind(1)
    torch.testing.assert_close(logprob_N.float(), logits_W.log_softmax(0)[token_N.long()])
    counts, wanted = torch.bincount(token_N.long(), minlength=600)[ids], 8000 * logits_W.softmax(0)[ids]
    assert ((counts - wanted).square() / wanted).sum() < 72  # Chi-squared with 39 degrees, at 0.1%.


def whole_and_from_shards():
    logits_NW = random_logits(100, 700)
    padded_NW = torch.nn.functional.pad(logits_NW, (0, 100), value=-torch.inf)
    shard_NW = padded_NW.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    cases = ({}, {"temperature": 0.0}, {"top_k": 50, "top_p": 0.9})
    return [(drawn(logits_NW, **case), drawn(shard_NW, dist.group.WORLD, **case)) for case in cases]


def test_shards_that_divide_a_block_draw_what_the_whole_vocabulary_does():
    for cases in on_ranks(2, whole_and_from_shards):
        for whole_N2, sharded_N2 in cases:
            torch.testing.assert_close(sharded_N2, whole_N2, atol=1e-5, rtol=0)
