"""A merge sort of entries in scratch, in vectors and with no branch that depends on a key.

A bitonic network sorts each chunk of a few registers. A merge then holds one chunk, takes the next
from the run whose head is less, and merges the two with a network. No entry that is still to come
belongs in the lower half, which it stores.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensmith.kernel.recipe import check_lanes, require
from tensmith.loop.builder import LoopBuilder, Var, lane
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, DType

from .entries import Entries, Entry, key_element


@dataclass(frozen=True)
class SortSchedule:
    lanes: int  # the entries in a register
    registers: int  # in a chunk

    def __post_init__(self) -> None:
        check_lanes(self.lanes)
        require(self.registers in (2, 4, 8), "registers is 2, 4 or 8")
        require(self.chunk <= 64, "a chunk has at most 64 entries")

    @property
    def chunk(self) -> int:
        return self.lanes * self.registers

    @staticmethod
    def of(target: Cpu, element: DType, count: Size) -> SortSchedule:
        """Four registers hide a network's latency, if they fit and there is that much to sort."""
        lanes, most = target.vectors.lanes(I64), sizes.limit(count)
        while lanes > 2 and lanes >= most:
            lanes //= 2
        is_wide = key_element(element) is not I64 and most > 2 * lanes
        return SortSchedule(lanes, 4 if is_wide else 2)


def halvings(first: int) -> Iterator[int]:
    return (first >> shift for shift in range(first.bit_length()))


def _exchanged(x: Entry, y: Entry, masks: Sequence[int]) -> list[Entry]:
    """For each mask in turn, puts the entries i and i ^ mask of two registers in order.

    The lesser ones are brought into one register and their partners into the other, so that every
    lane does work. `places` follows where that leaves each entry.
    """
    lanes = x.words[0].lanes
    places = list(range(2 * lanes))
    for mask in masks:
        lower = [i for i in range(2 * lanes) if i < i ^ mask]
        upper = [i ^ mask for i in lower]
        x, y = x.shuffle(y, map(places.index, lower)).ordered(
            x.shuffle(y, map(places.index, upper))
        )
        places = lower + upper
    return [x.shuffle(y, map(places.index, range(at, at + lanes))) for at in (0, lanes)]


def _cleaned(bitonic: Sequence[Entry]) -> list[Entry]:
    """Sorts a sequence that rises and then falls, or the reverse."""
    if len(bitonic) == 2:
        return _exchanged(bitonic[0], bitonic[1], list(halvings(bitonic[0].words[0].lanes)))
    half = len(bitonic) // 2
    lower, upper = zip(*map(Entry.ordered, bitonic[:half], bitonic[half:]), strict=True)
    return _cleaned(lower) + _cleaned(upper)


def _merged(rising: Sequence[Entry], other: Sequence[Entry]) -> list[Entry]:
    backwards = range(other[0].words[0].lanes)[::-1]
    return _cleaned([*rising, *(x.shuffle(x, backwards) for x in reversed(other))])


def _sorted(registers: Sequence[Entry]) -> list[Entry]:
    if len(registers) > 2:
        half = len(registers) // 2
        return _merged(_sorted(registers[:half]), _sorted(registers[half:]))
    widths = reversed(list(halvings(registers[0].words[0].lanes)))
    masks = [mask for width in widths for mask in (2 * width - 1, *halvings(width // 2))]
    return _exchanged(registers[0], registers[1], masks)


@dataclass(frozen=True)
class Sorter:
    """Its entries have two halves, between which the merges go back and forth."""

    entries: Entries
    half: Size
    schedule: SortSchedule
    merges: bool  # whether there can be more than one chunk

    @staticmethod
    def allocate(
        b: LoopBuilder, most: Size, element: DType, schedule: SortSchedule, spare: int = 0
    ) -> Sorter:
        """For up to `most` entries. Another `spare` can be stored after them."""
        half = sizes.round_up(most + schedule.chunk + spare, schedule.chunk)
        merges = not b.ranges.nonnegative(schedule.chunk - most)
        return Sorter(Entries.allocate(b, 2 * half, element), half, schedule, merges)

    def sort(self, base: Size, count: Size) -> Size:
        """Sorts the entries at `base`, which is the start of a half, and gives their new base."""
        b, chunk = self.entries.b, self.schedule.chunk
        chunks = b.let("chunks", sizes.ceildiv(count, chunk)) if self.merges else 1
        for number in b.range(chunks, hint="chunk"):
            first, lanes = number * chunk, self.schedule.lanes
            registers = [
                x.where(b.holds(count - 1 - at - lane, lanes=lanes), self.entries.last(lanes))
                for at, x in zip(self._starts(first), self._load(base + first), strict=True)
            ]
            self._store(base + first, _sorted(registers))
        if not self.merges:
            return base
        state = [b.index(base), b.index(1)]
        for _ in b.when(chunks - 2, carry=state):
            for again in b.repeat(state):
                source, width = b.let("source", state[0]), b.let("width", state[1], 1)
                for pair in b.range(sizes.ceildiv(chunks, 2 * width), hint="pair"):
                    ends = (sizes.minimum((2 * pair + n) * width, chunks) for n in (1, 2))
                    self._merge(source, 2 * pair * width, *(b.let("end", end) for end in ends))
                state[:] = b.index(self.half - source), state[1] * 2
                again(state[1] < b.index(chunks))
        return b.let("base", state[0])

    def _starts(self, first: Size) -> list[Size]:
        return [first + at for at in range(0, self.schedule.chunk, self.schedule.lanes)]

    def _load(self, first: Size) -> list[Entry]:
        return [self.entries.load(at + lane, self.schedule.lanes) for at in self._starts(first)]

    def _store(self, first: Size, registers: Sequence[Entry]) -> None:
        for at, register in zip(self._starts(first), registers, strict=True):
            self.entries.store(at + lane, register)

    def _merge(self, source: Size, first: Size, middle: Size, end: Size) -> None:
        """The chunks [first, middle) and [middle, end) go to the other half."""
        b, chunk, words = self.entries.b, self.schedule.chunk, len(self.entries.words)
        left_end, right_end = (b.index(source + chunk * at) for at in (middle, end))

        def held(state: Sequence[Var]) -> list[Entry]:
            return [Entry(state[at : at + words]) for at in range(2, len(state), words)]

        state = [b.index(source + chunk * (first + 1)), left_end]
        state += [word for x in self._load(source + chunk * first) for word in x.words]
        for step in b.range(end - 1, first, carry=state, hint="step"):
            left, right = state[:2]
            x, y = (self.entries.load(b.let("head", at)) for at in (left, right))
            is_left = (right >= right_end) | (left < left_end) & (x < y)
            taken = self._load(b.let("taken", b.select(is_left, left, right)))
            merged, advance = _merged(held(state), taken), is_left.convert(I64) * chunk
            self._store(self.half - source + chunk * step, merged[: len(taken)])
            state[:] = left + advance, right + chunk - advance
            state += [word for x in merged[len(taken) :] for word in x.words]
        self._store(self.half - source + chunk * (end - 1), held(state))
