"""`start_servers`: servers on the training GPUs for someone who writes their own loop with the Engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import torch.distributed as dist

from megatron_rl.base.errors import require, suggest
from megatron_rl.base.options import build
from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.samplers.servers.colocated.commands import check_installed
from megatron_rl.samplers.servers.colocated.sampler import ColocatedSampler, with_default_weights
from megatron_rl.samplers.servers.options import ServerOptions
from megatron_rl.samplers.servers.remote import SERVERS
from megatron_rl.text.tokenizer import optional_tokenizer
from megatron_rl.types.requests import check_requests
from megatron_rl.types.sampling import Completion, SamplingRequest


@contextmanager
def start_servers(
    engine: Engine, kind: str, *, seq_length: int, logs: str | Path = "servers", **options: object
) -> Iterator[Callable[[Sequence[SamplingRequest]], list[Completion]]]:
    """Run `vllm` or `sglang` on the Engine's GPUs, and yield a `sampler` for `Engine.sample`. Every rank must enter it.

    The servers start with the first sample, sleep between samples, and stop at the end. `seq_length` is the most tokens
    of a prompt with its answer, `logs` is a folder, and `options` are the keys under `rl.sampler.vllm`.
    """
    require(kind in SERVERS, f"start_servers: unknown server '{kind}'. {suggest(kind, SERVERS)}")
    plan = engine.learner.plan
    checked = build(ServerOptions, options, "start_servers")
    require(checked.urls is None, "start_servers.urls: it starts servers of its own. Remove it.")
    checked = with_default_weights(kind, checked, plan)
    with ranks.all_ranks_raise():
        check_installed(kind, checked)
    sampler = ColocatedSampler(kind, checked, plan, seq_length, optional_tokenizer(plan.arguments), Path(logs))

    def decode(requests: Sequence[SamplingRequest]) -> list[Completion]:
        check_requests(requests, engine.vocab_size, None)  # An id outside the vocabulary would kill an SGLang server.
        require(
            all(len(request.tokens) + request.max_new_tokens <= seq_length for request in requests),
            f"sample: a prompt and max_new_tokens pass the servers' seq_length, {seq_length}. Raise that.",
        )
        rank, size = dist.get_rank(), dist.get_world_size()
        own = requests[len(requests) * rank // size : len(requests) * (rank + 1) // size]  # A group shares a cache.
        sampler.update_weights(engine)
        with sampler.awake(), ranks.all_ranks_raise():
            completions = sampler.run_blocking(lambda generate: generate(own))
        return [completion for of_rank in ranks.all_gather_object(completions) for completion in of_rank]

    with closing(sampler):
        yield decode
