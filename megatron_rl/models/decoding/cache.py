"""The keys and values of this rank's heads and layers, and attention to them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl import compat, ranks
from megatron_rl.ranks import to_device
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.prefixes import Prefixes
from megatron_rl.schedule.segments import Segments


class Store:
    """Rows of keys and values, each `length` positions long, for every layer. They are read where they lie."""

    def __init__(self, model: Model, rows: int, length: int) -> None:
        config = model.config
        numbers = [layer.layer_number for core in model.cores() for layer in core.decoder.layers]
        heads = config.num_query_groups // config.tensor_model_parallel_size
        size = (len(numbers), 2, rows, heads, length, config.kv_channels)
        # Zeros, since a weight of 0 would not cancel a NaN.
        self._all = torch.zeros(size, dtype=config.params_dtype, device=ranks.device())
        self._layers = dict(zip(numbers, self._all, strict=True))

    def write(self, layer: int, row_T: Tensor, position_T: Tensor, key_THC: Tensor, value_THC: Tensor) -> None:
        self._layers[layer][0, row_T, :, position_T] = key_THC
        self._layers[layer][1, row_T, :, position_T] = value_THC

    def read(self, layer: int, rows: int, length: int) -> tuple[Tensor, Tensor]:
        """Views [rows x heads, length, channels]."""
        keys, values = self._layers[layer][:, :rows, :, :length].flatten(1, 2)
        return keys, values

    def move(self, source: int, target: int, length: int) -> None:
        self._all[:, :, target, :, :length] = self._all[:, :, source, :, :length]


class Reading:
    """Prompts on their way into the store. They too compute a shared prefix once."""

    def __init__(self, prompts: Sequence[Sequence[int]], first_row: int) -> None:
        inputs = [np.array(prompt, dtype=np.int64) for prompt in prompts]
        prefixes = Prefixes(inputs)
        tree = prefixes.ordered(range(len(inputs)))
        self.segments = Segments([len(inputs[i]) for i in tree], prefixes.reused(tree), prefixes.computed(tree))
        self.ids_S = self.segments.lay_out(torch.from_numpy(np.concatenate([inputs[i] for i in tree])))
        self.row_T = to_device(first_row + torch.tensor(tree)[self.segments.slot_T])
        self.position_T = to_device(self.segments.position_T)
        self.column_T = to_device(self.segments.column_T)


class Advance:
    """The context of one decoding step. Its row holds a token of each sequence, then any new prompts, then padding.

    A sequence's ancestors are its prompt's row, which its whole group reads in one product, and then its own.
    """

    def __init__(
        self,
        prompts: Store,
        responses: Store,
        *,
        prompt_lengths: Sequence[int],
        prompt_rows: Sequence[int],
        response_lengths: Sequence[int],
        reading: Reading | None,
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
        positions = torch.cat([cached_B + self._written_B, *([reading.segments.position_S] if reading else [])])
        self.position_S = F.pad(positions, (0, width - len(positions)))
        self.longest = self._sizes[2] + self._longest_response

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, scale: float | None) -> Tensor:
        count = len(self._row_B)
        if not count:
            return torch.zeros_like(query)
        outputs = []
        if reading := self._reading:  # First, since their sequences start in this same step.
            new = slice(count, count + reading.segments.width)
            keys, values = key[new][reading.column_T], value[new][reading.column_T]
            self._prompts.write(layer, reading.row_T, reading.position_T, keys, values)
            outputs.append(reading.segments.attend(query[new], key[new], value[new], layer, scale))
        self._responses.write(layer, self._row_B, self._written_B, key[:count], value[:count])
        query_BHQC = query[:count].unflatten(1, (key.shape[1], -1))
        output = self._from_cache(query_BHQC, layer, query.shape[2] ** -0.5 if scale is None else scale).flatten(1, 2)
        if count == len(query):
            return output
        output = torch.cat([output, *outputs])
        return F.pad(output, (0, 0, 0, 0, 0, len(query) - len(output)))

    def _from_cache(self, query_BHQC: Tensor, layer: int, scale: float) -> Tensor:
        prompts, _, prompt_length = self._sizes
        by_sequence = query_BHQC.shape[:3]
        prompt_keys, prompt_values = self._prompts.read(layer, prompts, prompt_length)
        own_keys, own_values = self._responses.read(layer, len(query_BHQC), self._longest_response)
        of_prompt = self._unseated(compat.float_product(self._seated(query_BHQC), prompt_keys.mT), by_sequence)
        of_own = compat.float_product(query_BHQC.flatten(0, 1), own_keys.mT).view(*by_sequence, -1)
        scores_BHQL = torch.cat([of_prompt, of_own], 3).mul_(scale).masked_fill_(self._beyond_B11L, -torch.inf)
        weights_BHQL = scores_BHQL.softmax(3).to(query_BHQC.dtype)
        from_prompt = self._seated(weights_BHQL[..., :prompt_length]) @ prompt_values
        from_own = weights_BHQL[..., prompt_length:].flatten(0, 1) @ own_values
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
