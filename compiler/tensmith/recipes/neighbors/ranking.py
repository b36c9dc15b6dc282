"""The nearest points that a search has met so far, for each of the queries that it works on.

A distance is never negative, so its bits are its key. Every place starts with an entry at the
radius that comes after all points, so a search has one test for both: whether it beats the worst.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Buffer, LoopBuilder, Var, lane
from tensmith.recipes.sort.entries import NOWHERE, Entries, Entry, key_element, true_lanes
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType

_MOST_IN_A_VECTOR = 32


def entry_at(distance: Var, index: Var) -> Entry:
    return Entry.of(distance.bitcast(key_element(distance.element)), index)


@dataclass(frozen=True)
class Ranking:
    """For one query. A subclass keeps the entries, and `finish` leaves them in the results."""

    tensors: Tensors
    query: Size

    @staticmethod
    def allocate(tensors: Tensors, slots: Size) -> Callable[[Size, Size], Ranking]:
        """Gives the ranking of a query in a slot, of which there is one for each query in work."""
        k, element = tensors.op["k"], tensors.op.results[0].tensor.element
        if not isinstance(k, int) or k > _MOST_IN_A_VECTOR:
            return lambda query, slot: _Heap(tensors, query)
        lanes = max(1 << (k - 1).bit_length(), 2)
        entries = Entries.allocate(tensors.frame.b, slots * lanes, element)
        return lambda query, slot: _SortedVector(tensors, query, entries, slot * lanes, lanes)

    @property
    def b(self) -> LoopBuilder:
        return self.tensors.frame.b

    @property
    def k(self) -> Size:
        k: Size = self.tensors.op["k"]
        return k

    @property
    def element(self) -> DType:
        return self.tensors.op.results[0].tensor.element

    def start(self) -> None:
        raise NotImplementedError

    def worst(self) -> Entry:
        raise NotImplementedError

    def insert(self, entry: Entry) -> None:
        """If it is better than the worst, which then drops out."""
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def offer(self, distances: Var, exist: Var, candidate: Callable[[Size], Entry]) -> None:
        """Inserts the `candidate` of each lane that may be near enough. A NaN never is."""
        near = (distances <= self.worst().key.bitcast(self.element)) & exist
        for any_near in self.b.branch(self.b.any(near)):
            for n in true_lanes(near, []) if any_near else ():
                self.insert(candidate(n))

    def _empty(self) -> Entry:
        radius, greatest = self.tensors.op["radius"], float(np.finfo(self.element.dtype).max)
        limit = self.b.constant(greatest if radius is None else min(radius, greatest), self.element)
        return entry_at(limit, self.b.index(NOWHERE))

    def _place(self, result: int, at: Size) -> tuple[Buffer, Size]:
        return self.tensors.buffer(result), self.query * self.k + at

    def _hand_on(self, at: Size, entry: Entry) -> None:
        b, is_empty = self.b, entry.position.eq(NOWHERE)
        b.store(*self._place(0, at), b.select(is_empty, np.inf, entry.key.bitcast(self.element)))
        b.store(*self._place(1, at), b.select(is_empty, -1, entry.position))


@dataclass(frozen=True)
class _SortedVector(Ranking):
    """An insertion has no branch: each lane takes the median of its own, its left neighbour's and
    the new entry."""

    entries: Entries
    base: Size
    lanes: int

    def _spread(self, entry: Entry) -> Entry:
        return Entry([word.widened(self.lanes) for word in entry.words])

    def start(self) -> None:
        self.entries.store(self.base + lane, self._spread(self._empty()))

    def worst(self) -> Entry:
        return self.entries.load(self.base + self.k - 1)

    def insert(self, entry: Entry) -> None:
        held, new = self.entries.load(self.base + lane, self.lanes), self._spread(entry)
        _, later = held.shuffle(new, [self.lanes, *range(self.lanes - 1)]).ordered(new)
        self.entries.store(self.base + lane, held.ordered(later)[0])

    def finish(self) -> None:
        for at in self.b.range(self.k, hint="place"):
            self._hand_on(at, self.entries.load(self.base + at))


@dataclass(frozen=True)
class _Heap(Ranking):
    """A binary heap with the worst on top. It lies in the results, so k can be any size."""

    def _load(self, at: Size) -> Entry:
        return entry_at(*(self.b.load(*self._place(result, at)) for result in (0, 1)))

    def _store(self, at: Size, entry: Entry) -> None:
        self.b.store(*self._place(0, at), entry.key.bitcast(self.element))
        self.b.store(*self._place(1, at), entry.position)

    def start(self) -> None:
        for at in self.b.range(self.k, hint="place"):
            self._store(at, self._empty())

    def worst(self) -> Entry:
        return self._load(0)

    def insert(self, entry: Entry) -> None:
        for is_better in self.b.branch(entry < self.worst()):
            if is_better:
                self._replace_top(entry, self.k)

    def finish(self) -> None:
        for done in self.b.range(self.k, hint="place"):
            last, top = self.k - 1 - done, self.worst()
            self._replace_top(self._load(last), last)
            self._hand_on(last, top)

    def _replace_top(self, entry: Entry, count: Size) -> None:
        b, hole = self.b, [self.b.index(0)]
        for again in b.repeat(hole):
            at = b.let("hole", hole[0])
            children = [
                b.let("child", sizes.maximum(sizes.minimum(2 * at + n, count - 1), 0))
                for n in (1, 2)
            ]
            left, right = map(self._load, children)
            _, worse = left.ordered(right)
            sinks = b.holds(count - 2 - 2 * at) & (entry < worse)
            self._store(at, worse.where(sinks, entry))
            hole[0] = b.select(left < right, b.index(children[1]), b.index(children[0]))
            again(sinks)
