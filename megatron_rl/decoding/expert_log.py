"""Records the experts that each token of each request went through, as the decoder runs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig

from megatron_rl.decoding.scheduler import DecodeBatch
from megatron_rl.distributed import ranks
from megatron_rl.models.replay import chosen_experts
from megatron_rl.types.sampling import Completion, SamplingRequest


class ExpertLog:
    """The experts that this pipeline stage's layers chose. As in the KV cache, a group's prompt is held once."""

    def __init__(self, config: TransformerConfig, requests: Mapping[int, SamplingRequest]) -> None:
        self._config = config
        self._requests = requests
        self._of_prompts: dict[tuple[int, ...], np.ndarray] = {}  # without their last token
        self._of_responses: dict[int, np.ndarray] = {}

    def record(self, batch: DecodeBatch, chunk: MegatronModule) -> None:
        """Record the choices of an unwrapped chunk that has just run on `batch`. All TP ranks must call it."""
        chosen = chosen_experts(chunk)
        if not chosen:
            return
        experts_SLK = torch.stack(list(chosen.values()), 1)
        if self._config.sequence_parallel:
            experts_SLK = tensor_parallel.gather_from_sequence_parallel_region(experts_SLK)
        found_SLK, layers = experts_SLK.cpu().numpy(), list(chosen)
        for column, (request_id, step) in enumerate(batch.progress):
            if request_id not in self._of_responses:
                self._of_responses[request_id] = self._blank(self._requests[request_id].max_new_tokens)
            self._of_responses[request_id][step, layers] = found_SLK[column]
        if batch.prefill is not None:
            row_T, column_T = batch.prefill.row_T.cpu().numpy(), batch.prefill.column_T.cpu().numpy()
            for row in np.unique(row_T):
                prompt = batch.prompts[row]
                routes_TLK = self._of_prompts.setdefault(prompt, self._blank(len(prompt) - 1))
                routes_TLK[:, layers] = found_SLK[len(batch.progress) + column_T[row_T == row]]

    def with_routes(self, finished: Mapping[int, Completion]) -> dict[int, Completion]:
        """Return the completions with the `routed_experts` of all layers. All pipeline stages must call it."""
        own = {}
        for request_id, completion in finished.items():
            prompt = tuple(self._requests[request_id].tokens)
            routes_TLK = self._blank(len(prompt) - 1 + len(completion.tokens))
            if prompt in self._of_prompts:
                routes_TLK[: len(prompt) - 1] = self._of_prompts[prompt]
            if request_id in self._of_responses:
                routes_TLK[len(prompt) - 1 :] = self._of_responses.pop(request_id)[: len(completion.tokens)]
            own[request_id] = routes_TLK
        stages = ranks.all_gather_object(own, parallel_state.get_pipeline_model_parallel_group())
        completed = {}
        for request_id, completion in finished.items():
            routes_TLK = np.maximum.reduce([stage[request_id] for stage in stages])  # Other stages' layers are -1.
            completed[request_id] = replace(completion, routed_experts=routes_TLK)
        return completed

    def _blank(self, tokens: int) -> np.ndarray:
        return np.full((tokens, self._config.num_layers, self._config.moe_router_topk), -1, dtype=np.int16)
