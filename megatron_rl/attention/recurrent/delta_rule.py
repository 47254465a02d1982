"""The recurrence of Gated DeltaNet, and its kernels in flash-linear-attention."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.attention.recurrent.chunked import Terms
from megatron_rl.attention.recurrent.recurrence import Recurrence, Section
from megatron_rl.attention.recurrent.sequences import Sequences


@dataclass(frozen=True, kw_only=True)
class GatedDeltaRule(Recurrence):
    """The delta rule with a decay. A token's inputs are its queries, keys and values, and its gates beta and alpha."""

    library = "flash-linear-attention"
    delta_rule = True
    values_first = False

    def conv_sections(self) -> list[Section]:
        keys = Section(self.groups, self.key_channels)
        return [keys, keys, Section(self.heads, self.value_channels)]

    def gate_sections(self) -> list[Section]:
        return [Section(self.heads, 1)] * 2

    def terms(self, mixed_TC: Tensor, gates_TE: Tensor) -> Terms:
        query, key, value = self.split_mixed(mixed_TC.float())
        return Terms(_unit(query) * self.key_channels**-0.5, _unit(key), value, *self._log_decay_and_rate(gates_TE))

    def fused_scan(
        self, mixed_TC: Tensor, gates_TE: Tensor, sequences: Sequences, first: Tensor | None, *, needs_final: bool
    ) -> tuple[Tensor, Tensor | None]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        output_1THV, final = chunk_gated_delta_rule(
            **{name: values[None] for name, values in self._kernel_inputs(mixed_TC, gates_TE).items()},
            initial_state=first,
            output_final_state=needs_final,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=sequences.bounds,
            chunk_indices=sequences.chunks,
        )
        return output_1THV.squeeze(0), final

    def fused_step(self, mixed_BC: Tensor, gates_BE: Tensor, states: Tensor, slot_B: Tensor) -> Tensor:
        from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

        output_B1HV, final = fused_recurrent_gated_delta_rule(
            **{name: values[:, None] for name, values in self._kernel_inputs(mixed_BC, gates_BE).items()},
            initial_state=states.index_select(0, slot_B),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        states.index_copy_(0, slot_B, final)
        return output_B1HV.squeeze(1)

    def _log_decay_and_rate(self, gates_TE: Tensor) -> tuple[Tensor, Tensor]:
        beta_TH, alpha_TH = gates_TE.float().chunk(2, 1)
        return -self.A_log_H.float().exp() * F.softplus(alpha_TH + self.dt_bias_H), beta_TH.sigmoid()

    def _kernel_inputs(self, mixed_TC: Tensor, gates_TE: Tensor) -> dict[str, Tensor]:
        query, key, value = self.split_mixed(mixed_TC)
        # Older releases take no groups, and don't check for them.
        query, key = (part.repeat_interleave(self.heads // self.groups, 1) for part in (query, key))
        log_decay, rate = self._log_decay_and_rate(gates_TE)
        return {"q": query, "k": key, "v": value, "g": log_decay, "beta": rate}


def _unit(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)
