"""What shared prefixes will save, from the run's first samples and the planner that the run will use."""

import math

import numpy as np

from megatron_rl.attention.prefixes import Prefixes, SharingPlanner
from megatron_rl.data.preferences import unpaired
from megatron_rl.models.abilities import abilities_of_shape
from megatron_rl.schedule.batching.binpack import Plan, plan_micro_batches
from megatron_rl.training.job import Job
from megatron_rl.types.batch import TokenBatch

_MOST_SAMPLES = 256


def expected_saving(job: Job) -> str:
    if not job.rl.share_prefixes:
        return "off"
    if obstacle := abilities_of_shape(job.architecture.shape).prefix_tree_unsupported_reason:
        return f"off, since the model has {obstacle}"
    prefixes = Prefixes(_first_inputs(job))
    lengths = {index: length for index, length in enumerate(prefixes.lengths) if length}
    given = sum(lengths.values())
    if not given:
        return "the first samples have no loss token"

    def plan(sizes: dict[int, int], budget: int | None) -> Plan:
        size = job.config.micro_batch_size
        return plan_micro_batches(sizes, dp_size=1, micro_batch_size=size, packing=True, max_tokens=budget)

    plain = plan(lengths, job.rl.max_tokens_per_micro_batch)
    budget = job.rl.max_tokens_per_micro_batch or max(sum(lengths[index] for index in held) for held in plain[0])
    planner = SharingPlanner(
        prefixes, lambda sizes, _: plan(sizes, budget), budget=budget, padded=int, keys_per_token=math.inf
    )
    shared = planner.improve(plain)
    computed = sum(map(prefixes.computed, shared[0])) if shared else given
    line = f"{computed / given:.0%} of the first samples' tokens are computed"
    if job.rl.prompts is not None:
        line += ", or fewer where responses end before rl.max_new_tokens"
    least = prefixes.computed(lengths) / given
    if least < 0.8 * computed / given:
        line += f"; a larger rl.max_tokens_per_micro_batch would bring that as low as {least:.0%}"
    return line


def _first_inputs(job: Job) -> list[np.ndarray]:
    data = job.data[job.rl.training_key]
    count = min(job.config.global_batch_size, _MOST_SAMPLES)
    seed = job.config.seed if job.rl.shuffles else None
    if job.rl.prompts is None:
        batch = TokenBatch([side for row in data.take(data.mixture.indices(0, count, seed)) for side in unpaired(row)])
        return batch.inputs(batch.lengths())
    inputs: list[np.ndarray] = []
    for prompt in data.take(data.mixture.indices(0, math.ceil(count / job.rl.group_size), seed)):
        length = min(job.rl.max_new_tokens, job.seq_length - len(prompt.tokens)) - 1
        for _ in range(job.rl.group_size):
            inputs.append(np.concatenate([prompt.tokens, np.full(length, -1 - len(inputs))]))  # unlike any other
    return inputs
