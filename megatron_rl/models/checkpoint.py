"""megatron-core distributed checkpoints: weights, optimizer state and companion models, under any layout.

Every tensor is stored in the shape of the weight that it belongs to, under Megatron's key for that weight behind a
prefix. So nothing depends on the layout, the kind of optimizer sharding, or the version of megatron-core.
"""

import contextlib
import importlib
import json
import os
import queue
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, package_info, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from megatron_rl import ranks
from megatron_rl.errors import InputError, require
from megatron_rl.models.hugging_face import require_unused
from megatron_rl.models.optimizer import Optimizer
from megatron_rl.schedule.output_layer import unwrap

FORMAT_VERSION = 1
MANIFEST = "megatron_rl.json"
TRACKER = "latest_checkpointed_iteration.txt"
_MASTER = "fp32_param"
_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}

Tensors = Mapping[Tensor, Tensor]  # parameter -> a tensor of its shape


def find_checkpoint(path: str | Path, where: str) -> Path:
    """A checkpoint's own folder, from that or from the folder that Megatron's `save` names."""
    path = Path(path).expanduser()
    hint = ", or set load to null; a run resumes from `save` by itself" if where == "load" else ""
    require(path.exists(), f"{where}: {path} does not exist. Name a Megatron distributed checkpoint{hint}.")
    require(not any(path.glob("*.safetensors")), f"{where}: {path} is a Hugging Face folder. Name it in hf_model.")
    if (path / TRACKER).is_file():
        newest = (path / TRACKER).read_text().strip()
        path = path / (f"iter_{int(newest):07}" if newest.isdigit() else "release")
    require(
        (path / "metadata.json").is_file() and (path / ".metadata").is_file(),
        f"{where}: {path} is no Megatron distributed checkpoint. Name a folder with {TRACKER}, or one with "
        "metadata.json, in the torch_dist format.",
    )
    return path


