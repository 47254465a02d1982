"""RL and distillation for Megatron. The names in `__all__` are public; all else is internal."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron_rl.base.errors import InputError
    from megatron_rl.commands.verify.compare import verify
    from megatron_rl.distributed.cpu import enable_cpu
    from megatron_rl.engine import Engine
    from megatron_rl.head.functions import Projection, logprobs_and_entropy, logprobs_at, top_k_logprobs
    from megatron_rl.models.layers import local_layer_spec
    from megatron_rl.objectives.advantages import Advantage, compute_advantages, register_advantage
    from megatron_rl.objectives.aggregation import masked_mean, masked_sum
    from megatron_rl.objectives.loss import Loss, loss_defaults, register_loss
    from megatron_rl.objectives.metrics import Metric
    from megatron_rl.objectives.objective import Objective
    from megatron_rl.objectives.tokens import Tokens
    from megatron_rl.rewards.calls import register_reward
    from megatron_rl.rollout.chat import Chat
    from megatron_rl.samplers.servers.colocated.for_engine import start_servers
    from megatron_rl.schedule.hooks import Hooks
    from megatron_rl.schedule.step import forward_step
    from megatron_rl.types.sampling import Completion, SamplingRequest

__version__ = "0.2.0"

__all__ = [
    "Advantage", "Chat", "Completion", "Engine", "Hooks", "InputError", "Loss", "Metric", "Objective", "Projection",
    "SamplingRequest", "Tokens", "compute_advantages", "enable_cpu", "forward_step", "local_layer_spec",
    "logprobs_and_entropy", "logprobs_at", "loss_defaults", "masked_mean", "masked_sum", "register_advantage",
    "register_loss", "register_reward", "start_servers", "top_k_logprobs", "verify",
]  # fmt: skip

# Loaded on first use, so that the head and the objectives don't wait seconds for Megatron and transformers.
_HOMES = {
    "base.errors": "InputError",
    "commands.verify.compare": "verify",
    "distributed.cpu": "enable_cpu",
    "engine": "Engine",
    "head.functions": "Projection logprobs_and_entropy logprobs_at top_k_logprobs",
    "models.layers": "local_layer_spec",
    "objectives.advantages": "Advantage compute_advantages register_advantage",
    "objectives.aggregation": "masked_mean masked_sum",
    "objectives.loss": "Loss loss_defaults register_loss",
    "objectives.metrics": "Metric",
    "objectives.objective": "Objective",
    "objectives.tokens": "Tokens",
    "rewards.calls": "register_reward",
    "rollout.chat": "Chat",
    "samplers.servers.colocated.for_engine": "start_servers",
    "schedule.hooks": "Hooks",
    "schedule.step": "forward_step",
    "types.sampling": "Completion SamplingRequest",
}

# A CPU-only torch comes without Triton. megatron-core 0.21 imports these GPU kernels of its own all the same.
_TRITON_KERNELS = {
    "transformer.moe.ops.paged_stash": (
        "GLOBAL_BLOCK_SIZE GLOBAL_MAX_BLOCKS paged_stash_copy_kernel paged_stash_pop_kernel"
    ),
    "ssm.ops.common.causal_conv1d_varlen": "causal_conv1d_varlen_carry_states causal_conv1d_varlen_fn",
}
if importlib.util.find_spec("triton") is None:
    for _module, _names in _TRITON_KERNELS.items():
        _empty = sys.modules[f"megatron.core.{_module}"] = ModuleType(f"megatron.core.{_module}")
        vars(_empty).update(dict.fromkeys(_names.split()))


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module 'megatron_rl' has no attribute '{name}'")
