"""A sharded model -> a Hugging Face folder, or a transformers model in memory."""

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

from megatron_rl.base.errors import InputError, require, warn
from megatron_rl.base.files import Staged, require_unused
from megatron_rl.distributed import ranks
from megatron_rl.learner.optimizer import Optimizer
from megatron_rl.models.spec import ModelSpec, Twin
from megatron_rl.weights.gather import WeightGatherer
from megatron_rl.weights.hf_reader import SafetensorsReader, tied_names
from megatron_rl.weights.load import MappingReader, load_weights
from megatron_rl.weights.shards import Shard, shards_of

_FILE_BYTES = 5 * 2**30
_SMALLEST_FILE_BYTES = 2**29


class Export:
    """A model's tensors as its source folder stores them. Those that it has no use for, such as MTP's, are kept."""

    def __init__(self, shards: Sequence[Shard], architecture: ModelSpec, source: str | None) -> None:
        twin = architecture.require_hf_config("export")
        self._has_vision_model = twin.has_vision_model
        self._stored, problem = None, None
        if source is not None:
            try:
                self._stored = SafetensorsReader(source, twin.family)
                self._stored.check()
            except InputError as error:  # With `load`, hf_model need hold no weights.
                problem = str(error)
        self._source_problem = next(filter(None, ranks.all_gather_object(problem)), None)
        if self._source_problem:
            self._stored = None
        layout = self._stored.shapes if self._stored else file_layout(twin)
        shards = [self._in_stored_precision(shard) for shard in shards]
        self.tensors = WeightGatherer(shards, layout=layout, views=twin.family.views)
        self._kept: list[str] = []
        if self._stored:
            stale_head = self._stored.homes.get(tied_names(twin.family)[1])  # a copy of a tied embedding
            self._kept = sorted(layout.keys() - self.tensors.specs.keys() - {stale_head})

    def _in_stored_precision(self, shard: Shard) -> Shard:
        """Give a weight that a 16-bit run keeps in float32 its source's type, which vLLM's sparse updates expect."""
        if self._stored and getattr(shard.weight, "keep_in_fp32", False) and shard.whole_dtype is None:
            return replace(shard, whole_dtype=self._stored.read(shard.pieces[0].name).dtype)
        return shard

    def write(self, directory: Path, describe: Callable[[Path], object]) -> None:
        """Collective. Every rank that sees the folder writes files of its own, and the folder is whole or absent."""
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
            runs = self.tensors.in_runs(list(self.tensors.specs), limit)
            names = [f"model-{number + 1:05}-of-{len(runs):05}.safetensors" for number in range(len(runs))]
            files = dict(zip(names if len(runs) > 1 else ["model.safetensors"], runs, strict=True))
            with ranks.all_ranks_raise():
                own_sizes = self._write_files(staging.path, files, writers)
            sizes = ranks.all_gather_object(own_sizes)

            def commit() -> None:
                if len(files) > 1:
                    places = {name: file for file, run in files.items() for name in run}
                    places |= dict.fromkeys(self._kept, names[-1])
                    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
                    (staging.path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
                describe(staging.path)
                staging.commit()

            ranks.on_first_rank(commit)
        finally:
            if ranks.is_first():
                staging.discard()

    def _write_files(self, directory: Path, files: Mapping[str, list[str]], writers: list[int]) -> int:
        owners = {file: writers[number % len(writers)] for number, file in enumerate(files)}
        buckets = self.tensors.gather_buckets({name: owners[file] for file, run in files.items() for name in run})
        waiting = [file for file in files if owners[file] == dist.get_rank()]
        held: dict[str, Tensor] = {}
        written = 0
        try:
            for bucket in buckets:
                held |= {name: tensor.cpu() for name, tensor in bucket.items()}
                while waiting and files[waiting[0]][-1] in held:
                    file = waiting.pop(0)
                    tensors = {name: held.pop(name) for name in files[file]}
                    if self._stored and file == list(files)[-1]:
                        tensors |= {name: self._stored.tensor(name) for name in self._kept}
                    write_tensors(directory / file, tensors)
                    written += sum(tensor.nbytes for tensor in tensors.values())
        finally:
            for _ in buckets:  # The other ranks are still sending.
                pass
        return written


def whole_gradients(shards: Sequence[Shard], architecture: ModelSpec) -> WeightGatherer:
    if architecture.twin is None:
        return WeightGatherer(shards, of_gradients=True)
    twin = architecture.twin
    return WeightGatherer(shards, layout=file_layout(twin), views=twin.family.views, of_gradients=True)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise InputError(f"{path}: {error}. Check its permissions and the free space.") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors writes for the owner alone.


def file_layout(twin: Twin) -> dict[str, tuple[int, ...]]:
    """The tensors that transformers would save, where they are not plain ones."""
    if twin.family.stores_plain_tensors:
        return {}
    model = blank_model(twin, torch.float32, torch.device("meta"))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def blank_model(twin: Twin, dtype: torch.dtype, device: torch.device) -> transformers.PreTrainedModel:
    """A transformers model whose weights are not yet set."""
    with no_init_weights(), device:
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(twin.config), dtype=dtype)
    model.tie_weights()
    for name, parameter in model.named_parameters():
        if name.endswith(("linear_attn.A_log", "linear_attn.norm.weight")):  # as the trained model holds them
            parameter.data = parameter.data.float()
    return model.eval()


def gradients_of(optimizer: Optimizer, architecture: ModelSpec) -> dict[str, Tensor]:
    """Those of its model, whole, unscaled and on every rank's host."""
    optimizer.gather_gradients()
    scale = optimizer.megatron.get_loss_scale()
    gradients = whole_gradients(list(shards_of(optimizer.model, architecture)), architecture)
    return {name: (tensor / scale).cpu() for name, tensor in gradients.all_gather()}


def set_weights(optimizer: Optimizer, architecture: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    """All of its model's, from whole tensors that are named like its gradients."""
    shards = list(shards_of(optimizer.model, architecture))
    plain = architecture.twin.family.plain(weights) if architecture.twin else weights
    for name, (shape, _) in WeightGatherer(shards).specs.items():
        require(name in plain and plain[name].shape == shape, f"set_weights: there is no {name} of shape {shape}.")
    load_weights(shards, MappingReader(plain))
    optimizer.megatron.reload_model_params()
