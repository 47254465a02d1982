"""The ids that top-p and top-k left a sampler to draw from, stored without padding.

Axis suffixes: N tokens, E the kept ids of all those tokens, one token after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.types import kept_memory

KEPT = ("kept_ids", "kept_counts")  # the fields in which a sample holds a `KeptIds`
_ID_LIMIT = 2**31


@dataclass(frozen=True)
class KeptIds:
    """Each token's kept ids in ascending order, on the host. A token with none was drawn from the whole vocabulary."""

    ids_E: Tensor  # int32
    counts_N: Tensor

    @staticmethod
    def none(tokens: int) -> "KeptIds":
        """Make the kept ids of tokens that were all drawn from the whole vocabulary."""
        return KeptIds(torch.zeros(0, dtype=torch.int32), torch.zeros(tokens, dtype=torch.long))

    @staticmethod
    def join(parts: Sequence["KeptIds"]) -> "KeptIds":
        return KeptIds(torch.cat([part.ids_E for part in parts]), torch.cat([part.counts_N for part in parts]))

    @cached_property
    def offsets(self) -> Tensor:
        """Where each token's ids start in `ids_E`, and then where the last one's end."""
        return torch.cat([self.counts_N.new_zeros(1), self.counts_N.cumsum(0)])

    def take(self, index_N: Tensor) -> "KeptIds":
        """Return the kept ids of the tokens with these indices."""
        if not len(index_N):
            return KeptIds.none(0)
        # Neighbouring tokens are copied as one piece, which needs no index for each id.
        breaks = (index_N.diff() != 1).nonzero()[:, 0]
        starts = self.offsets[torch.cat([index_N[:1], index_N[breaks + 1]])].tolist()
        stops = self.offsets[torch.cat([index_N[breaks], index_N[-1:]]) + 1].tolist()
        pieces = [self.ids_E[start:stop] for start, stop in zip(starts, stops, strict=True)]
        return KeptIds(pieces[0] if len(pieces) == 1 else torch.cat(pieces), self.counts_N[index_N])

    def as_fields(self) -> dict[str, Tensor]:
        return {"kept_ids": self.ids_E, "kept_counts": self.counts_N}

    def as_lists(self) -> list[list[int]]:
        return [ids.tolist() for ids in self.ids_E.split(self.counts_N.tolist())]


def read_kept_ids(ids: Any, counts: Any, targets_N: Tensor, live_N: Tensor, where: str) -> KeptIds:
    """Check a list of ids for each token, or all ids in one list with each token's `counts`.

    Where `live_N` is set, a token that has kept ids must have its target among them.
    """
    try:
        if counts is None:
            rows = [_as_array(() if row is None else row) for row in ids]
            counts = [len(row) for row in rows]
            ids = np.concatenate([np.zeros(0, np.int64), *rows])
        ids_E, counts_N = _as_array(ids), _as_array(counts)
    except (TypeError, ValueError):
        raise InputError(
            f"{where}: kept_ids must hold a list of ids for each token, and [] where nothing was cut; got {brief(ids)}."
        ) from None
    require(
        len(counts_N) == len(targets_N),
        f"{where}: kept_ids has {len(counts_N)} entries but tokens has {len(targets_N)}. Give one list a token, with "
        "[] for the prompt's.",
    )
    require(counts_N.sum() == len(ids_E), f"{where}: kept_counts must add up to the length of kept_ids.")

    first_keys_N = np.arange(len(counts_N)) * _ID_LIMIT
    keys_E = np.repeat(first_keys_N, counts_N) + ids_E
    keys_E.sort(kind="stable")  # That takes one pass if they are in order already.
    require((keys_E[1:] != keys_E[:-1]).all(), f"{where}: kept_ids has an id twice for one token. Give each once.")
    wanted_N = first_keys_N + targets_N.numpy()
    is_kept_N = np.searchsorted(keys_E, wanted_N, "right") > np.searchsorted(keys_E, wanted_N)
    for entry in np.flatnonzero(live_N.numpy() & (counts_N > 0) & ~is_kept_N):
        raise InputError(
            f"{where}: kept_ids[{entry}] lacks the id {targets_N[entry]} that was drawn from it. Entry i must hold the "
            "ids that token i was drawn from."
        )
    sorted_E = kept_memory.counted((keys_E % _ID_LIMIT).astype(np.int32))
    return KeptIds(torch.from_numpy(sorted_E), torch.from_numpy(counts_N))


def _as_array(values: Any) -> np.ndarray:
    array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    is_whole = array.dtype.kind in "iu" and array.min(initial=0) >= 0 and array.max(initial=0) < _ID_LIMIT
    if array.ndim != 1 or (array.size and not is_whole):
        raise ValueError
    return array.astype(np.int64)
