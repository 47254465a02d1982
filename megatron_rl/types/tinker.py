"""Tinker's types: its `Datum`, whose fields are already shifted, as a sample; and its `AdamParams`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_rl.base.errors import InputError, brief, require, suggest, warn
from megatron_rl.base.options import at_least, build
from megatron_rl.types.samples import CLIP_THRESHOLDS, OVERRIDES, Sample, as_numbers, as_sample

_NAMES = {"logprobs": "sampling_logprobs", "target_tokens": "targets"}
_ALWAYS_READ = ("target_tokens", "weights", "mask")
_TINKER_KEYS = (*_ALWAYS_READ, "logprobs", "advantages", *OVERRIDES)
_DATUM_FIELDS = ("model_input", "loss_fn_inputs", "model_input_spans", "loss_fn_input_spans")  # Spans change no loss.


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
        at_least(self, 0, "learning_rate", "beta1", "beta2", "weight_decay", "grad_clip_norm")
        # At either bound, Adam would divide 0 by 0 and write NaN into the weights.
        at_least(self, 0, "eps", strictly=True)
        require(self.beta1 < 1, f"beta1: must be below 1, got {self.beta1}.")
        require(self.beta2 < 1, f"beta2: must be below 1, got {self.beta2}.")


def as_adam_params(given: object) -> AdamParams:
    """Read Tinker's own object, or a mapping of its fields. Other optimizers and unknown fields are refused."""
    if isinstance(given, Mapping):
        fields = dict(given)
    else:
        names = [*vars(AdamParams()), "type", *getattr(given, "__dict__", ())]
        names += getattr(given, "model_extra", None) or ()  # Pydantic keeps undeclared fields apart.
        fields = {name: getattr(given, name) for name in names if hasattr(given, name) and not name.startswith("_")}
        require("learning_rate" in fields, f"adam_params: got {brief(given)}. Give AdamParams, or pass lr=...")
    kind = fields.pop("type", "adamw")
    require(
        kind in ("adam", "adamw"),
        f"adam_params: the optimizer {brief(kind)} is not supported. Give AdamParams, with a learning rate for Adam.",
    )
    return build(AdamParams, fields, "adam_params")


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
    """Cut each datum's values from one a token to one for each of its `target_tokens`. Others stay as they are."""
    return [values[1:] if is_datum(item) else values for item, values in zip(items, logprobs, strict=True)]


def check_datum(datum: Any, fields_read: Collection[str], where: str) -> None:
    """Refuse what a datum holds beyond Tinker's keys and the `fields_read` by the objective, and any misshapen key."""
    for key in datum if isinstance(datum, Mapping) else ():
        require(
            key in _DATUM_FIELDS, f"{where}: nothing reads a datum's '{key}'. Move it to loss_fn_inputs, or drop it."
        )
    sample = _from_datum(datum, where)
    # The library makes the first three itself, and a datum has no place for a sample's single numbers.
    known = {*_TINKER_KEYS, *fields_read} - {"tokens", "targets", "loss_mask", "reward", "group"}
    for key in _parts(datum, where)[1]:
        name = _NAMES.get(key, key)
        if key not in known:
            raise InputError(f"{where}: no loss here reads '{key}' of loss_fn_inputs. {suggest(key, known)}")
        if key in _ALWAYS_READ:
            continue
        if name not in fields_read:
            # Tinker's users build one datum for several losses. With no place in it, this is shown only once.
            warn(f"The datums have '{key}' in loss_fn_inputs, which this objective doesn't use.")
        elif name not in sample:
            raise InputError(f"{where}: {key} must have one number for each token of model_input.")
        elif name in OVERRIDES:
            _check_override(sample, name)


def _check_override(sample: Sample, name: str) -> None:
    values, where = sample.at_loss_tokens(name), sample.where
    remedy = "It bounds the ratio itself, so give numbers such as 0.8 and 1.2."
    if name == "clip_low_threshold":
        require(((values >= 0) & (values <= 1)).all(), f"{where}: {name} must lie between 0 and 1. {remedy}")
    elif name == "clip_high_threshold":
        require((values >= 1).all(), f"{where}: {name} must be 1 or more. {remedy}")
    elif len(values):
        require(values.any(), f"{where}: {name} marks no token that has a loss. Mark the sampled tokens.")
        require(
            not sample[name][~sample.live].any(),
            f"{where}: {name} marks a token whose weight is 0. Unmark it, or give it an advantage of 0 instead.",
        )


def _parts(datum: Any, where: str) -> tuple[Any, Mapping[str, Any]]:
    """Return a datum's `model_input` and its `loss_fn_inputs`."""
    if isinstance(datum, Mapping):
        prompt, inputs = datum.get("model_input", []), datum["loss_fn_inputs"]
    else:
        prompt, inputs = datum.model_input, datum.loss_fn_inputs
    require(isinstance(inputs, Mapping), f"{where}: loss_fn_inputs is a {type(inputs).__name__}. Give a dict.")
    return prompt, inputs


def _from_datum(datum: Any, where: str) -> Sample:
    prompt, inputs = _parts(datum, where)
    try:
        ids = prompt.to_ints() if hasattr(prompt, "to_ints") else prompt
    except ValueError:
        raise InputError(f"{where}: model_input has an image or audio chunk. Give token ids alone.") from None
    tokens = as_numbers(ids, "tokens", where)
    require(tokens.ndim == 1, f"{where}: model_input must be one list of ids.")
    require("target_tokens" in inputs, f"{where}: loss_fn_inputs has no 'target_tokens'. Add them.")
    fields = {}
    for key, value in inputs.items():
        name = _NAMES.get(key, key)
        values = as_numbers(value.to_torch() if hasattr(value, "to_torch") else value, name, where)
        if name in CLIP_THRESHOLDS and values.numel() == 1:
            values = values.reshape(()).expand_as(tokens)
        if values.shape == tokens.shape:
            fields[name] = torch.cat([values.new_zeros(1), values])
        else:
            # A custom loss may read any other key from the datum itself.
            require(
                key not in (*_ALWAYS_READ, "logprobs", "advantages"),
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
        is_sampled = (fields["sampling_logprobs"] != 0) | (fields["advantages"] != 0)
        if "sequence_ratio_mask" in fields:
            is_sampled |= fields["sequence_ratio_mask"] != 0
        return is_sampled.float()
    ones = torch.ones(len(fields["targets"]))
    mask = fields.pop("mask", ones)
    return torch.where(mask != 0, mask * fields.pop("weights", ones), 0)
