"""Prompts -> sampled and rewarded episodes. Ranks take whole groups, and all end up with every episode."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from megatron_rl import ranks
from megatron_rl.data.formats import Prompt
from megatron_rl.engine import Engine
from megatron_rl.errors import InputError, require
from megatron_rl.models.decoding.requests import as_fields, seed_of
from megatron_rl.models.tokenizer import Tokenizer
from megatron_rl.rollout.responses import Response, read_response
from megatron_rl.rollout.rewards import Reward
from megatron_rl.rollout.samplers.interface import Sampler
from megatron_rl.samples import Sample, as_sample
from megatron_rl.sampling import Completion, Distribution, SamplingRequest

Sampling = Callable[..., list[Completion]]
RolloutFunction = Callable[[Sequence[Prompt], Sampling, Tokenizer], Sequence[Mapping[str, object]]]


@dataclass
class Episode:
    """One sampled and rewarded answer to a prompt."""

    sample: Sample  # with its `reward`
    response: Response
    version: int = 0  # of the weights that drew it


def single_turn(prompts: Sequence[Prompt], sample: Sampling, tokenizer: Tokenizer) -> list[dict[str, object]]:
    """The default rollout. The ids that are trained are the ids that were drawn; text is for the rewards alone."""
    completions = sample([prompt.tokens for prompt in prompts])
    return [as_fields(prompt.tokens, one) for prompt, one in zip(prompts, completions, strict=True)]


@dataclass(frozen=True)
class Started:
    """This rank's part of a rollout that has been asked for."""

    prompts: list[Prompt]  # each repeated for its group
    offset: int  # of the first among all ranks' prompts
    group_size: int
    seed: Sequence[int]
    distribution: Distribution
    version: int


@dataclass(kw_only=True)
class RolloutSource:
    """A sampler, a rollout function and the rewards."""

    sampler: Sampler
    rollout: RolloutFunction
    rewards: Sequence[Reward]
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]
    stop: tuple[str, ...]
    max_new_tokens: int
    seq_length: int
    reward_timeout_seconds: float
    on_reward_error: str
    version: int | None = None  # of the sampler's weights: the number of steps that they have behind them

    def use_weights(self, policy: Engine, version: int) -> None:
        """Collective."""
        if version != self.version:
            self.sampler.update_weights(policy)
            self.version = version

    def start(
        self, prompts: Sequence[Prompt], group_size: int, seed: Sequence[int], distribution: Distribution
    ) -> Started:
        """Ask for one group for each prompt. It takes no collective."""
        assert self.version is not None, "use_weights comes before start"
        rank, size = dist.get_rank(), dist.get_world_size()
        first, last = (len(prompts) * edge // size for edge in (rank, rank + 1))
        mine = [prompt for prompt in prompts[first:last] for _ in range(group_size)]
        return Started(mine, first * group_size, group_size, seed, distribution, self.version)

    def finish(self, started: Started) -> list[list[Episode]]:
        """Every rank's groups, in the order of their prompts. Collective."""
        episodes = [
            Episode(as_sample(fields, f"a sample of {response.prompt.where}"), response, started.version)
            for played in ranks.on_every_rank(lambda: self._played(started))
            for fields, response in played
        ]
        return [episodes[start : start + started.group_size] for start in range(0, len(episodes), started.group_size)]

    def _played(self, started: Started) -> list[tuple[dict[str, object], Response]]:
        with self.sampler.serving():
            rows = self._play(started)
        return self._rewarded(started, rows)

    def _play(self, started: Started) -> list[Mapping[str, object]]:
        """A sample's randomness follows from the seed and its place, not from its rank."""
        prompts = started.prompts
        if not prompts:
            return []
        calls = itertools.count()

        def sample(contexts: Sequence[Sequence[int]], *, max_new_tokens: int | None = None) -> list[Completion]:
            call = next(calls)
            requests = []
            for place, context in enumerate(contexts, started.offset):
                seed = seed_of(*started.seed, call, place)
                requests.append(self._request(context, max_new_tokens, seed, started.distribution))
            return self.sampler.sample(requests)

        return list(self.rollout(prompts, sample, self.tokenizer))

    def _rewarded(self, started: Started, rows: list[Mapping[str, object]]) -> list[tuple[dict[str, object], Response]]:
        prompts = started.prompts
        if not prompts:
            return []
        require(
            len(rows) == len(prompts),
            f"rl.rollout: it returned {len(rows)} samples. Return one for each of its {len(prompts)} prompts.",
        )
        samples = [as_sample(row, f"rl.rollout's sample of {p.where}") for row, p in zip(rows, prompts, strict=True)]
        responses = [self._response(prompt, s) for prompt, s in zip(prompts, samples, strict=True)]
        for reward in self.rewards:
            reward.score(responses, started.version, self.reward_timeout_seconds)
        played = []
        for s, response in zip(samples, responses, strict=True):
            if response.failure and self.on_reward_error == "stop":
                raise InputError(f"{response.failure}. Correct the reward, or set rl.on_reward_error to zero or skip.")
            total = float(s.get("reward", 0)) + sum(r.weight * response.rewards.get(r.name, 0) for r in self.rewards)
            reward_of_sample = torch.tensor(0.0 if response.failure else total, dtype=torch.float64)
            played.append((s.updated(reward=reward_of_sample).to_json(), response))
        return played

    def _request(
        self, context: Sequence[int], max_new_tokens: int | None, seed: int, distribution: Distribution
    ) -> SamplingRequest:
        room = min(max_new_tokens or self.max_new_tokens, self.seq_length - len(context))
        require(
            len(context) and room > 0,
            f"rl.rollout: it asked to continue {len(context)} tokens. Keep a context between 1 and seq_length - 1.",
        )
        return SamplingRequest(
            tokens=[int(token) for token in context],
            max_new_tokens=room,
            **vars(distribution),
            stop=self.stop,
            stop_ids=self.stop_ids,
            seed=seed,
        )

    def _response(self, prompt: Prompt, sample: Sample) -> Response:
        require(sample.length <= self.seq_length, f"{sample.where}: it has {sample.length} tokens. Raise seq_length.")
        return read_response(prompt, sample, self.tokenizer, self.stop_ids)


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    rewards = [float(episode.sample["reward"]) for episode in episodes]
    metrics = {
        "reward/mean": statistics.fmean(rewards),
        "reward/std": statistics.pstdev(rewards),
        "reward/failures": sum(episode.response.failure is not None for episode in episodes),
        "rollout/response_tokens": statistics.fmean(int(episode.sample.live.sum()) for episode in episodes),
        "rollout/truncated_fraction": statistics.fmean(bool(episode.sample.get("truncated")) for episode in episodes),
    }
    responses = [episode.response for episode in episodes]
    parts = [pair for response in responses for pair in (response.rewards | response.metrics).items()]
    return metrics | _means(parts) | reward_by_source([response.prompt.source for response in responses], rewards)


def reward_by_source(sources: Sequence[str | None], rewards: Sequence[float]) -> dict[str, float]:
    return _means((f"source/{name}", reward) for name, reward in zip(sources, rewards, strict=True) if name)


def _means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    return {f"reward/{name}/mean": statistics.fmean(values[name]) for name in sorted(values)}
