"""What a recurrent layer computes between its two projections, with a library's GPU kernels or in plain torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_rl.attention.recurrent import chunked
from megatron_rl.attention.recurrent.chunked import Terms
from megatron_rl.attention.recurrent.sequences import Sequences
from megatron_rl.base.errors import brief, warn
from megatron_rl.distributed import ranks

_KERNELS_WORK: dict[tuple[object, ...], bool] = {}  # by the kind of recurrence, its sizes and the dtype


class State(NamedTuple):
    """All that one layer remembers of each of N sequences. It is zero at the start of a sequence."""

    conv: Tensor  # [N, W - 1, C]: the convolution's last inputs, in the activations' dtype
    ssm: Tensor  # [N, H, K, V] or [N, H, V, K], in float32


class Section(NamedTuple):
    """A run of a token's channels, with `channels` for each of some `heads`, or of as many groups."""

    heads: int
    channels: int


@dataclass(frozen=True, kw_only=True)
class Recurrence(ABC):
    """The convolution and the recurrence of one layer, for the heads on this rank.

    A token's inputs are the convolution's channels, and then the gates.
    """

    conv_weight_CW: Tensor
    conv_bias_C: Tensor | None
    activation: Callable[[Tensor], Tensor]
    A_log_H: Tensor
    dt_bias_H: Tensor
    groups: int  # The heads of a group have the same query and key.
    key_channels: int
    value_channels: int
    may_fuse: bool = True

    library: ClassVar[str]
    """The package that has the GPU kernels."""
    delta_rule: ClassVar[bool]
    values_first: ClassVar[bool]
    """Whether a head's state is stored as [V, K], because the library has it so."""
    head_parameters: ClassVar[tuple[str, ...]] = ("A_log_H", "dt_bias_H")

    @abstractmethod
    def conv_sections(self) -> list[Section]:
        """List the runs of channels that go through the convolution."""

    @abstractmethod
    def gate_sections(self) -> list[Section]:
        """List the runs of channels that bypass the convolution."""

    @abstractmethod
    def terms(self, mixed_TC: Tensor, gates_TE: Tensor) -> Terms:
        """Work out what the tokens give the recurrence, from the convolution's activated output and the gates."""

    @abstractmethod
    def fused_scan(
        self, mixed_TC: Tensor, gates_TE: Tensor, sequences: Sequences, first: Tensor | None, *, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Do `scan` with the library's kernels."""

    @abstractmethod
    def fused_step(self, mixed_BC: Tensor, gates_BE: Tensor, states: Tensor, slot_B: Tensor) -> Tensor:
        """Do `torch_step` with the library's kernels."""

    def with_skip(self, output_THV: Tensor, terms: Terms) -> Tensor:
        """Add to the recurrence's output whatever bypasses the state."""
        return output_THV

    @property
    def heads(self) -> int:
        return len(self.A_log_H)

    @property
    def output_channels(self) -> int:
        return self.heads * self.value_channels

    def new_state(self, count: int, dtype: torch.dtype) -> State:
        """Allocate the states of `count` sequences that have not begun, for activations of this dtype."""
        channels, width = self.conv_weight_CW.shape
        return State(torch.zeros(count, width - 1, channels, dtype=dtype, device=ranks.device()), self.new_ssm(count))

    def new_ssm(self, count: int) -> Tensor:
        """Allocate the `ssm` part of `new_state`."""
        sizes = (self.value_channels, self.key_channels)
        return torch.zeros(count, self.heads, *sizes[:: 1 if self.values_first else -1], device=ranks.device())

    def split_inputs(self, inputs_TX: Tensor) -> Sequence[Tensor]:
        """Split inputs into the convolution's channels and the gates."""
        channels = len(self.conv_weight_CW)
        return inputs_TX.split([channels, inputs_TX.shape[1] - channels], 1)

    def split_mixed(self, mixed_TC: Tensor) -> list[Tensor]:
        """Split the convolution's output into its sections, each as [T, heads or groups, channels]."""
        return _split(mixed_TC, self.conv_sections())

    def convolve_row(self, inputs_TC: Tensor) -> Tensor:
        """Convolve tokens as one sequence, without the activation."""
        channels, width = self.conv_weight_CW.shape
        padded_1CT = F.pad(inputs_TC.T[None], (width - 1, 0))
        return F.conv1d(padded_1CT, self.conv_weight_CW[:, None], self.conv_bias_C, groups=channels)[0].T

    def convolve_windows(self, windows_TWC: Tensor) -> Tensor:
        """Convolve each token's own window of inputs, in float32 and without the activation."""
        output_TC = (windows_TWC.float() * self.conv_weight_CW.T).sum(1)
        return output_TC if self.conv_bias_C is None else output_TC + self.conv_bias_C

    def scan(
        self, mixed_TC: Tensor, gates_TE: Tensor, sequences: Sequences, first: Tensor | None, *, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Run the recurrence over sequences, each from its `first` state, or from zero.

        Return the outputs [T, H, V], and the final states if they are needed. Gradients pass through both states.
        """
        if self._fuses(mixed_TC):
            return self.fused_scan(mixed_TC, gates_TE, sequences, first, needs_final=needs_final)
        # Its float32 intermediates are some twenty times as large as its inputs, so backward computes them again.
        arguments = (mixed_TC, gates_TE, sequences, first)
        return checkpoint(self.torch_scan, *arguments, use_reentrant=False, preserve_rng_state=False)

    def torch_scan(
        self, mixed_TC: Tensor, gates_TE: Tensor, sequences: Sequences, first: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Do `scan` in plain torch."""

        def kernel(parts: Sequence[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
            output, final = chunked.scan(Terms(*parts), self._swapped(states), delta_rule=self.delta_rule)
            return output, self._swapped(final)

        terms = self.terms(mixed_TC, gates_TE)
        states = self.new_ssm(len(sequences.lengths)) if first is None else first
        output_THV, final = sequences.in_rows(kernel, terms, states)
        return self.with_skip(output_THV, terms).to(mixed_TC.dtype), final

    def step(self, inputs_BX: Tensor, state: State, slot_B: Tensor) -> Tensor:
        """Run one token of each sequence, and update the rows `slot_B` of the state in place. Return [B, Y]."""
        inputs_BC, gates_BE = self.split_inputs(inputs_BX)
        windows_BWC = torch.cat([state.conv.index_select(0, slot_B), inputs_BC[:, None]], 1)
        state.conv.index_copy_(0, slot_B, windows_BWC[:, 1:])
        mixed_BC = self.activation(self.convolve_windows(windows_BWC).to(inputs_BX.dtype))
        run = self.fused_step if self._fuses(mixed_BC) else self.torch_step
        return run(mixed_BC, gates_BE, state.ssm, slot_B).flatten(1)

    def torch_step(self, mixed_BC: Tensor, gates_BE: Tensor, states: Tensor, slot_B: Tensor) -> Tensor:
        """Run the recurrence for one token of each sequence, on the rows `slot_B` of the states. Return [B, H, V]."""
        terms = self.terms(mixed_BC, gates_BE)
        own = states.index_select(0, slot_B)
        output_BHV = chunked.step(terms, self._swapped(own), delta_rule=self.delta_rule)
        states.index_copy_(0, slot_B, own)
        return self.with_skip(output_BHV, terms).to(mixed_BC.dtype)

    def _swapped(self, states: Tensor) -> Tensor:
        """View stored states as [N, H, K, V], or the other way round."""
        return states.mT if self.values_first else states

    def inputs_by_rank(self, inputs_TX: Tensor, size: int) -> Tensor:
        """Divide the heads of the inputs between `size` ranks, as [T, ranks, channels]."""
        return _by_rank(inputs_TX, self.conv_sections() + self.gate_sections(), size)

    def for_rank(self, rank: int, size: int) -> Self:
        """Return the recurrence of the heads that `inputs_by_rank` gives one rank."""
        sections, bias_C = self.conv_sections(), self.conv_bias_C
        return replace(
            self,
            conv_weight_CW=_by_rank(self.conv_weight_CW.T, sections, size)[:, rank].T,
            conv_bias_C=None if bias_C is None else _by_rank(bias_C[None], sections, size)[0, rank],
            groups=math.lcm(self.groups, size) // size,
            **{name: getattr(self, name).chunk(size)[rank] for name in self.head_parameters},
        )

    def _fuses(self, like: Tensor) -> bool:
        """Say whether to use the library's kernels. They would round float32 inputs to TF32.

        Ranks may decide differently: each has its own heads, and neither way has a collective.
        """
        if not (self.may_fuse and like.is_cuda) or like.dtype == torch.float32:
            return False
        key = (type(self), self.heads, self.groups, self.key_channels, self.value_channels, like.dtype)
        if key not in _KERNELS_WORK:
            try:
                check_kernels(self, like.dtype)
                _KERNELS_WORK[key] = True
            except torch.OutOfMemoryError:
                raise  # That says nothing about the kernels, and plain torch would need more memory still.
            except Exception as error:
                _KERNELS_WORK[key] = False
                warn(
                    f"The kernels of {self.library} can't be used ({brief(error, 200)}), so recurrent layers run in "
                    f"plain torch, which is slower. Install or upgrade {self.library}."
                )
        return _KERNELS_WORK[key]


def _split(values_TX: Tensor, sections: Sequence[Section]) -> list[Tensor]:
    parts = values_TX.split([heads * channels for heads, channels in sections], 1)
    return [part.unflatten(1, tuple(section)) for part, section in zip(parts, sections, strict=True)]


def _by_rank(values_TX: Tensor, sections: Sequence[Section], size: int) -> Tensor:
    """Divide each section between ranks, as [T, ranks, channels]. Ranks that split a group's heads each get a copy."""
    parts = []
    for part in _split(values_TX, sections):
        copies = size // math.gcd(size, part.shape[1])
        parts.append(part[:, :, None].expand(-1, -1, copies, -1).reshape(len(part), size, -1))
    return torch.cat(parts, 2)


@torch.inference_mode(False)
@torch.enable_grad()
def check_kernels(layer: Recurrence, dtype: torch.dtype, tolerance: float = 0.05) -> None:
    """Compare the library's outputs, states and gradients with plain torch's, at a layer's sizes. Raise if they differ.

    What these kernels support, and get right, depends on the releases of the library and of Triton, and on the GPU.
    """
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = torch.float32, mean: float = 0.0) -> Tensor:
        return ranks.to_device((torch.randn(shape, generator=generator) + mean).to(dtype)).requires_grad_()

    # With a slow decay, the first state still matters at a sequence's end.
    parameters: dict[str, Any] = {name: random(layer.heads) for name in layer.head_parameters}
    parameters["A_log_H"] = random(layer.heads, mean=-4.0)
    layer = replace(layer, **parameters)
    sequences = Sequences([70, 50])
    mixed_TC = random(120, len(layer.conv_weight_CW), dtype=dtype)
    gates_TE = random(120, sum(section.heads for section in layer.gate_sections()), dtype=dtype)
    first = random(*layer.new_ssm(2).shape)
    upstream = [random(120, layer.heads, layer.value_channels, dtype=dtype), random(*first.shape)]
    slot_B = ranks.to_device(torch.tensor([1, 0]))

    def results(scan: Callable[..., tuple], step: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [mixed_TC, gates_TE, *parameters.values()]
        from_zero, _ = scan(None)
        from_first = scan(first)
        found = [from_zero, *torch.autograd.grad(from_zero, leaves, upstream[0])]
        found += [*from_first, *torch.autograd.grad(from_first, [*leaves, first], upstream)]
        with torch.no_grad():
            states = first.clone()
            return [*found, step(mixed_TC[:2], gates_TE[:2], states, slot_B), states]

    inputs = (mixed_TC, gates_TE, sequences)
    fused = results(lambda state: layer.fused_scan(*inputs, state, needs_final=state is not None), layer.fused_step)
    plain = results(lambda state: layer.torch_scan(*inputs, state), layer.torch_step)
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(fused, plain, strict=True)]
    for error, wanted in zip(torch.stack(errors).tolist(), plain, strict=True):
        # The gradient of a head's own parameter is a sum over all tokens. Its terms cancel, and their rounding doesn't.
        limit = 5 * tolerance if wanted.shape == (layer.heads,) else tolerance
        if not error < limit:
            raise ArithmeticError(f"their results differ from plain torch's by {error:.1e}")
