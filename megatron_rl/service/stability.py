"""What `stable_reinforce` needs of each sampled sequence, kept on the first rank from sampling until training."""

import threading
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.objectives.losses.score_centered import ScoreCentered
from megatron_rl.service.calls import Datum
from megatron_rl.types.sampling import ABSENT, Completion

RECORDED_TOP_K = ScoreCentered.top_k
_OVERHEAD_BYTES = 1024  # of a record's Python objects


class _Record(NamedTuple):
    tokens_T: np.ndarray
    logprobs_T: np.ndarray
    topk_ids_TK: np.ndarray
    topk_logprobs_TK: np.ndarray

    @property
    def nbytes(self) -> int:
        return _OVERHEAD_BYTES + sum(values.nbytes for values in self)


class StabilityRecords:
    """The sampler's top-k for the newest sequences, by their ids. Any thread may use it."""

    def __init__(self, most_bytes: float) -> None:
        self._room = most_bytes
        self._records: dict[str, _Record] = {}
        self._lock = threading.Lock()

    def add(self, sequence_id: str, completion: Completion) -> None:
        record = _Record(
            np.array(completion.tokens, np.int32),
            np.array(completion.logprobs, np.float32),
            np.array(completion.topk_ids, np.int32)[:, :RECORDED_TOP_K].copy(),
            np.array(completion.topk_logprobs, np.float32)[:, :RECORDED_TOP_K].copy(),
        )
        with self._lock:
            if earlier := self._records.pop(sequence_id, None):
                self._room += earlier.nbytes
            self._records[sequence_id] = record
            self._room -= record.nbytes
            while self._room < 0:
                self._room += self._records.pop(next(iter(self._records))).nbytes

    def complete(self, datum: Datum, where: str) -> Datum:
        """Add the sampler's top-k to a datum, and its log-probs unless the datum has them."""
        targets_N, length = datum.loss_fn_inputs["target_tokens"], len(datum.model_input)
        require(
            sum(span.length for span in datum.spans) == length and all(span.length >= 0 for span in datum.spans),
            f"{where}: stable_reinforce needs spans that cover its {length} targets. Call Datum.with_provenance.",
        )
        is_sampled_N = np.zeros(length, bool)
        logprobs_N = np.zeros(length, np.float32)
        ids_NK = np.zeros((length, RECORDED_TOP_K), np.int64)
        logprobs_NK = np.full((length, RECORDED_TOP_K), ABSENT, np.float32)
        end = 0
        for span in datum.spans:
            rows = slice(end, end + span.length)
            end = rows.stop
            if span.sequence_id is None or not span.length:
                continue
            record = self._find(span.sequence_id, where)
            own = slice(span.offset, span.offset + span.length)
            require(
                span.offset >= 0 and np.array_equal(record.tokens_T[own], targets_N[rows]),
                f"{where}: targets {rows.start} to {end} are not the tokens that their span names. Correct the span.",
            )
            is_sampled_N[rows], logprobs_N[rows] = True, record.logprobs_T[own]
            ids_NK[rows], logprobs_NK[rows] = record.topk_ids_TK[own], record.topk_logprobs_TK[own]
        advantages_N = datum.loss_fn_inputs.get("advantages", np.zeros(0))
        require(
            advantages_N.shape == (length,) and not advantages_N[~is_sampled_N].any(),
            f"{where}: give one advantage for each target, and 0 for those that were not sampled.",
        )
        recorded: dict[str, np.ndarray] = {"sampling_topk_ids": ids_NK, "sampling_topk_logprobs": logprobs_NK}
        return replace(datum, loss_fn_inputs={"logprobs": logprobs_N, **datum.loss_fn_inputs, **recorded})

    def _find(self, sequence_id: str, where: str) -> _Record:
        if record := self._records.get(sequence_id):
            return record
        raise InputError(
            f"{where}: nothing is recorded of the sequence {brief(sequence_id)}. Sample with record_stability_info, a "
            "temperature above 0, and no top_p or top_k. A restart drops all records, and serve.stability_gib old ones."
        )
