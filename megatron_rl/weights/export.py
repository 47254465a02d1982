"""Write a sharded model as a Hugging Face folder, and make blank transformers models to copy it into."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import safetensors
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.initialization import no_init_weights

from megatron_rl.base.errors import InputError, warn
from megatron_rl.base.files import Staged, require_unused
from megatron_rl.distributed import ranks
from megatron_rl.models.spec import ModelSpec
from megatron_rl.weights.gather import WeightGatherer
from megatron_rl.weights.hf_reader import SafetensorsReader, tied_names
from megatron_rl.weights.shards import Shard

_FILE_BYTES = 5 * 2**30
_SMALLEST_FILE_BYTES = 2**29


class Export:
    """Writes a model's tensors in the form that its source folder has. Every rank must make it.

    Tensors of the source that the model has no use for, such as MTP layers, are copied as they are.
    """

    def __init__(self, shards: Sequence[Shard], spec: ModelSpec, source: str | None) -> None:
        family = spec.require_family("export")
        self._has_vision_model = spec.has_vision_model
        self._source, problem = None, None
        if source is not None:
            try:
                self._source = SafetensorsReader(source, family)
                self._source.check()
            except InputError as error:  # With `load`, hf_model need hold no weights.
                problem = str(error)
        self._source_problem = next(filter(None, ranks.all_gather_object(problem)), None)
        if self._source_problem:
            self._source = None
        layout, views = (self._source.shapes, self._source.views) if self._source else (file_layout(spec), family.views)
        shards = [self._in_stored_precision(shard) for shard in shards]
        self.tensors = WeightGatherer(shards, layout=layout, views=views)
        self._untrained: list[str] = []
        if self._source:
            stale_head = self._source.homes.get(tied_names(family)[1])  # a copy of a tied embedding
            self._untrained = sorted(layout.keys() - self.tensors.specs.keys() - {stale_head})

    def _in_stored_precision(self, shard: Shard) -> Shard:
        """Give a weight that a 16-bit batch keeps in float32 its source's type, which vLLM's sparse updates expect."""
        if self._source and getattr(shard.weight, "keep_in_fp32", False) and shard.whole_dtype is None:
            return replace(shard, whole_dtype=self._source.read(shard.pieces[0].name).dtype)
        return shard

    def write(self, directory: Path, write_assets: Callable[[Path], object]) -> None:
        """Write the folder, whole or not at all. Every rank must call this.

        Each rank that sees the folder writes some of the files. The first rank calls `write_assets` to add the rest.
        """
        if self._source_problem and self._has_vision_model:
            raise ranks.SharedError(f"The export needs its vision model from hf_model. {self._source_problem}")
        if self._source_problem and ranks.is_first():
            warn(f"The export lacks any tensors that are not trained, such as MTP layers. {self._source_problem}")
        staging = Staged(directory)

        def begin() -> None:
            require_unused(directory)
            staging.begin(folder=True)

        ranks.on_first_rank(begin)
        try:
            writers = [rank for rank, sees in enumerate(ranks.all_gather_object(staging.path.is_dir())) if sees]
            total = sum(map(self.tensors.nbytes, self.tensors.specs))
            limit = min(_FILE_BYTES, max(_SMALLEST_FILE_BYTES, -(-total // len(writers))))
            batches = self.tensors.split_by_size(list(self.tensors.specs), limit)
            names = [f"model-{number + 1:05}-of-{len(batches):05}.safetensors" for number in range(len(batches))]
            files = dict(zip(names if len(batches) > 1 else ["model.safetensors"], batches, strict=True))
            with ranks.all_ranks_raise():
                own_sizes = self._write_files(staging.path, files, writers)
            sizes = ranks.all_gather_object(own_sizes)

            def commit() -> None:
                if len(files) > 1:
                    places = {name: file for file, batch in files.items() for name in batch}
                    places |= dict.fromkeys(self._untrained, names[-1])
                    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
                    (staging.path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
                write_assets(staging.path)
                staging.commit()

            ranks.on_first_rank(commit)
        finally:
            if ranks.is_first():
                staging.discard()

    def _write_files(self, directory: Path, files: Mapping[str, list[str]], writers: list[int]) -> int:
        """Receive and write this rank's files, and return their size in bytes. Every rank must call this."""
        owners = {file: writers[number % len(writers)] for number, file in enumerate(files)}
        buckets = self.tensors.gather_buckets({name: owners[file] for file, batch in files.items() for name in batch})
        waiting = [file for file in files if owners[file] == dist.get_rank()]
        held: dict[str, Tensor] = {}
        written = 0
        try:
            for bucket in buckets:
                held |= {name: tensor.cpu() for name, tensor in bucket.items()}
                while waiting and files[waiting[0]][-1] in held:
                    file = waiting.pop(0)
                    tensors = {name: held.pop(name) for name in files[file]}
                    if self._source and file == list(files)[-1]:
                        tensors |= {name: self._source.tensor(name) for name in self._untrained}
                    write_tensors(directory / file, tensors)
                    written += sum(tensor.nbytes for tensor in tensors.values())
        finally:
            for _ in buckets:  # The other ranks are still sending.
                pass
        return written


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write one safetensors file that others can read if they can read its folder."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: {error}. Check its permissions and the free space.") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors writes for the owner alone.


def file_layout(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Give the shapes of the tensors that transformers would save, or nothing if it saves plain tensors."""
    if spec.require_family("export").stores_plain_tensors:
        return {}
    model = blank_model(spec, torch.float32, torch.device("meta"))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def blank_model(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> transformers.PreTrainedModel:
    """Build a spec's model in transformers, and leave its weights unset. The spec must have a family."""
    assert spec.family is not None
    with no_init_weights(), device:
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(spec.hf_config), dtype=dtype)
    model.tie_weights()
    for name, parameter in model.named_parameters():
        if name.endswith(spec.family.float32_tensors):
            parameter.data = parameter.data.float()
    return model.eval()
