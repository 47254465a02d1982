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
from megatron_rl.base.files import Staged, require_unused, staged
from megatron_rl.distributed import ranks
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import ModelSpec, read_model_spec
from megatron_rl.weights.gather import WeightGatherer, split_by_size
from megatron_rl.weights.hf_assets import HFAssets
from megatron_rl.weights.hf_reader import SafetensorsReader, tied_names
from megatron_rl.weights.shards import Shard

_FILE_BYTES = 5 * 2**30
_SMALLEST_FILE_BYTES = 2**29


class Export:
    """Writes a model's tensors in the form that its source folder has. Every rank must make it.

    Tensors of the source that the model has no use for, such as MTP layers, are copied as they are, or in bf16 if
    they are quantized.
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
        layout = self._source.files.shapes if self._source else _published_layout(shards, spec)
        views = self._source.views if self._source else family.views
        shards = [self._in_stored_precision(shard) for shard in shards]
        self.tensors = WeightGatherer(shards, layout=layout, views=views)
        self._untrained: dict[str, int] = {}  # the size of each in bytes
        if self._source:
            stale_head = self._source.homes.get(tied_names(family)[1])  # a copy of a tied embedding
            names = sorted(layout.keys() - self.tensors.specs.keys() - {stale_head})
            self._untrained = {name: self._source.files.nbytes(name) for name in names}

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
            sizes = {name: self.tensors.nbytes(name) for name in self.tensors.specs} | self._untrained
            share = -(-sum(sizes.values()) // len(writers))
            files = _plan_files(sizes, min(_FILE_BYTES, max(_SMALLEST_FILE_BYTES, share)))
            with ranks.all_ranks_raise():
                self._write_files(staging.path, files, writers)

            def commit() -> None:
                _write_index(staging.path, files, sizes)
                write_assets(staging.path)
                staging.commit()

            ranks.on_first_rank(commit)
        finally:
            if ranks.is_first():
                staging.discard()

    def _write_files(self, directory: Path, files: Mapping[str, list[str]], writers: list[int]) -> None:
        """Receive and write this rank's files. Every rank must call this."""
        owners = {file: writers[number % len(writers)] for number, file in enumerate(files)}
        trained = {file: [name for name in batch if name not in self._untrained] for file, batch in files.items()}
        buckets = self.tensors.gather_buckets({name: owners[file] for file in files for name in trained[file]})
        waiting = [file for file in files if owners[file] == dist.get_rank()]
        held: dict[str, Tensor] = {}
        try:
            for bucket in buckets:
                held |= {name: tensor.cpu() for name, tensor in bucket.items()}
                while waiting and all(name in held for name in trained[waiting[0]]):
                    file = waiting.pop(0)
                    tensors = {name: held.pop(name) for name in trained[file]}
                    if self._source:
                        tensors |= {
                            name: self._source.files.tensor(name) for name in files[file] if name not in tensors
                        }
                    write_tensors(directory / file, tensors)
        finally:
            for _ in buckets:  # The other ranks are still sending.
                pass


def write_unquantized(model: str, directory: Path) -> None:
    """Write a bf16 copy of a quantized folder, one file at a time. It builds no model, and needs just one rank."""
    require_unused(directory)
    spec = read_model_spec(model)
    source = SafetensorsReader(model, spec.require_family("export"))
    source.check()
    sizes = {name: source.files.nbytes(name) for name in source.files.shapes}
    files = _plan_files(sizes, _FILE_BYTES)
    with staged(directory, folder=True) as staging:
        for file, names in files.items():
            write_tensors(staging / file, {name: source.files.tensor(name) for name in names})
        _write_index(staging, files, sizes)
        HFAssets(Arguments(hf_model=model, bf16=True), spec).write_in(staging)


def _plan_files(sizes: Mapping[str, int], limit: int) -> dict[str, list[str]]:
    """Assign tensors of these sizes, in order, to files of up to `limit` bytes, which are named as in transformers."""
    batches = split_by_size(sizes, sizes.__getitem__, limit)
    if len(batches) == 1:
        return {"model.safetensors": batches[0]}
    return {f"model-{number:05}-of-{len(batches):05}.safetensors": names for number, names in enumerate(batches, 1)}


def _write_index(directory: Path, files: Mapping[str, list[str]], sizes: Mapping[str, int]) -> None:
    if len(files) > 1:
        places = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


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


def _published_layout(shards: Sequence[Shard], spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Give the shapes of the tensors in an export that has no source to follow. Every rank must call this."""
    file_name = spec.require_family("export").file_name
    return file_layout(spec) or {file_name(name): shape for name, (shape, _) in WeightGatherer(shards).specs.items()}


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
