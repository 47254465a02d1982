"""Prepares each finished episode for its teacher, and calls a teacher's servers while other episodes still sample."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_rl.base.http import gather_or_cancel
from megatron_rl.data.formats import Prompt
from megatron_rl.distributed import event_loop
from megatron_rl.learner.teachers.scoring import ScoringTeachers
from megatron_rl.rollout.episodes import Episode
from megatron_rl.text.tokenizer import Tokenizer
from megatron_rl.text.translation.replies import trained_stretches
from megatron_rl.types.samples import Sample


@dataclass(frozen=True, kw_only=True)
class TeacherCalls:
    """Starts and finishes the teachers' work on episodes. No rank communicates."""

    teachers: ScoringTeachers
    top_k: int
    calls_servers: bool  # False if a teacher's prompt is written only after the rewards
    names_teachers: bool
    adds_messages: bool  # for a teacher with another tokenizer
    uses_template: bool  # whether a prompt of plain text is a user's message
    tokenizer: Tokenizer
    stop_ids: Sequence[int]

    def start(self, episode: Episode) -> None:
        """Start on an episode that has its samples, unless that has been done. Any thread may call it."""
        if episode.taught is None:
            samples = (self._taught(sample, episode.prompt) for sample in episode.samples)
            episode.taught = event_loop.submit(gather_or_cancel(samples))

    async def finish(self, episodes: Sequence[Episode]) -> None:
        """Wait for the teachers, and replace the episodes' samples by those with their scores."""
        taught = await gather_or_cancel(asyncio.wrap_future(one.taught) for one in episodes if one.taught)
        for episode, samples in zip(episodes, taught, strict=True):
            episode.samples = samples

    async def _taught(self, sample: Sample, prompt: Prompt) -> Sample:
        if self.names_teachers:
            sample = sample.updated(teacher=sample.get("teacher") or prompt.teacher)
        is_chat = self.uses_template or not isinstance(prompt.content, str)
        if self.adds_messages and is_chat and "teacher_messages" not in sample:
            sample = self._with_messages(sample, prompt)
        return await self.teachers.score_by_server(sample, self.top_k) if self.calls_servers else sample

    def _with_messages(self, sample: Sample, prompt: Prompt) -> Sample:
        """Add the conversation of a chat, or of one reply to the prompt. That of other samples is not known."""
        if "transcript" in sample:
            messages = [*sample["transcript"]["prompt"], *sample["transcript"]["completion"]]
            last_given = len(sample["transcript"]["prompt"]) - 1
            if [message["role"] for message in messages[last_given:][:2]] == ["assistant"] * 2:
                messages[last_given : last_given + 2] = [_continued(*messages[last_given : last_given + 2])]
            return sample.updated(teacher_messages=messages)
        tokens, stretches = sample["tokens"].tolist(), trained_stretches(sample.live.tolist())
        if len(stretches) != 1 or tokens[: stretches[0].start] != prompt.tokens:
            return sample
        messages = list(prompt.conversation.messages)
        if prompt.conversation.opening is not None:
            said = tokens[stretches[0].start : stretches[0].stop]
            text = self.tokenizer.decode(said[:-1] if said[-1] in self.stop_ids else said)
            messages[-1] = _continued(messages[-1], {"content": text})
        return sample.updated(teacher_messages=messages, chat_template_kwargs=dict(prompt.conversation.options))


def _continued(opening: dict[str, object], rest: dict[str, object]) -> dict[str, object]:
    """Join the words that a prompt put in the assistant's mouth to those that the model added."""
    return opening | {"content": f"{opening['content']}{rest['content']}"}
