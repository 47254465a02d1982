"""megatron-core's DDP, optimizer and learning-rate schedule, driven one step at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import USING_PYTORCH_OPTIMIZER, MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from megatron_rl import compat
from megatron_rl.errors import require
from megatron_rl.models.arguments import Arguments
from megatron_rl.schedule.model import Model
from megatron_rl.tinker import AdamParams

_SAME_NAME = (
    "optimizer", "min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "sgd_momentum", "bf16", "fp16",
    "loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis",
    "use_distributed_optimizer", "overlap_param_gather", "clip_grad",
)  # fmt: skip


@dataclass(frozen=True)
class Keeper:
    """Which of a parameter's DP replicas writes and reads it, and its state, in a checkpoint."""

    group: dist.ProcessGroup
    rank: int

    @property
    def is_me(self) -> bool:
        return self.group.rank() == self.rank


class Optimizer:
    """Wraps in DDP a model whose weights are already set: the float32 master weights are copied from them here."""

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
        self.megatron = get_megatron_optimizer(
            OptimizerConfig(lr=a.lr or 0.0, params_dtype=a.dtype, **options), self.model.chunks
        )
        chained = getattr(self.megatron, "chained_optimizers", [self.megatron])
        self.parts = [part for part in chained if not part.is_stub_optimizer]
        for part in self.parts:
            if type(part.optimizer) is torch.optim.AdamW:  # One sweep over the state, where the default takes eight.
                for group in part.optimizer.param_groups:
                    group["fused"] = True
        self.scheduler = OptimizerParamScheduler(
            self.megatron,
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
        config.grad_scale_func = self.megatron.scale_loss if a.fp16 else None
        config.finalize_model_grads_func = finalize_model_grads
        if a.overlap_grad_reduce:
            config.no_sync_func = (
                [chunk.no_sync for chunk in self.model.chunks]
                if len(model.chunks) > 1
                else self.model.chunks[0].no_sync
            )
        self.has_gradients = False

    @property
    def updates(self) -> int:
        return self.scheduler.num_steps

    @property
    def _buffers(self) -> list[Any]:
        return [buffer for chunk in self.model.chunks for buffer in chunk.buffers + chunk.expert_parallel_buffers]

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around a backward pass. Earlier passes' gradients wait aside: reducing them again would scale them."""
        earlier = [buffer.grad_data.clone() for buffer in self._buffers] if self.has_gradients else []
        for chunk in self.model.chunks:
            chunk.zero_grad_buffer()
        try:
            yield
        except BaseException:
            for chunk in self.model.chunks:
                chunk.zero_grad_buffer()
            raise
        else:
            self.has_gradients = True
            self.model.after_backward()
        finally:
            for buffer, gradients in zip(self._buffers, earlier, strict=False):
                buffer.grad_data += gradients

    def spoil_gradients(self) -> None:
        """Make the next step a skipped one, as a non-finite gradient from backward would."""
        for buffer in self._buffers:
            buffer.grad_data.fill_(math.nan)

    def resume_at(self, updates: int) -> None:
        """Once the moments are loaded."""
        for part in self.parts:
            if isinstance(part.optimizer, torch.optim.Adam | torch.optim.AdamW):
                for master, state in part.optimizer.state.items():
                    state["step"] = torch.tensor(float(updates), device=master.device)
            else:  # The fused optimizers of Transformer Engine and Apex count by group.
                for group in part.optimizer.param_groups:
                    group["step"] = updates
        self.scheduler.num_steps = updates
        self.has_gradients = False

    def step(self, lr: float | None = None, clip: float | None = None) -> dict[str, float]:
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
        # The parts of Megatron's own step, since that would apply a non-finite bf16 or float32 gradient.
        norm = math.inf if self.megatron.prepare_grads() else float(self.megatron.get_grad_norm())
        if math.isfinite(norm):
            if 0 < clip < norm:
                gradients = [p.grad for part in self.parts for p in part.get_parameters() if p.grad is not None]
                torch._foreach_mul_(gradients, clip / (norm + 1e-6))
            self.megatron.step_with_ready_grads()
            self.scheduler.step(1)
            self.model.after_update()
        self.megatron.zero_grad()
        self.has_gradients = False
        return metrics | {"grad_norm": norm, "skipped": float(not math.isfinite(norm))}

    def step_with(self, adam: AdamParams) -> dict[str, float]:
        """One step under these settings alone."""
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
        """Forget the gradients, with the metrics of a step that moved nothing."""
        require(self.has_gradients, "optim_step: there are no gradients. Call forward_backward first.")
        self.has_gradients = False
        return {"lr": 0.0, "grad_norm": 0.0, "skipped": 0.0}

    def gather_gradients(self) -> None:
        """Make every `main_grad` whole. The distributed optimizer leaves each rank only its own part reduced."""
        if not self.arguments.use_distributed_optimizer:
            return
        for buffer in self._buffers:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                own = bucket.grad_data.chunk(group.size())[group.rank()].clone()
                dist.all_gather_into_tensor(bucket.grad_data, own, group=group)

    def masters(self) -> Iterator[tuple[Tensor, MegatronOptimizer, Tensor | None, slice]]:
        """Each parameter; the part that owns it; this rank's master weight, if any, and its range of the flat whole."""
        owners: dict[Tensor, tuple[MegatronOptimizer, Tensor | None, slice]] = {}
        for part in self.parts:
            if self.arguments.use_distributed_optimizer:
                for parameter, (group, order) in part.model_param_group_index_map.items():
                    span = part._get_model_param_range_map(parameter)["param"]  # noqa: SLF001
                    owners[parameter] = (
                        part,
                        part.optimizer.param_groups[group]["params"][order],
                        slice(span.start, span.end),
                    )
        masters = {master: part for part in self.parts for master in part.get_parameters()}
        for parameter in self.keepers:
            if self.arguments.use_distributed_optimizer:
                part, master, own = owners.get(parameter, (None, None, slice(0)))
                yield parameter, part, master, own
            else:
                master = getattr(parameter, "main_param", parameter)
                yield parameter, masters[master], master, slice(None)

    @property
    def is_sharded(self) -> bool:
        return self.arguments.use_distributed_optimizer

    @cached_property
    def keepers(self) -> dict[Tensor, Keeper]:
        """For each trained parameter, the replica that has the least to do so far."""
        keepers = {}
        for buffer in self._buffers:
            group = buffer.data_parallel_group
            loads = [0] * group.size()
            for parameter in buffer.param_index_map:
                keepers[parameter] = Keeper(group, loads.index(min(loads)))
                loads[keepers[parameter].rank] += parameter.numel()
        return keepers
