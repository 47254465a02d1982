"""Sends weights to vLLM as its `sparse_disk` patches: numbered files that hold only the entries which have changed."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from megatron_rl.base.errors import InputError
from megatron_rl.base.files import staged
from megatron_rl.base.http import RefusedError, Retrying
from megatron_rl.distributed import event_loop, ranks
from megatron_rl.engine import Engine
from megatron_rl.samplers.servers.server import Server
from megatron_rl.samplers.servers.vllm import VLLM
from megatron_rl.samplers.servers.weight_sync import WeightSync


class PatchFiles:
    """Writes the patches. A restarted server replays all from the first, so outdated ones are emptied, not removed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.newest = 0
        self._held: dict[str, Tensor] = {}  # what the files add up to
        self._emptied = 0  # how many of the first files have been emptied
        self._entries = 0  # in the files since the last whole copy began

    def begin(self) -> None:
        """Start an update, which is a whole copy at first, and again once the changes since have added up to one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self._held:  # A server takes no lower number than it has had, so a resumed run counts on.
            self.newest = len(list(self.folder.glob("patch-*.safetensors")))
        if self._entries >= 2 * sum(tensor.numel() for tensor in self._held.values()):
            self._held, self._entries = {}, 0
            for number in range(self._emptied, self.newest):
                self._write(number + 1, {}, [])
            self._emptied = self.newest

    def add(self, bucket: Mapping[str, Tensor]) -> None:
        """Write the next patch, with the entries of a bucket's tensors that differ from the last update's."""
        tensors: dict[str, Tensor] = {}
        listed: list[dict[str, object]] = []
        for group, (name, whole) in enumerate(bucket.items()):
            flat = whole.detach().to("cpu", copy=True).flatten()
            changed = (flat != self._held[name]).nonzero()[:, 0] if name in self._held else torch.arange(len(flat))
            self._held[name] = flat
            self._entries += len(changed)
            if len(changed):
                tensors[f"{group}.indices"] = changed if len(flat) > 2**31 else changed.int()
                tensors[f"{group}.values"] = flat[changed]
                listed.append({"name": name, "shape": list(whole.shape), "group": group, "count": len(changed)})
        self.newest += 1
        self._write(self.newest, tensors, listed)

    def _write(self, number: int, tensors: dict[str, Tensor], listed: list[dict[str, object]]) -> None:
        with staged(self.folder / f"patch-{number:012d}.safetensors") as path:
            path.write_bytes(save(tensors, {"format": "sparse_disk/1", "patches": json.dumps(listed)}))


class SparseDiskSync(WeightSync):
    """Keeps the last weights on the first rank's host, and writes the changes to each bucket as a patch."""

    def __init__(self, servers: Sequence[Server], retrying: Retrying, weights_dir: Path) -> None:
        super().__init__(servers, retrying)
        self._files = PatchFiles(weights_dir.expanduser().resolve() / "patches")
        self._written: str | None = None
        self._sent: dict[str, str] = {}  # by URL, the last version

    def send(self, policy: Engine, version: str) -> None:
        if version != self._written:
            ranks.on_first_rank(self._files.begin)
            for bucket in policy.weight_buckets():
                ranks.on_first_rank(partial(self._files.add, bucket))
            self._written = version
        ranks.on_first_rank(lambda: event_loop.run(self.on_each_server(partial(self._load, version=version))))

    async def _load(self, server: Server, version: str) -> None:
        assert isinstance(server, VLLM)
        held = await server.weight_version()
        if held != version:
            await server.pause()
            try:
                if held != self._sent.get(server.url):
                    await server.follow_patches(self._files.folder)
                await server.load_patches(self._files.newest, version)
            except RefusedError as error:
                raise InputError(
                    f"{server.url} did not load the patches in {self._files.folder}. It must see that very path, have "
                    """been started for this run with --weight-transfer-config '{"backend": "sparse_disk"}', and """
                    f"have files in the run's precision. Or set the sampler's weights to disk. {error}"
                ) from None
        self._sent[server.url] = version
        await server.resume()
