"""The part of an axis in which no padding shows.

A pad leaves guards in a kernel's reads, or minima, maxima and divisions that fold an index back
into its tensor. Along most of the axis each of them comes out the same way, and there it can go.
Estimates of the sizes only choose that way: the bounds that come with it are exact.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, replace

from tensmith_dialect import sizes
from tensmith_dialect.sizes import Call, Size

from .kernel import Access, Kernel

# A guess beyond this has grown with the estimates, and the bounds that came with it would overflow.
_MOST_FOLDS = 2**16


@dataclass(frozen=True)
class Interior:
    """`kernel` computes the same as the original where the axis lies in [start, stop)."""

    kernel: Kernel
    start: Size
    stop: Size
    unfolds: bool  # whether an index has changed, and not only the guards


def _line(condition: Size, axis: str) -> tuple[int, Size] | None:
    """(slope, rest), if the condition varies with this axis alone and evenly."""
    match sizes.linear_in(condition, axis):
        case (int(slope), rest) if slope and not any(n[0] == "$" for n in sizes.names(rest)):
            return slope, rest
    return None


def mostly_holds(kernel: Kernel, condition: Size, axis: str) -> bool:
    """Whether it fails on at most a quarter of the axis."""
    if (line := _line(condition, axis)) is None:
        return False
    last = sizes.limit(kernel.extents[axis]) - 1
    margin = (last + 1) // 4
    return line[0] * (margin if line[0] > 0 else last - margin) + sizes.limit(line[1]) >= 0


def _unfolded(
    size: Size,
    axes: Set[str],
    assume: Callable[..., bool],
    quotient: Callable[[Size, Size], int | None],
) -> Size:
    """`size` without the folds along `axes` whose conditions it may `assume`. `quotient` guesses
    the result of a division."""

    def unfolded(atom: str) -> Size:
        if not isinstance(atom, Call) or axes.isdisjoint(atom.names):
            return sizes.symbol(atom)
        a, b = sizes.map_atoms(atom.left, unfolded), sizes.map_atoms(atom.right, unfolded)
        if atom.function != "floordiv":
            for low, high in (a, b), (b, a):
                if assume(high - low):
                    return low if atom.function == "min" else high
        elif (q := quotient(a, b)) is not None and abs(q) <= _MOST_FOLDS:
            rest = a - q * b
            if assume(rest, b - 1 - rest):
                return q
        return sizes.FUNCTIONS[atom.function](a, b)

    return sizes.map_atoms(size, unfolded)


def _estimate(kernel: Kernel, size: Size, rising: int, falling: int) -> int | None:
    """A size so many quarters of the way along each axis with which it rises, or falls."""
    for axis in sorted(sizes.names(size).intersection(kernel.extents)):
        if (line := sizes.linear_in(size, axis)) is None:
            return None
        quarters = rising if sizes.limit(line[0]) > 0 else falling
        last = sizes.limit(kernel.extents[axis]) - 1
        size = line[0] * (last * quarters // 4) + line[1]
    is_known = not any(name[0] == "$" for name in sizes.names(size))
    return sizes.limit(size) if is_known else None


def holds_in_the_middle(kernel: Kernel, condition: Size) -> bool:
    """Whether it is linear in each axis, and holds in the middle half of all of them at once."""
    least = _estimate(kernel, condition, 1, 3)
    return least is not None and least >= 0


def straightened(kernel: Kernel, offset: Size) -> Access:
    """An offset as it is in the middle of the kernel, and where that is exact.

    This finds the folds that several axes move through together, as the frames of a padded signal
    do. Such an interior is no box, so whoever reads tests the conditions.
    """
    axes, assumed = kernel.extents.keys(), list[Size]()

    def assume(*conditions: Size) -> bool:
        if holds := all(holds_in_the_middle(kernel, condition) for condition in conditions):
            assumed.extend(conditions)
        return holds

    def quotient(a: Size, b: Size) -> int | None:
        middle = _estimate(kernel, a, 2, 2) if axes.isdisjoint(sizes.names(b)) else None
        return None if middle is None else middle // max(sizes.limit(b), 1)

    return Access(_unfolded(offset, axes, assume, quotient), tuple(dict.fromkeys(assumed)))


def interior(kernel: Kernel, axis: str) -> Interior:
    assumed: list[Size] = []

    def assume(*conditions: Size) -> bool:
        if holds := all(mostly_holds(kernel, condition, axis) for condition in conditions):
            assumed.extend(conditions)
        return holds

    def quotient(a: Size, b: Size) -> int | None:
        if axis in sizes.names(b) or not _line(a, axis):
            return None
        middle = sizes.substitute(a, {axis: kernel.extents[axis] // 2})
        return sizes.limit(middle) // max(sizes.limit(b), 1)

    def inside(access: Access) -> Access:
        where = [c for c in access.where if not assume(c)]
        never = any(assume(-1 - condition) for condition in where)
        offset = _unfolded(access.offset, {axis}, assume, quotient)
        return Access(offset, (-1,) if never else tuple(where))

    accesses = {op: inside(access) for op, access in kernel.accesses.items()}
    start: Size = 0
    stop = kernel.extents[axis]
    for slope, rest in filter(None, (_line(c, axis) for c in dict.fromkeys(assumed))):
        if slope > 0:
            start = kernel.ranges.simplify(sizes.maximum(start, sizes.ceildiv(-rest, slope)))
        else:
            stop = kernel.ranges.simplify(sizes.minimum(stop, rest // -slope + 1))
    unfolds = any(accesses[op].offset != access.offset for op, access in kernel.accesses.items())
    return Interior(replace(kernel, accesses=accesses), start, stop, unfolds)


def without_padding(kernel: Kernel) -> tuple[Kernel, list[Size]]:
    """The kernel in the interior of all its axes, and the sizes of which none is negative there."""
    conditions: list[Size] = []
    for axis in kernel.extents:
        inside, at = interior(kernel, axis), sizes.symbol(axis)
        kernel, ends = inside.kernel, (at - inside.start, inside.stop - 1 - at)
        conditions += [end for end in ends if not kernel.ranges.nonnegative(end)]
    return kernel, conditions