def read_manifest(directory: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((directory / MANIFEST).read_text())
    except (OSError, ValueError) as error:
        raise InputError(
            f"{directory} is no whole megatron_rl checkpoint ({error}). For weights alone, use `load`."
        ) from None
    require(
        manifest["format_version"] <= FORMAT_VERSION,
        f"{directory} has checkpoint format {manifest['format_version']}; this release reads up to {FORMAT_VERSION}. "
        "Upgrade megatron_rl.",
    )
    return manifest


def sharded(chunks: Sequence[Any], prefix: str = "", tensors: Tensors | None = None) -> dict[str, Any]:
    """Megatron's description of each weight's shard, holding the weight or its entry in `tensors`."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    entries = {}
    for number, model in enumerate(map(unwrap, chunks)):
        parameters = {parameter.data_ptr(): parameter for parameter in model.parameters()}
        for name, entry in model.sharded_state_dict(metadata=metadata).items():
            if isinstance(entry, ShardedTensor | ShardedTensorFactory) and not name.endswith("_extra_state"):
                data = entry.data.detach() if tensors is None else tensors[parameters[entry.data.data_ptr()]]
                options = {"dtype": data.dtype} if isinstance(entry, ShardedTensor) else {}
                entries[f"{prefix}{number}.{name}"] = replace(entry, key=prefix + entry.key, data=data, **options)
    return entries


def save(directory: Path, entries: dict[str, Any], manifest: dict[str, Any], extra: Callable[[Path], None]) -> None:
    """Written beside `directory` and then renamed, so that a checkpoint is whole or absent."""
    staging = directory.with_name(f".{directory.name}.partial")

    def begin() -> None:
        require_unused(directory)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)

    def commit() -> None:
        extra(staging)
        (staging / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=1))
        for path in (*staging.rglob("*"), staging):
            sync(path)
        os.replace(staging, directory)
        sync(directory.parent)

    ranks.on_first_rank(begin)
    ranks.on_every_rank(
        lambda: require(staging.is_dir(), f"Not every node sees {staging}. Save to a shared file system.")
    )
    with _without_helper_process():
        dist_checkpointing.save(entries, str(staging))
    ranks.on_first_rank(commit)


@contextlib.contextmanager
def _without_helper_process() -> Iterator[None]:
    """megatron-core 0.16 spawns a process to hold one queue. That runs a script without a __main__ guard all over
    again, and outlives a killed rank. A blocking save reads the queue in the process that fills it."""
    try:
        writer = vars(importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async"))
    except ImportError:
        writer = {}
    before = writer.get("_results_queue")
    writer["_results_queue"] = queue.Queue() if package_info.MINOR == 16 else before
    try:
        yield
    finally:
        writer["_results_queue"] = before


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@torch.no_grad()
def load(directory: Path, entries: dict[str, Any], where: str) -> None:
    """Fill the tensors of `entries`, once the checkpoint is known to fit them."""
    stored = {
        key: tuple(entry.global_shape)
        for key, entry in dist_checkpointing.load_tensors_metadata(str(directory)).items()
    }
    entries = {name: _under_stored_key(entry, stored) for name, entry in entries.items()}

    def check() -> None:
        for entry in entries.values():
            for part in _parts(entry):
                require(
                    part.key in stored, f"{where}: {directory} has no {part.key}. Describe the model that it holds."
                )
                free = int(part.allow_shape_mismatch)  # The vocabulary's padding follows the layout.
                require(
                    stored[part.key][free:] == tuple(part.global_shape)[free:],
                    f"{where}: {part.key} has shape {stored[part.key]} in {directory}, but {part.global_shape} in this "
                    "model. Describe the model that it holds.",
                )

    ranks.on_every_rank(check)
    targets = {name: entry.data for name, entry in entries.items()}
    loaded = dist_checkpointing.load(entries, str(directory))
    for name, target in targets.items():
        target.copy_(loaded[name])


def load_model(directory: Path, chunks: Sequence[Any], vocab_size: int, where: str) -> None:
    """Weights alone, from any megatron-core checkpoint of the same architecture."""
    entries = sharded(chunks)
    stored = dist_checkpointing.load_tensors_metadata(str(directory))
    weights = {key for key in stored if key.startswith(("embedding.", "decoder.", "output_layer."))}
    used = {_under_stored_key(entry, stored).key for entry in entries.values()}
    unused = sorted(weights.difference(*ranks.gather(used)))
    load(directory, entries, where)
    require(not unused, f"{where}: {directory} also holds {', '.join(unused[:3])}. Describe the model that it holds.")
    rows = stored["embedding.word_embeddings.weight"].global_shape[0]
    require(rows >= vocab_size, f"{where}: {directory} has {rows} embeddings, fewer than vocab_size. Correct that.")


def _under_stored_key(entry: Any, stored: Mapping[str, Any]) -> Any:
    """Megatron's local spec files an MoE layer's norm under the name of a dense layer's."""
    other = entry.key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    return replace(entry, key=other) if entry.key not in stored and other in stored else entry


def _parts(entry: Any) -> list[Any]:
    built = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
    return list(built.values() if isinstance(built, dict) else built)


def optimizer_kinds(optimizer: Optimizer, name: str, dtype: torch.dtype) -> list[str]:
    return [*_MOMENTS[name] * (optimizer.updates > 0), *[_MASTER] * (dtype != torch.float32)]


def optimizer_entries(optimizer: Optimizer, kind: str) -> dict[str, Any]:
    """One kind of state, whole for each of this rank's parameters. Sharded state is gathered onto the host."""
    tensors = {}
    for parameter, part, master, own in optimizer.masters():
        state = (
            None if master is None else master.detach() if kind == _MASTER else part.optimizer.state[master].get(kind)
        )
        group = optimizer.replicas(parameter)
        if state is not None and group is None:
            tensors[parameter] = state
            continue
        whole = torch.zeros_like(parameter, dtype=torch.float32)
        if state is not None:
            whole.view(-1)[own] = state.flatten()
        if group is not None:
            dist.all_reduce(whole, group=group)
        # Only the first replica writes, so the others keep no more than a shape.
        keeps = group is None or group.rank() == 0
        tensors[parameter] = whole.cpu() if keeps else torch.empty(whole.shape, dtype=torch.float32, device="cpu")
    return sharded(optimizer.chunks, f"optimizer.state.{kind}.", tensors)


@torch.no_grad()
def load_optimizer(directory: Path, optimizer: Optimizer, kinds: Sequence[str], updates: int) -> None:
    """After the weights."""
    optimizer.megatron.reload_model_params()
    for part in optimizer.parts:
        part.optimizer.state.clear()
    for kind in kinds:
        tensors = {p: torch.zeros(p.shape, dtype=torch.float32, device="cpu") for p, *_ in optimizer.masters()}
        load(directory, sharded(optimizer.chunks, f"optimizer.state.{kind}.", tensors), "load_state")
        for parameter, part, master, own in optimizer.masters():
            if master is None:
                continue
            values = tensors[parameter].view(-1)[own].view_as(master).to(master.device, copy=True)
            if kind == _MASTER:
                master.copy_(values)
            else:
                part.optimizer.state[master][kind] = values
    for part in optimizer.parts:
        if isinstance(part.optimizer, torch.optim.Adam | torch.optim.AdamW):
            for master, state in part.optimizer.state.items():
                state["step"] = torch.tensor(float(updates), device=master.device)
        else:  # The fused optimizers of Transformer Engine and Apex count by group.
            for group in part.optimizer.param_groups:
                group["step"] = updates
    optimizer.scheduler.num_steps = updates
    optimizer.has_gradients = False
