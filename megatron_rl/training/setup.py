"""A config's sampler, its rollout or episode function and its rewards, put together."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_rl.base.timer import PhaseTimer
from megatron_rl.distributed import ranks
from megatron_rl.rewards.scorer import RewardScorer
from megatron_rl.rollout.manager import RolloutManager
from megatron_rl.rollout.runner import EpisodeRunner
from megatron_rl.samplers.embedded import EmbeddedSampler
from megatron_rl.samplers.interface import Sampler
from megatron_rl.samplers.remote import SERVERS, ServerSampler
from megatron_rl.samplers.sharded import ShardedSampler
from megatron_rl.text.tokenizer import stop_ids
from megatron_rl.training.job import Job


def match_nccl_to_servers(job: Job) -> None:
    """Turn off NCCL's cuMem allocator for a broadcast to SGLang, as SGLang does. Call it before the ranks start.

    The two ends of a group must agree on this, and NCCL reads it once in a process.
    """
    name, options = job.rl.sampler_options
    if name == "sglang" and options.weights == "broadcast":
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")


def rollout_source(job: Job, replica: ranks.Replica, clock: PhaseTimer, weights_dir: Path) -> RolloutManager | None:
    """Build a training run's source, or None if it has no prompts. `weights_dir` is the default for servers."""
    return _source(job, replica, clock, _given_weights_dir(job) or weights_dir)


@contextmanager
def evaluation_source(job: Job, replica: ranks.Replica) -> Iterator[RolloutManager | None]:
    """Build a source that can work beside a training run of the same config. Every rank must enter this.

    Its servers' weights go through a folder of its own, which is removed at the end.
    """
    run = Path(job.config.save).expanduser().resolve()
    name = ranks.on_first_rank(lambda: f".{run.name}-eval-weights-{uuid.uuid4().hex[:8]}")
    folder = (_given_weights_dir(job) or run.parent) / name
    try:
        yield _source(job, replica, PhaseTimer(), folder)
    finally:
        if ranks.is_first():
            shutil.rmtree(folder, ignore_errors=True)


def _given_weights_dir(job: Job) -> Path | None:
    name, options = job.rl.sampler_options
    return Path(options.weights_dir).expanduser() if name in SERVERS and options.weights_dir else None


def _source(job: Job, replica: ranks.Replica, clock: PhaseTimer, weights_dir: Path) -> RolloutManager | None:
    rl = job.rl
    if rl.prompts is None and rl.eval_prompts is None:
        return None
    player = EpisodeRunner(
        sampler=_sampler(job, replica, weights_dir),
        encoder=job.encoder,
        stop_ids=stop_ids(job.config, job.architecture.end_ids, job.encoder.tokenizer),
        stop=rl.stop_strings,
        max_new_tokens=rl.max_new_tokens,
        seq_length=job.seq_length,
        vocab_size=job.vocab_size,
        concurrency=rl.max_concurrent_episodes,
        timeout_seconds=rl.episode_timeout_seconds,
        return_routes=rl.router_replay,
    )
    judge = RewardScorer(
        rl.reward_functions,
        rl.reward_timeout_seconds,
        workers=rl.reward_workers,
        concurrency=rl.max_concurrent_episodes,
    )
    return RolloutManager(
        player=player,
        judge=judge,
        replica=replica,
        clock=clock,
        rollout=rl.rollout_function,
        episode=rl.episode_function,
        runs_ahead=rl.max_staleness > 0,
        on_reward_error=rl.on_reward_error,
        on_episode_error=rl.on_episode_error,
    )


def _sampler(job: Job, replica: ranks.Replica, weights_dir: Path) -> Sampler:
    kind, options = job.sampler
    tokenizer = job.encoder.tokenizer
    if kind == "sharded":
        return ShardedSampler(options.batch_size, replica)
    if kind == "embedded":
        return EmbeddedSampler(job.architecture, job.config.dtype, job.vocab_size, options.batch_size, tokenizer)
    return ServerSampler(
        SERVERS[kind], options, weights_dir, job.seq_length, tokenizer, max_staleness=job.rl.max_staleness
    )
