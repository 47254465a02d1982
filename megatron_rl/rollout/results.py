"""Turns what the user's function returned or raised into an episode's samples."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megatron_rl.base.errors import brief, require
from megatron_rl.rollout.chat import Chat
from megatron_rl.rollout.episodes import Episode
from megatron_rl.rollout.turns import CONTEXT_IS_FULL, TurnSampler
from megatron_rl.types.samples import Sample, as_sample


def samples_of(result: object, chat: Chat, turns: TurnSampler) -> list[Sample]:
    """Make the samples of an episode function that was given `chat`, and returned `result`."""
    require(
        result is not None or chat.replies or not any(turn.completion.tokens for turn in turns.received()),
        "rl.episode: the model spoke only in chats from chat.new, which are not trained unless you return them.",
    )
    where = f"rl.episode's sample of {chat.prompt.where}"
    rows = _rows_of(chat if result is None else result)
    if "reward" in vars(chat) and not any("reward" in row for row in rows):  # The chat was not returned.
        rows[-1] = {**rows[-1], "reward": chat.reward}
    samples = [as_sample(row, where) for row in rows]
    return samples if "turn_rewards" in samples[-1] else [turns.renumbered(sample) for sample in samples]


def is_full_context(error: BaseException) -> bool:
    """Tell whether the endpoint's error for a full context caused an exception, or all those of a task group."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_full_context, error.exceptions))
    cause = error.__cause__  # An exception that merely came while handling another has none.
    return CONTEXT_IS_FULL in str(error) or (cause is not None and cause is not error and is_full_context(cause))


def fail(episode: Episode, what: str, error: BaseException, redacted: Callable[[str], str] = str) -> None:
    """Give an episode the error of the user's function as its failure, and its bare prompt as its sample."""
    prompt = episode.prompt
    zeros = [0] * len(prompt.tokens)
    fields = {"tokens": prompt.tokens, "loss_mask": zeros, "sampling_logprobs": zeros}
    episode.samples = [as_sample(fields, prompt.where)]
    users_frames = error.__traceback__.tb_next if error.__traceback__ else None
    lines = traceback.format_exception(type(error), error, users_frames)
    episode.failure = redacted(f"{prompt.where}: {what}.\n{''.join(lines).rstrip()}")


def _rows_of(result: object) -> list[Mapping[str, object]]:
    """List the samples' fields in what an episode function returned."""
    parts: Sequence[Any] = result if isinstance(result, list | tuple) else [result]
    require(
        parts and all(isinstance(part, Chat | Mapping) for part in parts),
        f"rl.episode: it returned {brief(result)}. Return nothing, a chat, a sample or a list of these; a reward "
        "goes in chat.reward.",
    )
    return [row for part in parts for row in (part.as_samples() if isinstance(part, Chat) else [part])]
