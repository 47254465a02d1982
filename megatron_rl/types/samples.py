"""Samples, and their validation.

Entry i of every per-token field describes token i given the tokens before it, so entry 0 carries no loss.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_rl.base.errors import InputError, brief, nearest, require
from megatron_rl.types.kept import KEPT, KeptIds, read_kept_ids
from megatron_rl.types.sampling import ABSENT

_PER_TOKEN = (
    "sampling_logprobs", "old_logprobs", "reference_logprobs", "teacher_logprobs", "teacher_spans", "targets",
    "loss_mask",
)  # fmt: skip
_PER_TOKEN_OR_SAMPLE = ("advantages", "rollout_is_weights")
_PER_SAMPLE = ("reward", "distill_mask")
STORED_TOP_K = ("teacher_topk_ids", "teacher_topk_logprobs")
SAMPLING_TOP_K = ("sampling_topk_ids", "sampling_topk_logprobs")
TOP_K = (*STORED_TOP_K, *SAMPLING_TOP_K)
IDS = ("tokens", "targets", "teacher_prompt_tokens", "teacher_topk_ids", "sampling_topk_ids")
FIELDS = (
    "tokens", "teacher_prompt_tokens", "group", "turn_rewards", "token_turns",
    *_PER_TOKEN, *_PER_TOKEN_OR_SAMPLE, *_PER_SAMPLE, *TOP_K, *KEPT,
)  # fmt: skip
BEHAVIOUR = ("old_logprobs", "sampling_logprobs")  # of the policy that a ratio is taken against
UNTAUGHT = -1  # in `teacher_spans`. A token alone in its span has 0, and a longer span has a number of its own.
ROUTES = "routed_experts"
OPTIONAL_WEIGHTS = ("rollout_is_weights", "distill_mask")  # 1 where a sample has none
CLIP_THRESHOLDS = ("clip_low_threshold", "clip_high_threshold")
OVERRIDES = (*CLIP_THRESHOLDS, "sequence_ratio_mask")  # NaN where a sample has none, so that the loss's own rule holds

_OTHER_MASKS = {"mask", "response_mask", "completion_mask", "action_mask", "assistant_masks", "labels", "weights"}


class Sample(Mapping[str, Any]):
    """One validated sequence: a read-only mapping whose known fields are CPU tensors. Other fields are kept."""

    def __init__(self, fields: Mapping[str, object], where: str) -> None:
        self._fields: dict[str, Any] = dict(fields)
        self.where = where

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Sample({self._fields})"

    @property
    def length(self) -> int:
        return len(self["tokens"])

    @cached_property
    def live(self) -> Tensor:
        """A mask of the tokens that carry a loss."""
        return self["loss_mask"] != 0

    @property
    def kept(self) -> KeptIds:
        """The ids that each token was drawn from, which are none unless the sample has `kept_ids`."""
        return KeptIds(self["kept_ids"], self["kept_counts"]) if "kept_ids" in self else KeptIds.none(self.length)

    def ignores(self, name: str) -> bool:
        """Say whether the field goes unread, as a teacher's fields do in a sample that is not distilled."""
        return name.startswith("teacher_") and bool(self.get("distill_mask") == 0)

    def updated(self, **fields: object) -> "Sample":
        return Sample(self._fields | fields, self.where)

    def per_token(self, name: str) -> Tensor:
        """Return a field with one entry a token. One number for the whole sample is repeated."""
        values = self[name]
        values = values.detach().cpu() if isinstance(values, Tensor) else as_numbers(values, name, self.where)
        if values.ndim == 0:
            return values.expand(self.length)
        _check_length(values, name, self.length, self.where)
        return values

    def at_loss_tokens(self, name: str) -> Tensor:
        """Return a field at the loss tokens alone, so that junk under the mask goes no further."""
        values = self.per_token(name)[self.live]
        if not values.isfinite().all():
            entry = self.live.nonzero()[(~values.isfinite()).nonzero()[0, 0]].item()
            raise InputError(f"{self.where}: {name}[{entry}] is not a finite number. Correct it, or mask that token.")
        return values

    def spread(self, values: Tensor) -> Tensor:
        """Turn one value a loss token into one a token, with zeros wherever there is no loss."""
        return values.new_zeros(self.length, *values.shape[1:]).index_put_((self.live,), values)

    def unmasked(self) -> "Sample":
        return self.updated(loss_mask=(torch.arange(self.length) > 0).float())

    def keeping(self, kept: Tensor) -> "Sample":
        """Return the sample with only these loss tokens in its mask. A teacher still reads the others."""
        fields = {"loss_mask": self["loss_mask"] * kept}
        if "teacher_prompt_tokens" in self and kept.any():
            skipped = self["tokens"][self.live.nonzero().min() : kept.nonzero().min()]
            fields["teacher_prompt_tokens"] = torch.cat([self["teacher_prompt_tokens"], skipped])
        return self.updated(**fields)

    def as_teacher_reads(self) -> "Sample":
        """Return the teacher's view of the sample: `teacher_prompt_tokens`, if given, replaces the prompt."""
        if "teacher_prompt_tokens" not in self or not self.live.any():
            return self
        prompt, start = self["teacher_prompt_tokens"], int(self.live.nonzero().min())
        mask = torch.cat([torch.zeros(len(prompt)), self["loss_mask"][start:]])
        return Sample({"tokens": torch.cat([prompt, self["tokens"][start:]]), "loss_mask": mask}, self.where)

    def to_json(self) -> dict[str, object]:
        fields = {name: value.tolist() if isinstance(value, Tensor) else value for name, value in self.items()}
        for name in set(TOP_K) & fields.keys():
            fields[name] = [row if live else [] for row, live in zip(fields[name], self.live.tolist(), strict=True)]
        if fields.pop("kept_counts", None) is not None:
            fields["kept_ids"] = self.kept.as_lists()
        return fields


