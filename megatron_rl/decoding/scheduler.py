"""Decides which requests go through the model together. Every rank of a replica makes the same decisions."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.attention.kv_cache import Cached, KVCache, Prefill
from megatron_rl.distributed.ranks import to_device
from megatron_rl.types.sampling import Completion, Decodes, SamplingRequest

# The most tokens of new prompts in one step, which bounds its activations. A longer prompt goes alone.
MAX_PREFILL_TOKENS = 8192


@dataclass(eq=False)
class PromptGroup:
    """The requests that have the same prompt, which is cached once for all of them."""

    prompt: tuple[int, ...]
    waiting: deque[tuple[int, SamplingRequest]] = field(default_factory=deque)  # with their ids
    running: int = 0

    @property
    def cached(self) -> tuple[int, ...]:
        """The prompt without its last token, which is each sequence's first input."""
        return self.prompt[:-1]


@dataclass(eq=False)
class RunningRequest:
    """A request that is being decoded, with the tokens that it has drawn so far."""

    id: int
    request: SamplingRequest
    group: PromptGroup
    generator: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def last_token(self) -> int:
        """The model's next input for this request."""
        return self.tokens[-1] if self.tokens else self.group.prompt[-1]


@dataclass(frozen=True)
class DecodeBatch:
    """The model's input for one decoding step."""

    input_ids: Tensor
    context: Cached
    progress: list[tuple[int, int]]  # each running request's id, and how many tokens it has drawn
    prompts: list[tuple[int, ...]]  # by their row in the cache
    prefill: Prefill | None


class Scheduler:
    """Keeps up to `size` requests running, and owns their caches for the layers with the given numbers.

    All schedulers of a replica take groups from the same `queue`. A running request's or a prompt's row in its cache
    is its index in its list.
    """

    def __init__(self, layers: Sequence[int], queue: deque[PromptGroup], size: int, tokenizer: Decodes | None) -> None:
        requests = [request for group in queue for _, request in group.waiting]
        self.running: list[RunningRequest] = []
        self._groups: list[PromptGroup] = []
        self._queue = queue
        self._size = min(size, len(requests))
        self._tokenizer = tokenizer
        longest_prompt = max((len(group.cached) for group in queue), default=0)
        longest_response = max((request.max_new_tokens for request in requests), default=0)
        self._prompts = KVCache(layers, min(size, len(queue)), longest_prompt)
        self._responses = KVCache(layers, self._size, longest_response)

    @property
    def has_work(self) -> bool:
        """Whether this scheduler has unfinished requests, or could take some from the queue."""
        return bool(self._groups or (self._queue and self._size))

    def next_batch(self, multiple: int) -> DecodeBatch:
        """Start the waiting requests that there is room for, and lay out one step, padded to a `multiple`."""
        first_new = len(self._groups)
        self._admit()
        new_prompts = [group.cached for group in self._groups[first_new:]]
        prefill = Prefill(new_prompts, first_new) if any(new_prompts) else None
        ids_S = torch.tensor([one.last_token for one in self.running], dtype=torch.long)
        if prefill is not None:
            ids_S = torch.cat([ids_S, prefill.ids_S])
        width = -(-max(1, len(ids_S)) // multiple) * multiple
        rows = {group: row for row, group in enumerate(self._groups)}
        context = Cached(
            self._prompts,
            self._responses,
            prompt_lengths=[len(group.cached) for group in self._groups],
            prompt_rows=[rows[one.group] for one in self.running],
            response_lengths=[len(one.tokens) for one in self.running],
            prefill=prefill,
            width=width,
        )
        progress = [(one.id, len(one.tokens)) for one in self.running]
        input_ids = to_device(F.pad(ids_S, (0, width - len(ids_S))))[None]
        return DecodeBatch(input_ids, context, progress, [group.prompt for group in self._groups], prefill)

    def _admit(self) -> None:
        """Start waiting requests until the batch is full, or its prefill is."""
        prefill_tokens = 0
        group = next((group for group in self._groups if group.waiting), None)
        while len(self.running) < self._size:
            if group is None or not group.waiting:
                if not self._queue:
                    return
                if prefill_tokens and prefill_tokens + len(self._queue[0].cached) > MAX_PREFILL_TOKENS:
                    return
                group = self._queue.popleft()
                self._groups.append(group)
                prefill_tokens += len(group.cached)
            request_id, request = group.waiting.popleft()
            self.running.append(RunningRequest(request_id, request, group, np.random.default_rng(request.seed)))
            group.running += 1

    def append_tokens(self, drawn: list[list[float]]) -> dict[int, Completion]:
        """Give each running request its new token and that token's log-prob, and return the finished ones by id.

        The last row of a cache moves into a row that becomes free, so that the rows in use stay dense.
        """
        finished = {}
        for row in reversed(range(len(self.running))):
            one = self.running[row]
            one.tokens.append(int(drawn[row][0]))
            one.logprobs.append(drawn[row][1])
            stopped = one.request.is_stopped(one.tokens, self._tokenizer)
            if stopped or len(one.tokens) == one.request.max_new_tokens:
                finished[one.id] = Completion(tokens=one.tokens, logprobs=one.logprobs, truncated=not stopped)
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
        return finished
