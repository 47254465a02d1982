"""Starts and finishes rollouts. A rank runs and scores whole groups, and learns only the stats of the others."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import SupportsFloat

import torch
from torch import Tensor

from megatron_rl.base.errors import InputError, brief
from megatron_rl.base.timer import PhaseTimer
from megatron_rl.data.formats import Prompt
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.engine import Engine
from megatron_rl.rewards.inputs import read_response
from megatron_rl.rewards.scorer import RewardScorer
from megatron_rl.rollout.chat import Chat
from megatron_rl.rollout.episodes import Episode, Rollout
from megatron_rl.rollout.runner import EpisodeFunction, EpisodeRunner, RolloutFunction, single_turn
from megatron_rl.rollout.teacher_calls import TeacherCalls
from megatron_rl.types.samples import check_turns
from megatron_rl.types.sampling import Completion, Distribution, SamplingRequest


@dataclass(kw_only=True)
class RolloutManager:
    """Turns prompts into rewarded episodes, with a sampler, the user's function if there is one, and the rewards."""

    runner: EpisodeRunner
    scorer: RewardScorer
    replica: ranks.Replica
    timer: PhaseTimer
    rollout_function: RolloutFunction | None
    episode_function: EpisodeFunction | None
    runs_ahead: bool  # whether a started rollout goes on while the main thread trains
    on_reward_error: str
    on_episode_error: str
    teacher_calls: TeacherCalls | None = None

    @contextmanager
    def sampling(self, policy: Engine, version: int) -> Iterator[None]:
        """Let rollouts start and finish on the weights after `version` steps. Every rank must enter it.

        The policy must not be used within, since the sampler may have its memory.
        """
        self.use_weights(policy, version)
        # Waking the sampler and putting it to sleep count as weights, and nothing between them does.
        with self.timer.phase("weights"), self.runner.sampler.awake(), self.timer.phase("scoring"):
            yield

    def use_weights(self, policy: Engine, version: int) -> None:
        """Give the sampler the weights after `version` optimizer steps, unless it has them. Every rank must call it."""
        if version != self.runner.policy_version:
            with self.timer.phase("weights"):
                self.runner.sampler.update_weights(policy)
            self.runner.policy_version = version

    def start(
        self,
        read: Callable[[Sequence[int]], list[Prompt]],
        rows: Sequence[int],
        group_size: int,
        seed: Sequence[int],
        distribution: Distribution,
    ) -> Rollout:
        """Start a rollout of one group for each row. This rank reads only its own rows, and joins no collective."""
        assert self.runner.policy_version >= 0, "use_weights comes before start"
        numbers = self.replica.part_of(len(rows))
        groups = {}
        for number, prompt in zip(numbers, read([rows[number] for number in numbers]), strict=True):
            indices = range(number * group_size, (number + 1) * group_size)
            groups[number] = [Episode(prompt=prompt, index=i, seed=seed, distribution=distribution) for i in indices]
        rollout = Rollout(groups=groups, group_size=group_size, policy_version=self.runner.policy_version)
        if self.runs_ahead:
            rollout.running = event_loop.submit(self._run_in_background(rollout.own_episodes()))
            rollout.scoring = event_loop.submit(self._score_after(rollout.running, rollout))
        return rollout

    def finish(self, rollout: Rollout, *, with_texts: int) -> Rollout:
        """Run and score what is left of a rollout, and fill in all ranks' stats. Every rank must call it.

        The stats of the first `with_texts` episodes include their prompt and completion.
        """
        sampler, episodes = self.runner.sampler, rollout.own_episodes()
        with self.timer.phase("sampling"), ranks.all_ranks_raise():
            if rollout.running:
                sampler.run_until(rollout.running)
            elif self.episode_function or self._overlaps_teacher:
                sampler.run_until(event_loop.submit(self._run_in_background(episodes)))
            else:
                sampler.run_blocking(partial(self.runner.run_batch, self.rollout_function or single_turn, episodes))
                self._check_failures(episodes)
        with self.timer.phase("rewards"):
            with ranks.all_ranks_raise():
                if rollout.scoring:
                    sampler.run_until(rollout.scoring)  # Later rollouts may be waiting for the sampler meanwhile.
                else:
                    event_loop.run(self._score(rollout))
                for episode in episodes:
                    self._total_reward(episode)
            stats = {}
            for number, group in rollout.groups.items():
                stats[number] = [episode.stats(with_texts=episode.index < with_texts) for episode in group]
            for of_rank in ranks.all_gather_object(stats):
                stats = stats | of_rank
        rollout.stats = [stats[number] for number in range(len(stats))]
        return rollout

    def close(self) -> None:
        """Release what the sampler and the endpoint hold, once no further rollout will be finished."""
        self.runner.close()

    @property
    def _overlaps_teacher(self) -> bool:
        """Whether single turns run as episodes, so that each goes to a teacher's servers as soon as it ends."""
        return bool(self.teacher_calls and self.teacher_calls.calls_servers and not self.rollout_function)

    async def _run_in_background(self, episodes: Sequence[Episode]) -> None:
        """Run episodes off the main thread. A rollout function blocks, so it gets a thread of its own."""

        def generate(requests: Sequence[SamplingRequest]) -> list[Completion]:
            return event_loop.run(self.runner.sampler.generate(requests))

        if self.rollout_function is None:
            when_done = self.teacher_calls.start if self.teacher_calls else None
            await self.runner.run(self.episode_function or _one_turn, episodes, when_done)
        else:
            await event_loop.in_thread(partial(self.runner.run_batch, self.rollout_function, episodes, generate))
        self._check_failures(episodes)

    def _check_failures(self, episodes: Sequence[Episode]) -> None:
        """Raise the first failure of the user's function, if such a failure is to stop the run."""
        for one in episodes:
            if one.failure and self.on_episode_error == "stop":
                raise InputError(f"{one.failure}\nCorrect the function, or set rl.on_episode_error to zero or skip.")

    async def _score_after(self, running: Future[None], rollout: Rollout) -> None:
        await asyncio.wrap_future(running)
        await self._score(rollout)

    async def _score(self, rollout: Rollout) -> None:
        """Decode each of this rank's episodes into its `reward_input`, and have the rewards score that.

        A teacher's servers score the episodes meanwhile.
        """
        episodes = rollout.own_episodes()
        if self.teacher_calls:
            for episode in episodes:
                self.teacher_calls.start(episode)
        tokenizer, stop_ids = self.runner.encoder.tokenizer, self.runner.stop_ids
        for episode in episodes:
            episode.reward_input = read_response(episode.prompt, episode.samples[-1], tokenizer, stop_ids)
            episode.reward_input.failure = episode.failure
        inputs = [episode.reward_input for episode in episodes]
        stops = self.on_reward_error == "stop"
        await self.scorer.score_async(inputs, rollout.policy_version, group_size=rollout.group_size, stop_early=stops)
        for episode in episodes:
            failure = episode.reward_input.failure
            if stops and failure and not episode.failure:
                raise InputError(f"{failure}. Correct the reward, or set rl.on_reward_error to zero or skip.")
        if self.teacher_calls:
            await self.teacher_calls.finish(episodes)

    def _total_reward(self, episode: Episode) -> None:
        """Add a scored episode's weighted rewards to those that the user's function set, and give it the total."""
        rewards, values = self.scorer.rewards, episode.reward_input.rewards
        turn_rewards, has_turn_rewards = _turn_rewards(episode)
        if episode.reward_input.failure:
            turn_rewards = torch.zeros_like(turn_rewards)
            on_error = self.on_episode_error if episode.failure else self.on_reward_error
            episode.skipped = on_error == "skip"
        else:
            own = [float(sample["reward"]) for sample in episode.samples if "reward" in sample]
            own += turn_rewards.tolist() if has_turn_rewards else []
            episode.unscored = bool(rewards) and not values and not own
            episode.reward = float(sum(own) + sum(reward.weight * values.get(reward.name, 0) for reward in rewards))
            episode.task_reward = episode.reward
            # As in DAPO, a group that differs only in its lengths teaches nothing about the task.
            for reward in rewards:
                if reward.is_length_penalty and len(rewards) > 1:
                    episode.task_reward = round(episode.task_reward - reward.weight * values[reward.name], 12)
        total = torch.tensor(episode.reward, dtype=torch.float64)
        episode.samples = [sample.updated(reward=total) for sample in episode.samples]
        # Turns without a reward count too, as zeros, unless the user's function built samples that don't mark them.
        is_marked = all(len(sample.get("token_turns", ())) == sample.length for sample in episode.samples)
        if has_turn_rewards or (is_marked and len(turn_rewards)):
            episode.samples = [sample.updated(turn_rewards=turn_rewards) for sample in episode.samples]
            for sample in episode.samples:
                check_turns(sample)


def _turn_rewards(episode: Episode) -> tuple[Tensor, bool]:
    """Return the reward of each of an episode's turns, and whether the user's function set any."""
    if "turn_rewards" in episode.samples[-1]:  # It built its own samples.
        return episode.samples[-1]["turn_rewards"], True
    given = [] if episode.failure else episode.turn_rewards
    for reward in given:
        if not (reward is None or (isinstance(reward, SupportsFloat) and math.isfinite(reward))):
            raise InputError(f"{episode.prompt.where}: reply.reward is {brief(reward)}. Set it to a finite number.")
    values = torch.tensor([float(reward or 0) for reward in given], dtype=torch.float64)
    return values, any(reward is not None for reward in given)


async def _one_turn(chat: Chat) -> None:
    await chat.reply()
