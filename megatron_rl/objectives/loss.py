"""The base class of losses, and their registry."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar

from torch import Tensor

from megatron_rl.base.errors import require
from megatron_rl.base.registry import Registry
from megatron_rl.objectives.metrics import Metric
from megatron_rl.objectives.terms import Term
from megatron_rl.objectives.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class Loss:
    """The base class of losses, which give a value for each token. A subclass's fields are its options."""

    weight: float = 1.0

    needs: ClassVar[Any] = ()
    """The names of the sample fields that it reads. With "advantages" it is a policy loss."""

    sequence_level: ClassVar[Any] = False
    """True if it calls `Tokens.sequence_sum` or `sequence_mean`. The head then takes a second pass."""

    scales_with_advantage: ClassVar[bool] = False
    """True if a sequence whose advantages are all 0 has no gradient, so that its backward work may be skipped."""

    clips_ratio: ClassVar[Any] = False
    """True if it bounds its ratio to the old policy, which the rollout correction's `bypass_mode` relies on."""

    ratio_against_sampler: ClassVar[Any] = None
    """True if its ratio is against the sampler, so that the rollout correction's weights would count that gap twice.

    By default, that is so if it needs `sampling_logprobs` and not `old_logprobs`.
    """

    sampling_top_k: ClassVar[Any] = 0
    """How many of each token's likeliest ids a run asks its sampler for, if `needs` has `sampling_topk_ids`."""

    whole_vocabulary: ClassVar[Any] = False
    """True if its `logprobs` and `entropy` are over the whole vocabulary, even in a sample that has `kept_ids`."""

    def per_token(self, tokens: Tokens) -> Tensor:
        """Compute one value for each of the tokens, which may be any part of the batch."""
        raise NotImplementedError(f"{type(self).__name__} must define per_token(self, tokens).")

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        """Return further numbers to report, each with its way of reducing over the global batch."""
        return {}

    def as_term(self, name: str) -> Term:
        require(not isinstance(self.needs, str), f"losses.{name}: `needs` must be a tuple: ({self.needs!r},).")
        against_sampler = self.ratio_against_sampler
        if against_sampler is None:
            against_sampler = "sampling_logprobs" in self.needs and "old_logprobs" not in self.needs
        return Term(
            name=name,
            weight=self.weight,
            per_token=self.per_token,
            metrics=self.metrics,
            needs=tuple(self.needs),
            sequence_level=self.sequence_level,
            scales_with_advantage=self.scales_with_advantage,
            clips_ratio=self.clips_ratio,
            ratio_against_sampler=against_sampler,
            corrected="advantages" in self.needs,
            sampling_top_k=self.sampling_top_k,
            whole_vocabulary=self.whole_vocabulary,
        )


LOSSES: Registry[type[Loss]] = Registry("loss")
register_loss = LOSSES.register


def loss_defaults() -> dict[str, dict[str, object]]:
    """Return every registered loss's name, with those of its options that have a default."""
    return {
        name: {option.name: option.default for option in fields(cls) if option.default is not MISSING}
        for name, cls in LOSSES.items()
    }
