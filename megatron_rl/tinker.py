"""Tinker's types: its `Datum`, whose fields are already shifted, as a sample; and its `AdamParams`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_rl.errors import brief, require
from megatron_rl.options import at_least, build, fraction
from megatron_rl.samples import Sample, as_numbers, as_sample

_NAMES = {"logprobs": "sampling_logprobs", "target_tokens": "targets"}


@dataclass(frozen=True, kw_only=True)
class AdamParams:
    """The settings of one optimizer step, with Tinker's defaults. A `grad_clip_norm` of 0 clips nothing."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0

    def __post_init__(self) -> None:
        at_least(self, 0, "learning_rate", "eps", "weight_decay", "grad_clip_norm")
        fraction(self, "beta1", "beta2")


def as_adam_params(given: object) -> AdamParams:
    """From Tinker's own object, or a mapping of its fields."""
    if not isinstance(given, Mapping):
        require(hasattr(given, "learning_rate"), f"adam_params: got {brief(given)}. Give AdamParams, or pass lr=...")
        given = {name: getattr(given, name) for name in vars(AdamParams()) if hasattr(given, name)}
    return build(AdamParams, given, "adam_params")


def as_samples(data: Iterable[object], place: str = "") -> list[Sample]:
    """Validate mappings, or Tinker's datums. `place` follows a sample's number in messages."""
    require(not isinstance(data, Mapping | str), "Expected a list of samples. Put a single sample in a list.")
    samples = []
    for index, item in enumerate(data):
        read = _from_datum if is_datum(item) else as_sample
        samples.append(read(item, f"sample {index}{place}"))
    return samples


def is_datum(item: object) -> bool:
    return "loss_fn_inputs" in item if isinstance(item, Mapping) else hasattr(item, "loss_fn_inputs")


def lined_up(items: Sequence[object], logprobs: Sequence[Tensor]) -> list[Tensor]:
    """From one entry a token: a datum has one for each of its `target_tokens`."""
    return [values[1:] if is_datum(item) else values for item, values in zip(items, logprobs, strict=True)]


def _from_datum(datum: Any, where: str) -> Sample:
    if isinstance(datum, Mapping):
        prompt, inputs = datum.get("model_input", []), datum["loss_fn_inputs"]
    else:
        prompt, inputs = datum.model_input, datum.loss_fn_inputs
    tokens = as_numbers(prompt.to_ints() if hasattr(prompt, "to_ints") else prompt, "tokens", where)
    require("target_tokens" in inputs, f"{where}: loss_fn_inputs has no 'target_tokens'. Add them.")
    fields = {}
    for key, value in inputs.items():
        name = _NAMES.get(key, key)
        values = as_numbers(value.to_torch() if hasattr(value, "to_torch") else value, name, where)
        if values.shape == tokens.shape:
            fields[name] = torch.cat([values.new_zeros(1), values])
        else:
            require(
                key not in ("target_tokens", "weights", "logprobs", "advantages", "mask"),
                f"{where}: {key} has shape {tuple(values.shape)}. Give one number for each of the {len(tokens)} "
                "tokens of model_input.",
            )
    mask = _take_mask(fields)
    fields |= {"tokens": torch.cat([tokens, fields["targets"][-1:]]), "loss_mask": mask.abs()}
    sample = as_sample(fields, where)
    # Tinker's weights may be negative, which a sample's own mask may not.
    return sample.updated(loss_mask=sample["loss_mask"] * mask.sign())


def _take_mask(fields: dict[str, Tensor]) -> Tensor:
    if fields.keys().isdisjoint({"mask", "weights"}) and fields.keys() >= {"sampling_logprobs", "advantages"}:
        # Tinker's cookbook sends no mask. It marks what was not sampled by a log-prob and an advantage of 0.
        return ((fields["sampling_logprobs"] != 0) | (fields["advantages"] != 0)).float()
    ones = torch.ones(len(fields["targets"]))
    mask = fields.pop("mask", ones)
    return torch.where(mask != 0, mask * fields.pop("weights", ones), 0)
