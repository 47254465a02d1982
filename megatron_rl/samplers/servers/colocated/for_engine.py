"""`start_servers`: servers on the training GPUs for someone who writes their own loop with the Engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_rl.base.errors import require, suggest
from megatron_rl.base.options import build
from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.samplers.servers.colocated.commands import check_installed
from megatron_rl.samplers.servers.colocated.sampler import ColocatedSampler, with_default_weights
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.samplers.servers.recording import Recording
from megatron_rl.samplers.servers.remote import SERVERS
from megatron_rl.text.tokenizer import optional_tokenizer
from megatron_rl.types.requests import as_fields, check_requests, distribution_fields
from megatron_rl.types.sampling import Completion, SamplingRequest

_CHECKED_SAMPLES = 16
_MAX_LOGPROB_GAP = 0.5


@contextmanager
def start_servers(
    engine: Engine,
    kind: str,
    *,
    seq_length: int,
    logs: str | Path = "servers",
    top_p: float = 1.0,
    top_k: int | None = None,
    top_logprobs: int = 0,
    **options: object,
) -> Iterator[Callable[[Sequence[SamplingRequest]], list[Completion]]]:
    """Run `vllm` or `sglang` on the Engine's GPUs, and yield a `sampler` for `Engine.sample`. Every rank must enter it.

    The servers start with the first sample, sleep between samples, and stop at the end. `seq_length` is the most tokens
    of a prompt with its answer, `logs` is a folder, and `options` are the keys under `rl.sampler.vllm`. Give the
    `top_p`, `top_k` and `top_logprobs` of the samples that you will train on, since the servers need flags for them.
    """
    require(kind in SERVERS, f"start_servers: unknown server '{kind}'. {suggest(kind, SERVERS)}")
    plan = engine.learner.plan
    checked = build(ServerOptions, options, "start_servers")
    require(checked.urls is None, "start_servers.urls: it starts servers of its own. Remove it.")
    checked = with_default_weights(kind, checked, plan)
    with ranks.all_ranks_raise():
        check_installed(kind, checked)
    recording = Recording(top_p=top_p, top_k=top_k, top_logprobs=top_logprobs, vocab_size=engine.vocab_size)
    tokenizer = optional_tokenizer(plan.arguments)
    sampler = ColocatedSampler(kind, checked, plan, seq_length, tokenizer, Path(logs), recording)
    is_checked = False

    def decode(requests: Sequence[SamplingRequest]) -> list[Completion]:
        nonlocal is_checked
        check_requests(requests, engine.vocab_size, None)  # An id outside the vocabulary would kill an SGLang server.
        require(
            all(len(request.tokens) + request.max_new_tokens <= seq_length for request in requests),
            f"sample: a prompt and max_new_tokens pass the servers' seq_length, {seq_length}. Raise that.",
        )
        # The servers can return kept ids only under the cut that they were started for.
        is_recorded = [(one.top_p, one.top_k) == (top_p, top_k) for one in requests]
        requests = [
            one if ok else replace(one, return_kept_ids=False) for one, ok in zip(requests, is_recorded, strict=True)
        ]
        rank, size = dist.get_rank(), dist.get_world_size()
        own = requests[len(requests) * rank // size : len(requests) * (rank + 1) // size]  # A group shares a cache.
        sampler.update_weights(engine)
        with sampler.awake(), ranks.all_ranks_raise():
            completions = sampler.run_blocking(lambda generate: generate(own))
        completions = [completion for of_rank in ranks.all_gather_object(completions) for completion in of_rank]
        is_checked = is_checked or _check_against_trainer(engine, requests, completions)
        return completions

    with closing(sampler):
        yield decode


def _check_against_trainer(
    engine: Engine, requests: Sequence[SamplingRequest], completions: Sequence[Completion]
) -> bool:
    """Refuse draws that the Engine's weights plainly did not make. Every rank must call it.

    Return False if none can be compared, since each has another temperature, or a cut without its kept ids.
    """
    pairs = [
        (request, completion)
        for request, completion in zip(requests, completions, strict=True)
        if request.temperature == engine.temperature and (request.return_kept_ids or not request.is_cut)
    ]
    pairs = pairs[:: max(1, len(pairs) // _CHECKED_SAMPLES)]
    if not pairs:
        return False
    trained = engine.forward(
        as_fields(request.tokens, completion) | distribution_fields(request.tokens, completion)
        for request, completion in pairs
    )
    gaps = [
        logprobs_T[len(request.tokens) :].cpu() - torch.tensor(completion.logprobs)
        for logprobs_T, (request, completion) in zip(trained, pairs, strict=True)
    ]
    gap = float(torch.cat(gaps).abs().mean())
    require(
        gap <= _MAX_LOGPROB_GAP,
        f"sample: the servers' and the Engine's log-probs of a fresh token differ by {gap:.2f} on average, so the "
        "servers have not loaded all of this model's weights. See their logs, or sample without them.",
    )
    return True
