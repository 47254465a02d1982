"""A config's sampler, its rollout or episode function and its rewards, put together."""

from pathlib import Path

from megatron_rl import ranks
from megatron_rl.models.tokenizer import stop_ids
from megatron_rl.rollout.clock import Clock
from megatron_rl.rollout.judge import Judge
from megatron_rl.rollout.players import Player
from megatron_rl.rollout.samplers.embedded import EmbeddedSampler
from megatron_rl.rollout.samplers.interface import Sampler
from megatron_rl.rollout.samplers.servers import SERVERS, ServerSampler
from megatron_rl.rollout.samplers.sharded import ShardedSampler
from megatron_rl.rollout.source import RolloutSource
from megatron_rl.training.job import Job


def rollout_source(job: Job, replica: ranks.Replica, clock: Clock, weights_dir: Path) -> RolloutSource | None:
    """None if the run has no prompts. `weights_dir` is for servers whose options name none."""
    rl = job.rl
    if rl.prompts is None and rl.eval_prompts is None:
        return None
    player = Player(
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
    judge = Judge(
        rl.reward_functions,
        rl.reward_timeout_seconds,
        workers=rl.reward_workers,
        concurrency=rl.max_concurrent_episodes,
    )
    return RolloutSource(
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
    folder = Path(options.weights_dir or weights_dir)
    return ServerSampler(SERVERS[kind], options, folder, job.seq_length, tokenizer, max_staleness=job.rl.max_staleness)
