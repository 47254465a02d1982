"""Copy whole tensors into this rank's shards."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from megatron_rl.weights.shards import Shard


class WeightReader(Protocol):
    """A source of whole tensors, such as a folder's files or a seed."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return the whole tensor with this name, which the model expects to have this shape."""


@dataclass(frozen=True)
class RandomReader:
    """Draws each tensor from the seed and the tensor's name, so that a random model is the same under every layout."""

    seed: int
    std: float

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        std = 0 if "bias" in name else self.std
        return torch.randn(shape, generator=generator_for(self.seed, name)) * std


@dataclass(frozen=True)
class MappingReader:
    """Reads from tensors that are already in memory, and whose shapes the caller has checked."""

    tensors: Mapping[str, Tensor]

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.tensors[name]


def generator_for(seed: int, name: str) -> torch.Generator:
    """Make a random generator that depends only on a seed and a tensor's name."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))


@torch.no_grad()
def load_weights(shards: Iterable[Shard], reader: WeightReader) -> None:
    """Fill each shard from the reader's whole tensors. Vocabulary padding is set to 0."""
    for shard in shards:
        shard.weight.zero_()
        for piece in sorted(shard.pieces, key=lambda piece: piece.name):  # A reader may keep only its last tensor.
            values = reader.read(piece.name, piece.shape)[piece.of_whole()]
            if piece.value_offset:
                values = values.float() - piece.value_offset
            piece.of_shard(shard.weight).copy_(values)
            del values
