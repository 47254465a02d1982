"""Rollout correction: weights and rejection for the gap between the sampler and the trainer."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from megatron_rl.base.errors import InputError, require, suggest
from megatron_rl.distributed.data_parallel import DataParallelGroup
from megatron_rl.objectives.metrics import Metric, reduce_metrics
from megatron_rl.objectives.tokens import Tokens, clamp_log_ratio

_MODES = [f"{level}_k{k}" for level in ("token", "seq_sum", "seq_mean") for k in (1, 2, 3)]
_MODES += ["seq_max_k2", "seq_max_k3"]


@dataclass(frozen=True, kw_only=True)
class RolloutCorrection:
    """Importance weights and rejection, for a sampler whose log-probs differ from the trainer's.

    A threshold is an upper bound, or "lower_upper". Rejection modes and their thresholds may be comma lists.
    """

    rollout_is: Literal["token", "sequence"] | None = None
    rollout_is_threshold: str = "2.0"
    rollout_is_batch_normalize: bool = False
    rollout_is_all_losses: bool = False
    rollout_rs: str | None = None
    rollout_rs_threshold: str | None = None
    bypass_mode: bool = False

    def __post_init__(self) -> None:
        _bounds(self.rollout_is_threshold, "rollout_is_threshold")
        require(self.rules or self.rollout_rs_threshold is None, "rollout_rs_threshold: set rollout_rs too.")

    @cached_property
    def rules(self) -> list[tuple[str, float, float]]:
        """Each rejection mode, with the bounds that its statistic must keep."""
        if self.rollout_rs is None:
            return []
        require(self.rollout_rs_threshold is not None, "rollout_rs_threshold: rollout_rs needs one. Set it.")
        modes = [mode.strip() for mode in self.rollout_rs.split(",")]
        thresholds = str(self.rollout_rs_threshold).split(",")
        require(len(thresholds) in (1, len(modes)), "rollout_rs_threshold: give one threshold, or one for each mode.")
        rules = []
        for mode, threshold in zip(modes, thresholds * len(modes), strict=False):
            require(mode in _MODES, f"rollout_rs: unknown mode '{mode}'. {suggest(mode, _MODES)}")
            lower, upper = _bounds(threshold, "rollout_rs_threshold")
            if mode.endswith("k1"):
                lower = 1 / upper if lower is None else lower
                require(lower <= upper, f"rollout_rs_threshold: {mode} bounds a ratio, so a lone bound is 1 or more.")
                rules.append((mode, math.log(lower) if lower else -math.inf, math.log(upper)))
            else:
                require(lower is None, f"rollout_rs_threshold: {mode} takes an upper bound alone, got '{threshold}'.")
                rules.append((mode, -math.inf, upper))
        return rules

    def reject(self, tokens: Tokens, old_N: Tensor) -> tuple[Tensor, dict[str, Metric]]:
        """Return a mask of the tokens that pass the rejection rules, and metrics of the sampler-trainer mismatch.

        Any part of the batch may be given.
        """
        d = clamp_log_ratio(old_N - tokens.sampling_logprobs)
        statistics = {"k1": -d, "k2": d.square() / 2, "k3": torch.expm1(d) - d}
        metrics = {"kl": Metric(-d), "k3_kl": Metric(statistics["k3"]), "chi2_token": Metric(torch.expm1(2 * d))}
        keep_N = torch.ones_like(d, dtype=torch.bool)
        for mode, lower, upper in self.rules:
            level, _, name = mode.rpartition("_")
            x = statistics[name]
            if level in ("seq_sum", "seq_mean"):
                x = tokens.sequence_sum(x) if level == "seq_sum" else tokens.sequence_mean(x)
            outside_N = (x < lower) | (x > upper)
            keep_N &= ~(tokens.sequence_sum(outside_N) > 0 if level == "seq_max" else outside_N)
        if self.rules:
            metrics["rollout_rs_masked_fraction"] = Metric(~keep_N)
            metrics["rollout_rs_seq_masked_fraction"] = Metric(
                tokens.sequence_sum(~keep_N) > 0, weights=_sequence_mean_weights(tokens)
            )
        return keep_N, {f"rollout_correction/{name}": metric for name, metric in metrics.items()}

    def weigh(self, tokens: Tokens, peers: DataParallelGroup) -> tuple[Tensor, dict[str, float]]:
        """Compute importance weights over `tokens` and the peers' parts of the batch. All peers must call it."""
        d = clamp_log_ratio(tokens.old_logprobs - tokens.sampling_logprobs)
        by_sequence = self.rollout_is == "sequence"
        weights_N = (clamp_log_ratio(tokens.sequence_sum(d)) if by_sequence else d).exp()
        lower, upper = _bounds(self.rollout_is_threshold, "rollout_is_threshold")
        if lower is None:
            weights_N = weights_N.clamp(max=upper)
        else:
            weights_N = weights_N * ((weights_N >= lower) & (weights_N <= upper))
        means = reduce_metrics(
            {
                "token": Metric(weights_N),
                "square": Metric(weights_N.square()),
                "sequence": Metric(weights_N, weights=_sequence_mean_weights(tokens)),
            },
            peers,
        )
        if self.rollout_is_batch_normalize:
            weights_N = weights_N / (means["sequence" if by_sequence else "token"] or 1.0)
        size = means["token"] ** 2 / (means["square"] or 1.0)
        return weights_N, {"rollout_correction/rollout_is_eff_sample_size": size}


def _sequence_mean_weights(tokens: Tokens) -> Tensor:
    """Return the weights under which a mean over tokens is a mean over sequences."""
    return tokens.loss_mask / tokens.sequence_sum(torch.ones_like(tokens.loss_mask))


def _bounds(threshold: object, where: str) -> tuple[float | None, float]:
    try:
        *lower, upper = (float(part) for part in str(threshold).split("_"))
        if len(lower) <= 1 and upper > 0 and all(0 <= bound <= upper for bound in lower):
            return (lower[0] if lower else None), upper
    except ValueError:
        pass
    raise InputError(f"{where}: expected an upper bound such as 2.0, or \"0.5_2.0\" in quotes; got '{threshold}'.")
