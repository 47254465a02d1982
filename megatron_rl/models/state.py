"""The parts of a checkpoint. Each knows its own keys and its own entries of the manifest, in both directions."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_rl import ranks
from megatron_rl.errors import require
from megatron_rl.models import checkpoint
from megatron_rl.models.checkpoint import Entries, Manifest, Stateful
from megatron_rl.models.optimizer import Optimizer
from megatron_rl.schedule.model import Model

_MASTER = "fp32_param"
_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


@dataclass
class Weights(Stateful):
    """The policy, under Megatron's own keys."""

    model: Model
    vocab_size: int

    def entries(self) -> Entries:
        return checkpoint.sharded(self.model)

    def load(self, directory: Path, manifest: Manifest) -> None:
        checkpoint.load_model(directory, self.model, self.vocab_size, "load_state")


@dataclass
class OptimizerState(Stateful):
    """Moments, master weights and the count of updates. It is loaded after the weights."""

    optimizer: Optimizer

    def manifest(self) -> Manifest:
        name = self.optimizer.arguments.optimizer
        kinds = list(_MOMENTS[name]) if self.optimizer.updates else []
        if self.optimizer.arguments.dtype != torch.float32:
            kinds.append(_MASTER)
        return {"optimizer": name, "optimizer_state": kinds, "updates": self.optimizer.updates}

    def entries(self) -> Entries:
        return {key: entry for kind in self.manifest()["optimizer_state"] for key, entry in self._of(kind).items()}

    def _of(self, kind: str) -> Entries:
        """One kind of state, whole for each of this rank's parameters. Sharded state is gathered onto the host."""
        tensors = {}
        for parameter, part, master, own in self.optimizer.masters():
            state = None
            if master is not None:
                state = master.detach() if kind == _MASTER else part.optimizer.state[master].get(kind)
            group = self.optimizer.replicas(parameter)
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
        return checkpoint.sharded(self.optimizer.model, f"optimizer.state.{kind}.", tensors)

    def check(self, directory: Path, manifest: Manifest) -> None:
        require(
            manifest["optimizer"] == self.optimizer.arguments.optimizer,
            f"optimizer: {directory} was trained with {manifest['optimizer']}. Use that, or `load` its weights alone.",
        )

    @torch.no_grad()
    def load(self, directory: Path, manifest: Manifest) -> None:
        optimizer = self.optimizer
        optimizer.megatron.reload_model_params()
        for part in optimizer.parts:
            part.optimizer.state.clear()
        for kind in manifest["optimizer_state"]:
            tensors = {p: torch.zeros(p.shape, dtype=torch.float32, device="cpu") for p, *_ in optimizer.masters()}
            entries = checkpoint.sharded(optimizer.model, f"optimizer.state.{kind}.", tensors)
            checkpoint.load(directory, entries, "load_state")
            for parameter, part, master, own in optimizer.masters():
                if master is None:
                    continue
                values = tensors[parameter].view(-1)[own].view_as(master).to(master.device, copy=True)
                if kind == _MASTER:
                    master.copy_(values)
                else:
                    part.optimizer.state[master][kind] = values
        optimizer.resume_at(manifest["updates"])


class LossScaler(Stateful):
    """fp16's dynamic loss scale, if there is one."""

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
    """The weights that training began from. They are held only once something needs them."""

    def __init__(self, initial: Callable[[], Model], blank: Callable[[], Model]) -> None:
        self._initial = initial
        self._blank = blank
        self._model: Model | None = None

    def model(self) -> Model:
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
