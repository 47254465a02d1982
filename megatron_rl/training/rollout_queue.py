"""The run's rollouts in order, of which up to `rl.max_staleness` are under way while an earlier one is trained."""

import math

from megatron_rl.config.schema import Config
from megatron_rl.data.datasets import Dataset
from megatron_rl.data.formats import Prompt
from megatron_rl.distributed import ranks
from megatron_rl.rollout.episodes import Rollout
from megatron_rl.rollout.manager import RolloutManager
from megatron_rl.training.data_state import DataState

TRAINING_SEEDS, EVALUATION_SEEDS = 0, 1


class RolloutQueue:
    """Starts rollouts ahead of training, and hands them out oldest first. Every rank must call its methods.

    Each rollout is trained whole, so the number under way bounds the age of every episode.
    """

    def __init__(self, config: Config, prompts: Dataset[Prompt], manager: RolloutManager, state: DataState) -> None:
        self.manager = manager
        self._config = config
        self._prompts = prompts
        self._state = state
        self._under_way: list[Rollout] = []  # one for each of `state.started`; after a resume, not yet for all

    def pop(self, step: int) -> Rollout:
        """Finish the rollout that `step` trains. Later ones are started first, with the sampler's present weights."""
        config, positions = self._config, self._state.started
        steps_left = (config.train_iters or 0) - step + 1
        rollouts_left = math.ceil(steps_left / config.updates_per_rollout)
        while len(self._under_way) < min(config.rl.max_staleness + 1, rollouts_left):
            if len(positions) == len(self._under_way):
                positions.append(self._state.advance(config.prompts_per_rollout))
            self._under_way.append(self._start(positions[len(self._under_way)], config.prompts_per_rollout))
        positions.pop(0)
        return self.manager.finish(self._under_way.pop(0), with_texts=config.rl.save_completions)

    def refill(self, count: int, *, after: int) -> Rollout:
        """Generate `count` more groups at once, for a rollout that has `after` groups so far."""
        rl = self._config.rl
        started = self._start(self._state.advance(count), count)
        return self.manager.finish(started, with_texts=rl.save_completions - after * rl.group_size)

    def _start(self, position: int, count: int) -> Rollout:
        config, rl = self._config, self._config.rl
        with self.manager.timer.phase("sampling"):
            rows = self._state.rows(self._prompts, position, count, config.seed)
            seed = (config.seed, TRAINING_SEEDS, position)
            distribution = rl.recorded_distribution(self.manager.runner.vocab_size)
            with ranks.all_ranks_raise():
                return self.manager.start(self._prompts.take, rows, rl.group_size, seed, distribution)
