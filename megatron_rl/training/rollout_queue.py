"""The run's rollouts in order, of which up to `rl.max_staleness` are under way while an earlier one is trained."""

import math

from megatron_rl.distributed import ranks
from megatron_rl.rollout.manager import Drawn, RolloutManager, Started
from megatron_rl.training.data_state import DataState
from megatron_rl.training.job import Job
from megatron_rl.types.sampling import Distribution

TRAINING_SEEDS, EVALUATION_SEEDS = 0, 1


class RolloutQueue:
    """Rollouts are trained whole and oldest first, so the number under way bounds the age of every episode."""

    def __init__(self, job: Job, source: RolloutManager, progress: DataState) -> None:
        self.source = source
        self._job = job
        self._progress = progress
        self._under_way: list[Started] = []  # the first of `progress.started`; after a resume, not yet all

    def oldest(self, step: int) -> Drawn:
        """The rollout that `step` trains. Those after it are started first, with the weights that the sampler has."""
        config, positions = self._job.config, self._progress.started
        left = math.ceil(((config.train_iters or 0) - step + 1) / config.updates_per_rollout)
        while len(self._under_way) < min(self._job.rl.max_staleness + 1, left):
            if len(positions) == len(self._under_way):
                positions.append(self._progress.advance(config.prompts_per_rollout))
            self._under_way.append(self._start(positions[len(self._under_way)], config.prompts_per_rollout))
        positions.pop(0)
        return self.source.finish(self._under_way.pop(0), with_texts=self._job.rl.save_completions)

    def more(self, count: int, *, after: int) -> Drawn:
        """Further groups, at once, for a rollout that has `after` of them so far."""
        rl = self._job.rl
        started = self._start(self._progress.advance(count), count)
        return self.source.finish(started, with_texts=rl.save_completions - after * rl.group_size)

    def _start(self, position: int, count: int) -> Started:
        config, rl, dataset = self._job.config, self._job.rl, self._job.data["prompts"]
        with self.source.clock.phase("sampling"):
            rows = self._progress.rows(dataset, position, count, config.seed)
            seed = (config.seed, TRAINING_SEEDS, position)
            distribution = Distribution(temperature=rl.temperature)
            with ranks.all_ranks_raise():
                return self.source.start(dataset.take, rows, rl.group_size, seed, distribution)
