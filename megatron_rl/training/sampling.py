"""A config's sampler, rollout function and rewards, put together."""

from pathlib import Path

from megatron_rl.models.tokenizer import stop_ids
from megatron_rl.rollout.episodes import RolloutSource
from megatron_rl.rollout.samplers.embedded import EmbeddedSampler
from megatron_rl.rollout.samplers.interface import Sampler
from megatron_rl.rollout.samplers.servers import SERVERS
from megatron_rl.rollout.samplers.sharded import ShardedSampler
from megatron_rl.training.job import Job


def rollout_source(job: Job) -> RolloutSource | None:
    """None if the run has no prompts."""
    if not job.data.keys() & {"prompts", "eval_prompts"}:
        return None
    rl = job.rl
    return RolloutSource(
        sampler=_sampler(job),
        rollout=rl.rollout_function,
        rewards=rl.reward_functions,
        tokenizer=job.encoder.tokenizer,
        stop_ids=stop_ids(job.config, job.architecture.end_ids, job.encoder.tokenizer),
        stop=rl.stop_strings,
        max_new_tokens=rl.max_new_tokens,
        seq_length=job.seq_length,
        reward_timeout_seconds=rl.reward_timeout_seconds,
        on_reward_error=rl.on_reward_error,
    )


def _sampler(job: Job) -> Sampler:
    kind, options = job.sampler
    tokenizer = job.encoder.tokenizer
    if kind == "sharded":
        return ShardedSampler(options.batch_size)
    if kind == "embedded":
        return EmbeddedSampler(job.architecture, job.config.dtype, job.vocab_size, options.batch_size, tokenizer)
    return SERVERS[kind](
        options, Path(options.weights_dir or Path(job.config.save) / "sampler_weights").expanduser(), tokenizer
    )
