"""A linear recurrence in plain torch: for whole sequences a chunk at a time, and for a single token.

Each token decays a head's state [K, V], adds the outer product of its key and its value, and reads the result with its
query. Under the delta rule, the token first subtracts from its value what the state already holds for its key.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


class Terms(NamedTuple):
    """What each token gives the recurrence, in float32. A token whose terms are all 0 leaves the state as it is."""

    query: Tensor  # [..., G, K]
    key: Tensor  # [..., G, K]
    value: Tensor  # [..., H, V]
    log_decay: Tensor  # [..., H], at most 0
    rate: Tensor  # [..., H], the factor on what the token writes


def scan(terms: Terms, state_NHKV: Tensor, *, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """Run rows of tokens [N, L, ...] from their states. Return the outputs [N, L, H, V] and the final states."""
    _, length, groups, _ = terms.key.shape
    size = min(CHUNK, length)

    def in_chunks(values_NLHX: Tensor) -> Tensor:
        """Regroup values as [chunks, N, G, the heads of a group, positions, X]."""
        padded = F.pad(values_NLHX, (0, 0, 0, 0, 0, -length % size))
        return padded.unflatten(2, (groups, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5).contiguous()

    query, key, value = map(in_chunks, (terms.query, terms.key, terms.value))
    log_decay, rate = in_chunks(terms.log_decay[..., None]), in_chunks(terms.rate[..., None])
    # The decay from token j to token i. Each has a sum of its own: a difference of two running sums would lose its
    # digits after a token that forgets everything.
    between = log_decay.expand(*log_decay.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    from_start = log_decay.cumsum(-2).exp()
    written = rate * value
    if delta_rule:  # What a token writes depends on what the chunk's earlier tokens wrote, and on the first state.
        overlaps = rate * between * (key @ key.mT)
        sides = torch.cat([written, rate * from_start * key], -1)
        solved = torch.linalg.solve_triangular(overlaps, sides, upper=False, unitriangular=True)
        written, recall = solved.split([value.shape[-1], key.shape[-1]], -1)
        recalls = recall.unbind()
    keys_at_end = (between[..., -1:, :] * key.mT).unbind()
    decays = from_start[..., -1:, :].unbind()

    state = state_NHKV.unflatten(1, (groups, -1))
    first_states, writes = [], []
    for index, write in enumerate(written.unbind()):
        first_states.append(state)
        writes.append(write - recalls[index] @ state if delta_rule else write)
        state = decays[index] * state + keys_at_end[index] @ writes[-1]
    output = from_start * (query @ torch.stack(first_states)) + (between * (query @ key.mT)) @ torch.stack(writes)
    return output.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[:, :length], state.flatten(1, 2)


def step(terms: Terms, state_BHKV: Tensor, *, delta_rule: bool) -> Tensor:
    """Run one token of each sequence, and update the states in place. Return the outputs [B, H, V]."""
    repeats = terms.value.shape[1] // terms.key.shape[1]
    query_BH1K, key_BH1K = (part.repeat_interleave(repeats, 1)[:, :, None] for part in (terms.query, terms.key))
    state_BHKV *= terms.log_decay.exp()[:, :, None, None]
    value_BH1V = terms.value[:, :, None]
    if delta_rule:
        value_BH1V = value_BH1V - key_BH1K @ state_BHKV
    state_BHKV.addcmul_(key_BH1K.mT, terms.rate[:, :, None, None] * value_BH1V)
    return (query_BH1K @ state_BHKV)[:, :, 0]
