"""Answers to one question, and their scores from the real scorer and its workers."""

from megatron_rl.data.formats import Prompt
from megatron_rl.rewards.inputs import RewardInput
from megatron_rl.rewards.registry import as_rewards
from megatron_rl.rewards.scorer import RewardScorer
from megatron_rl.text.conversation import Conversation


def responses_of(texts, columns=None):
    prompt = Prompt(Conversation("Question"), [1], columns or {}, "A", "row 1")
    return [RewardInput(prompt, text, [2], turns=[{"role": "assistant", "content": text}]) for text in texts]


def scored(rewards, responses, *, group_size=1, step=0):
    """Each response's failure, or else its first reward."""
    RewardScorer(as_rewards(rewards), 120).score(responses, step, group_size=group_size)
    return [response.failure or next(iter(response.rewards.values())) for response in responses]
