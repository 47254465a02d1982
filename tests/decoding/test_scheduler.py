"""The scheduler and the prefix cache, against a model of the device in which each entry holds its whole prefix."""

import random
from collections import deque

import pytest

from megatron_rl import SamplingRequest
from megatron_rl.attention.paged import PAGE_TOKENS
from megatron_rl.decoding import sizing
from megatron_rl.decoding.scheduler import Generation, Scheduler
from megatron_rl.decoding.sizing import UNLIMITED, CacheLimits
from megatron_rl.types.sampling import Drawn


def next_token(prefix, seed):
    return hash((prefix, seed)) % 2  # Few ids make for many equal pages.


class Device:
    """Runs steps in the order of their planning, and draws a step's tokens `stages` steps later."""

    def __init__(self, limits, batch_size=8, stages=1):
        self.limits, self.batch_size, self.stages = limits, batch_size, stages
        self.scheduler, self.requests, self.finished = Scheduler(), [], {}
        self.computed = self.steps = 0
        self.restart()

    def restart(self):
        self.scheduler.reset_cache(self.limits)
        self.entries, self.states, self.under_way = {}, {0: ()}, deque()

    def add(self, tokens, new, seed=0):
        self.requests.append(SamplingRequest(tokens=tokens, max_new_tokens=new, stop_ids=(), seed=seed))
        self.scheduler.add(Generation(len(self.requests) - 1, self.requests[-1], None))

    def step(self):
        plan = self.scheduler.plan(self.batch_size, self.stages)
        self.steps += 1

        def entry(span, position):
            return span.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS

        for one, span in plan.spans.items():
            self.computed += span.length
            for position in range(span.start, span.start + span.length):
                self.entries[entry(span, position)] = tuple(one.tokens[: position + 1])
        self.entries |= {target: self.entries[source] for target, source in plan.copied_entries.items()}
        self.states |= {target: self.states[source] for target, source in plan.copied_slots.items()}
        for one, span in plan.spans.items():
            tokens = tuple(one.tokens[: span.start + span.length])
            assert all(self.entries[entry(span, place)] == tokens[: place + 1] for place in range(len(tokens)))
            if self.limits.slots != UNLIMITED:
                assert span.slot and self.states[span.slot] == tokens[: span.start]
                self.states[span.slot] = tokens
        drawing = plan.drawing()
        drawn = [Drawn(next_token(tuple(source.tokens), one.request.seed), 0.0) for one, source in drawing.items()]
        self.under_way.append((list(drawing), drawn))
        if len(self.under_way) == self.stages:
            self.finished |= self.scheduler.append_tokens(*self.under_way.popleft())

    def drain(self):
        while len(self.scheduler):
            self.step()
            assert self.steps < 5000


@pytest.mark.parametrize("slots", [UNLIMITED, 3, 12])
@pytest.mark.parametrize("pages", [0, 9, 20, 1000])
def test_every_request_reads_its_own_prefix_and_finishes_whatever_happens_around_it(monkeypatch, pages, slots):
    monkeypatch.setattr(sizing, "MAX_PREFILL_TOKENS", 40)
    for seed in range(6):
        rng, aborted = random.Random(seed), set()
        device = Device(CacheLimits(pages, slots), rng.choice([2, 5, 9]), stages=1 + seed % 3)
        known = [[rng.randrange(2) for _ in range(40)]]
        for _ in range(60):
            if rng.random() < 0.25:  # a group, on a part of an earlier sequence
                start = rng.choice(known)[: rng.choice([rng.randrange(50), 15, 16, 17, 32, 70, 70])]
                tokens = start + [rng.randrange(2) for _ in range(rng.choice([1, 1, 5, 20]))]
                for _ in range(rng.choice([1, 3])):
                    device.add(tokens, rng.randint(1, 25), rng.randrange(4))
            if rng.random() < 0.08 and device.requests:
                aborted.add(number := rng.randrange(len(device.requests)))
                device.scheduler.remove(number)
            if rng.random() < 0.02:
                device.restart()
            device.step()
            known += [device.requests[number].tokens + one.tokens for number, one in device.finished.items()][-1:]
        device.drain()
        assert device.finished.keys() | aborted == set(range(len(device.requests)))
        for number, completion in device.finished.items():
            request = device.requests[number]
            tokens = tuple(request.tokens)
            for _ in range(request.max_new_tokens):
                tokens += (next_token(tokens, request.seed),)
            assert request.tokens + completion.tokens == list(tokens)
        cache = device.scheduler.cache
        longest = max(len(request.tokens) + request.max_new_tokens for request in device.requests)
        assert cache.pages.size <= max(pages, sizing.pages_for(longest) + 1) and cache.slots.size <= slots
        assert (cache.pages.room, cache.slots.room) == (pages, slots - 1)  # Nothing is still held.


@pytest.mark.parametrize("slots", [UNLIMITED, 100], ids=["attention", "recurrent"])
def test_a_group_computes_its_prompt_once_and_a_later_turn_only_what_is_new(slots):
    device, prompt = Device(CacheLimits(1000, slots)), list(range(45))
    for seed in range(8):
        device.add(prompt, 20, seed)
    device.drain()
    assert device.computed == (45 + 8 * 19 if slots == UNLIMITED else 44 + 8 * 20)
    assert device.steps == 20 + (slots != UNLIMITED)  # A state can be copied only in the step after its own.
    assert device.scheduler.cache.pages.size == 2 + 8 * 2 + (slots != UNLIMITED)

    device.computed = 0
    for number in range(8):
        device.add(prompt + device.finished[number].tokens + [50 + number] * 6, 1)
    device.drain()
    assert device.computed == 8 * (1 + 6)


def test_a_gpu_gets_few_widths_and_the_cache_grows_seldom():
    widths = {sizing.step_width(tokens, 2, on_gpu=True) for tokens in range(257)}
    assert widths == {8, 16, 32, 64, 128, 256}
    sizes = {used: sizing.capacity(used, 50_000) for used in range(1, 50_000)}
    assert all(used <= size <= min(1.25 * used, 50_000) for used, size in sizes.items())
    assert len(set(sizes.values())) < 60
