"""The critic: a value head on the policy or on a model of its own, with its optimizer and its checkpoint state."""

import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.base.options import at_least
from megatron_rl.distributed import ranks
from megatron_rl.learner import state
from megatron_rl.learner.named_tensors import gradients_of, set_weights
from megatron_rl.learner.optimizer import Optimizer
from megatron_rl.models.arguments import Arguments
from megatron_rl.models.spec import ModelSpec
from megatron_rl.schedule.model import Model
from megatron_rl.schedule.values import ValueHead, ValueModel
from megatron_rl.weights import checkpoint
from megatron_rl.weights.checkpoint import Entries, Manifest, Stateful

_PREFIX = "critic."
_HEAD = "critic.value_head"
_HEAD_FILE = "value_head.pt"


@dataclass(frozen=True, kw_only=True)
class CriticOptions:
    """The keys under `rl.critic`."""

    kind: Literal["model", "head"] = "model"
    """`model` puts the value head on a copy of the starting policy, and `head` on the policy itself."""
    lr: float = 1e-5
    """The critic's own learning rate, which is constant."""
    warmup_steps: int = 0
    """For this many steps at the start, the critic learns and the policy stays as it is."""

    def __post_init__(self) -> None:
        at_least(self, 0, "lr", "warmup_steps")


class Critic(Stateful):
    """Trains the value head and any model under it, with the policy's optimizer settings and its own learning rate."""

    def __init__(
        self, options: CriticOptions, a: Arguments, spec: ModelSpec, policy: Model, build_initial: Callable[[], Model]
    ) -> None:
        require(policy.fused, "critic: this model's own forward pass hides its final hidden states. Remove one.")
        self._options = options
        self._spec = spec
        self._clip = a.clip_grad
        self._steps = 0
        self._head = ValueHead(policy.config.hidden_size)
        self._head_optimizer: torch.optim.Optimizer
        if a.optimizer == "sgd":
            self._head_optimizer = torch.optim.SGD([self._head.weight], momentum=a.sgd_momentum)
        else:
            betas = (a.adam_beta1, a.adam_beta2)
            self._head_optimizer = torch.optim.Adam([self._head.weight], betas=betas, eps=a.adam_eps)
        self.optimizer: Optimizer | None = None
        self.value_model = ValueModel(self._head)
        self._parts: list[Stateful] = []
        if options.kind == "model":
            model = build_initial()
            self.optimizer = Optimizer(model, a)
            self.value_model = ValueModel(self._head, model, self.optimizer.accumulating)
            self._parts = [state.OptimizerState(self.optimizer, prefix=_PREFIX), state.LossScaler(self.optimizer)]

    @property
    def is_warming_up(self) -> bool:
        """Whether the policy is still held fixed while the critic learns."""
        return self._steps < self._options.warmup_steps

    def step(self) -> dict[str, float]:
        """Update the critic and return its metrics. Every rank must call this.

        The head and the model are clipped separately. If either has a gradient that is not finite, neither moves.
        """
        self._steps += 1  # Every call counts, so that the warm-up ends even if the critic never has a gradient.
        weight = self._head.weight
        if not any(ranks.all_gather_object(weight.grad is not None)):
            return {}
        weight.grad = self._head.gradient()
        head_norm = float(weight.grad.norm())
        norm = head_norm
        if self.optimizer is not None:
            if not math.isfinite(head_norm):
                self.optimizer.spoil_gradients()
            norm = math.hypot(head_norm, self.optimizer.step(self._options.lr)["grad_norm"])
        if math.isfinite(norm):
            if 0 < self._clip < head_norm:
                weight.grad *= self._clip / (head_norm + 1e-6)
            self._head_optimizer.param_groups[0]["lr"] = self._options.lr
            self._head_optimizer.step()
        weight.grad = None
        return {"critic/grad_norm": norm, "critic/skipped": float(not math.isfinite(norm))}

    def gradients(self) -> dict[str, Tensor]:
        """Gather the critic's gradients, under names that start with `critic.`. Every rank must call this."""
        found = {_HEAD: self._head.gradient().cpu()}
        if self.optimizer is not None and self.optimizer.has_gradients:
            found |= {_PREFIX + name: g for name, g in gradients_of(self.optimizer, self._spec).items()}
        return found

    @torch.no_grad()
    def take_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Set the weights that are named as in `gradients`, and return the others. Every rank must call this."""
        if _HEAD in weights:
            shape = self._head.weight.shape
            require(weights[_HEAD].shape == shape, f"set_weights: {_HEAD} must have shape {tuple(shape)}.")
            self._head.weight.copy_(weights[_HEAD])
        own = {}
        for name, tensor in weights.items():
            if name.startswith(_PREFIX) and name != _HEAD:
                own[name.removeprefix(_PREFIX)] = tensor
        if own:
            require(self.optimizer, f"set_weights: a critic of kind head has only {_HEAD}. Leave out the rest.")
            assert self.optimizer is not None
            set_weights(self.optimizer, self._spec, own)
        return {name: tensor for name, tensor in weights.items() if not name.startswith(_PREFIX)}

    def manifest(self) -> Manifest:
        own: Manifest = {"kind": self._options.kind, "steps": self._steps}
        for part in self._parts:
            own |= part.manifest()
        return {"critic": own}

    def entries(self) -> Entries:
        entries = {} if self.optimizer is None else checkpoint.sharded(self.optimizer.model, _PREFIX)
        for part in self._parts:
            entries |= part.entries()
        return entries

    def write(self, directory: Path) -> None:
        stored = {"weight": self._head.weight.detach(), "optimizer": self._head_optimizer.state_dict()["state"]}
        buffer = io.BytesIO()  # On a full disk, torch.save would raise no OSError.
        torch.save(stored, buffer)
        (directory / _HEAD_FILE).write_bytes(buffer.getvalue())

    def check(self, directory: Path, manifest: Manifest) -> None:
        require(
            manifest.get("critic", {}).get("kind") == self._options.kind,
            f"critic: {directory} holds no critic of kind {self._options.kind}. Go on as that run was set up, or "
            "`load` its weights alone.",
        )

    @torch.no_grad()
    def load(self, directory: Path, manifest: Manifest) -> None:
        if self.optimizer is not None:
            checkpoint.load(directory, checkpoint.sharded(self.optimizer.model, _PREFIX), "load_state")
        for part in self._parts:
            part.load(directory, manifest["critic"])
        stored = torch.load(directory / _HEAD_FILE, map_location="cpu", weights_only=True)
        self._head.weight.copy_(stored["weight"])
        self._head.weight.grad = None
        self._head_optimizer.load_state_dict(self._head_optimizer.state_dict() | {"state": stored["optimizer"]})
        self._steps = manifest["critic"]["steps"]
