"""The keys and values of this rank's heads and layers, and attention to them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.attention.kernels import AttentionOptions
from megatron_rl.attention.prefixes import Prefixes
from megatron_rl.attention.tree import PrefixTree
from megatron_rl.base import compat
from megatron_rl.distributed import ranks
from megatron_rl.distributed.ranks import to_device
from megatron_rl.schedule.model import Model


class KVCache:
    """Rows of keys and values, each `length` positions long, for every layer. They are read where they lie."""

    def __init__(self, model: Model, rows: int, length: int) -> None:
        config = model.config
        numbers = [layer.layer_number for core in model.unwrapped_chunks() for layer in core.decoder.layers]
        self._places = {number: place for place, number in enumerate(numbers)}
        heads = max(1, config.num_query_groups // config.tensor_model_parallel_size)
        widths = (config.kv_channels, config.kv_channels)
        if config.multi_latent_attention:
            widths = (config.qk_head_dim + config.qk_pos_emb_head_dim, config.v_head_dim)
        # Zeros, since a weight of 0 would not cancel a NaN.
        self._keys, self._values = (
            torch.zeros(len(numbers), rows, heads, length, width, dtype=config.params_dtype, device=ranks.device())
            for width in widths
        )

    def write(self, layer: int, row_T: Tensor, position_T: Tensor, key_THC: Tensor, value_THC: Tensor) -> None:
        self._keys[self._places[layer]][row_T, :, position_T] = key_THC
        self._values[self._places[layer]][row_T, :, position_T] = value_THC

    def read(self, layer: int, rows: int, length: int) -> tuple[Tensor, Tensor]:
        """Views [rows x heads, length, channels]."""
        place = (self._places[layer], slice(rows), slice(None), slice(length))
        return self._keys[place].flatten(0, 1), self._values[place].flatten(0, 1)

    def move(self, source: int, target: int, length: int) -> None:
        for held in (self._keys, self._values):
            held[:, target, :, :length] = held[:, source, :, :length]


class Prefill:
    """Prompts on their way into the store. They too compute a shared prefix once."""

    def __init__(self, prompts: Sequence[Sequence[int]], first_row: int) -> None:
        inputs = [np.array(prompt, dtype=np.int64) for prompt in prompts]
        prefixes = Prefixes(inputs)
        tree = prefixes.ordered(range(len(inputs)))
        self.segments = PrefixTree([len(inputs[i]) for i in tree], prefixes.reused(tree), prefixes.computed(tree))
        self.ids_S = self.segments.lay_out(torch.from_numpy(np.concatenate([inputs[i] for i in tree])))
        self.row_T = to_device(first_row + torch.tensor(tree)[self.segments.slot_T])
        self.position_T = to_device(self.segments.position_T)
        self.column_T = to_device(self.segments.column_T)


class Cached:
    """The context of one decoding step. Its row holds a token of each sequence, then any new prompts, then padding.

    A sequence's ancestors are its prompt's row, which its whole group reads in one product, and then its own.
    """

    def __init__(
        self,
        prompts: KVCache,
        responses: KVCache,
        *,
        prompt_lengths: Sequence[int],
        prompt_rows: Sequence[int],
        response_lengths: Sequence[int],
        reading: Prefill | None,
        width: int,
    ) -> None:
        self._prompts, self._responses, self._reading = prompts, responses, reading
        seats = []
        taken = [0] * len(prompt_lengths)
        for row in prompt_rows:
            seats.append(taken[row])
            taken[row] += 1
        self._sizes = (len(prompt_lengths), max(taken, default=0), max(prompt_lengths, default=0))
        self._longest_response = max(response_lengths, default=0) + 1
        cached = [prompt_lengths[row] for row in prompt_rows]
        columns = to_device(torch.tensor([prompt_rows, seats, cached, response_lengths], dtype=torch.long))
        self._prompt_B, self._seat_B, cached_B, self._written_B = columns
        self._row_B = torch.arange(len(seats), device=columns.device)
        beyond = [
            torch.arange(self._sizes[2], device=columns.device) >= cached_B[:, None],
            torch.arange(self._longest_response, device=columns.device) > self._written_B[:, None],
        ]
        self._beyond_B11L = torch.cat(beyond, 1)[:, None, None]
        ago = [
            (cached_B + self._written_B)[:, None] - torch.arange(self._sizes[2], device=columns.device),
            self._written_B[:, None] - torch.arange(self._longest_response, device=columns.device),
        ]
        self._ago_B11L = torch.cat(ago, 1)[:, None, None]  # how far each key lies before its query
        positions = torch.cat([cached_B + self._written_B, *([reading.segments.position_S] if reading else [])])
        self.position_S = F.pad(positions, (0, width - len(positions)))
        self.longest = self._sizes[2] + self._longest_response

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, form: AttentionOptions) -> Tensor:
        count = len(self._row_B)
        if not count:
            return query.new_zeros(*query.shape[:2], value.shape[2])
        outputs = []
        if reading := self._reading:  # First, since their sequences start in this same step.
            new = slice(count, count + reading.segments.width)
            keys, values = key[new][reading.column_T], value[new][reading.column_T]
            self._prompts.write(layer, reading.row_T, reading.position_T, keys, values)
            outputs.append(reading.segments.attend(query[new], key[new], value[new], layer, form))
        self._responses.write(layer, self._row_B, self._written_B, key[:count], value[:count])
        query_BHQC = query[:count].unflatten(1, (key.shape[1], -1))
        output = self._from_cache(query_BHQC, layer, form).flatten(1, 2)
        if count == len(query):
            return output
        output = torch.cat([output, *outputs])
        return F.pad(output, (0, 0, 0, 0, 0, len(query) - len(output)))

    def _from_cache(self, query_BHQC: Tensor, layer: int, form: AttentionOptions) -> Tensor:
        prompts, _, prompt_length = self._sizes
        by_sequence = query_BHQC.shape[:3]
        prompt_keys, prompt_values = self._prompts.read(layer, prompts, prompt_length)
        own_keys, own_values = self._responses.read(layer, len(query_BHQC), self._longest_response)
        of_prompt = self._unseated(compat.float_product(self._seated(query_BHQC), prompt_keys.mT), by_sequence)
        of_own = compat.float_product(query_BHQC.flatten(0, 1), own_keys.mT).view(*by_sequence, -1)
        hidden_B11L = self._beyond_B11L if form.window is None else self._beyond_B11L | (self._ago_B11L > form.window)
        scores_BHQL = torch.cat([of_prompt, of_own], 3).mul_(form.scale or query_BHQC.shape[3] ** -0.5)
        scores_BHQL.masked_fill_(hidden_B11L, -torch.inf)
        if form.sinks_H is not None:
            sinks_BHQ1 = form.sinks_H.float().view(*by_sequence[1:], 1).expand(*by_sequence, 1)
            scores_BHQL = torch.cat([scores_BHQL, sinks_BHQ1], 3)
        weights_BHQL = scores_BHQL.softmax(3).to(query_BHQC.dtype)
        from_prompt = self._seated(weights_BHQL[..., :prompt_length]) @ prompt_values
        from_own = weights_BHQL[..., prompt_length : hidden_B11L.shape[3]].flatten(0, 1) @ own_values
        return self._unseated(from_prompt, by_sequence) + from_own.view(*by_sequence, -1)

    def _seated(self, values_BHQX: Tensor) -> Tensor:
        """-> [P x H, G x Q, X]"""
        prompts, seats, _ = self._sizes
        _, heads, queries, last = values_BHQX.shape
        seated = values_BHQX.new_zeros(prompts, heads, seats, queries, last)
        seated[self._prompt_B, :, self._seat_B] = values_BHQX
        return seated.view(prompts * heads, seats * queries, last)

    def _unseated(self, values: Tensor, by_sequence: torch.Size) -> Tensor:
        prompts, seats, _ = self._sizes
        seated = values.view(prompts, by_sequence[1], seats, by_sequence[2], values.shape[2])
        return seated[self._prompt_B, :, self._seat_B]
