"""Per-token results of a forward pass, brought from the last stages to every rank."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.objectives.objective import LossTokens
from megatron_rl.samples import Sample
from megatron_rl.schedule.micro_batch import to_device


class Results:
    def __init__(self, tokens: LossTokens, width: int) -> None:
        # Log-probs and ids side by side; the head keeps ids within what float32 holds exactly.
        self._values_2NJ = torch.zeros(1 + (width > 1), len(tokens.sequence_N), width, device=ranks.device())

    def put(self, index_N: Tensor, *values_NJ: Tensor) -> None:
        for table_NJ, new_NJ in zip(self._values_2NJ, values_NJ, strict=False):
            table_NJ[to_device(index_N)] = new_NJ.float()

    def by_sample(self, batch: Sequence[Sample]) -> dict[str, list[Tensor]]:
        if self._values_2NJ.numel():
            dist.all_reduce(self._values_2NJ, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
            dist.all_reduce(self._values_2NJ, group=parallel_state.get_pipeline_model_parallel_group())
        counts = [int(sample.live.sum()) for sample in batch]
        return {
            name: [sample.spread(part) for sample, part in zip(batch, table_NJ.split(counts), strict=True)]
            for name, table_NJ in zip(("logprobs", "ids"), self._values_2NJ.cpu(), strict=False)
        }
