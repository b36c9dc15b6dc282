"""The four questions about accesses. Each tries a proof, and then looks for a witness."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.sizes import Shape, Size

from . import witness
from .radix import agree_on
from .space import PROVED, Index, Reference, Space, Verdict

# Pairs of references, and the cases of which write is the one, grow faster than their number.
_MAX_PAIRS = 64
_MAX_WRITES = 4


@lru_cache(maxsize=1024)  # kernels repeat their accesses, above all while they are being merged
def in_bounds(reference: Reference, shape: Shape) -> Verdict:
    """Does the cell always lie inside `shape`?"""
    ranges = reference.space.ranges
    for at, extent in zip(reference.cell, shape, strict=True):
        if not ranges.within(at, extent) and not reference.space.is_empty():
            return witness.outside(reference, shape, f"{at} is not proved to lie in [0, {extent})")
    return PROVED


def independent(references: Sequence[Reference], parallel: Sequence[str]) -> Verdict:
    """Is a cell that one iteration writes left alone by all that differ in a `parallel` index?"""
    if is_independent(references, parallel):
        return PROVED
    return witness.collision(references, parallel, "the cell does not tell the iterations apart")


def is_independent(references: Sequence[Reference], parallel: Sequence[str]) -> bool:
    """The proof alone, for a caller that has no use for a witness."""
    return _is_independent(tuple(references), tuple(parallel))


@lru_cache(maxsize=1024)
def _is_independent(references: tuple[Reference, ...], parallel: tuple[str, ...]) -> bool:
    if not parallel or not any(r.writes for r in references) or agree_on(references, parallel):
        return True
    pairs = [
        (a, b)
        for a, b in itertools.combinations_with_replacement(references, 2)
        if (a.writes or b.writes) and not any(map(_differ_by_gcd, a.cell, b.cell))
    ]
    return len(pairs) <= _MAX_PAIRS and all(
        (len(references) > 1 and agree_on(pair, parallel)) or _lie_apart(*pair) for pair in pairs
    )


def _differ_by_gcd(a: Size, b: Size) -> bool:
    divisor = math.gcd(*(c for size in (a, b) for monomial, c in sizes.terms(size) if monomial))
    gap = sizes.constant_term(a) - sizes.constant_term(b)
    return (gap % divisor if divisor else gap) != 0


def lie_apart(a: Shape, b: Shape, extents: Mapping[str, Size], where: Shape = ()) -> bool:
    """Whether two indices over these axes never meet, at the same point or at any two. The first
    exists only `where` no size is negative. Gathered positions may be anything."""

    def is_known(*some: Size) -> bool:
        return all(name in extents or name[0] != "$" for name in sizes.names_of(some))

    space = Space(tuple(Index(axis, 0, extent - 1) for axis, extent in extents.items()))
    inside = space.where(*filter(is_known, where))
    return any(
        _lie_apart(Reference(inside, (x,)), Reference(space, (y,)))
        for x, y in zip(a, b, strict=True)
        if is_known(x, y)
    )


def _lie_apart(a: Reference, b: Reference) -> bool:
    """Whether all of one's cells come before all of the other's."""
    if a is b:
        return a.space.is_empty()
    other = {name: sizes.symbol(f"{name}.other") for name in b.space.names}

    def moved(size: Size) -> Size:
        return sizes.substitute(size, other)

    indices = (Index(f"{i.name}.other", moved(i.low), moved(i.high)) for i in b.space.indices)
    ranges = a.space.over(*indices).where(*map(moved, b.space.facts)).ranges
    gaps = (x - moved(y) for x, y in zip(a.cell, b.cell, strict=True))
    return any(ranges.nonnegative(gap - 1) or ranges.nonnegative(-1 - gap) for gap in gaps)


@lru_cache(maxsize=1024)  # a model repeats its layers
def is_bijective(reference: Reference, cells: Size) -> bool:
    """Whether a reference that stays among some `cells` is proved to touch each once: there are as
    many iterations, and no two share one."""
    space = reference.space
    count = sizes.product(index.high - index.low + 1 for index in space.indices)
    is_box = space.names.isdisjoint(
        sizes.names_of((*space.facts, *(end for i in space.indices for end in (i.low, i.high))))
    )
    if not (reference.is_exact and is_box and count == cells):
        return False
    return is_independent([replace(reference, writes=True)], sorted(space.names))


def covered(writes: Sequence[Reference], shape: Shape, given: Space) -> Verdict:
    """Is every cell of `shape` written, for all sizes that are `given`?"""
    for write in writes[:1]:
        always = set(write.space.facts) <= set(given.facts) and all(
            given.ranges.nonnegative(i.high - i.low + 1) for i in write.space.indices
        )
        if (
            always
            and is_bijective(write, sizes.product(shape))
            and in_bounds(write, shape) == PROVED
        ):
            return PROVED
    names = [f"$cell.{axis}" for axis in range(len(shape))]
    cells = given.over(*(Index(name, 0, n - 1) for name, n in zip(names, shape, strict=True)))
    read = Reference(cells, tuple(map(sizes.symbol, names)), time=(1,))
    return written_before(read, [replace(write, time=(0,)) for write in writes])


def written_before(read: Reference, writes: Sequence[Reference]) -> Verdict:
    """Has some write always reached the cell by the time that it is read?"""
    earlier = (_conditions_to_reach(read.expanded, write.expanded) for write in writes)
    with contextlib.suppress(CompileError):  # a guess at the write may outgrow what sizes can spell
        ways = list(itertools.islice((way for way in earlier if way is not None), _MAX_WRITES))
        if _one_holds(read.expanded.space, ways) or read.space.is_empty():
            return PROVED
    return witness.unwritten(read, writes, "no write is proved to reach each cell in time")


def _one_holds(space: Space, ways: Sequence[Shape]) -> bool:
    """Whether all conditions of some way hold: where one of the first fails, the others must do."""
    if not ways:
        return False
    ranges = space.ranges
    doubtful = [c for c in map(ranges.simplify, ways[0]) if not ranges.nonnegative(c)]
    if len(doubtful) > 2 or any(isinstance(condition, int) for condition in doubtful):
        return _one_holds(space, ways[1:])
    return all(_one_holds(space.where(-1 - condition), ways[1:]) for condition in doubtful)


def _conditions_to_reach(read: Reference, write: Reference) -> Shape | None:
    """Guesses the earlier iteration of `write` that has the read's cell. Nothing rests on the
    guess: it is right where none of the sizes returned is negative."""
    pairs = list(zip(write.time, read.time, strict=False))
    same = list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    match pairs[len(same) :]:
        case [(int(first), int(second)), *_] if first < second and write.is_exact:
            pass
        case _:
            return None
    owner = (a for a, b in zip(write.cell[1:], read.cell[1:], strict=True) if a == b)
    held = sizes.names_of((*(step for step, _ in same), *owner)) & read.space.names
    named = {index.name: index.low for index in write.space.indices if index.low == index.high}
    free = [i for i in write.space.indices if i.name not in held and i.name not in named]
    values = dict(_digits(read, write, free))
    values |= {name: sizes.substitute(value, values) for name, value in named.items()}
    gaps = [sizes.substitute(a, values) - b for a, b in zip(write.cell, read.cell, strict=True)]
    inside = (sizes.substitute(size, values) for size in write.space.conditions)
    return (*inside, *gaps, *(-gap for gap in gaps))


def _digits(read: Reference, write: Reference, free: Sequence[Index]) -> Iterator[tuple[str, Size]]:
    """The read's cell as a number whose digits are the free indices, longest stride first."""
    left = {index.name for index in free}
    for at, wanted in zip(write.cell, read.cell, strict=True):
        lines = {name: sizes.linear_in(at, name) for name in sorted(left & sizes.names(at))}
        strides = {n: line[0] for n, line in lines.items() if line}
        strides = {n: s for n, s in strides.items() if write.space.names.isdisjoint(sizes.names(s))}
        rest = wanted - sizes.substitute(at, dict.fromkeys((i.name for i in free), 0))
        for name in sorted(strides, key=lambda n: -abs(sizes.limit(strides[n]))):
            sign = -1 if sizes.limit(strides[name]) < 0 else 1
            digit = read.space.ranges.simplify(sign * rest // (sign * strides[name]))
            rest = rest - digit * strides[name]
            left.remove(name)
            yield name, digit
    yield from ((name, 0) for name in left)
