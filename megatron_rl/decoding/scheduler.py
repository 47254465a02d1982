"""Decides which tokens go through the model together. Every rank of a replica makes the same decisions."""

import itertools
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from megatron_rl.attention.kv_cache import BLANK_SLOT
from megatron_rl.attention.paged import PAGE_TOKENS, Span
from megatron_rl.decoding import sizing
from megatron_rl.decoding.prefix_cache import Prefix, PrefixCache
from megatron_rl.types.sampling import Completion, Decodes, Drawn, SamplingRequest


class Generation:
    """An unfinished request, with the tokens that it has drawn so far and its part of the cache."""

    def __init__(self, request_id: int, request: SamplingRequest, tokenizer: Decodes | None) -> None:
        self.id = request_id
        self.request = request
        self.tokenizer = tokenizer
        self.generator = np.random.default_rng(request.seed)
        self.prompt_hash = hash(tuple(request.tokens))
        self.tokens = list(request.tokens)  # and then those that are drawn
        self.drawn: list[int] = []
        self.draws: list[Drawn] = []  # the same tokens, with their log-probs
        self.may_lead = True
        self.forget_cache()

    def forget_cache(self) -> None:
        self.computed = 0  # how many tokens are in the cache, or in a step that is under way
        self.pages = array("i")
        self.slot = BLANK_SLOT
        self.awaits_draw = False  # Under PP, other steps are planned before this one's token is known.
        self.leads = False  # It stops before its prompt's last token, to leave its whole group the state there.


@dataclass
class StepPlan:
    """The tokens of one step, and what its new sequences copy from the cache, as each target's source."""

    spans: dict[Generation, Span] = field(default_factory=dict)
    copied_entries: dict[int, int] = field(default_factory=dict)
    copied_slots: dict[int, int] = field(default_factory=dict)
    followers: dict[Generation, Generation] = field(default_factory=dict)  # Each draws from an equal request's span.
    prefill_tokens: int = 0

    def drawing(self) -> dict[Generation, Generation]:
        """Map each request that draws after this new step to the request whose span ends in its last token."""
        return {one: one for one in self.spans if one.awaits_draw} | self.followers


