"""Prompts -> sampled and rewarded episodes. A rank plays whole groups, and learns only the others' outcomes."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import torch

from megatron_rl.base.errors import InputError
from megatron_rl.base.timer import PhaseTimer
from megatron_rl.data.formats import Prompt
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.engine import Engine
from megatron_rl.rewards.inputs import RewardInput, read_response
from megatron_rl.rewards.scorer import RewardScorer
from megatron_rl.rollout.chat import Chat
from megatron_rl.rollout.episodes import Episode, EpisodeStats
from megatron_rl.rollout.runner import Assignment, EpisodeFunction, EpisodeRunner, Played, RolloutFunction, single_turn
from megatron_rl.types.sampling import Distribution

T = TypeVar("T")


@dataclass(frozen=True)
class Started:
    """This rank's part of a rollout that has been asked for."""

    work: Assignment
    group_size: int
    version: int
    played: Future[list[Played]] | None  # None if it waits for the main thread
    judged: Future[list[RewardInput]] | None


@dataclass(frozen=True)
class Drawn:
    """A finished rollout. Groups are numbered by their prompts."""

    outcomes: list[list[EpisodeStats]]  # of every group
    episodes: dict[int, list[Episode]]  # of the groups that this rank played


@dataclass(kw_only=True)
class RolloutManager:
    """A sampler, the function that plays against it, and the rewards."""

    player: EpisodeRunner
    judge: RewardScorer
    replica: ranks.Replica
    clock: PhaseTimer
    rollout: RolloutFunction | None
    episode: EpisodeFunction | None
    runs_ahead: bool  # whether a started rollout goes on while the main thread trains
    on_reward_error: str
    on_episode_error: str

    def use_weights(self, policy: Engine, version: int) -> None:
        """Collective. `version` is the number of steps that the weights have behind them."""
        if version != self.player.version:
            with self.clock.phase("weights"):
                self.player.sampler.update_weights(policy)
            self.player.version = version

    def start(
        self,
        read: Callable[[Sequence[int]], list[Prompt]],
        rows: Sequence[int],
        group_size: int,
        seed: Sequence[int],
        distribution: Distribution,
    ) -> Started:
        """Ask for one group for each of the rows, of which this rank reads its own. It takes no collective."""
        assert self.player.version >= 0, "use_weights comes before start"
        numbers = self.replica.part_of(len(rows))
        prompts = [prompt for prompt in read([rows[number] for number in numbers]) for _ in range(group_size)]
        places = [number * group_size + member for number in numbers for member in range(group_size)]
        work = Assignment(prompts, places, seed, distribution)
        version = self.player.version
        if not self.runs_ahead:
            return Started(work, group_size, version, None, None)
        played = event_loop.submit(self._play_aside(work))
        judged = event_loop.submit(self._judge_aside(work, played, group_size, version))
        return Started(work, group_size, version, played, judged)

    def finish(self, started: Started, *, with_texts: int) -> Drawn:
        """Collective. The first `with_texts` outcomes bring their prompt and completion."""
        work = started.work
        with self.clock.phase("sampling"), ranks.all_ranks_raise():
            played = self._await(started.played) if started.played else self._play(work)
        with self.clock.phase("rewards"):
            if started.judged:
                with ranks.all_ranks_raise():
                    responses = self._await(started.judged)
            else:
                judging = self._judge(work, played, started.group_size, started.version)
                with ranks.all_ranks_raise():
                    responses = event_loop.run(judging)
            episodes: dict[int, list[Episode]] = {}
            outcomes: dict[int, list[EpisodeStats]] = {}
            for place, one, response in zip(work.places, played, responses, strict=True):
                episode = self._rewarded(one, response)
                outcome = self._outcome(episode, one, with_texts=place < with_texts)
                episodes.setdefault(place // started.group_size, []).append(episode)
                outcomes.setdefault(place // started.group_size, []).append(outcome)
            for others in ranks.all_gather_object(outcomes):
                outcomes = outcomes | others
        return Drawn([outcomes[number] for number in range(len(outcomes))], episodes)

    def _await(self, future: Future[T]) -> T:
        with self.player.sampler.serving():
            self.player.sampler.attend(future)
        return future.result()

    def _play(self, work: Assignment) -> list[Played]:
        if self.episode is not None:
            return self._await(event_loop.submit(self._play_aside(work)))
        sampler = self.player.sampler
        with sampler.serving():
            return self._checked(self.player.play_together(self.rollout or single_turn, work, sampler.sample))

    async def _play_aside(self, work: Assignment) -> list[Played]:
        if self.rollout is None:
            return self._checked(await self.player.play_apart(self.episode or _one_turn, work))
        function, player = self.rollout, self.player
        played = await event_loop.in_thread(
            lambda: player.play_together(function, work, lambda asked: event_loop.run(player.sampler.ask(asked)))
        )
        return self._checked(played)

    def _checked(self, played: list[Played]) -> list[Played]:
        for one in played:
            if one.failure and self.on_episode_error == "stop":
                raise InputError(f"{one.failure}\nCorrect the function, or set rl.on_episode_error to zero or skip.")
        return played

    async def _judge(
        self, work: Assignment, played: Sequence[Played], group_size: int, version: int
    ) -> list[RewardInput]:
        responses = self._responses(work, played)
        stops = self.on_reward_error == "stop"
        await self.judge.score_async(responses, version, group_size=group_size, stop_early=stops)
        return self._accepted(played, responses)

    async def _judge_aside(
        self, work: Assignment, playing: Future[list[Played]], group_size: int, version: int
    ) -> list[RewardInput]:
        return await self._judge(work, await asyncio.wrap_future(playing), group_size, version)

    def _responses(self, work: Assignment, played: Sequence[Played]) -> list[RewardInput]:
        responses = []
        for prompt, one in zip(work.prompts, played, strict=True):
            response = read_response(prompt, one.samples[-1], self.player.encoder.tokenizer, self.player.stop_ids)
            response.failure = one.failure
            responses.append(response)
        return responses

    def _accepted(self, played: Sequence[Played], responses: list[RewardInput]) -> list[RewardInput]:
        for one, response in zip(played, responses, strict=True):
            if response.failure and not one.failure and self.on_reward_error == "stop":
                raise InputError(f"{response.failure}. Correct the reward, or set rl.on_reward_error to zero or skip.")
        return responses

    def _rewarded(self, played: Played, response: RewardInput) -> Episode:
        own = sum(float(sample.get("reward", 0)) for sample in played.samples)
        total = own + sum(reward.weight * response.rewards.get(reward.name, 0) for reward in self.judge.rewards)
        reward = torch.tensor(0.0 if response.failure else total, dtype=torch.float64)
        *earlier, last = (sample.updated(reward=reward) for sample in played.samples)
        return Episode(last, response, earlier)

    def _outcome(self, episode: Episode, played: Played, *, with_texts: bool) -> EpisodeStats:
        response, prompt = episode.response, episode.response.prompt
        policy = self.on_episode_error if played.failure else self.on_reward_error
        answer = None if prompt.answer is None else str(prompt.answer)
        has_reward = bool(response.rewards) or any("reward" in sample for sample in played.samples)
        return EpisodeStats(
            reward=float(episode.sample["reward"]),
            task_reward=self._task_reward(episode),
            parts=response.rewards | response.metrics,
            tokens=sum(int(sample.live.sum()) for sample in played.samples),
            truncated=response.truncated,
            source=prompt.source,
            version=played.version,
            failure=response.failure,
            was_played=played.failure is None,
            skipped=response.failure is not None and policy == "skip",
            unscored=bool(self.judge.rewards) and not has_reward and response.failure is None,
            texts={"prompt": prompt.content, "completion": response.text, "answer": answer} if with_texts else None,
        )

    def _task_reward(self, episode: Episode) -> float:
        """As in DAPO, a group that differs only in its lengths teaches nothing about the task."""
        total, rewards = float(episode.sample["reward"]), self.judge.rewards
        for reward in rewards:
            if reward.is_length_penalty and len(rewards) > 1 and not episode.response.failure:
                total = round(total - reward.weight * episode.response.rewards[reward.name], 12)
        return total


async def _one_turn(chat: Chat) -> None:
    await chat.reply()
