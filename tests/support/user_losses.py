"""Losses as a user would add them. Being registered, they join the tests of every loss."""

from dataclasses import dataclass

from megatron_rl import Loss, register_loss


@register_loss("squared_sequence_gap")
@dataclass(frozen=True, kw_only=True)
class SquaredSequenceGap(Loss):
    """Its gradient flows through a sum over CP."""

    needs = ("reference_logprobs",)
    sequence_level = True

    def per_token(self, tokens):
        return tokens.sequence_mean(tokens.logprobs - tokens.reference_logprobs).square()
