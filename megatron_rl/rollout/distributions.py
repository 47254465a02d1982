"""Carries each token's kept ids and top-k from the sampler over to the samples that a user's function returns."""

from collections.abc import Sequence

import numpy as np
import torch

from megatron_rl.base.errors import InputError
from megatron_rl.types.kept import read_kept_ids
from megatron_rl.types.samples import Sample
from megatron_rl.types.sampling import ABSENT, Completion


class DistributionRecorder:
    """Remembers what each token was drawn from, and matches it to samples by their ids, so that users needn't."""

    def __init__(self) -> None:
        self._by_context: dict[bytes, list[Completion]] = {}
        self._has_kept_ids = False
        self._top_k = 0

    def record(self, context: Sequence[int], completion: Completion) -> None:
        """Remember one request's kept ids and top-k, if the sampler returned any."""
        if completion.kept_ids is None and completion.topk_ids is None:
            return
        self._by_context.setdefault(np.array(context, dtype=np.int64).tobytes(), []).append(completion)
        self._has_kept_ids = completion.kept_ids is not None
        self._top_k = len(completion.topk_ids[0]) if completion.topk_ids else 0

    def added_to(self, sample: Sample) -> Sample:
        """Return the sample with `kept_ids` and the sampler's top-k at its loss tokens, unless it has its own."""
        wants_kept_ids = self._has_kept_ids and "kept_ids" not in sample
        wants_top_k = self._top_k > 0 and "sampling_topk_ids" not in sample
        if not (wants_kept_ids or wants_top_k):
            return sample
        rows: list[np.ndarray | None] = [None] * sample.length
        ids_TK = np.zeros((sample.length, self._top_k), dtype=np.int64)
        logprobs_TK = np.full(ids_TK.shape, ABSENT, dtype=np.float32)
        for entry, (completion, index) in self._origins(sample).items():
            if completion.kept_ids:
                rows[entry] = completion.kept_ids[index]
            if completion.topk_ids and completion.topk_logprobs:
                ids_TK[entry], logprobs_TK[entry] = completion.topk_ids[index], completion.topk_logprobs[index]
        if wants_kept_ids:
            targets = sample.get("targets", sample["tokens"])
            sample = sample.updated(**read_kept_ids(rows, None, targets, sample.live, sample.where).as_fields())
        if wants_top_k:
            sample = sample.updated(
                sampling_topk_ids=torch.from_numpy(ids_TK), sampling_topk_logprobs=torch.from_numpy(logprobs_TK)
            )
        return sample

    def _origins(self, sample: Sample) -> dict[int, tuple[Completion, int]]:
        """Find the completion that drew each loss token, and the token's index in it."""
        tokens, live = sample["tokens"].tolist(), sample.live.tolist()
        logprobs = sample["sampling_logprobs"].numpy() if "sampling_logprobs" in sample else np.zeros(sample.length)
        ids = sample["tokens"].numpy().tobytes()
        origins: dict[int, tuple[Completion, int]] = {}
        for context, completions in self._by_context.items():
            if not ids.startswith(context):
                continue
            start = len(context) // 8
            for completion in completions:
                for index, (token, entry) in enumerate(zip(completion.tokens, range(start, len(tokens)), strict=False)):
                    if token != tokens[entry]:
                        break
                    # Requests may draw the same ids from different weights. The log-prob tells which one this was.
                    if live[entry] and (
                        entry not in origins or np.float32(completion.logprobs[index]) == logprobs[entry]
                    ):
                        origins[entry] = completion, index
        for entry in range(sample.length):
            if live[entry] and entry not in origins:
                raise InputError(
                    f"{sample.where}: token {entry} has a loss, but the sampler never drew it behind these ids. "
                    "rl.top_p, rl.top_k and score_centered need the distribution that it came from. Return the ids "
                    "that were sampled, mask it, or give the sample its own kept_ids or sampling_topk_ids."
                )
        return origins
