"""Whole tensors into this rank's shards."""

import zlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from megatron_rl.weights.shards import Shard

Reader = Callable[[str, tuple[int, ...]], Tensor]  # a whole tensor, by its name and shape


def random_reader(seed: int, std: float) -> Reader:
    """Seeded by each tensor's name, so that a random model is the same under every layout."""

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return torch.randn(shape, generator=generator) * (0 if "bias" in name else std)

    return read


@torch.no_grad()
def load_weights(shards: Iterable[Shard], read: Reader) -> None:
    for shard in shards:
        shard.weight.zero_()
        for piece in shard.pieces:
            values = read(piece.name, piece.shape)[piece.of_whole()]
            piece.of_shard(shard.weight).copy_(values.float() - piece.less if piece.less else values)
