"""What travels from layer to layer beside the hidden states: per-layer embeddings, and shared keys and values.

It is one tensor [S, B, X], which a stage's layers pass on as Megatron's `context`, so that recomputation keeps its
gradient. Between stages it is joined to the hidden states as further rows, since a pipeline sends only one tensor.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.models.extensions.arguments import kv_source, layer_shape
from megatron_rl.models.families.family import Shape


class Carried:
    """The layout of the carried tensor: each layer's embedding in turn, then each source layer's keys and values."""

    def __init__(self, shape: Shape, tp: int, *, sequence_parallel: bool) -> None:
        self._embedding_size = shape["per_layer_embedding_size"]
        width = shape.num_layers * self._embedding_size
        self.kv_columns: dict[int, slice] = {}  # by the source's index
        layers = range(shape.num_layers)
        for source in sorted({kv_source(shape, layer) for layer in layers if kv_source(shape, layer) != layer}):
            own = layer_shape(shape, source)
            channels = 2 * max(1, own.num_query_groups // tp) * own.kv_channels
            # A rank has its heads' keys at all positions. With sequence parallelism they fill fewer, longer rows.
            channels *= tp if sequence_parallel else 1
            self.kv_columns[source] = slice(width, width + channels)
            width += channels
        self._hidden_size = shape.hidden_size
        self.rows = 1 + math.ceil(width / shape.hidden_size)
        """The rows that a stage sends for each row of a micro-batch. It is 1 if nothing is carried."""

    def start(self, hidden_SBH: Tensor, embeddings_SBX: Tensor | None) -> Tensor:
        """Make the first stage's input, which has room for the keys and values."""
        embeddings_SBX = hidden_SBH[..., :0] if embeddings_SBX is None else embeddings_SBX
        room = (self.rows - 1) * self._hidden_size - embeddings_SBX.shape[2]
        return self.join(hidden_SBH, F.pad(embeddings_SBX, (0, room)))

    def join(self, hidden_SBH: Tensor, carried_SBX: Tensor) -> Tensor:
        """Make one tensor [S, B x rows, H] of the hidden states and the carried tensor."""
        return torch.cat([hidden_SBH, carried_SBX.reshape(len(hidden_SBH), -1, self._hidden_size)], 1)

    def split(self, joined: Tensor) -> tuple[Tensor, Tensor]:
        """Undo `join`."""
        count = joined.shape[1] // self.rows
        return joined[:, :count].contiguous(), joined[:, count:].reshape(len(joined), count, -1)

    def embedding(self, carried_SBX: Tensor, layer: int) -> Tensor:
        """Return one layer's part of the per-layer embeddings."""
        return carried_SBX.narrow(2, layer * self._embedding_size, self._embedding_size)

    def keys_and_values(self, carried_SBX: Tensor, source: int) -> Tensor:
        """Return what `with_keys_and_values` stored for a source layer, flattened."""
        return carried_SBX[..., self.kv_columns[source]].flatten()

    def with_keys_and_values(self, carried_SBX: Tensor, source: int, pairs: Tensor) -> Tensor:
        """Return a copy of the carried tensor that holds a source layer's keys and values."""
        columns = self.kv_columns[source]
        return carried_SBX.slice_scatter(pairs.reshape(*carried_SBX.shape[:2], -1), 2, columns.start, columns.stop)
