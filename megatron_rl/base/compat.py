"""All that differs by the version of a library, or by which are installed. It imports Megatron only when asked."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PRODUCT_ENTRIES = 2**26  # in a temporary float32 product, which so takes 256 MiB


def megatron_minor() -> int:
    return importlib.import_module("megatron.core.package_info").MINOR


def crosses_batched_messages() -> bool:
    """Say whether this megatron-core mixes up batched messages between two interleaved pipeline stages."""
    return megatron_minor() < 20


def reduce_experts_over_their_own_replicas(model: torch.nn.Module) -> None:
    """Mark the experts' weights as such, for a TP size of their own. Without EP, 0.16 takes them for dense ones."""
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            vars(parameter)["allreduce"] = False


def define_missing_names() -> None:
    """Define a name that megatron-core 0.16's router reads, but sets only with Transformer Engine."""
    vars(importlib.import_module("megatron.core.transformer.moe.moe_utils")).setdefault("te_general_gemm", None)


def submodules_of(mlp_spec: Any) -> Any:
    """Return the submodules in the spec of a layer's MLP: a `ModuleSpec` in megatron-core 0.16, and then a partial."""
    return mlp_spec.keywords["submodules"] if isinstance(mlp_spec, functools.partial) else mlp_spec.submodules


def define_latent_projection(linear: type[torch.nn.Module]) -> None:
    """Let Megatron's MoE layer build its latent projections from `linear`, where Transformer Engine is absent."""
    names = vars(importlib.import_module("megatron.core.transformer.moe.moe_layer"))
    if not names["HAVE_TE"]:
        names.update(HAVE_TE=True, TELinear=linear)


def has_transformer_engine() -> bool:
    """Say whether Transformer Engine can run here, in a release that megatron-core supports."""
    if importlib.util.find_spec("transformer_engine") is None or not torch.cuda.is_available():
        return False
    return importlib.import_module("megatron.core.utils").is_te_min_version("2.9.0.dev0")


def has_bf16_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def fused_attention_takes(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def fuses_packed_attention() -> bool:
    """Say whether Transformer Engine has a fused kernel for packed rows on this GPU.

    Without one it pads every sample to the longest and keeps all scores, and under CP it gives up.
    """
    return torch.cuda.get_device_capability() >= (9, 0) or importlib.util.find_spec("flash_attn") is not None


def fuses_permutation() -> bool:
    return (
        getattr(importlib.import_module("megatron.core.transformer.moe.moe_utils"), "fused_permute", None) is not None
    )


@contextlib.contextmanager
def building_without_apex() -> Iterator[list[torch.nn.Module]]:
    """Let a model with `gradient_accumulation_fusion` be built without Apex. Append the model to the yielded list.

    Transformer Engine's layers have a kernel of their own for it. Megatron's plain linear layers, of which the output
    layer is one, need Apex's, so they are left unfused.
    """
    layers: Any = importlib.import_module("megatron.core.tensor_parallel.layers")
    has_apex = vars(layers)["_grad_accum_fusion_available"]
    models: list[torch.nn.Module] = []
    vars(layers)["_grad_accum_fusion_available"] = True
    try:
        yield models
    finally:
        vars(layers)["_grad_accum_fusion_available"] = has_apex
    for model in models:
        for module in model.modules():
            if not has_apex and isinstance(module, layers.ColumnParallelLinear | layers.RowParallelLinear):
                module.gradient_accumulation_fusion = False


def offload_whole_optimizer(config: Any) -> None:
    """Make an `OptimizerConfig` keep the moments and the master weights on the host.

    The fields are set after its own checks, which ask for Transformer Engine's version even where there is none.
    """
    config.optimizer_cpu_offload = True
    config.optimizer_offload_fraction = 1.0
    config.use_precision_aware_optimizer = True
    if not config.use_precision_aware_optimizer_no_fp8_or_ds_fp8:  # Newer releases derive it on access.
        config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True


def offloads_float32_weights() -> bool:
    """Say whether the offloaded optimizer takes float32 weights. In 0.16 it fails on them."""
    return megatron_minor() >= 21


def _widens_products(factor: Tensor) -> bool:
    """Say whether a product of this half-precision matrix can come out in float32. Early builds of torch 2.8 can't."""
    return factor.is_cuda and factor.dtype != torch.float32 and "dtype" in torch.ops.aten.mm.overloads()


def float_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two batches of matrices, with the result in float32."""
    if _widens_products(left):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def add_product(total: Tensor, left: Tensor, right: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> None:
    """Set `total` to beta x total + alpha x left @ right, in the precision of `total`."""
    if total.dtype != torch.float32 or not _widens_products(left):
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta, alpha=alpha)
    elif _addmm_takes_float32_total(total.device):
        torch.addmm(total, left, right, beta=beta, alpha=alpha, out_dtype=torch.float32, out=total)
    else:
        rows = max(1, _PRODUCT_ENTRIES // max(1, total.shape[1]))
        for part, left_part in zip(total.split(rows), left.split(rows), strict=True):
            if beta == 0:
                part.zero_()  # It may hold NaNs, which a factor of 0 would keep.
            elif beta != 1:
                part.mul_(beta)
            part.add_(torch.mm(left_part, right, out_dtype=torch.float32), alpha=alpha)


@functools.cache
def _addmm_takes_float32_total(device: torch.device) -> bool:
    """Try whether `addmm` adds half-precision factors to a float32 total. torch 2.8 and 2.9 refuse that."""
    total = torch.zeros(8, 8, dtype=torch.float32, device=device)
    factor = total.half()
    try:
        torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except RuntimeError:
        return False
    return True


def mend_expert_biases(model: torch.nn.Module) -> None:
    """Work around two faults of Megatron's with the biases of experts.

    It sums their gradient over TP once too often, and adds them in place to a view, which autograd refuses.
    """
    for name, module in model.named_modules():
        if ".experts." in name and name.endswith("linear_fc2"):
            for parameter in module.parameters():
                vars(parameter)["sequence_parallel"] = False
            module.register_forward_hook(lambda _, arguments, output: (output[0].clone(), output[1]))


def world_store() -> dist.Store:
    """Return the store through which the ranks met. torch 2.8 has no public call for that."""
    return dist.distributed_c10d._get_default_store()  # noqa: SLF001


def collectives_started() -> dict[str, int]:
    """Count the collectives that this rank has started in each of its groups. torch has no public call for that."""
    c10d: Any = dist.distributed_c10d
    return {group.group_name: group._get_sequence_number_for_group() for group in c10d._world.pg_map}  # noqa: SLF001


def group_beside_the_world(
    backend: str, store: dist.Store, size: int, name: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Form a process group with processes of another launch, as its rank 0. torch has no public call for that."""
    c10d: Any = dist.distributed_c10d
    group, _ = c10d._new_process_group_helper(size, 0, [], dist.Backend(backend), store, name, timeout=timeout)  # noqa: SLF001
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}  # noqa: SLF001
    return group
