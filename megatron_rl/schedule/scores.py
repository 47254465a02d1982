"""Brings a forward pass's per-token results from the last stages to every rank that holds their samples."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megatron_rl.distributed import ranks
from megatron_rl.distributed.data_parallel import DataParallelGroup
from megatron_rl.distributed.ranks import to_device


class ScoreTable:
    """A table with a row for each loss token of a batch. Each rank fills its own rows, and a sum delivers the rest."""

    def __init__(self, tokens: int, top_k: int, peers: DataParallelGroup) -> None:
        self._holds_global_batch = peers.group is None
        self._top_k = top_k
        # Log-probs and ids side by side; the head keeps ids within what float32 holds exactly.
        self._table_NC = torch.zeros(tokens, 1 + 2 * top_k, device=ranks.device())

    def put(self, index_N: Tensor, logprobs_NJ: Tensor, ids_NJ: Tensor | None = None) -> None:
        """Fill the rows of some loss tokens. The first column of both tensors is the target's, and the top-k follow."""
        parts = [logprobs_NJ.float()] if ids_NJ is None else [logprobs_NJ.float(), ids_NJ[:, 1:].float()]
        self._table_NC[to_device(index_N)] = torch.cat(parts, 1)

    def all_reduce(self) -> tuple[Tensor, Tensor]:
        """Return all log-probs [N, 1 + K] and the top-k's ids [N, K], on the host.

        Every rank must call it, and only once. It takes two all-reduces.
        """
        if self._table_NC.numel():
            holders = parallel_state.get_context_parallel_group()
            if self._holds_global_batch:
                holders = parallel_state.get_data_parallel_group(with_context_parallel=True)
            dist.all_reduce(self._table_NC, group=holders)
            dist.all_reduce(self._table_NC, group=parallel_state.get_pipeline_model_parallel_group())
        logprobs_NJ, ids_NK = self._table_NC.cpu().split([1 + self._top_k, self._top_k], 1)
        return logprobs_NJ, ids_NK.long()
