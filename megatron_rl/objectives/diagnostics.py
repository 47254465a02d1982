"""The same seven numbers for every policy loss, so that two runs can be compared."""

import torch

from megatron_rl.objectives.losses.policy import drift
from megatron_rl.objectives.metrics import Metric
from megatron_rl.objectives.tokens import Tokens

_CLIP_EPSILON = 0.2
_DRIFT_DELTA = 0.15


def diagnostics(tokens: Tokens) -> dict[str, Metric]:
    metrics = {"n_loss_tokens": Metric(torch.ones_like(tokens.loss_mask), "sum")}
    if "entropy" in tokens:
        metrics["entropy"] = Metric(tokens.entropy)
    if "kept_counts" in tokens:
        metrics["kept_ids_mean"] = Metric(tokens.kept_counts, weights=tokens.kept_counts > 0)
        metrics["kept_ids_max"] = Metric(tokens.kept_counts, "max")
    if "advantages" not in tokens or "sampling_logprobs" not in tokens:
        return metrics
    advantages, ratio, moved = tokens.advantages, tokens.ratio, drift(tokens)
    clipped = ((advantages > 0) & (ratio > 1 + _CLIP_EPSILON)) | ((advantages < 0) & (ratio < 1 - _CLIP_EPSILON))
    return metrics | {
        "mean_ratio": Metric(ratio),
        "nonzero_adv_fraction": Metric(advantages != 0),
        "policy_drift_abs_p_mean": Metric(moved.abs()),
        "policy_drift_abs_p_q90": Metric(moved.abs(), "quantile", q=0.9),
        "grpo_clip_fraction": Metric(clipped),
        "dppo_masked_token_fraction": Metric(torch.where(advantages > 0, moved > _DRIFT_DELTA, moved < -_DRIFT_DELTA)),
    }
