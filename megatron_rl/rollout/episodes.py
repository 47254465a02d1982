"""Prompts -> sampled and rewarded episodes. Ranks take whole groups, and all end up with every episode."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_rl import ranks
from megatron_rl.data.datasets import Prompt
from megatron_rl.errors import InputError, require
from megatron_rl.rollout.rewards import Response, Reward
from megatron_rl.rollout.samplers.interface import Completion, Sampler, SamplingRequest
from megatron_rl.samples import Sample, as_sample

Sampling = Callable[..., list[Completion]]
Rollout = Callable[[Sequence[Prompt], Sampling, Any], Sequence[Mapping[str, Any]]]


@dataclass
class Episode:
    sample: Sample  # with its `reward` and `group`
    response: Response


def single_turn(prompts: Sequence[Prompt], sample: Sampling, tokenizer: Any) -> list[dict[str, Any]]:
    """The default rollout. The ids that are trained are the ids that were drawn; text is for the rewards alone."""
    return [
        {
            "tokens": prompt.tokens + completion.tokens,
            "loss_mask": [0] * len(prompt.tokens) + [1] * len(completion.tokens),
            "sampling_logprobs": [0.0] * len(prompt.tokens) + completion.logprobs,
            "truncated": completion.truncated,
        }
        for prompt, completion in zip(prompts, sample([prompt.tokens for prompt in prompts]), strict=True)
    ]


@dataclass(frozen=True, kw_only=True)
class Episodes:
    sampler: Sampler
    rollout: Rollout
    rewards: Sequence[Reward]
    tokenizer: Any
    stop_ids: tuple[int, ...]
    temperature: float
    max_new_tokens: int
    seq_length: int
    reward_timeout_seconds: float
    on_reward_error: str

    def draw(self, prompts: Sequence[Prompt], group_size: int, seed: Sequence[int], step: int) -> list[list[Episode]]:
        """One group for each prompt. A sample's randomness follows from `seed` and its place, not from its rank."""
        rank, size = dist.get_rank(), dist.get_world_size()
        first, last = (len(prompts) * edge // size for edge in (rank, rank + 1))
        mine = [prompt for prompt in prompts[first:last] for _ in range(group_size)]
        shares = ranks.on_every_rank(lambda: self._play(mine, first * group_size, seed, step))
        episodes = [
            Episode(as_sample(fields, f"a sample of {r.prompt.where}"), r) for share in shares for fields, r in share
        ]
        return [episodes[start : start + group_size] for start in range(0, len(episodes), group_size)]

    def _play(
        self, prompts: list[Prompt], offset: int, seed: Sequence[int], step: int
    ) -> list[tuple[dict[str, Any], Response]]:
        if not prompts:
            return []
        calls = itertools.count()

        def sample(contexts: Sequence[Sequence[int]], *, max_new_tokens: int | None = None) -> list[Completion]:
            call = next(calls)
            seeds = (np.random.SeedSequence([*seed, call, offset + i]).generate_state(1)[0] for i in itertools.count())
            requests = [self._request(context, max_new_tokens, int(next(seeds)) >> 1) for context in contexts]
            return self.sampler.sample(requests)

        rows = list(self.rollout(prompts, sample, self.tokenizer))
        require(
            len(rows) == len(prompts),
            f"rl.rollout: it returned {len(rows)} samples. Return one for each of its {len(prompts)} prompts.",
        )
        samples = [as_sample(row, f"rl.rollout's sample of {p.where}") for row, p in zip(rows, prompts, strict=True)]
        responses = [self._response(prompt, s) for prompt, s in zip(prompts, samples, strict=True)]
        for reward in self.rewards:
            reward.score(responses, step, self.reward_timeout_seconds)
        played = []
        for s, response in zip(samples, responses, strict=True):
            if response.failure and self.on_reward_error == "stop":
                raise InputError(f"{response.failure}. Correct the reward, or set rl.on_reward_error to zero or skip.")
            total = float(s.get("reward", 0)) + sum(r.weight * response.rewards.get(r.name, 0) for r in self.rewards)
            played.append(
                (
                    s.updated(reward=torch.tensor(0.0 if response.failure else total, dtype=torch.float64)).to_json(),
                    response,
                )
            )
        return played

    def _request(self, context: Sequence[int], max_new_tokens: int | None, seed: int) -> SamplingRequest:
        room = min(max_new_tokens or self.max_new_tokens, self.seq_length - len(context))
        require(
            len(context) and room > 0,
            f"rl.rollout: it asked to continue {len(context)} tokens. Keep a context between 1 and seq_length - 1.",
        )
        options: dict[str, Any] = {"temperature": self.temperature, "stop_ids": self.stop_ids}
        return SamplingRequest(tokens=[int(token) for token in context], max_new_tokens=room, seed=seed, **options)

    def _response(self, prompt: Prompt, sample: Sample) -> Response:
        require(sample.length <= self.seq_length, f"{sample.where}: it has {sample.length} tokens. Raise seq_length.")
        ids = sample["tokens"][sample.live.nonzero().min() :].tolist() if sample.live.any() else []
        said = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return Response(prompt, self.tokenizer.decode(said, skip_special_tokens=True), ids)
