"""Hands out the cache's pages and slots, and finds those that already hold the start of a sequence."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from megatron_rl.attention.kv_cache import BLANK_SLOT
from megatron_rl.attention.paged import PAGE_TOKENS
from megatron_rl.decoding.sizing import UNLIMITED, CacheLimits

Tokens = tuple[int, ...]


class Pool:
    """Numbered pages or slots, with a count of each one's holders.

    One that is `kept` outlasts its last holder. It is evicted only once the pool is at its limit, the oldest first.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._holders: list[int] = []
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._on_eviction: dict[int, Callable[[], object]] = {}

    @property
    def size(self) -> int:
        """How many have ever been handed out, which is how many the device must have."""
        return len(self._holders)

    @property
    def room(self) -> int:
        """How many more can be taken within the limit."""
        return self.limit - self.size + len(self._free) + len(self._idle)

    def take(self) -> int:
        """Hand one out to a single holder. With no room, it is one beyond the limit."""
        if self._free:
            number = self._free.pop()
        elif self._idle and self.size >= self.limit:
            number, _ = self._idle.popitem(last=False)
            self._on_eviction.pop(number)()
        else:
            number = self.size
            self._holders.append(0)
        self._holders[number] = 1
        return number

    def hold(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._holders[number] += 1
            self._idle.pop(number, None)

    def drop(self, numbers: Sequence[int]) -> None:
        for number in reversed(numbers):  # A sequence's last pages are evicted first, since fewer others share them.
            self._holders[number] -= 1
            if self._holders[number]:
                continue
            if number in self._on_eviction:
                self._idle[number] = None
            else:
                self._free.append(number)

    def keep(self, number: int, on_eviction: Callable[[], object]) -> None:
        self._on_eviction[number] = on_eviction


@dataclass(eq=False)
class _Node:
    """A page in the tree of cached prefixes. Its ancestors hold the tokens before its own."""

    page: int
    tokens: Tokens = ()  # Its holder may be writing further tokens after these.
    siblings: list["_Node"] | None = None  # its parent's children
    children: list["_Node"] = field(default_factory=list)  # sorted by their tokens
    slots: dict[Tokens, int] = field(default_factory=dict)  # saved states, by their tokens beyond this page

    def closest_child(self, tokens: Tokens) -> tuple["_Node | None", int]:
        """Find the child that shares the longest start with `tokens`, and that length."""
        index = bisect.bisect_left(self.children, tokens, key=attrgetter("tokens"))
        neighbours = self.children[max(0, index - 1) : index + 1]
        if neighbours and neighbours[-1].tokens == tokens:
            return neighbours[-1], len(tokens)
        found = [(child, _common_length(child.tokens, tokens)) for child in neighbours]
        return max(found, key=lambda pair: pair[1], default=(None, 0))

    def detach(self) -> None:
        if self.siblings is not None:
            del self.siblings[bisect.bisect_left(self.siblings, self.tokens, key=attrgetter("tokens"))]
            self.siblings = None


class Prefix(NamedTuple):
    """The first `length` tokens of a sequence, which need not be computed again."""

    length: int
    pages: list[int]  # If the last is not full, it is another sequence's, and its entries must be copied.
    slot: int  # of the state after exactly these tokens


class PrefixCache:
    """The pools of pages and slots, and an index of what they hold. It is valid for one set of weights."""

    def __init__(self, limits: CacheLimits) -> None:
        self.pages = Pool(limits.pages)
        self.slots = Pool(limits.slots)
        self.is_recurrent = limits.slots != UNLIMITED
        self._root = _Node(-1)
        self._nodes: dict[int, _Node] = {}  # by page
        self.slots.take()  # `BLANK_SLOT`, for good

    def match(self, tokens: Sequence[int]) -> Prefix:
        """Find the longest cached start of `tokens`. With recurrent layers, it must end where a state was saved."""
        path, length = [self._root], 0
        while length < len(tokens) and length % PAGE_TOKENS == 0:
            child, common = path[-1].closest_child(tuple(tokens[length : length + PAGE_TOKENS]))
            if child is None or not common:
                break
            path.append(child)
            length += common
        slot = BLANK_SLOT
        if self.is_recurrent:
            length, slot = _last_state(path, tokens[:length])
        return Prefix(length, [node.page for node in path[1 : 1 - (-length // PAGE_TOKENS)]], slot)

    def insert(self, tokens: Sequence[int], pages: Sequence[int], slot: int = BLANK_SLOT) -> None:
        """Note that these pages hold `tokens`, and that `slot`, if given, holds the state after them.

        The caller holds them all. It may go on writing to its last page, but no longer to the slot.
        """
        parent = self._root
        for page, start in zip(pages, range(0, len(tokens), PAGE_TOKENS), strict=False):
            own = tuple(tokens[start : start + PAGE_TOKENS])
            node, _ = parent.closest_child(own)
            if node is None or node.tokens != own:
                node = self._attach(page, own, parent)
            if len(own) == PAGE_TOKENS:
                parent = node
        rest = tuple(tokens[len(tokens) - len(tokens) % PAGE_TOKENS :])
        if slot != BLANK_SLOT and rest not in parent.slots:
            parent.slots[rest] = slot
            self.slots.keep(slot, lambda: parent.slots.pop(rest))

    def _attach(self, page: int, tokens: Tokens, parent: _Node) -> _Node:
        if page not in self._nodes:
            self._nodes[page] = _Node(page)
            self.pages.keep(page, lambda: self._nodes.pop(page).detach())
        node = self._nodes[page]
        node.detach()
        node.tokens, node.siblings = tokens, parent.children
        bisect.insort(parent.children, node, key=attrgetter("tokens"))
        return node


def _last_state(path: Sequence[_Node], tokens: Sequence[int]) -> tuple[int, int]:
    """Find the last state that was saved within `tokens`, whose pages are on `path`. Return its position and slot."""
    for end in range(len(tokens), 0, -1):
        depth = end // PAGE_TOKENS
        slots = path[depth].slots
        if slots and (slot := slots.get(tuple(tokens[depth * PAGE_TOKENS : end]))):
            return end, slot
    return 0, BLANK_SLOT


def _common_length(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