def as_sample(item: object, where: str) -> Sample:
    if isinstance(item, Sample):
        return item
    if not isinstance(item, Mapping):
        raise InputError(f'{where}: expected an object like {{"tokens": [...]}}, got {brief(item)}.')
    fields = {name: value for name, value in item.items() if value is not None}
    for name in fields.keys() - set(FIELDS):
        match = nearest(name, FIELDS, cutoff=0.88)
        require(match is None or match in fields, f"{where}: unknown field '{name}'. Did you mean '{match}'?")
    require("tokens" in fields, f"{where}: no 'tokens' field. Give the token ids of the prompt and the response.")
    if "loss_mask" not in fields and (others := fields.keys() & _OTHER_MASKS):
        raise InputError(
            f"{where}: '{min(others)}' is not read as a mask, so every token would be trained. Give 'loss_mask', with "
            "1 on the tokens to train and 0 on the rest."
        )
    for name in fields.keys() & set(FIELDS) - {"group", *KEPT}:
        fields[name] = as_numbers(_fill_rows(fields[name]) if name in TOP_K else fields[name], name, where)
    _check_shapes(fields, where)
    mask = fields["loss_mask"].clone() if "loss_mask" in fields else torch.ones(len(fields["tokens"]))
    require((mask.isfinite() & (mask >= 0)).all(), f"{where}: loss_mask must hold finite weights of 0 or more.")
    mask[0] = 0
    if not fields.keys().isdisjoint(KEPT):
        targets = fields.get("targets", fields["tokens"])
        kept = read_kept_ids(fields.get("kept_ids"), fields.get("kept_counts"), targets, mask != 0, where)
        fields |= kept.as_fields()
    sample = Sample(fields | {"loss_mask": mask}, where)
    if "turn_rewards" in sample:
        check_turns(sample)
    if "sampling_topk_ids" in sample:
        _check_sampling_top_k(sample)
    return sample


def _check_sampling_top_k(sample: Sample) -> None:
    """Refuse a sampler's top-k that is no part of a distribution. Its mass has room for half precision."""
    ids_NK, logprobs_NK = (sample[name][sample.live] for name in SAMPLING_TOP_K)
    ids_NK = torch.where(logprobs_NK > ABSENT, ids_NK, -1).sort(1).values
    is_repeated = ((ids_NK.diff(dim=1) == 0) & (ids_NK[:, 1:] >= 0)).any()
    require(
        not is_repeated and not (logprobs_NK.exp().sum(1) > 1.05).any(),
        f"{sample.where}: a token's sampling_topk_ids must differ, and their probabilities add up to 1 at most. Give "
        f"log-probs, and {ABSENT:g} in spare slots.",
    )


