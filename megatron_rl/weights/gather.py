"""Put whole tensors together from all ranks' shards."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_rl.distributed import ranks
from megatron_rl.weights.shards import Shard, TensorSlice

Views = Callable[[str, Tensor], dict[str, Tensor]]
BUCKET_BYTES = 2**30


class WeightGatherer:
    """Moves pieces from the ranks that hold them to the rank that wants them, in one all-to-all for each bucket.

    Every rank must make it. `specs` then has each whole tensor's shape and type. With `layout`, the whole tensors are
    those of a weight file, and `views` gives the plain tensors within each.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        *,
        layout: Mapping[str, tuple[int, ...]] | None = None,
        views: Views = lambda name, tensor: {name: tensor},
        of_gradients: bool = False,
    ) -> None:
        self._views = views
        self._of_gradients = of_gradients
        main = [shard for shard in shards if shard.is_main and (shard.weight.requires_grad or not of_gradients)]
        self._mine = {piece: shard for shard in main for piece in shard.pieces}
        homes: dict[str, str] = {}  # For each plain tensor, the file's tensor that holds it.
        for name, shape in (layout or {}).items():
            homes |= dict.fromkeys(views(name, torch.empty(shape, device="meta")), name)
        self.specs: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        self._pieces: dict[str, list[tuple[int, TensorSlice]]] = {}  # with the rank that sends each
        for rank, held in enumerate(ranks.all_gather_object([(piece, self._dtype(piece)) for piece in self._mine])):
            for piece, dtype in held:
                name = homes.get(piece.name, piece.name)
                self.specs[name] = (layout[name] if layout and piece.name in homes else piece.shape, dtype)
                self._pieces.setdefault(name, []).append((rank, piece))
        self.specs = dict(sorted(self.specs.items()))

    def nbytes(self, name: str) -> int:
        shape, dtype = self.specs[name]
        return math.prod(shape) * dtype.itemsize

    def gather_buckets(self, receivers: Mapping[str, int]) -> Iterator[dict[str, Tensor]]:
        """Send each named tensor to its receiver, and yield what this rank gets of each bucket.

        Every rank must iterate to the end.
        """
        queues: dict[int, list[str]] = {}
        for name, rank in receivers.items():
            queues.setdefault(rank, []).append(name)
        # The receivers take turns, so that each bucket keeps all of them busy.
        names = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues.values())))
        for bucket in split_by_size(names, self.nbytes, BUCKET_BYTES):
            yield self._exchange({name: receivers[name] for name in bucket})

    def all_gather(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every whole tensor with its name, on every rank. Every rank must iterate to the end."""
        for names in split_by_size(self.specs, self.nbytes, BUCKET_BYTES):
            bucket = self._exchange(dict.fromkeys(names, 0))
            for name in names:
                whole = bucket.pop(name) if ranks.is_first() else self._empty(name)
                if dist.get_world_size() > 1:
                    dist.broadcast(whole, src=0)
                yield name, whole

    def _empty(self, name: str) -> Tensor:
        shape, dtype = self.specs[name]
        return torch.empty(shape, dtype=dtype, device=ranks.device())

    def _dtype(self, piece: TensorSlice) -> torch.dtype:
        shard = self._mine[piece]
        return torch.float32 if self._of_gradients else shard.whole_dtype or shard.weight.dtype

    def _values(self, piece: TensorSlice) -> Tensor:
        shard = self._mine[piece]
        return piece.of_shard(vars(shard.weight)["main_grad"]) if self._of_gradients else shard.values(piece)

    def _exchange(self, receivers: Mapping[str, int]) -> dict[str, Tensor]:
        """Move one bucket, and return the whole tensors that this rank receives. Every rank must call this."""
        me, size = dist.get_rank(), dist.get_world_size()
        wholes = {name: self._empty(name) for name, rank in receivers.items() if rank == me}
        outgoing: list[list[Tensor]] = [[] for _ in range(size)]
        incoming: list[list[Tensor]] = [[] for _ in range(size)]  # the places to fill
        for name, receiver in receivers.items():
            views = {name: wholes[name]} | self._views(name, wholes[name]) if receiver == me else {}
            for sender, piece in self._pieces[name]:
                if sender == me == receiver:
                    views[piece.name][piece.of_whole()] = self._values(piece)
                elif sender == me:
                    outgoing[receiver].append(self._values(piece).contiguous().flatten().view(torch.uint8))
                elif receiver == me:
                    incoming[sender].append(views[piece.name][piece.of_whole()])
        if size > 1:
            sent = [sum(part.nbytes for part in parts) for parts in outgoing]
            received = [sum(part.nbytes for part in parts) for parts in incoming]
            arrived = torch.empty(sum(received), dtype=torch.uint8, device=ranks.device())
            dist.all_to_all_single(arrived, torch.cat([arrived[:0], *itertools.chain(*outgoing)]), received, sent)
            places = list(itertools.chain(*incoming))
            for place, raw in zip(places, arrived.split([place.nbytes for place in places]), strict=True):
                place.copy_(raw.clone().view(place.dtype).view(place.shape))  # A copy, since bytes may be unaligned.
        return wholes


def split_by_size(names: Iterable[str], nbytes: Callable[[str], int], limit: int) -> list[list[str]]:
    """Split tensors' names, in order, into batches of up to `limit` bytes. A larger tensor is a batch by itself."""
    batches: list[list[str]] = []
    held = 0
    for name in names:
        if not batches or held + nbytes(name) > limit:
            batches.append([])
            held = 0
        batches[-1].append(name)
        held += nbytes(name)
    return batches
