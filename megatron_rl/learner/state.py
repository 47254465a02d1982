"""The parts of a checkpoint. Each part writes and reads its own tensors and its own entries of the manifest."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.distributed import ranks
from megatron_rl.learner.optimizer import Optimizer
from megatron_rl.schedule.model import Model
from megatron_rl.weights import checkpoint
from megatron_rl.weights.checkpoint import Entries, Manifest, Stateful

_MASTER = "fp32_param"
_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


@dataclass
class Weights(Stateful):
    """The policy's weights, stored under Megatron's own keys."""

    model: Model
    vocab_size: int
    optimizer: Optimizer

    def entries(self) -> Entries:
        """Describe the weights so that each DP replica writes those that it owns."""
        owners = self.optimizer.owners
        weights = [weight for weight, _ in checkpoint.described(self.model)]
        owned = {weight: weight.detach() for weight in weights if weight in owners and owners[weight].is_me}
        rest = {weight: weight.detach() for weight in weights if weight not in owners}
        entries = checkpoint.as_sole_replica(checkpoint.sharded(self.model, "", owned))
        return entries | checkpoint.sharded(self.model, "", rest) | checkpoint.extra_states(self.model)

    def check(self, directory: Path, manifest: Manifest) -> None:
        require("lora" not in manifest, f"lora: {directory} holds adapters alone. Set lora as it was there.")

    def load(self, directory: Path, manifest: Manifest) -> None:
        checkpoint.load_model(directory, self.model, self.vocab_size, "load_state")


@dataclass
class PassthroughMTPWeights(Stateful):
    """Copies the MTP layers of the checkpoint in `load` into each new checkpoint. They are never built or trained."""

    source: str | None

    def entries(self) -> Entries:
        if self.source is None or not Path(self.source).expanduser().exists():
            return {}
        directory = checkpoint.find_checkpoint(self.source, "load")
        stored = dist_checkpointing.load_tensors_metadata(str(directory))
        keys = sorted(key for key in stored if key.startswith("mtp."))
        if not keys:
            return {}
        entries = {
            key: ShardedTensor.from_rank_offsets(key, torch.empty(stored[key].global_shape, dtype=stored[key].dtype))
            for key in keys[dist.get_rank() :: dist.get_world_size()]
        }
        checkpoint.load(directory, entries, "load")
        return entries | (checkpoint.empty_objects(directory, "mtp.") if ranks.is_first() else {})


@dataclass
class OptimizerState(Stateful):
    """The optimizer's moments, master weights and count of updates. They must be loaded after the weights."""

    optimizer: Optimizer
    prefix: str = ""

    def manifest(self) -> Manifest:
        name = self.optimizer.arguments.optimizer
        kinds = list(_MOMENTS[name]) if self.optimizer.updates else []
        if self.optimizer.arguments.dtype != torch.float32:
            kinds.append(_MASTER)
        return {"optimizer": name, "optimizer_state": kinds, "updates": self.optimizer.updates}

    def entries(self) -> Entries:
        entries: Entries = {}
        for kind in self.manifest()["optimizer_state"]:
            entries |= self._gather(kind)
        return entries

    def _gather(self, kind: str) -> Entries:
        """Describe one kind of state, whole, for each parameter that this rank owns. Every rank must call this.

        Sharded state is first gathered onto its owner's host.
        """
        tensors = {}
        for parameter, master, own in self.optimizer.masters():
            owner = self.optimizer.owners[parameter]
            state = None
            if master is not None:
                state = master.detach() if kind == _MASTER else self.optimizer.state_of(master).get(kind)
            if state is None or self.optimizer.is_sharded:
                whole = torch.zeros_like(parameter, dtype=torch.float32)
                if state is not None:
                    whole.view(-1)[own] = state.flatten()
                if self.optimizer.is_sharded:
                    dist.reduce(whole, group_dst=owner.rank, group=owner.group)
                state = whole.cpu() if owner.is_me else whole
            if owner.is_me:
                tensors[parameter] = state
        return self._entries(kind, tensors)

    def _entries(self, kind: str, tensors: dict[Tensor, Tensor]) -> Entries:
        return checkpoint.as_sole_replica(
            checkpoint.sharded(self.optimizer.model, f"{self.prefix}optimizer.state.{kind}.", tensors)
        )

    def check(self, directory: Path, manifest: Manifest) -> None:
        require(
            manifest["optimizer"] == self.optimizer.arguments.optimizer,
            f"optimizer: {directory} was trained with {manifest['optimizer']}. Use that, or `load` its weights alone.",
        )

    @torch.no_grad()
    def load(self, directory: Path, manifest: Manifest) -> None:
        optimizer = self.optimizer
        optimizer.megatron.reload_model_params()
        optimizer.clear_state()
        for kind in manifest["optimizer_state"]:
            owned = [parameter for parameter, owner in optimizer.owners.items() if owner.is_me]
            tensors = {p: torch.zeros(p.shape, dtype=torch.float32, device="cpu") for p in owned}
            checkpoint.load(directory, self._entries(kind, tensors), "load_state")
            for parameter, master, own in optimizer.masters():
                owner = optimizer.owners[parameter]
                whole = torch.empty_like(parameter, dtype=torch.float32)
                if owner.is_me:
                    whole.copy_(tensors.pop(parameter))
                dist.broadcast(whole, group_src=owner.rank, group=owner.group)
                if master is None:
                    continue
                values = whole.view(-1)[own].view_as(master).to(master.device, copy=True)
                if kind == _MASTER:
                    master.copy_(values)
                else:
                    optimizer.state_of(master)[kind] = values
        optimizer.resume_at(manifest["updates"])


class LossScaler(Stateful):
    """The dynamic loss scale of an fp16 run. Other runs store None."""

    def __init__(self, optimizer: Optimizer) -> None:
        is_dynamic = optimizer.arguments.fp16 and not optimizer.arguments.loss_scale
        self._scalers = [part.grad_scaler for part in optimizer.parts] if is_dynamic else []

    def manifest(self) -> Manifest:
        if not self._scalers:
            return {"loss_scaler": None}
        return {"loss_scaler": self._scalers[0].state_dict() | {"scale": float(self._scalers[0].scale)}}

    def load(self, directory: Path, manifest: Manifest) -> None:
        if stored := manifest["loss_scaler"]:
            for scaler in self._scalers:
                scaler.load_state_dict(stored | {"scale": torch.tensor([stored["scale"]], device=ranks.device())})


class Reference(Stateful):
    """The reference model, which has the weights that training began from. It is built only once it is needed."""

    def __init__(self, initial: Callable[[], Model], blank: Callable[[], Model], base: Model | None = None) -> None:
        """With adapters, pass `base`: it runs on the policy's frozen weights, so nothing is built or stored."""
        self._base = base
        self._initial = initial
        self._blank = blank
        self._model: Model | None = None

    @property
    def own_model(self) -> Model | None:
        """The reference if it has been built, and has weights of its own."""
        return self._model

    def model(self) -> Model:
        """Return the reference, and build it on first use. Every rank must call this."""
        if self._base is not None:
            return self._base
        self._model = self._model or self._initial().frozen()
        return self._model

    def manifest(self) -> Manifest:
        return {"reference": self._model is not None}

    def entries(self) -> Entries:
        return {} if self._model is None else checkpoint.sharded(self._model, "reference.")

    def load(self, directory: Path, manifest: Manifest) -> None:
        if manifest["reference"]:
            self._model = self._model or self._blank().frozen()
            checkpoint.load(directory, self.entries(), "load_state")
