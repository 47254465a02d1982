"""The keys and values of this rank's heads and layers, and the context of a decoding step, which attends to them.

Axis suffixes: B running sequences, P their prompts, G the sequences of one prompt, L cached positions, H this rank's
key heads, Q the query heads of each key head, C channels, X any last axis.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.attention import kernels
from megatron_rl.attention.kernels import AttentionOptions
from megatron_rl.attention.prefixes import Prefixes
from megatron_rl.attention.tree import PrefixTree
from megatron_rl.base import compat
from megatron_rl.distributed import ranks
from megatron_rl.distributed.ranks import to_device


class KVCache:
    """Dense rows of keys and values, each `length` positions long, for the layers with the given numbers."""

    def __init__(self, layers: Sequence[int], rows: int, length: int) -> None:
        self._layer_index = {number: index for index, number in enumerate(layers)}
        self._rows = rows
        self._length = length
        self._tensors: list[Tensor] = []  # the keys and the values: [layers, rows, H, length, C]

    def allocate_like(self, key_THC: Tensor, value_THC: Tensor) -> None:
        """Allocate the cache for keys and values with these heads, channels and dtype, unless that has been done."""
        if self._tensors:
            return
        for like in (key_THC, value_THC):
            shape = (len(self._layer_index), self._rows, like.shape[1], self._length, like.shape[2])
            # Zeros, since an attention weight of 0 would not cancel a NaN.
            self._tensors.append(torch.zeros(shape, dtype=like.dtype, device=ranks.device()))

    def write(self, layer: int, row_T: Tensor, position_T: Tensor, key_THC: Tensor, value_THC: Tensor) -> None:
        """Put each token's key and value at its row and position."""
        keys, values = self._tensors
        keys[self._layer_index[layer]][row_T, :, position_T] = key_THC
        values[self._layer_index[layer]][row_T, :, position_T] = value_THC

    def read(self, layer: int, rows: int, length: int) -> tuple[Tensor, Tensor]:
        """Return the keys and values of the first rows and positions, as views [rows x H, length, C]."""
        keys, values = self._tensors
        where = (self._layer_index[layer], slice(rows), slice(None), slice(length))
        return keys[where].flatten(0, 1), values[where].flatten(0, 1)

    def move(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` positions of one row to another, in every layer."""
        for tensor in self._tensors:
            tensor[:, target, :, :length] = tensor[:, source, :, :length]


class Prefill:
    """The layout of new prompts, whose keys go to the cache's rows from `first_row` on.

    The prompts form a prefix tree, so a prefix that they share is computed once.
    """

    def __init__(self, prompts: Sequence[Sequence[int]], first_row: int) -> None:
        inputs = [np.array(prompt, dtype=np.int64) for prompt in prompts]
        prefixes = Prefixes(inputs)
        order = prefixes.ordered(range(len(inputs)))
        self.tree = PrefixTree([len(inputs[i]) for i in order], prefixes.reused(order), prefixes.computed(order))
        self.ids_S = self.tree.lay_out(torch.from_numpy(np.concatenate([inputs[i] for i in order])))
        self.row_T = to_device(first_row + torch.tensor(order)[self.tree.slot_T])
        self.position_T = to_device(self.tree.position_T)
        self.column_T = to_device(self.tree.column_T)


class Cached:
    """The context of one decoding step. The row holds a token of each sequence, then any new prompts, then padding.

    A sequence attends to its prompt's row of one cache, and then to its own row of the other. All sequences of a prompt
    read that prompt's row in one product.
    """

    def __init__(
        self,
        prompts: KVCache,
        responses: KVCache,
        *,
        prompt_lengths: Sequence[int],
        prompt_rows: Sequence[int],
        response_lengths: Sequence[int],
        prefill: Prefill | None,
        width: int,
    ) -> None:
        self._prompts = prompts
        self._responses = responses
        self._prefill = prefill
        members = []  # each sequence's index within its prompt's group
        group_sizes = [0] * len(prompt_lengths)
        for row in prompt_rows:
            members.append(group_sizes[row])
            group_sizes[row] += 1
        self._num_prompts = len(prompt_lengths)
        self._largest_group = max(group_sizes, default=0)
        self._longest_prompt = max(prompt_lengths, default=0)
        self._longest_response = max(response_lengths, default=0) + 1  # with this step's token

        cached = [prompt_lengths[row] for row in prompt_rows]
        columns = to_device(torch.tensor([prompt_rows, members, cached, response_lengths], dtype=torch.long))
        self._prompt_B, self._member_B, cached_B, self._written_B = columns
        self._row_B = torch.arange(len(members), device=columns.device)
        position_B = cached_B + self._written_B
        in_prompt = torch.arange(self._longest_prompt, device=columns.device)
        in_response = torch.arange(self._longest_response, device=columns.device)
        is_empty = [in_prompt >= cached_B[:, None], in_response > self._written_B[:, None]]
        self._is_empty_B11L = torch.cat(is_empty, 1)[:, None, None]
        distances = [position_B[:, None] - in_prompt, self._written_B[:, None] - in_response]
        self._distance_B11L = torch.cat(distances, 1)[:, None, None]

        positions = torch.cat([position_B, prefill.tree.position_S]) if prefill else position_B
        self.position_S = F.pad(positions, (0, width - len(positions)))
        self.position_limit = self._longest_prompt + self._longest_response

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, options: AttentionOptions) -> Tensor:
        """Add one layer's new keys and values to the caches, and compute its attention, as [S, heads, channels]."""
        count = len(self._row_B)
        if not count:
            return query.new_zeros(*query.shape[:2], value.shape[2])
        self._prompts.allocate_like(key, value)
        self._responses.allocate_like(key, value)
        prefill_outputs = []
        if prefill := self._prefill:  # First, since the new prompts' sequences start in this same step.
            new = slice(count, count + prefill.tree.width)
            keys, values = key[new][prefill.column_T], value[new][prefill.column_T]
            self._prompts.write(layer, prefill.row_T, prefill.position_T, keys, values)
            prefill_outputs.append(prefill.tree.attend(query[new], key[new], value[new], layer, options))
        self._responses.write(layer, self._row_B, self._written_B, key[:count], value[:count])
        query_BHQC = query[:count].unflatten(1, (key.shape[1], -1))
        output = self._attend_to_caches(query_BHQC, layer, options).flatten(1, 2)
        if count == len(query):
            return output
        output = torch.cat([output, *prefill_outputs])
        return F.pad(output, (0, 0, 0, 0, 0, len(query) - len(output)))

    def _attend_to_caches(self, query_BHQC: Tensor, layer: int, options: AttentionOptions) -> Tensor:
        shape_BHQ = query_BHQC.shape[:3]
        prompt_keys, prompt_values = self._prompts.read(layer, self._num_prompts, self._longest_prompt)
        own_keys, own_values = self._responses.read(layer, len(query_BHQC), self._longest_response)
        with_prompt = self._by_sequence(compat.float_product(self._by_prompt(query_BHQC), prompt_keys.mT), shape_BHQ)
        with_own = compat.float_product(query_BHQC.flatten(0, 1), own_keys.mT).view(*shape_BHQ, -1)
        weights_BHQL = kernels.decoding_weights(
            query_BHQC, [with_prompt, with_own], self._is_empty_B11L, self._distance_B11L, options
        )
        from_prompt = self._by_prompt(weights_BHQL[..., : self._longest_prompt]) @ prompt_values
        from_own = weights_BHQL[..., self._longest_prompt :].flatten(0, 1) @ own_values
        return self._by_sequence(from_prompt, shape_BHQ) + from_own.view(*shape_BHQ, -1)

    def _by_prompt(self, values_BHQX: Tensor) -> Tensor:
        """Regroup values as [P x H, G x Q, X], with zeros where a prompt has fewer sequences than the largest group."""
        _, heads, queries, last = values_BHQX.shape
        values_PHGQX = values_BHQX.new_zeros(self._num_prompts, heads, self._largest_group, queries, last)
        values_PHGQX[self._prompt_B, :, self._member_B] = values_BHQX
        return values_PHGQX.view(self._num_prompts * heads, self._largest_group * queries, last)

    def _by_sequence(self, values: Tensor, shape_BHQ: torch.Size) -> Tensor:
        """Regroup values [P x H, G x Q, X] as [B, H, Q, X]."""
        _, heads, queries = shape_BHQ
        values_PHGQX = values.view(self._num_prompts, heads, self._largest_group, queries, values.shape[2])
        return values_PHGQX[self._prompt_B, :, self._member_B]
