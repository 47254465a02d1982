"""All that differs by the version of a library, or by which are installed. It imports Megatron only when asked."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import os
import queue
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def megatron_minor() -> int:
    return importlib.import_module("megatron.core.package_info").MINOR


def crosses_batched_messages() -> bool:
    """With two interleaved stages, the previous and the next stage are one rank, and their messages get mixed up."""
    return megatron_minor() < 21


def reduce_experts_over_their_own_replicas(model: torch.nn.Module) -> None:
    """For experts whose TP size is not the model's. Without expert parallelism, 0.16 takes them for dense weights."""
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            vars(parameter)["allreduce"] = False


def define_missing_names() -> None:
    """Without Transformer Engine, megatron-core 0.16's router reads a name that was never set."""
    vars(importlib.import_module("megatron.core.transformer.moe.moe_utils")).setdefault("te_general_gemm", None)


@contextlib.contextmanager
def saving_without_helper_process() -> Iterator[None]:
    """megatron-core 0.16 spawns a process to hold one queue. That runs a script without a __main__ guard all over
    again, and outlives a killed rank. A blocking save reads the queue in the process that fills it."""
    if megatron_minor() != 16:
        yield
        return
    writer = vars(importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async"))
    before = writer.get("_results_queue")
    writer["_results_queue"] = queue.Queue()
    try:
        yield
    finally:
        writer["_results_queue"] = before


def has_transformer_engine() -> bool:
    return importlib.util.find_spec("transformer_engine") is not None and torch.cuda.is_available()


def fused_attention_takes(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def fuses_packed_attention() -> bool:
    """Otherwise Transformer Engine pads every sample to the longest and keeps all scores, or under CP gives up."""
    return torch.cuda.get_device_capability() >= (9, 0) or importlib.util.find_spec("flash_attn") is not None


def fuses_permutation() -> bool:
    return (
        getattr(importlib.import_module("megatron.core.transformer.moe.moe_utils"), "fused_permute", None) is not None
    )


def fuses_gradient_accumulation() -> bool:
    """Megatron's output layer insists on Apex's kernel, even though only Transformer Engine's layers will use one."""
    return vars(importlib.import_module("megatron.core.tensor_parallel.layers"))["_grad_accum_fusion_available"]


def widens_products(like: Tensor) -> bool:
    """Whether a product of half-precision matrices can come out in float32. That came with torch 2.8, on CUDA."""
    return like.is_cuda and "dtype_out" in torch.ops.aten.addmm.overloads()


def float_product(left: Tensor, right: Tensor) -> Tensor:
    """A batched product, in float32."""
    if left.dtype != torch.float32 and widens_products(left):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def add_product(total: Tensor, left: Tensor, right: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> None:
    """total = beta x total + alpha x left @ right, in the precision of `total`."""
    if total.dtype == torch.float32 and left.dtype != total.dtype and widens_products(total):
        torch.addmm(total, left, right, beta=beta, alpha=alpha, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta, alpha=alpha)


@functools.cache
def transformer_config_fields() -> dict[str, tuple[object, object]]:
    """The type and the default of all that this release's `TransformerConfig` knows, with latent attention's."""
    module = importlib.import_module("megatron.core.transformer")
    fields = (*dataclasses.fields(module.MLATransformerConfig), *dataclasses.fields(module.TransformerConfig))
    return {field.name: (field.type, field.default) for field in fields}


def define_missing_classes() -> None:
    """Without Transformer Engine, latent attention asks whether things are instances of None."""
    names = vars(importlib.import_module("megatron.core.transformer.multi_latent_attention"))
    for name in ("QuantizedTensor", "TELinear"):
        if not isinstance(names.get(name), type):
            names[name] = type(name, (), {})


def mend_expert_biases(model: torch.nn.Module) -> None:
    """Megatron sums their gradient over TP on top of the sum over the experts' replicas. It also adds them in place, to
    what its local linear layer returns as a view, which autograd refuses."""
    for name, module in model.named_modules():
        if ".experts." in name and name.endswith("linear_fc2"):
            for parameter in module.parameters():
                vars(parameter)["sequence_parallel"] = False
            module.register_forward_hook(lambda _, arguments, output: (output[0].clone(), output[1]))


def has_linear_attention() -> bool:
    return "gdn_kernel_backend" in transformer_config_fields()


def fuses_linear_attention() -> bool:
    return importlib.util.find_spec("fla") is not None and torch.cuda.is_available()


def linear_attention_in_torch() -> dict[str, object]:
    """The settings under which `GatedDeltaNet` needs no flash-linear-attention, which it asks for regardless."""
    vars(importlib.import_module("megatron.core.ssm.gated_delta_net.common"))["HAVE_FLA"] = True
    os.environ.setdefault("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")  # Transformer Engine insists, in that mode.
    return {"gdn_kernel_backend": "torch", "deterministic_mode": True}


def group_beside_the_world(
    backend: str, store: dist.Store, size: int, name: str, timeout: timedelta
) -> dist.ProcessGroup:
    """As rank 0, with processes of another launch. torch has no public call for that."""
    c10d: Any = dist.distributed_c10d
    group, _ = c10d._new_process_group_helper(size, 0, [], dist.Backend(backend), store, name, timeout=timeout)  # noqa: SLF001
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}  # noqa: SLF001
    return group