class Scheduler:
    """Runs requests in their order of arrival, as many at a time as the batch and the cache have room for.

    When the cache is full, the newest running request goes back to waiting. It keeps the tokens that it has drawn, and
    later computes again whichever of its pages were evicted. The oldest request always goes on.

    Steps must go through each layer in the order in which they were planned, since a page counts as written, or as
    free again, from the moment of planning.
    """

    def __init__(self) -> None:
        self.cache = PrefixCache(sizing.CacheLimits(sizing.UNLIMITED, sizing.UNLIMITED))
        self._waiting: OrderedDict[int, Generation] = OrderedDict()
        self._running: dict[int, Generation] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, generation: Generation) -> None:
        self._waiting[generation.id] = generation

    def remove(self, request_id: int) -> None:
        """Forget a request, unless it has finished. What it computed stays in the cache."""
        if request_id in self._running:
            self._vacate(self._running[request_id])
        self._waiting.pop(request_id, None)

    def reset_cache(self, limits: sizing.CacheLimits) -> None:
        """Start an empty cache. The running requests wait again, and any step under way must be dropped."""
        self.cache = PrefixCache(limits)
        self._waiting = OrderedDict(self._running | self._waiting)
        self._running = {}
        for one in self._waiting.values():
            one.forget_cache()

    def plan(self, batch_size: int, stages: int) -> StepPlan:
        """Plan the next step. Each of the pipeline's `stages` has one under way, with its part of the `batch_size`."""
        plan = StepPlan()
        most = math.ceil(len(self._running) / stages)
        for one in list(self._running.values()):
            if len(plan.spans) < most and not one.awaits_draw and self._make_room(one):
                self._add_span(one, plan)
        most = math.ceil(min(batch_size, len(self)) / stages)
        self._admit(plan, min(most - len(plan.spans), batch_size - len(self._running)))
        for one in reversed(plan.spans):
            if one.leads and one.computed == len(one.tokens) - 1:
                self._preempt(one)
        # Single tokens first, and sequences of similar lengths together.
        plan.spans = dict(sorted(plan.spans.items(), key=lambda pair: (pair[1].length > 1, -pair[1].start)))
        return plan

    def append_tokens(self, drawing: Sequence[Generation], drawn: Sequence[Drawn]) -> dict[int, Completion]:
        """Give each request its new token and that token's log-prob, and return the finished ones by id."""
        finished = {}
        for one, new in zip(drawing, drawn, strict=True):
            if one.id not in self._running and one.id not in self._waiting:  # It was aborted meanwhile.
                continue
            one.awaits_draw = False
            one.tokens.append(new.token)
            one.drawn.append(new.token)
            one.draws.append(new)
            stopped = one.request.is_stopped(one.drawn, one.tokenizer)
            if stopped or len(one.drawn) == one.request.max_new_tokens:
                finished[one.id] = Completion.of(one.draws, truncated=not stopped)
                self.remove(one.id)
        return finished

    def _make_room(self, one: Generation) -> bool:
        """Give a running request a page for its next token, if it needs one. Say whether it is still running."""
        if len(one.tokens) > len(one.pages) * PAGE_TOKENS:
            while one.id in self._running and len(self._running) > 1 and self.cache.pages.room < 1:
                self._preempt(next(reversed(self._running.values())))
            if one.id in self._running:
                one.pages.append(self.cache.pages.take())
        return one.id in self._running

    def _admit(self, plan: StepPlan, places: int) -> None:
        """Start up to `places` waiting requests, until the step's prefill or the cache is full."""
        if places < 1:
            return
        candidates = list(itertools.islice(self._waiting.values(), places + 1))
        group_sizes = Counter(one.prompt_hash for one in candidates)
        led = {one.prompt_hash for one in self._running.values() if one.leads}
        sources = []
        firsts: dict[int, Generation] = {}  # of each group in this step
        for one in candidates[:places]:
            if one.awaits_draw or plan.prefill_tokens >= sizing.MAX_PREFILL_TOKENS:
                break
            if one.prompt_hash in led:
                continue
            prefix = self.cache.match(one.tokens[:-1])  # The last token must be computed, for its logits.
            self.cache.pages.hold(prefix.pages)
            self.cache.slots.hold([prefix.slot])
            sources.append(prefix)
            if not self._has_room_for(one, prefix):
                break
            self._start(one, prefix, plan)
            is_first_of_group = group_sizes[one.prompt_hash] > 1 and not one.drawn and one.may_lead
            if self.cache.is_recurrent and is_first_of_group and prefix.length < len(one.tokens) - 1:
                one.leads, one.may_lead = True, False
                led.add(one.prompt_hash)
            first = firsts.setdefault(one.prompt_hash, one)
            is_repeat = first.awaits_draw and first.tokens == one.tokens and prefix.length == len(one.tokens) - 1
            if is_repeat and not self.cache.is_recurrent:
                self._follow(one, first, plan)
            else:
                self._add_span(one, plan)
        for prefix in sources:  # Only now, so that nothing in this step overwrites what it copies from.
            self.cache.pages.drop(prefix.pages)
            self.cache.slots.drop([prefix.slot])

    def _has_room_for(self, one: Generation, prefix: Prefix) -> bool:
        """Say whether a request's tokens fit, with a page to spare for each running request. A lone one always does."""
        pages = sizing.pages_for(len(one.tokens)) - prefix.length // PAGE_TOKENS + len(self._running)
        return not self._running or (pages <= self.cache.pages.room and self.cache.slots.room > 0)

    def _start(self, one: Generation, prefix: Prefix, plan: StepPlan) -> None:
        """Give a waiting request the full pages of its prefix, and pages of its own for the rest."""
        self._running[one.id] = self._waiting.pop(one.id)
        full, rest = divmod(prefix.length, PAGE_TOKENS)
        self.cache.pages.hold(prefix.pages[:full])
        own = [self.cache.pages.take() for _ in range(sizing.pages_for(len(one.tokens)) - full)]
        one.pages = array("i", prefix.pages[:full] + own)
        one.computed = prefix.length
        for offset in range(rest):
            source = prefix.pages[full] * PAGE_TOKENS + offset
            # All copies of a step happen at once, so a copy of a copy goes back to the original.
            plan.copied_entries[own[0] * PAGE_TOKENS + offset] = plan.copied_entries.get(source, source)
        if self.cache.is_recurrent:
            one.slot = self.cache.slots.take()
            plan.copied_slots[one.slot] = prefix.slot

    def _add_span(self, one: Generation, plan: StepPlan) -> None:
        """Put as many of a running request's uncomputed tokens into the step as fit."""
        length = len(one.tokens) - one.leads - one.computed
        is_prefill = length > 1 or not one.drawn
        if is_prefill:
            length = min(length, sizing.MAX_PREFILL_TOKENS - plan.prefill_tokens)
            plan.prefill_tokens += length
        if not length:
            return
        plan.spans[one] = Span(one.computed, length, one.pages, one.slot)
        one.computed += length
        one.awaits_draw = one.computed == len(one.tokens)
        if is_prefill:  # At once, so that the rest of its group can start in this same step.
            self.cache.insert(one.tokens[: one.computed], one.pages)

    def _follow(self, one: Generation, first: Generation, plan: StepPlan) -> None:
        """Give a request the logits and the cache entry of its last token, which `first` computes in this step."""
        page, offset = divmod(one.computed, PAGE_TOKENS)
        plan.copied_entries[one.pages[page] * PAGE_TOKENS + offset] = first.pages[page] * PAGE_TOKENS + offset
        plan.followers[one] = first
        one.computed += 1
        one.awaits_draw = True

    def _preempt(self, one: Generation) -> None:
        """Make a running request the first that waits."""
        self._vacate(one)
        self._waiting[one.id] = one
        self._waiting.move_to_end(one.id, last=False)

    def _vacate(self, one: Generation) -> None:
        """Stop running a request, and leave its pages and its state to the cache."""
        del self._running[one.id]
        self.cache.insert(one.tokens[: one.computed], one.pages, one.slot)
        self.cache.pages.drop(one.pages)
        if one.slot != BLANK_SLOT:
            self.cache.slots.drop([one.slot])
        awaits_draw = one.awaits_draw
        one.forget_cache()
        one.awaits_draw = awaits_draw
