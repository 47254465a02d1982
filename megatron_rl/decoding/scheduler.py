"""The sequences that go through the model together. Every rank of a replica keeps the same account of them."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.attention.kv_cache import Cached, KVCache, Prefill
from megatron_rl.distributed.ranks import to_device
from megatron_rl.schedule.model import Model
from megatron_rl.types.sampling import Completion, Decodes, SamplingRequest

READ_TOKENS = 8192  # of new prompts in one step, which bounds its activations. A longer prompt goes alone.


@dataclass(eq=False)
class PromptGroup:
    """The requests that have one prompt. All but its last token are cached once; each sequence starts from that one."""

    prompt: tuple[int, ...]
    waiting: deque[tuple[int, SamplingRequest]]  # with their numbers
    running: int = 0

    @property
    def cached(self) -> tuple[int, ...]:
        return self.prompt[:-1]


@dataclass(eq=False)
class RunningRequest:
    """A request in flight."""

    number: int
    request: SamplingRequest
    group: PromptGroup
    generator: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class DecodeBatch:
    """What the model gets in one decoding step."""

    input_ids: Tensor
    context: Cached
    steps: list[tuple[int, int]]  # each sequence's number, and how many tokens it has drawn
    prompts: list[tuple[int, ...]]  # by their row in the store
    reading: Prefill | None


class Scheduler:
    """Up to `size` sequences. A sequence or a prompt lies in the row of its store that is its place in its list."""

    def __init__(self, model: Model, queue: deque[PromptGroup], size: int, tokenizer: Decodes | None) -> None:
        requests = [request for group in queue for _, request in group.waiting]
        self.running: list[RunningRequest] = []
        self.finished: dict[int, Completion] = {}
        self._groups: list[PromptGroup] = []
        self._queue = queue  # Cohorts share it.
        self._size = min(size, len(requests))
        self._tokenizer = tokenizer
        self._prompts = KVCache(model, min(size, len(queue)), max((len(group.cached) for group in queue), default=0))
        self._responses = KVCache(model, self._size, max((request.max_new_tokens for request in requests), default=0))

    def next_row(self, unit: int) -> DecodeBatch:
        """Let waiting requests take the free places, and lay out one step in a multiple of `unit` positions."""
        first = len(self._groups)
        self._admit()
        new = [group.cached for group in self._groups[first:]]
        reading = Prefill(new, first) if any(new) else None
        ids_S = torch.tensor([(one.tokens or one.group.prompt)[-1] for one in self.running], dtype=torch.long)
        if reading is not None:
            ids_S = torch.cat([ids_S, reading.ids_S])
        width = -(-max(1, len(ids_S)) // unit) * unit
        rows = {group: row for row, group in enumerate(self._groups)}
        context = Cached(
            self._prompts,
            self._responses,
            prompt_lengths=[len(group.cached) for group in self._groups],
            prompt_rows=[rows[one.group] for one in self.running],
            response_lengths=[len(one.tokens) for one in self.running],
            reading=reading,
            width=width,
        )
        steps = [(one.number, len(one.tokens)) for one in self.running]
        input_ids = to_device(F.pad(ids_S, (0, width - len(ids_S))))[None]
        return DecodeBatch(input_ids, context, steps, [group.prompt for group in self._groups], reading)

    def _admit(self) -> None:
        read = 0
        group = next((group for group in self._groups if group.waiting), None)
        while len(self.running) < self._size:
            if group is None or not group.waiting:
                if not self._queue or (read and read + len(self._queue[0].cached) > READ_TOKENS):
                    return
                group = self._queue.popleft()
                self._groups.append(group)
                read += len(group.cached)
            number, request = group.waiting.popleft()
            self.running.append(RunningRequest(number, request, group, np.random.default_rng(request.seed)))
            group.running += 1

    def take(self, drawn: list[list[float]]) -> None:
        """Each sequence's new id and its log-prob. A finished one's place goes to the last, so rows stay dense."""
        for row in reversed(range(len(self.running))):
            one = self.running[row]
            one.tokens.append(int(drawn[row][0]))
            one.logprobs.append(drawn[row][1])
            stopped = one.request.is_stopped(one.tokens, self._tokenizer)
            if stopped or len(one.tokens) == one.request.max_new_tokens:
                self.finished[one.number] = Completion(tokens=one.tokens, logprobs=one.logprobs, truncated=not stopped)
                one.group.running -= 1
                last = self.running.pop()
                if last is not one:
                    self.running[row] = last
                    self._responses.move(len(self.running), row, len(last.tokens))
        for row in reversed(range(len(self._groups))):
            if not (self._groups[row].running or self._groups[row].waiting):
                last_group = self._groups.pop()
                if row < len(self._groups):
                    self._groups[row] = last_group
                    self._prompts.move(len(self._groups), row, len(last_group.cached))

    @property
    def has_work(self) -> bool:
        return bool(self._groups or (self._queue and self._size))
