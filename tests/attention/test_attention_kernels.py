"""The one fused call that a GPU gets, as far as a CPU can check it."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_rl.attention import kernels
from megatron_rl.attention.tree import PrefixTree

LENGTHS = ([5, 3, 1, 4], [5, 9, 9, 6])


def plainly(query, key, value):
    outputs = []
    for q, k, v in zip(query.split(LENGTHS[0]), key.split(LENGTHS[1]), value.split(LENGTHS[1]), strict=True):
        scores = torch.einsum("qhc,khc->hqk", q, k.repeat_interleave(2, 1)) * 0.3
        hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
        outputs.append(
            torch.einsum("hqk,khc->qhc", scores.masked_fill(hidden, -torch.inf).softmax(2), v.repeat_interleave(2, 1))
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("way", ["by_sequence", "in_one_call"])
def test_values_and_gradients(way):
    if way == "in_one_call" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    dtype, tolerance = (torch.bfloat16, 0.06) if way == "in_one_call" else (torch.float32, 1e-5)
    generator = torch.Generator().manual_seed(0)
    sizes = ((13, 4, 16), (29, 2, 16), (29, 2, 16), (13, 4, 16))
    *inputs, upstream = (kernels.to_device(torch.randn(size, generator=generator).to(dtype)) for size in sizes)
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    found = getattr(kernels, way)(
        *(tensor.requires_grad_() for tensor in inputs), kernels.Lengths(*LENGTHS), kernels.AttentionOptions(0.3)
    )
    wanted = plainly(*exact)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, inputs, upstream)],
        [wanted, *torch.autograd.grad(wanted, exact, upstream.double())],
        atol=tolerance,
        rtol=0,
        check_dtype=False,
    )


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.__name__.partition(".")[0])
        return op(*args, **kwargs or {})


def test_the_fused_call_fits_torchs_own_signature_and_has_a_backward():
    lengths = kernels.Lengths(*LENGTHS)
    with FakeTensorMode(allow_non_fake_inputs=True), Operations() as operations:
        sizes = ((13, 4, 16), (29, 2, 16), (29, 2, 16))
        inputs = [
            torch.empty(size, dtype=torch.bfloat16, device=lengths.key_bounds.device, requires_grad=True)
            for size in sizes
        ]
        gradients = torch.autograd.grad(
            kernels.in_one_call(*inputs, lengths, kernels.AttentionOptions(window=3)).sum(), inputs
        )
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]
    assert [name for name in operations.names if "attention" in name] == [
        "_flash_attention_forward",
        "_flash_attention_backward",
    ]


def test_a_shared_row_never_waits_for_the_device():
    tree = PrefixTree([9, 11, 7], [0, 6, 6], 16)
    inputs = [kernels.to_device(torch.randn(16, 2, 8)).requires_grad_() for _ in range(3)]
    with Operations() as operations:
        tree.attend(*inputs, 1, kernels.AttentionOptions()).sum().backward()
    assert "index_select" in operations.names
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "repeat_interleave"} & set(operations.names)
