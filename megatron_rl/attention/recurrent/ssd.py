"""The recurrence of Mamba-2, which its authors call SSD, and its kernels in mamba-ssm."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from megatron_rl.attention.recurrent.chunked import Terms
from megatron_rl.attention.recurrent.recurrence import Recurrence, Section
from megatron_rl.attention.recurrent.sequences import Sequences

_CHUNK = 128  # as in Megatron


@dataclass(frozen=True, kw_only=True)
class SSD(Recurrence):
    """A selective state space. A token's inputs are x (the values), B (the keys), C (the queries) and its gate dt."""

    D_H: Tensor

    library = "mamba-ssm"
    delta_rule = False
    values_first = True
    head_parameters = (*Recurrence.head_parameters, "D_H")

    def conv_sections(self) -> list[Section]:
        keys = Section(self.groups, self.key_channels)
        return [Section(self.heads, self.value_channels), keys, keys]

    def gate_sections(self) -> list[Section]:
        return [Section(self.heads, 1)]

    def terms(self, mixed_TC: Tensor, gates_TE: Tensor) -> Terms:
        x, B, C = self.split_mixed(mixed_TC.float())
        dt_TH = self._dt(gates_TE)
        return Terms(C, B, x, dt_TH * self._A(), dt_TH)

    def with_skip(self, output_THV: Tensor, terms: Terms) -> Tensor:
        return output_THV + self.D_H[:, None] * terms.value

    def fused_scan(
        self, mixed_TC: Tensor, gates_TE: Tensor, sequences: Sequences, first: Tensor | None, *, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        A_H, D_H = self._A(), self.D_H.float()
        inputs = [*self.split_mixed(mixed_TC), self._dt(gates_TE)]
        if first is None and not needs_final:
            x, B, C, dt = (part[None] for part in inputs)
            output_1THV = mamba_chunk_scan_combined(x, dt, A_H, B, C, _CHUNK, D_H, seq_idx=sequences.sequence_T[None])
            return output_1THV.squeeze(0), None

        # In a packed row, the kernel takes a state for the first sequence alone, and has no backward pass from the
        # final states. So each sequence gets a row, where a dt of 0 makes the padding leave the state as it is.
        def kernel(parts: Sequence[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
            x, B, C, dt = parts
            return mamba_chunk_scan_combined(
                x, dt, A_H, B, C, _CHUNK, D_H, initial_states=states, return_final_states=True
            )

        return sequences.in_rows(kernel, inputs, self.new_ssm(len(sequences.lengths)) if first is None else first)

    def fused_step(self, mixed_BC: Tensor, gates_BE: Tensor, states: Tensor, slot_B: Tensor) -> Tensor:
        from mamba_ssm.ops.triton.selective_state_update import selective_state_update

        x, B, C = self.split_mixed(mixed_BC)
        # The kernel takes these for each channel, and knows from their strides of 0 that a head has one value.
        dt_BHV = gates_BE[:, :, None].expand_as(x)
        A_HVK = self._A()[:, None, None].expand(states.shape[1:])
        D_HV, dt_bias_HV = (part[:, None].expand(x.shape[1:]) for part in (self.D_H, self.dt_bias_H))
        return selective_state_update(
            states, x, dt_BHV, A_HVK, B, C, D_HV, dt_bias=dt_bias_HV, dt_softplus=True, state_batch_indices=slot_B
        )

    def _A(self) -> Tensor:
        return -self.A_log_H.float().exp()

    def _dt(self, gates_TH: Tensor) -> Tensor:
        return F.softplus(gates_TH.float() + self.dt_bias_H)
