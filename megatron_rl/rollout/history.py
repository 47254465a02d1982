"""Keeps the turns of one chat, and makes samples of them. Each sampled token has a loss in exactly one sample."""

import copy
from collections.abc import Mapping

from megatron_rl.rollout.turns import Turn, TurnSampler
from megatron_rl.text.chat_template import Messages


class History:
    """The turns that were sampled for one chat, by `Chat.reply` or for a client of its endpoint."""

    def __init__(self, sampler: TurnSampler, options: Mapping[str, object]) -> None:
        self.sampler = sampler
        self.options = options  # the row's variables for the chat template
        self.is_full = False  # whether the latest request found no room in seq_length
        self._turns: set[Turn] = set()

    def add(self, turns: list[Turn], asked_at: int) -> None:
        """Keep the turns of one request, which reached whoever asked. `asked_at` was the sampler's `clock` then."""
        self.sampler.receive(turns, asked_at)
        self.is_full = not turns[0].completion.tokens
        if not self.is_full:
            self._turns.update(turns)

    def turns(self) -> list[Turn]:
        """List the turns in the order in which they were asked for."""
        return [turn for turn in self.sampler.received() if turn in self._turns]

    def samples(self) -> list[dict[str, object]]:
        """Make a sample for each turn that no other follows. A turn that several hold is trained in the last."""
        samples = []
        trained: set[Turn] = set()
        for last in reversed(self.turns()):
            if last not in trained:
                path = [*last.context.earlier_turns(), last]
                samples.append(self._sample(path, trained))
                trained.update(path)
        return samples[::-1]

    def _sample(self, path: list[Turn], masked: set[Turn]) -> dict[str, object]:
        tokens: list[int] = []
        mask: list[int] = []
        logprobs: list[float] = []
        numbers: list[int] = []
        for turn in path:
            added, sampled, is_trained = turn.context.added_ids, turn.completion.tokens, int(turn not in masked)
            tokens += added + sampled
            mask += [0] * len(added) + [is_trained] * len(sampled)
            logprobs += [0.0] * len(added) + [logprob * is_trained for logprob in turn.completion.logprobs]
            numbers += [0] * len(added) + [turn.number * is_trained] * len(sampled)
        options = path[0].context.prompt.options
        transcript = {"prompt": path[0].context.prompt.messages, "completion": self._completion(path)}
        return {
            "tokens": tokens,
            "loss_mask": mask,
            "sampling_logprobs": logprobs,
            "token_turns": numbers,
            "truncated": path[-1].completion.truncated,
            "transcript": copy.deepcopy(transcript),
        } | ({"chat_template_kwargs": dict(options)} if options else {})

    def _completion(self, path: list[Turn]) -> Messages:
        """List the messages from the model's first turn on. Its own hold its text as it was sampled."""
        messages: Messages = []
        opening = ""
        for turn in path:
            if turn.continued:
                messages.pop()
            else:
                added = [{k: v for k, v in one.items() if k != "tool_call_id"} for one in turn.context.messages]
                opening = added.pop()["content"] if added and added[-1]["role"] == "assistant" else ""
                messages += added
            messages.append({"role": "assistant", "content": opening + self.sampler.decode(turn.whole_ids)})
        return messages
