"""Stands in for `transformer_engine_torch`, the compiled extension: the same calls, in plain torch.

Sums are float32 whatever comes in, as in the real kernels. An option that isn't implemented fails an assertion.
"""

import enum

import torch

from support.te import attention

# Those that are also read through `import *`.
__all__ = ["get_cudnn_version", "layernorm_bwd", "layernorm_fwd", "rmsnorm_bwd", "rmsnorm_fwd"]
KERNELS = [
    "generic_gemm", "te_general_grouped_gemm", "rmsnorm_fwd", "rmsnorm_bwd", "layernorm_fwd", "layernorm_bwd",
    "multi_tensor_l2norm", "multi_tensor_scale", "multi_tensor_adam", "multi_tensor_sgd",
]  # fmt: skip

DType = enum.IntEnum("DType", "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat4E2M1")
NVTE_Fused_Attn_Backend = enum.IntEnum("Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8")
_DTYPES = {DType.kFloat32: torch.float32, DType.kFloat16: torch.float16, DType.kBFloat16: torch.bfloat16}


class _Member(int):
    name: str


class _AnyEnum(type):
    """A class of the extension. It has whichever enum members are asked for."""

    def __getattr__(cls, name):
        if name.startswith("_") or name.islower():
            raise AttributeError(name)
        member = _Member(len(vars(cls)))
        member.name = name
        setattr(cls, name, member)
        return member


def __getattr__(name):
    """Much is imported that these tests never call."""
    if name.startswith("_"):
        raise AttributeError(name)
    if name in attention.__all__:
        return getattr(attention, name)
    if name[0].isupper():
        return globals().setdefault(name, _AnyEnum(name, (), {}))

    def missing(*_, **__):
        raise NotImplementedError(f"transformer_engine_torch.{name} has no stand-in. Add one to {__file__}.")

    return missing


def get_cudnn_version():
    return 92400


def get_cublasLt_version():
    return 130100


def get_num_cublas_streams():
    return 1


def get_fused_attn_backend(params):
    return NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS's op(a) x op(b), of column-major matrices."""
    assert a.dtype == b.dtype
    left, right = b.flatten(0, -2).float(), a.flatten(0, -2).float()
    product = (left.T if transpose_b else left) @ (right.T if transpose_a else right)
    return product if transpose_b else product.unflatten(0, b.shape[:-1])


def _store(out, values, accumulate):
    values = values.view_as(out)
    out.data.copy_(out + values if accumulate else values)


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, bias_dtype, gelu, gelu_input, grad, workspace,
    workspace_size, accumulate, split_accumulator, *, comm_overlap, alpha, beta, **_,
):  # fmt: skip
    assert (quantizer, comm_overlap, bool(gelu), alpha, beta) == (None, None, False, 1, accumulate)
    product, bias_grad = _product(a, transpose_a, b, transpose_b), None
    if bias is not None and grad:
        bias_grad = b.flatten(0, -2).float().sum(0).to(bias.dtype)
    elif bias is not None:
        product += bias
    if out is None:
        out = torch.empty(product.shape, dtype=a.dtype if dtype is None else _DTYPES[int(dtype)])
    _store(out, product, accumulate)
    return out, bias_grad, None, None


def te_general_grouped_gemm(
    a_list, transpose_a, b_list, transpose_b, outs, dtype, splits, biases, bias_dtype, single_output, gelu_inputs,
    grad, workspaces, workspace_size, accumulate, *_,
):  # fmt: skip
    assert not any(tensor.numel() for tensor in gelu_inputs)
    outs = outs[0].split(list(splits)) if single_output else outs
    for a, b, out, bias in zip(a_list, b_list, outs, biases, strict=True):
        product = _product(a, transpose_a, b, transpose_b)
        if bias.numel() and grad:
            bias.copy_(b.flatten(0, -2).float().sum(0))
        elif bias.numel():
            product += bias
        _store(out, product, accumulate)
    return biases


def rmsnorm_fwd(states, weight, eps, out, quantizer, dtype, sm_margin, zero_centered):
    assert out is None and quantizer is None
    inverse_rms = (states.float().square().mean(-1) + eps).rsqrt()
    normed = states.float() * inverse_rms[..., None] * (weight.float() + zero_centered)
    return normed.to(_DTYPES[int(dtype)]), None, inverse_rms


def rmsnorm_bwd(grad, states, inverse_rms, weight, sm_margin, zero_centered):
    grad = grad.float().reshape(states.shape)
    unit = states.float() * inverse_rms[..., None]
    unit_grad = grad * (weight.float() + zero_centered)
    states_grad = (unit_grad - unit * (unit_grad * unit).mean(-1, keepdim=True)) * inverse_rms[..., None]
    return states_grad.to(states.dtype), (grad * unit).flatten(0, -2).sum(0).to(weight.dtype)


def layernorm_fwd(states, weight, bias, eps, out, quantizer, dtype, sm_margin, zero_centered):
    mean = states.float().mean(-1)
    normed, _, inverse = rmsnorm_fwd(states - mean[..., None], weight, eps, out, quantizer, dtype, 0, zero_centered)
    return normed + bias, mean, inverse


def layernorm_bwd(grad, states, mean, inverse, weight, sm_margin, zero_centered):
    centred_grad, weight_grad = rmsnorm_bwd(grad, states - mean[..., None], inverse, weight, 0, zero_centered)
    return centred_grad - centred_grad.mean(-1, keepdim=True), weight_grad, grad.flatten(0, -2).sum(0)


def multi_tensor_l2norm(chunk_size, skip, lists, per_tensor):
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    return norms.norm()[None], norms


def multi_tensor_scale(chunk_size, skip, lists, scale):
    for source, target in zip(*lists, strict=True):
        target.data.copy_(source * scale)


def multi_tensor_adam(chunk_size, skip, lists, lr, beta1, beta2, eps, step, decoupled, corrected, weight_decay):
    assert decoupled and corrected
    for grad, weight, mean, square in zip(*lists, strict=True):
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight -= lr * (direction + weight_decay * weight)


def multi_tensor_sgd(
    chunk_size, skip, lists, weight_decay, momentum, dampening, lr, nesterov, first, late_decay, scale
):
    assert not (dampening or nesterov or late_decay)
    for grad, weight, velocity in zip(*lists, strict=True):
        velocity.mul_(0 if first else momentum).add_(grad * scale + weight_decay * weight)
        weight.data -= lr * velocity