def check_turns(sample: Sample) -> None:
    """Refuse `turn_rewards` unless they are finite, and `token_turns` gives each loss token one of their turns."""
    rewards, where = sample["turn_rewards"], sample.where
    require(
        rewards.ndim == 1 and rewards.isfinite().all(),
        f"{where}: turn_rewards must be a list with one finite number for each turn of the episode.",
    )
    require(
        "token_turns" in sample and sample["token_turns"].shape == (sample.length,),
        f"{where}: rewards for turns need token_turns, the number of each token's turn, as chat.as_sample() gives it.",
    )
    require(
        (sample["token_turns"][sample.live] < len(rewards)).all(),
        f"{where}: token_turns goes past the {len(rewards)} turns of turn_rewards. Number the turns from 0.",
    )


def _check_shapes(fields: dict[str, Any], where: str) -> None:
    for name in fields.keys() & {"tokens", "teacher_prompt_tokens"}:
        require(fields[name].ndim == 1 and len(fields[name]), f"{where}: {name} must be a non-empty list of ids.")
    for name in fields.keys() & set(_PER_SAMPLE):
        require(fields[name].ndim == 0 and fields[name].isfinite(), f"{where}: {name} must be one finite number.")
    for name in fields.keys() & {*_PER_TOKEN, *_PER_TOKEN_OR_SAMPLE, *TOP_K}:
        if fields[name].ndim == 0 and name in _PER_TOKEN_OR_SAMPLE:
            continue
        rank, entry = (2, "list") if name in TOP_K else (1, "number")
        require(fields[name].ndim == rank, f"{where}: {name} must be a list with one {entry} a token.")
        _check_length(fields[name], name, len(fields["tokens"]), where)
    for pair in (STORED_TOP_K, SAMPLING_TOP_K):
        shapes = {fields[name].shape if name in fields else None for name in pair}
        require(len(shapes) == 1, f"{where}: give {' and '.join(pair)} together, in the same shape.")
    if "teacher_spans" in fields:
        spans = fields["teacher_spans"].nan_to_num()
        require(
            ((spans == spans.round()) & (spans >= UNTAUGHT) & (spans <= len(spans))).all(),
            f"{where}: teacher_spans must hold whole numbers from {UNTAUGHT} to the number of tokens.",
        )
    group = fields.get("group", 0)
    if isinstance(group, Tensor | np.generic):
        group = fields["group"] = group.tolist()
    require(isinstance(group, str | int | float), f"{where}: group must be a number or text, got {brief(group)}.")


def _check_length(values: Tensor, name: str, length: int, where: str) -> None:
    require(
        len(values) == length,
        f"{where}: {name} has {len(values)} entries but tokens has {length}. "
        "Give one entry a token, the prompt's included; the library does the shift.",
    )


def _fill_rows(rows: object) -> object:
    """Fill the top-k rows that were left empty with NaN. That is allowed only where there is no loss."""
    if not isinstance(rows, list) or not all(row is None or isinstance(row, list) for row in rows):
        return rows
    width = max((len(row) for row in rows if row), default=0)
    return [row or [np.nan] * width for row in rows]


def as_numbers(value: object, name: str, where: str) -> Tensor:
    try:
        if isinstance(value, Tensor):
            numbers = value.detach().cpu().double()
        else:
            numbers = torch.from_numpy(np.array(value, dtype=np.float64))
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{where}: {name} must hold numbers, in rows of one length; got {brief(value)}.") from None
    if name not in (*IDS, "token_turns"):
        return numbers if name in ("reward", "turn_rewards") else numbers.float()
    if name in TOP_K:
        numbers = numbers.nan_to_num(nan=0.0)
    valid = (numbers == numbers.round()) & (numbers >= 0) & (numbers < 2**31)
    if not valid.all():
        raise InputError(f"{where}: {name} must hold whole numbers from 0 up, but has {numbers[~valid][0].item():g}.")
    return numbers.long()


def check_ids(sample: Sample, vocab_size: int) -> None:
    for name in (*IDS, "kept_ids"):
        if name in sample and sample[name].numel() and (largest := int(sample[name].max())) >= vocab_size:
            raise InputError(
                f"{sample.where}: {name} holds the id {largest}, but the vocabulary has {vocab_size} ids. "
                "Tokenize with this model's tokenizer."
            )
