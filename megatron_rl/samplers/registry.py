"""The table of the samplers that `rl.sampler` can name, with the options of each and the way to build it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatron_rl.base.errors import InputError, require, suggest
from megatron_rl.base.options import build
from megatron_rl.base.registry import named
from megatron_rl.distributed import ranks
from megatron_rl.models.spec import ModelSpec
from megatron_rl.samplers.embedded import EmbeddedSampler
from megatron_rl.samplers.interface import Sampler
from megatron_rl.samplers.local import LocalOptions
from megatron_rl.samplers.servers.remote import SERVERS, ServerOptions, ServerSampler
from megatron_rl.samplers.servers.server import Server
from megatron_rl.samplers.sharded import ShardedOptions, ShardedSampler
from megatron_rl.types.sampling import Decodes


@dataclass(frozen=True, kw_only=True)
class SamplerContext:
    """What a sampler may need to know of the run, besides its own options."""

    spec: ModelSpec
    dtype: torch.dtype
    vocab_size: int
    seq_length: int
    tokenizer: Decodes
    replica: ranks.Replica
    weights_dir: Path  # where weights for servers are written
    max_staleness: int


@dataclass(frozen=True)
class SamplerKind:
    """One choice for `rl.sampler`."""

    options: type  # the dataclass of the keys under its name
    build: Callable[[Any, SamplerContext], Sampler]


def _sharded(options: ShardedOptions, run: SamplerContext) -> Sampler:
    return ShardedSampler(options.batch_size, run.replica)


def _embedded(options: LocalOptions, run: SamplerContext) -> Sampler:
    return EmbeddedSampler(run.spec, run.dtype, run.vocab_size, options.batch_size, run.tokenizer)


def _remote(server: type[Server], options: ServerOptions, run: SamplerContext) -> Sampler:
    return ServerSampler(
        server, options, run.weights_dir, run.seq_length, run.tokenizer, max_staleness=run.max_staleness
    )


SAMPLERS = {
    "sharded": SamplerKind(ShardedOptions, _sharded),
    "embedded": SamplerKind(LocalOptions, _embedded),
    **{name: SamplerKind(ServerOptions, partial(_remote, server)) for name, server in SERVERS.items()},
}


def read_sampler(setting: object) -> tuple[str, Any]:
    """Check the value of `rl.sampler`, and return the sampler's name and its options."""
    chosen = named(setting or "sharded")
    require(len(chosen) == 1, "sampler: name exactly one, such as embedded.")
    name, given = chosen[0]
    if not isinstance(name, str) or name not in SAMPLERS:
        raise InputError(f"sampler: unknown sampler '{name}'. {suggest(name, list(SAMPLERS))}")
    options: Any = build(SAMPLERS[name].options, given, f"sampler.{name}")
    if name == "sglang" and options.weights == "sparse_disk":
        raise InputError("sampler.sglang.weights: only vLLM reads sparse_disk. Set it to broadcast or disk.")
    return name, options


def build_sampler(name: str, options: object, context: SamplerContext) -> Sampler:
    """Build the sampler of this name. It can sample only after its first `update_weights`."""
    return SAMPLERS[name].build(options, context)
