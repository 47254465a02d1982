"""What the estimate of memory reads of a run: its models, its settings and the lengths of its data."""

import math
from dataclasses import dataclass, replace

import numpy as np

from megatron_rl.config.schema import Config
from megatron_rl.models import parallelism
from megatron_rl.models.abilities import abilities_of_shape
from megatron_rl.models.families.family import Shape
from megatron_rl.models.size import total_parameters
from megatron_rl.training.job import Job


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """The tokens of the samples in one step, and of the prompts in one rollout."""

    longest: int
    mean: float
    longest_prompt: int
    is_worst: bool = False  # Then samples share nothing, and the routers choose unevenly.


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A run on `world` ranks. The search for remedies varies `config`, `token_budget` and `sampler_batch`."""

    config: Config
    world: int
    token_budget: int | None
    sampler: str | None
    sampler_batch: int
    shape: Shape
    teachers: tuple[Shape, ...]
    trained_fraction: float  # of the parameters. Below 1, the adapters are what is trained.
    packing: bool
    on_gpu: bool
    uses_transformer_engine: bool
    held_out_prompts: int
    expected: Lengths
    worst: Lengths

    @property
    def data_parallel_size(self) -> int:
        return parallelism.data_parallel_size(self.config, self.world)

    @property
    def samples_per_rank(self) -> int:
        """Count a data-parallel rank's samples in one update."""
        config = self.config
        if config.rl.prompts is None:
            sides = 2 if config.rl.objective.total().couples else 1
            return sides * math.ceil(config.global_batch_size / self.data_parallel_size)
        groups = math.ceil(config.global_batch_size / config.rl.group_size / self.data_parallel_size)
        return min(config.global_batch_size, groups * config.rl.group_size)


def workload_of(job: Job, world: int, *, on_gpu: bool, has_data: bool = True) -> Workload:
    """Without the data, every sample is taken to be `seq_length` long."""
    config, rl, shape = job.config, job.rl, job.architecture.shape
    if on_gpu and job.loaded.config.bf16 is None and not config.fp16 and not config.bf16:
        config = replace(config, bf16=True)  # The plan is for GPUs that this machine lacks.
    samples = rl.prompts is not None or rl.eval_prompts is not None
    sampler, options = job.sampler if samples else (None, None)
    new_tokens = rl.max_new_tokens if samples else 0
    worst = Lengths(longest=job.seq_length, mean=job.seq_length, longest_prompt=job.seq_length - new_tokens)
    expected = worst
    if has_data:
        lengths = np.asarray(job.data[rl.training_key].index.findings.lengths)
        rows = config.global_batch_size if rl.prompts is None else config.prompts_per_rollout
        usual = int(np.quantile(lengths, 0.5 ** (1 / rows), method="higher"))  # the median of a step's longest
        expected = Lengths(longest=usual, mean=float(lengths.mean()), longest_prompt=usual - new_tokens)
        longest = max(int(np.max(data.index.findings.lengths)) for data in job.data.values())
        if not (rl.episode or rl.rollout or rl.self_distillation):  # Those may add any number of tokens.
            worst = Lengths(longest=longest, mean=longest, longest_prompt=longest - new_tokens)
    held_out = len(job.data["eval_prompts"]) if has_data and rl.eval_prompts is not None else 0
    return Workload(
        config=config,
        world=world,
        token_budget=rl.max_tokens_per_micro_batch,
        sampler=sampler,
        sampler_batch=getattr(options, "batch_size", 0),
        shape=shape,
        teachers=tuple(teacher.shape for teacher in job.teacher_architectures.values()),
        trained_fraction=job.lora.parameters / total_parameters(shape) if job.lora else 1.0,
        packing=rl.packing and not abilities_of_shape(shape).packing_unsupported_reason,
        on_gpu=on_gpu,
        # Where it can't be told, the plain layers are assumed, which take more.
        uses_transformer_engine=config.transformer_impl == "transformer_engine"
        or parallelism.uses_transformer_engine(config),
        held_out_prompts=held_out,
        expected=expected,
        worst=replace(worst, is_worst=True),
    )
