"""Drive megatron-core's DDP, optimizer and learning-rate schedule one step at a time."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import USING_PYTORCH_OPTIMIZER, MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from megatron_rl.base import compat
from megatron_rl.base.errors import require
from megatron_rl.distributed import ranks
from megatron_rl.learner.gradients import GradientBuffers
from megatron_rl.models.arguments import Arguments
from megatron_rl.schedule.model import Model
from megatron_rl.types.tinker import AdamParams

# The arguments that `OptimizerConfig` takes under the same name.
_SAME_NAME = (
    "optimizer", "min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "sgd_momentum", "fp16",
    "loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis",
    "use_distributed_optimizer", "overlap_param_gather", "clip_grad",
)  # fmt: skip


@dataclass(frozen=True)
class ShardOwner:
    """The one DP replica that writes and reads a parameter, and its optimizer state, in a checkpoint."""

    group: dist.ProcessGroup
    rank: int

    @property
    def is_me(self) -> bool:
        return self.group.rank() == self.rank


class Optimizer:
    """Wraps a model's chunks in DDP, and updates the parameters that require a gradient.

    The model's weights must already be set, since the float32 master weights are copied from them here. Every rank must
    make it.
    """

    def __init__(self, model: Model, a: Arguments) -> None:
        require(
            USING_PYTORCH_OPTIMIZER or torch.cuda.is_available() or compat.has_transformer_engine(),
            "No GPU is visible, and with Transformer Engine or Apex installed, Megatron's optimizers need one. Run on "
            "a GPU, or in an environment without those packages.",
        )
        self.arguments = a
        self.model = model
        config = model.config
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=a.use_distributed_optimizer,
            overlap_grad_reduce=a.overlap_grad_reduce,
            overlap_param_gather=a.overlap_param_gather,
        )
        model.chunks = [
            DistributedDataParallel(config, ddp_config, chunk, disable_bucketing=number > 0)
            for number, chunk in enumerate(model.chunks)
        ]
        options = {name: getattr(a, name) for name in _SAME_NAME}
        self._offloads = a.optimizer_cpu_offload and torch.cuda.is_available()
        optimizer_config = OptimizerConfig(lr=a.lr or 0.0, bf16=bool(a.bf16), params_dtype=a.dtype, **options)
        if self._offloads:
            dtypes = {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}
            require(
                compat.offloads_float32_weights() or not any(ranks.all_gather_object(torch.float32 in dtypes)),
                "optimizer_cpu_offload: with float32 weights it needs megatron-core 0.21. Upgrade, or train in bf16.",
            )
            compat.offload_whole_optimizer(optimizer_config)
        self.megatron = get_megatron_optimizer(optimizer_config, self.model.chunks)
        chained = getattr(self.megatron, "chained_optimizers", [self.megatron])
        self.parts = [part for part in chained if not part.is_stub_optimizer]
        self._torch_optimizers: list[torch.optim.Optimizer] = []
        for part in self.parts:
            self._torch_optimizers += part.optimizer.sub_optimizers if self._offloads else [part.optimizer]
            if type(part.optimizer) is torch.optim.AdamW:  # Fused, it reads the state once and not eight times.
                for group in part.optimizer.param_groups:
                    group["fused"] = True
        self.scheduler = _lr_scheduler(self.megatron, a)
        self._gradients = GradientBuffers(model, overlaps=a.overlap_grad_reduce)
        self.install_callbacks()

    def install_callbacks(self) -> None:
        """Point the model's config at this optimizer's loss scale and DDP wrappers, for Megatron's schedule."""
        config = self.model.config
        config.grad_scale_func = self.megatron.scale_loss if self.arguments.fp16 else None
        config.finalize_model_grads_func = finalize_model_grads
        config.no_sync_func = None
        if self.arguments.overlap_grad_reduce:
            no_syncs = [chunk.no_sync for chunk in self.model.chunks]
            config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]

    @property
    def updates(self) -> int:
        """The number of steps taken so far, not counting skipped ones."""
        return self.scheduler.num_steps

    @property
    def has_gradients(self) -> bool:
        return self._gradients.passes > 0

    def accumulating(self) -> AbstractContextManager[None]:
        """Return the context for a backward pass, whose gradients add to those since the last step."""
        return self._gradients.accumulating()

    def spoil_gradients(self) -> None:
        """Make the next step a skipped one, as a non-finite gradient from backward would."""
        self._gradients.spoil()

    def state_of(self, master: Tensor) -> dict[str, Tensor]:
        """Return the moments of a weight that `masters` yields, as a dict that may be changed."""
        return self._optimizer_of[master].state[master]

    def clear_state(self) -> None:
        """Drop the moments of every weight."""
        for optimizer in self._torch_optimizers:
            optimizer.state.clear()

    @cached_property
    def _optimizer_of(self) -> dict[Tensor, torch.optim.Optimizer]:
        return {
            master: optimizer
            for optimizer in self._torch_optimizers
            for group in optimizer.param_groups
            for master in group["params"]
        }

    def resume_at(self, updates: int) -> None:
        """Set the count of updates, once the moments are loaded."""
        for optimizer in self._torch_optimizers:
            if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
                for master, state in optimizer.state.items():
                    state["step"] = torch.tensor(float(updates), device=master.device)
            else:  # The fused optimizers of Transformer Engine and Apex count by group.
                for group in optimizer.param_groups:
                    group["step"] = updates
        self.scheduler.num_steps = updates
        self._gradients.forget()

    def step(self, lr: float | None = None, clip: float | None = None) -> dict[str, float]:
        """Clip the gradients, update the weights unless a gradient is not finite, and return the metrics.

        `lr` and `clip` replace the schedule's rate and `clip_grad` for this step. Every rank must call this.
        """
        require(self.has_gradients, "optim_step: there are no gradients. Call forward_backward first.")
        require(lr is not None or self.arguments.lr is not None, "lr: not set. Give it to the Engine or to optim_step.")
        require(lr is None or 0 <= lr < math.inf, f"lr: must be 0 or more, got {lr}.")
        clip = self.arguments.clip_grad if clip is None else clip
        self.scheduler.step(0)
        if lr is not None:
            for group in self.megatron.param_groups:
                group["lr"] = lr
        metrics = {"lr": float(self.megatron.param_groups[0]["lr"])}
        if self.arguments.fp16:
            metrics["loss_scale"] = float(self.megatron.get_loss_scale())
        self._gradients.reduce()
        # Megatron's `step` is taken apart here, since it would apply a non-finite bf16 or float32 gradient.
        norm = math.inf if self.megatron.prepare_grads() else float(self.megatron.get_grad_norm())
        if math.isfinite(norm):
            if 0 < clip < norm:
                self._scale_gradients(clip / (norm + 1e-6))
            self.megatron.step_with_ready_grads()
            self.scheduler.step(1)
            self.model.after_update()
        self.megatron.zero_grad()
        self._gradients.forget()
        return metrics | {"grad_norm": norm, "skipped": float(not math.isfinite(norm))}

    def _scale_gradients(self, factor: float) -> None:
        name = "decoupled_grad" if self._offloads else "grad"
        found = [getattr(parameter, name, None) for part in self.parts for parameter in part.get_parameters()]
        gradients = [gradient for gradient in found if gradient is not None]
        if gradients:  # A pipeline stage may have no adapter.
            torch._foreach_mul_(gradients, factor)

    def step_with(self, adam: AdamParams) -> dict[str, float]:
        """Take one step with Tinker's Adam settings, and then restore the run's own. Every rank must call this."""
        a = self.arguments
        require(a.optimizer == "adam", f"adam_params: the optimizer is {a.optimizer}. Pass lr=... instead.")

        def use(beta1: float, beta2: float, eps: float, weight_decay: float) -> None:
            self.scheduler.start_wd = self.scheduler.end_wd = weight_decay
            for group in self.megatron.param_groups:
                group.update(betas=(beta1, beta2), eps=eps)

        use(adam.beta1, adam.beta2, adam.eps, adam.weight_decay)
        try:
            return self.step(adam.learning_rate, adam.grad_clip_norm)
        finally:
            use(a.adam_beta1, a.adam_beta2, a.adam_eps, a.weight_decay)

    def discard(self) -> dict[str, float]:
        """Forget the gradients, and return the metrics of a step that changed nothing."""
        require(self.has_gradients, "optim_step: there are no gradients. Call forward_backward first.")
        self._gradients.forget()
        return {"lr": 0.0, "grad_norm": 0.0, "skipped": 0.0}

    def gather_gradients(self) -> None:
        """Make every `main_grad` whole and reduced. Every rank must call this.

        The distributed optimizer would leave each rank with only its own part reduced.
        """
        self._gradients.reduce()
        if not self.arguments.use_distributed_optimizer:
            return
        for buffer in self._gradients.buffers:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                dist.all_gather_into_tensor(bucket.grad_data, own, group=group)

    def masters(self) -> Iterator[tuple[Tensor, Tensor | None, slice]]:
        """Yield each trained parameter, this rank's master weight if any, and its range in the flat parameter."""
        if not self.is_sharded:
            for parameter in self.owners:
                yield parameter, getattr(parameter, "main_param", parameter), slice(None)
            return
        held: dict[Tensor, tuple[Tensor, slice]] = {}
        for part in self.parts:
            for parameter, (group, order) in part.model_param_group_index_map.items():
                span = part._get_model_param_range_map(parameter)["param"]  # noqa: SLF001
                master = part.optimizer.param_groups[group]["params"][order]
                if self._offloads:
                    master = part.optimizer.param_to_inner_param[master]
                held[parameter] = (master, slice(span.start, span.end))
        for parameter in self.owners:
            own_master, own_range = held.get(parameter, (None, slice(0)))
            yield parameter, own_master, own_range

    @property
    def is_sharded(self) -> bool:
        """Whether each DP rank holds only a part of the master weights and moments."""
        return self.arguments.use_distributed_optimizer

    @cached_property
    def owners(self) -> dict[Tensor, ShardOwner]:
        """The owner of each trained parameter, chosen so that the DP replicas have about as much to write."""
        owners = {}
        for buffer in self._gradients.buffers:
            group = buffer.data_parallel_group
            loads = [0] * group.size()
            for parameter in buffer.param_index_map:
                owners[parameter] = ShardOwner(group, loads.index(min(loads)))
                loads[owners[parameter].rank] += parameter.numel()
        return owners


def _lr_scheduler(optimizer: MegatronOptimizer, a: Arguments) -> OptimizerParamScheduler:
    """Make Megatron's schedule, counted in updates. Without a length, the rate stays constant after the warm-up."""
    return OptimizerParamScheduler(
        optimizer,
        init_lr=a.lr_warmup_init,
        max_lr=a.lr or 0.0,
        min_lr=a.min_lr,
        lr_warmup_steps=a.warmup_iters,
        lr_decay_steps=a.decay_iters or 2**62,
        lr_decay_style=a.lr_decay_style if a.decay_iters else "constant",
        start_wd=a.weight_decay,
        end_wd=a.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
        wsd_decay_steps=a.lr_wsd_decay_iters,
        lr_wsd_decay_style=a.lr_wsd_decay_style,
    )
