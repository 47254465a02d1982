"""Records the experts that each token of each request went through, as the decoder runs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig

from megatron_rl.decoding.batch import DecodeBatch
from megatron_rl.distributed import ranks
from megatron_rl.models.replay import chosen_experts
from megatron_rl.types.sampling import Completion, SamplingRequest


class ExpertLog:
    """The experts that this pipeline stage's layers chose, on the host.

    They are kept for each entry of the KV cache, so that a request finds those of a prefix that it did not compute.
    They count from 1 here, with 0 for none, since pages of zeros take no memory until they are written.
    """

    def __init__(self, config: TransformerConfig) -> None:
        self._config = config
        self._of_entries = self._blank(0)
        self._of_requests: dict[int, tuple[int, np.ndarray]] = {}  # the prompt's length, and the routes

    def add(self, request_id: int, request: SamplingRequest) -> None:
        if request.return_routes:
            prompt = len(request.tokens)
            self._of_requests[request_id] = (prompt, self._blank(prompt + request.max_new_tokens - 1))

    def remove(self, request_id: int) -> None:
        self._of_requests.pop(request_id, None)

    def grow(self, entries: int) -> None:
        """Make room for this many entries of the cache."""
        if missing := max(0, entries - len(self._of_entries)):
            self._of_entries = np.concatenate([self._of_entries, self._blank(missing)])

    def drop_entries(self) -> None:
        self._of_entries = self._blank(0)

    def record(self, batch: DecodeBatch, chunk: MegatronModule) -> None:
        """Record the choices of an unwrapped chunk that has just run on `batch`. All TP ranks must call it."""
        chosen = chosen_experts(chunk)
        if not chosen or not batch.plan.spans:
            return
        experts_SLK = torch.stack(list(chosen.values()), 1)
        if self._config.sequence_parallel:
            experts_SLK = tensor_parallel.gather_from_sequence_parallel_region(experts_SLK)
        table, layers, entries = batch.context.table, np.array(list(chosen)), self._of_entries
        entries[np.ix_(table.entry_T, layers)] = experts_SLK.cpu().numpy()[: len(table.entry_T)] + 1
        if copied := batch.plan.copied_entries:
            targets, sources = np.array(list(copied)), np.array(list(copied.values()))
            entries[np.ix_(targets, layers)] = entries[np.ix_(sources, layers)]
        indices = {one: index for index, one in enumerate(batch.plan.spans)}
        for one in batch.drawing:
            if one.id not in self._of_requests:
                continue
            # Tokens that are computed again keep the experts with which the next token was drawn.
            first, end = len(one.tokens) - 1 if one.drawn else 0, len(one.tokens)
            entry_T = table.entries(indices[batch.plan.followers.get(one, one)], np.arange(first, end))
            self._of_requests[one.id][1][first:end, layers] = entries[np.ix_(entry_T, layers)]

    def with_routes(self, finished: Mapping[int, Completion]) -> dict[int, Completion]:
        """Return the completions, with all layers' `routed_experts` where asked. All pipeline stages must call it."""
        own = {}
        for request_id in finished.keys() & self._of_requests.keys():
            prompt, routes_TLK = self._of_requests.pop(request_id)
            own[request_id] = routes_TLK[: prompt - 1 + len(finished[request_id].tokens)]
        completed = dict(finished)
        if own:
            stages = ranks.all_gather_object(own, parallel_state.get_pipeline_model_parallel_group())
            for request_id in own:
                routes_TLK = np.maximum.reduce([stage[request_id] for stage in stages]) - 1
                completed[request_id] = replace(finished[request_id], routed_experts=routes_TLK)
        return completed

    def _blank(self, tokens: int) -> np.ndarray:
        return np.zeros((tokens, self._config.num_layers, self._config.moe_router_topk), dtype=np.int16)
