"""What the affine queries ask about, and what they answer."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.support.lazy import cached_property

# Values that mention each other double in length at each step. A longer one stays a name.
_LONGEST_EXPANSION = 1000


@dataclass(frozen=True)
class Index:
    """It takes every value in [low, high], or some of them if it is `opaque`: data decides.

    The bounds mention sizes and earlier indices. A name with a dot is not shown in a witness.
    """

    name: str
    low: Size
    high: Size
    opaque: bool = False


@dataclass(frozen=True)
class Space:
    """The iterations of a loop nest: the values of its indices at which no fact is negative."""

    indices: tuple[Index, ...] = ()
    facts: Shape = ()
    partial: bool = False  # only some of them run, and data decides which

    def below(self, name: str, extent: Size) -> Space:
        return self.over(Index(name, 0, extent - 1))

    def over(self, *indices: Index) -> Space:
        return replace(self, indices=(*self.indices, *indices))

    def where(self, *facts: Size) -> Space:
        new = (fact for fact in facts if not isinstance(fact, int) or fact < 0)
        return replace(self, facts=tuple(dict.fromkeys((*self.facts, *new))))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(index.name for index in self.indices)

    @cached_property
    def conditions(self) -> Shape:
        """Sizes of which none is negative exactly inside the space."""
        ends = ((sizes.symbol(i.name) - i.low, i.high - sizes.symbol(i.name)) for i in self.indices)
        return (*(size for pair in ends for size in pair), *self.facts)

    @cached_property
    def ranges(self) -> Ranges:
        """What holds at each iteration. That no index's range is empty is part of it."""
        return _ranges(self.indices, self.facts, threading.get_ident())

    def is_empty(self) -> bool:
        """Whether its innermost fact is proved never to hold."""
        return any(self.ranges.nonnegative(-1 - fact) for fact in self.facts[-1:])


@lru_cache(maxsize=256)
def _ranges(indices: tuple[Index, ...], facts: Shape, thread: int) -> Ranges:
    """The accesses of one loop body share it, and so what has been proved in it. A proof from facts
    keeps its state there, so each thread has its own."""
    ranges, spans = Ranges(), []
    for index in indices:
        if index.low == 0 and _is_product_of_sizes(index.high + 1):
            ranges = ranges.below(index.name, index.high + 1)
        else:
            ranges = ranges.between(index.name, index.low, index.high)
            spans.append(index.high - index.low)
    return ranges.assuming(*spans, *facts)


def _is_product_of_sizes(size: Size) -> bool:
    plain = all(not isinstance(a, sizes.Call) and a[0] != "$" for a in sizes.atoms(size))
    return plain and len(sizes.terms(size)) == 1


@dataclass(frozen=True)
class Reference:
    """A read or a write of `cell` in each iteration of a space.

    `time` orders the references of one thread, lexicographically: an op's place in its block, then
    for a loop the iteration and the place inside, and so on.
    """

    space: Space
    cell: Shape
    writes: bool = False
    time: Shape = ()

    @cached_property
    def is_exact(self) -> bool:
        """Whether all of it follows from the sizes, so that it can be evaluated."""
        return not self.space.partial and not any(index.opaque for index in self.space.indices)

    @cached_property
    def expanded(self) -> Reference:
        """With the value in place of each index that has only one. Such an index keeps bounds
        short, but hides the strides."""
        values: dict[str, Size] = {}
        indices = []
        for index in self.space.indices:
            low, high = (sizes.substitute(end, values) for end in (index.low, index.high))
            indices.append(replace(index, low=low, high=high))
            if low == high and sizes.complexity(low) <= _LONGEST_EXPANSION:
                values[index.name] = low
        if not values:
            return self
        facts, cell = (
            [sizes.substitute(s, values) for s in x] for x in (self.space.facts, self.cell)
        )
        space = replace(self.space, indices=tuple(indices), facts=tuple(facts))
        return replace(self, space=space, cell=tuple(cell))

    def pruned(self) -> Reference:
        """Without the opaque indices that have no bearing on it."""
        space = self.space
        used, kept = set(sizes.names_of((*self.cell, *space.facts))), []
        for index in reversed(space.indices):
            if not index.opaque or index.name in used:
                kept.append(index)
                used |= sizes.names_of((index.low, index.high))
        if len(kept) == len(space.indices):
            return self
        return replace(self, space=replace(space, indices=tuple(kept[::-1])))


def _listed(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


@dataclass(frozen=True)
class Witness:
    """Sizes, and an iteration of each reference involved, at which `cell` is the cause."""

    sizes: Mapping[str, int]
    iterations: tuple[Mapping[str, int], ...]
    cell: tuple[int, ...]

    def __str__(self) -> str:
        iterations = " and ".join(f"({_listed(each)})" for each in self.iterations if each)
        parts = (
            f"cell {list(self.cell)}",
            iterations and f"at {iterations}",
            f"for {_listed(self.sizes)}" if self.sizes else "",
        )
        return " ".join(filter(None, parts))


@dataclass(frozen=True)
class Proved:
    pass


@dataclass(frozen=True)
class Declined:
    reason: str


@dataclass(frozen=True)
class Conflict:
    witness: Witness


Verdict: TypeAlias = Proved | Declined | Conflict
PROVED = Proved()
