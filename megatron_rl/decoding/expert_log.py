"""The experts that each token of each request went through, noted as the decoder runs."""

from collections.abc import Mapping, Sequence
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
    """Each pipeline stage notes its own layers. Like the cache, it holds a prompt once, but for its last token."""

    def __init__(self, config: TransformerConfig, requests: Sequence[SamplingRequest]) -> None:
        self._config = config
        self._requests = requests
        self._of_prompts: dict[tuple[int, ...], np.ndarray] = {}
        self._of_responses: dict[int, np.ndarray] = {}

    def note(self, row: DecodeBatch, core: MegatronModule) -> None:
        """Just after this chunk has run on this row."""
        chosen = chosen_experts(core)
        if not chosen:
            return
        experts_SLK = torch.stack(list(chosen.values()), 1)
        if self._config.sequence_parallel:
            experts_SLK = tensor_parallel.gather_from_sequence_parallel_region(experts_SLK)
        found_SLK, layers = experts_SLK.cpu().numpy(), list(chosen)
        for column, (number, step) in enumerate(row.steps):
            if number not in self._of_responses:
                self._of_responses[number] = self._blank(self._requests[number].max_new_tokens)
            self._of_responses[number][step, layers] = found_SLK[column]
        if row.reading is not None:
            row_T, column_T = row.reading.row_T.cpu().numpy(), row.reading.column_T.cpu().numpy()
            for place in np.unique(row_T):
                prompt = row.prompts[place]
                routes_TLK = self._of_prompts.setdefault(prompt, self._blank(len(prompt) - 1))
                routes_TLK[:, layers] = found_SLK[len(row.steps) + column_T[row_T == place]]

    def added_to(self, finished: Mapping[int, Completion]) -> dict[int, Completion]:
        """Collective over the pipeline."""
        own = {}
        for number, completion in finished.items():
            prompt = tuple(self._requests[number].tokens)
            own[number] = self._blank(len(prompt) - 1 + len(completion.tokens))
            if prompt in self._of_prompts:
                own[number][: len(prompt) - 1] = self._of_prompts[prompt]
            if number in self._of_responses:
                own[number][len(prompt) - 1 :] = self._of_responses[number][: len(completion.tokens)]
        stages = ranks.all_gather_object(own, parallel_state.get_pipeline_model_parallel_group())
        return {
            number: replace(completion, routed_experts=np.maximum.reduce([stage[number] for stage in stages]))
            for number, completion in finished.items()
        }

    def _blank(self, tokens: int) -> np.ndarray:
        return np.full((tokens, self._config.num_layers, self._config.moe_router_topk), -1, dtype=np.int16)
