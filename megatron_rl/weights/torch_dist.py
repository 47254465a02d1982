"""Read and write Megatron's torch_dist checkpoint format.

Megatron's own `load` unpickles parts of a checkpoint that we have no use for, and its `save` forks writers in some
releases and fails on one rank alone. These functions take the same steps without that.
"""

import io
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import state_dict_utils, validation
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, apply_factory_merges, is_main_replica
from megatron.core.dist_checkpointing.strategies import torch as strategy
from megatron.core.dist_checkpointing.utils import force_all_tensors_to_non_fp8

from megatron_rl.base.errors import InputError, require
from megatron_rl.distributed import ranks

METADATA = ".metadata"

# Without the version, megatron.training would take the weights for an ancient layout, and reorder them.
_COMMON_STATE = {"checkpoint_version": 3.0, "iteration": 0}
# All that torch and Megatron pickle into a checkpoint's metadata, by module. Each only holds data.
_METADATA_CLASSES = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta", "TensorProperties",
        "TensorStorageMetadata", "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo", "_StoragePrefix"},
    "torch.distributed.checkpoint.planner": {
        "BytesIOWriteData", "SavePlan", "TensorWriteData", "WriteItem", "WriteItemType",
    },
    "torch.distributed._shard.sharded_tensor.metadata": {"MEM_FORMAT_ENCODING", "TensorProperties"},
    "megatron.core.dist_checkpointing.strategies.torch": {"MCoreMetadata", "MCoreSavePlan"},
    "collections": {"OrderedDict"},
    "pathlib": {"PosixPath", "PurePosixPath"},
    "pathlib._local": {"PosixPath", "PurePosixPath"},
    "numpy": {"dtype"},
    "numpy.core.multiarray": {"scalar"},
    "numpy._core.multiarray": {"scalar"},
}  # fmt: skip


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles only the classes that a checkpoint's metadata is known to use."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {f'{module}.{name}'!r}, and loading that could run code")
        return super().find_class(module, name)


class _Writer(dcp.FileSystemWriter):
    """torch's checkpoint writer, but a disk error is raised as the original `OSError`, not as a `RuntimeError`."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save buries the disk's error under one of its own, and only the outer one reaches other ranks.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_metadata(directory: Path) -> dcp.Metadata:
    """Read a checkpoint's table of contents, which is a pickle. Refuse one that holds anything but data."""
    path = directory / METADATA
    try:
        with path.open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path} is damaged or unsafe ({error}). Copy it again from a source that you trust."
        ) from None
    require(isinstance(metadata, dcp.Metadata), f"{path} is no checkpoint's metadata. Copy it again.")
    return metadata


def stored_shapes(directory: Path) -> dict[str, tuple[int, ...]]:
    """Give the whole shape of each tensor in a checkpoint, by its key."""
    stored = read_metadata(directory).state_dict_metadata
    return {key: tuple(entry.size) for key, entry in stored.items() if isinstance(entry, dcp.TensorStorageMetadata)}


def load(directory: Path, entries: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Read tensors that `stored_shapes` has listed, and never common.pt or a pickled object. Every rank must call."""
    force_all_tensors_to_non_fp8(entries)
    shards, _, factories = state_dict_utils.load_preprocess(entries)
    validation.validate_sharding_integrity(validation.determine_global_metadata(shards)[1])
    with ranks.all_ranks_raise():
        try:
            loaded = strategy.TorchDistLoadShardedStrategy().load(shards, directory)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise InputError(f"{directory} can't be read ({cause!r}). Restore it, or use another checkpoint.") from None
    return apply_factory_merges(loaded, factories)


def save(directory: Path, entries: dict[str, Any]) -> None:
    """Write a checkpoint into an empty folder. Every rank must call, and all raise if the disk fails one."""
    shards, _ = state_dict_utils.save_preprocess(dict(entries))
    by_key = defaultdict(list)
    for shard in nested_values(shards):
        if is_main_replica(shard.replica_id):
            by_key[shard.unique_key if isinstance(shard, ShardedObject) else shard.key].append(shard)
    planner = strategy.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        dcp.save(strategy.mcore_to_pyt_state_dict(by_key), storage_writer=_Writer(directory), planner=planner)
    except dcp.CheckpointException as error:
        for cause, _ in error.failures.values():
            if isinstance(cause, OSError):
                raise ranks.SharedError(f"{cause}. Check the free space and the quota.") from None
        raise
    ranks.on_first_rank(lambda: _write_header(directory))


def _write_header(directory: Path) -> None:
    """Write the two small files by which Megatron recognises a checkpoint."""
    common = io.BytesIO()  # Given a path, torch.save would not say why a write failed.
    torch.save(_COMMON_STATE, common)
    (directory / "common.pt").write_bytes(common.getvalue())
    save_config(CheckpointingConfig("torch_dist", 1), str(directory))
