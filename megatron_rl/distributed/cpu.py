"""The only code that adapts megatron-core to a machine without CUDA.

Megatron names CUDA in places that don't need it. Its schedules, layers, DDP and optimizers then run unchanged.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros", "zeros_like")


def enable_cpu() -> None:
    """Let megatron-core run on the CPU, over gloo, for the rest of this process. With CUDA it does nothing."""
    if not torch.cuda.is_available():
        _adapt()


@functools.cache
def _adapt() -> None:
    # Imported first, so that what they decide at import rests on the real torch.
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    with torch.device("meta"):  # On first use, this lists the factories that it steers. It must list the real ones.
        torch.empty(0)
    torch.compiler.set_stance("force_eager")  # Megatron's fused functions would need a C++ compiler.
    replacements = {
        "current_device": lambda: "cpu",
        "synchronize": _nothing,
        "is_current_stream_capturing": lambda: False,
        "Stream": _Idle,
        "Event": _Idle,
        "current_stream": lambda *_: _Idle(),
        "stream": lambda _: contextlib.nullcontext(),
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    for name, method in {"cuda": lambda self, *_, **__: self, "type": _type_as_cuda(torch.Tensor.type)}.items():
        setattr(torch.Tensor, name, method)

    for collective in (_uneven_all_gather, _uneven_reduce_scatter):
        name = collective.__name__.removeprefix("_uneven_")
        setattr(dist, name, functools.partial(collective, getattr(dist, name)))

    # The RNG tracker now forks the CPU generator, and would warn that it does.
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()  # noqa: SLF001
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)  # noqa: SLF001
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG state changed" not in str(record.msg))
    rotary_pos_embedding.torch = _TorchWithoutDevices()
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
        tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )


def _nothing(*_: object, **__: object) -> None:
    return None


def _uneven_all_gather(
    even: Callable[..., object],
    tensor_list: list[torch.Tensor],
    tensor: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    **options: object,
) -> object:
    """All-gather parts of different sizes, as experts under TP do. NCCL takes them, and gloo refuses."""
    if all(part.shape == tensor.shape for part in tensor_list):
        return even(tensor_list, tensor, group=group, **options)
    tensor_list[dist.get_rank(group)].copy_(tensor)
    for rank, part in enumerate(tensor_list):
        dist.broadcast(part, group_src=rank, group=group)
    return None


def _uneven_reduce_scatter(
    even: Callable[..., object], output: torch.Tensor, input_list: list[torch.Tensor], **options: Any
) -> object:
    if all(part.shape == output.shape for part in input_list):
        return even(output, input_list, **options)
    total = torch.cat(input_list)
    dist.all_reduce(total, **options)
    output.copy_(total.split([len(part) for part in input_list])[dist.get_rank(options.get("group"))])
    return None


class _Idle:
    """Stands in for a CUDA stream or event. On the CPU, work is done by the time its call returns."""

    __init__ = wait_stream = wait_event = record = wait = synchronize = _nothing

    def record_event(self) -> "_Idle":
        return self


class _TorchWithoutDevices:
    def __getattr__(self, name: str) -> object:
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def wrapper(*args: object, **kwargs: object) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return wrapper


def _type_as_cuda(method: Callable[..., object]) -> Callable[..., object]:
    """Wrap `Tensor.type` to give Megatron names like "torch.cuda.FloatTensor", by which it tells dtypes apart."""

    def wrapper(self: torch.Tensor, *args: object, **kwargs: object) -> object:
        result = method(self, *args, **kwargs)
        if isinstance(result, str) and sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):  # noqa: SLF001
            return result.replace("torch.", "torch.cuda.")
        return result

    return wrapper
