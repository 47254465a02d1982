"""Hugging Face weights into this rank's shards, and whole tensors back out of all ranks' shards."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import safetensors
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.errors import InputError, require
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.hub import weight_files
from megatron_rl.models.shards import Piece, parameter_pieces
from megatron_rl.schedule.model import Model

Reader = Callable[[Piece], Tensor]


def file_reader(model: str, where: str = "hf_model") -> Reader:
    """Reads slices from mapped files, so a rank touches only its own shard."""
    files: dict[str, safetensors.safe_open] = {}
    for path in weight_files(model, where):
        try:
            file = safetensors.safe_open(path, framework="pt")
        except safetensors.SafetensorError as error:
            raise InputError(f"{where}: {path} is damaged ({error}). Download or copy it again.") from None
        files |= dict.fromkeys(file.keys(), file)

    def read(piece: Piece) -> Tensor:
        # A tied model may store either of the two.
        is_tied_away = piece.name.endswith("embed_tokens.weight") and piece.name not in files
        name = "lm_head.weight" if is_tied_away else piece.name
        require(name in files, f"{where}: {model} has no tensor {piece.name}. Its config.json doesn't fit its weights.")
        stored = files[name].get_slice(name)
        require(
            tuple(stored.get_shape()) == piece.shape,
            f"{where}: {name} of {model} has shape {stored.get_shape()}, but its config.json implies {piece.shape}.",
        )
        return stored[piece.of_whole()]

    return read


def random_reader(seed: int, std: float) -> Reader:
    """Seeded by each tensor's name, so that a random model is the same under every layout."""

    def read(piece: Piece) -> Tensor:
        if piece.name.endswith("norm.weight"):
            return torch.ones(piece.shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {piece.name}".encode()))
        return torch.randn(piece.shape, generator=generator)[piece.of_whole()] * (0 if "bias" in piece.name else std)

    return read


@torch.no_grad()
def load_weights(model: Model, architecture: Architecture, read: Reader) -> None:
    for parameter, pieces in parameter_pieces(model, architecture):
        parameter.zero_()
        for piece in pieces:
            if piece.length:
                piece.of_shard(parameter).copy_(read(piece))


class WholeTensors:
    """Assembles whole tensors on every rank, one at a time, by a broadcast from the first rank to hold each piece."""

    def __init__(self, model: Model, architecture: Architecture) -> None:
        self._model = model
        self._mine = {
            p: parameter for parameter, pieces in parameter_pieces(model, architecture) for p in pieces if p.length
        }
        self._owners: dict[str, dict[int, list[Piece]]] = {}
        seen: set[Piece] = set()
        for rank, pieces in enumerate(ranks.gather(list(self._mine))):
            for piece in pieces:
                if piece not in seen:
                    seen.add(piece)
                    self._owners.setdefault(piece.name, {}).setdefault(rank, []).append(piece)

    def __call__(self, of: Callable[[Any], Tensor] = lambda parameter: parameter.data) -> Iterator[tuple[str, Tensor]]:
        """By Hugging Face name. `of` picks the weight or, say, its gradient. Every rank must iterate to the end."""
        self._model.wait_for_gather()
        like = of(next(iter(self._mine.values())))
        for name, owners in sorted(self._owners.items()):
            whole = like.new_empty(next(iter(owners.values()))[0].shape)
            for rank, pieces in owners.items():
                if rank == dist.get_rank():
                    for piece in pieces:
                        whole[piece.of_whole()] = piece.of_shard(of(self._mine[piece]))
                if dist.get_world_size() > 1:
                    # A rank's pieces of one tensor lie side by side.
                    block = whole.narrow(pieces[0].axis, pieces[0].start, sum(piece.length for piece in pieces))
                    buffer = block.contiguous()
                    dist.broadcast(buffer, src=rank)
                    block.copy_(buffer)
            yield name, whole
