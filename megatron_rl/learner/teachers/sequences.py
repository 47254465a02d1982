"""Turns a sample into the sequences that a teacher scores, and those scores into the sample's fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from megatron_rl.base.errors import InputError, brief, require
from megatron_rl.learner.teachers.servers import Scores
from megatron_rl.text.messages import from_json, read_messages
from megatron_rl.text.translation.translator import Span, Translator
from megatron_rl.types.samples import STORED_TOP_K, UNTAUGHT, Sample

SCORED = "teacher_scored"  # It marks a sample that this run's teacher has scored, and holds the top_k.
_SCORE_FIELDS = ("teacher_logprobs", "teacher_spans", *STORED_TOP_K)


@dataclass(frozen=True)
class TeacherInput:
    """What a teacher reads for one sample."""

    sequences: list[tuple[np.ndarray, np.ndarray]]  # ids, with a mask of those to score
    spans: list[Span] | None = None  # for a teacher with another tokenizer


def teacher_input(sample: Sample, translator: Translator | None, most_tokens: int) -> TeacherInput:
    """Write a sample that has loss tokens as its teacher reads it."""
    live = sample.live
    require(
        sample.get("targets", sample["tokens"])[live].equal(sample["tokens"][live]),
        "its targets are not its tokens, which are all that this teacher can score. Leave targets out.",
    )
    if translator is None:
        read = sample.as_teacher_reads()
        length = int(read.live.nonzero().max()) + 1
        require(length <= most_tokens, f"it has {length} tokens, but its teacher reads {most_tokens}. Shorten it.")
        return TeacherInput([(read["tokens"][:length].numpy(), read.live[:length].numpy())])
    require(
        "teacher_prompt_tokens" not in sample,
        "teacher_prompt_tokens are the student's ids, and its teacher has another tokenizer. Give teacher_messages.",
    )
    messages = None
    if "teacher_messages" in sample:
        messages = read_messages(from_json(sample["teacher_messages"]), "teacher_messages", set())
    options = from_json(sample.get("chat_template_kwargs", {}))
    if not isinstance(options, Mapping):
        raise InputError(f"chat_template_kwargs must hold keys and values, got {brief(options)}.")
    translation = translator.translate(sample["tokens"].tolist(), live.tolist(), messages, options, most_tokens)
    sequences = [(np.array(tokens), np.zeros(len(tokens), bool)) for tokens in translation.sequences]
    for span in translation.spans:
        sequences[span.sequence][1][span.teacher.start : span.teacher.stop] = True
    return TeacherInput(sequences, translation.spans)


def as_model_input(tokens: np.ndarray, live: np.ndarray) -> Sample:
    """Make a sample of one of a teacher's sequences."""
    return Sample({"tokens": torch.tensor(tokens), "loss_mask": torch.tensor(live).float()}, "a teacher's sequence")


def with_scores(sample: Sample, spans: Sequence[Span] | None, scores: Sequence[Scores], top_k: int) -> Sample:
    """Return the sample with the scores of each of the teacher's sequences, in place of any that it had."""
    fields = {name: value for name, value in sample.items() if name not in _SCORE_FIELDS} | {SCORED: top_k}
    if spans is None:
        logprobs_NJ, ids_NK = map(torch.tensor, scores[0])
        fields["teacher_logprobs"] = sample.spread(logprobs_NJ[:, 0].float())
        if top_k:
            fields["teacher_topk_logprobs"] = sample.spread(logprobs_NJ[:, 1:].float())
            fields["teacher_topk_ids"] = sample.spread(ids_NK.long())
        return Sample(fields, sample.where)

    # The spans' tokens are the scored ones, in order.
    teacher_logprobs = iter([logprob for logprobs_NJ, _ in scores for logprob in logprobs_NJ[:, 0].tolist()])
    logprobs, numbers = [0.0] * sample.length, [UNTAUGHT] * sample.length
    number = 0
    for span in spans:
        logprobs[span.student.start] = sum(next(teacher_logprobs) for _ in span.teacher)
        number += len(span.student) > 1
        for place in span.student:
            numbers[place] = number if len(span.student) > 1 else 0
    fields |= {"teacher_logprobs": torch.tensor(logprobs), "teacher_spans": torch.tensor(numbers).float()}
    return Sample(fields, sample.where)
