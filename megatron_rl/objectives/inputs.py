"""What an objective needs, and what supplies each. The one home of those rules."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from megatron_rl.base.errors import InputError, nearest, require
from megatron_rl.head.chunk import Request
from megatron_rl.objectives.advantages import Advantage
from megatron_rl.objectives.tokens import Tokens
from megatron_rl.objectives.weighted_sum import WeightedSum
from megatron_rl.types.samples import BEHAVIOUR, SAMPLING_TOP_K, Sample

Role = Literal["policy", "reference", "teacher", "critic"]  # of a model that can run a pass
Supplier = Literal["sample", "estimator", "policy", "reference", "teacher", "critic"]

_SCORED_BY: dict[str, Role] = {"reference_logprobs": "reference", "teacher_logprobs": "teacher", "old_values": "critic"}


@dataclass(frozen=True)
class Need:
    """Says of one field who reads it, and what supplies it for a sample that lacks it."""

    user: str
    supplier: Supplier = "sample"
    stand_in: str | None = None  # another field that will do


class Inputs:
    """The fields that an objective reads, and their suppliers, given the `models` at hand. It computes no field.

    What the training pass itself supplies is no need: log-probs, entropy, a live teacher's scores, and with
    `on_policy` the old log-probs.
    """

    def __init__(
        self,
        total: WeightedSum,
        advantage: Advantage | None,
        *,
        models: Collection[Role] = (),
        given: Container[str] = (),
        on_policy: bool = False,
    ) -> None:
        self._total = total
        self._models = models
        self.live_teacher = total.teaching is not None and "teacher" in models
        self.on_policy = on_policy and total.correction is None and "old_logprobs" not in given
        self.needs = self._of_terms() | self._of_correction() | self._of_stored_teacher()
        self.estimator = advantage if "advantages" in self.needs and "advantages" not in given else None
        self.estimator_needs: dict[str, Need] = {}
        if self.estimator is not None:
            for name in self.needs.keys() & set(self.estimator.gives):
                self.needs[name] = Need(self.needs[name].user, "estimator")
            self.estimator_needs = {name: self._need(name, "the advantage") for name in self.estimator.needs}

    def _need(self, name: str, user: str) -> Need:
        if name in _SCORED_BY and _SCORED_BY[name] in self._models:
            return Need(user, _SCORED_BY[name])
        return Need(user, stand_in="sampling_logprobs" if name == "old_logprobs" else None)

    def _of_terms(self) -> dict[str, Need]:
        from_this_pass = {"logprobs", "entropy"}
        if self.live_teacher:
            from_this_pass.add("teacher_logprobs")
        if self.on_policy:
            from_this_pass.add("old_logprobs")
        needs = {}
        for term in self._total.terms:
            for name in term.needs:
                require(
                    not hasattr(Tokens, name),
                    f"losses.{term.name}: tokens.{name} is worked out for every loss, so it can't be a sample's "
                    "field. Leave it out of `needs`, or give your field another name.",
                )
                if name not in from_this_pass:
                    needs[name] = self._need(name, f"the loss '{term.name}'")
        return needs

    def _of_correction(self) -> dict[str, Need]:
        if self._total.correction is None:
            return {}
        needs = {"sampling_logprobs": Need("rollout_correction")}
        if not self._total.bypass:  # It measures the gap between the two, so neither may stand in for the other.
            needs["old_logprobs"] = Need("rollout_correction", "policy" if "policy" in self._models else "sample")
        return needs

    def _of_stored_teacher(self) -> dict[str, Need]:
        teaching = self._total.teaching
        if teaching is None or self.live_teacher:
            return {}
        if teaching.stored is None:
            raise InputError(
                f"losses.distill: support {teaching.support} needs a live teacher. Give a teacher, or use support "
                "teacher_top_k with samples that hold the teacher's top-k."
            )
        return dict.fromkeys(teaching.stored, Need("the loss 'distill', without a live teacher,"))

    @property
    def passes(self) -> dict[str, Supplier]:
        """The fields that a model's own pass fills in beforehand, with that model."""
        needs = self.needs | self.estimator_needs
        return {name: need.supplier for name, need in needs.items() if need.supplier not in ("sample", "estimator")}

    @property
    def from_samples(self) -> set[str]:
        return {name for name, need in (self.needs | self.estimator_needs).items() if need.supplier == "sample"}

    def uses(self, model: Role) -> bool:
        in_the_step = {"teacher": self.live_teacher, "critic": self._total.reads_values}
        return model in self.passes.values() or in_the_step.get(model, False)

    def request(self, base: Request) -> Request:
        """Add to the request `base` what the terms need of the head."""
        teaching = self._total.teaching
        base = replace(base, needs_whole_vocabulary=any(term.whole_vocabulary for term in self._total.terms))
        return base if teaching is None else teaching.request(base, live=self.live_teacher)

    def with_outputs(self, columns: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return all that the terms can read: the samples' columns, and the outputs of this pass."""
        for name in outputs.keys() & self.needs.keys():
            raise InputError(
                f"'{name}' is a sample field that {self.needs[name].user} needs, and also an output of the model, "
                "which would replace it. Give the field another name, or leave it out of `needs`."
            )
        known = {**columns, **outputs}
        if self.on_policy and "logprobs" in outputs:
            known["old_logprobs"] = outputs["logprobs"].detach()
            known.setdefault("sampling_logprobs", known["old_logprobs"])
        return known

    def check(self, sample: Sample) -> None:
        """Name a missing field before any pass runs."""
        if not sample.live.any():
            return
        if sample.get("other_distribution") and not self.needs.keys().isdisjoint({"advantages", *BEHAVIOUR}):
            raise InputError(
                f"{sample.where}: it was drawn greedily, at another temperature than the policy's, or from a cut "
                "whose ids the sampler did not return, so a policy gradient from it would be biased. Sample at the "
                "policy's temperature to train, and give start_servers your top_p and top_k."
            )
        require(
            not (self._total.couples and "kept_ids" in sample),
            f"{sample.where}: it has kept_ids, but dpo compares log-probs over the whole vocabulary. Remove that "
            "field, and any log-probs that were computed with it.",
        )
        for name, need in unmet(self.needs, sample).items():
            if sample.ignores(name):
                continue
            wanted = f"'{need.stand_in}' or '{name}'" if need.stand_in else f"'{name}'"
            hint = f" It has '{match}'." if (match := nearest(name, sample, cutoff=0.8)) else ""
            remedy = "Add the field, or change the losses."
            if name == "old_logprobs" and not need.stand_in:
                remedy = "Fill them in from hooks.logprobs(samples), or set bypass_mode."
            if name in SAMPLING_TOP_K:
                remedy = "Sample with top_logprobs, as in engine.sample(..., top_logprobs=8)."
            if name == "returns":
                remedy = "Set the advantage to gae, which gives them."
            raise InputError(f"{sample.where}: no {wanted}, which {need.user} needs.{hint} {remedy}")
        for name in unmet(self.estimator_needs, sample):
            raise InputError(
                f"{sample.where}: no 'advantages', which {self.needs['advantages'].user} needs, and no '{name}' to "
                "work them out from. Add one of the two, or change the losses."
            )

    def columns(self, kinds: Collection[frozenset[str]]) -> list[str]:
        """List the columns to load for samples with these fields: the needed ones, and optional ones that are given."""
        optional = {"rollout_is_weights"}
        for term in self._total.terms:
            optional.update(term.optional, [term.mask])
        names = {"targets", "loss_mask", *self.needs}
        names |= {name for name in optional if any(name in kind for kind in kinds)}
        wants_ratio = not names.isdisjoint({"advantages", *BEHAVIOUR})
        if wants_ratio and all(not kind.isdisjoint(BEHAVIOUR) for kind in kinds):
            names |= set(BEHAVIOUR)
        return sorted(names)


def unmet(needs: Mapping[str, Need], fields: Container[str]) -> dict[str, Need]:
    """Return the needed fields that `fields` lacks and that no model could supply."""
    return {
        name: need
        for name, need in needs.items()
        if need.supplier == "sample" and name not in fields and not (need.stand_in and need.stand_in in fields)
    }
