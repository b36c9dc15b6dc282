"""Mixed-radix reasoning: what two iterations have in common if they touch the same cell.

An equation lists an expression for each reference, and says that the two iterations give theirs
the same value. The cells' coordinates are the first equations. If every expression in one is
radix * high + low, with each low inside the same run of `radix` numbers, then the highs are equal
and so are the lows. That goes on until single indices are left.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from tensmith_dialect import sizes
from tensmith_dialect.sizes import Call, Shape, Size

from .space import Reference, Space

_ROUNDS = 12


def agree_on(references: Sequence[Reference], names: Collection[str]) -> bool:
    """Whether any two iterations that touch one cell are proved to agree on these indices."""
    references = [reference.expanded for reference in references]
    digits = _Digits([reference.space for reference in references])
    equations = _with_joined_digits(list(zip(*(r.cell for r in references), strict=True)))
    for _ in range(_ROUNDS):
        before = len(digits.unknown), len(digits.known_calls), equations
        equations = [new for equation in equations for new in digits.take_apart(equation)]
        if digits.unknown.isdisjoint(names):
            return True
        if before == (len(digits.unknown), len(digits.known_calls), equations):
            break
    # What is left has to be 0 wherever the references run, as under `if thread == 0`.
    left = [sizes.symbol(name) for name in sorted(digits.unknown.intersection(names))]
    return all(space.ranges.within(index, 1) for index in left for space in digits.spaces)


def _with_joined_digits(equations: list[Shape]) -> list[Shape]:
    """Also what is left when one equation cancels a quotient in another, as a reshape needs."""
    joined = list(equations)
    for at in range(len(joined)):
        pivot = joined[at]
        quotients = (
            (sizes.symbol(monomial[0]), sign)
            for monomial, sign in sizes.terms(pivot[0])
            if len(monomial) == 1 and isinstance(monomial[0], Call) and abs(sign) == 1
        )
        for atom, sign in list(quotients)[:1]:
            for other, equation in enumerate(joined):
                times = sign * sizes.divide(equation[0], atom)[0]
                if other != at and not any(name[0] == "$" for name in sizes.names(times)):
                    joined[other] = tuple(
                        e - times * p for e, p in zip(equation, pivot, strict=True)
                    )
    return list(dict.fromkeys((*equations, *joined)))


def _never_falls(size: Size, name: str, space: Space) -> bool:
    for atom in {atom for atom in sizes.atoms(size) if name in sizes.names(sizes.symbol(atom))}:
        slope = sizes.divide(size, sizes.symbol(atom))[0]
        if name in sizes.names(slope) or not space.ranges.nonnegative(slope):
            return False
        if isinstance(atom, Call) and (
            atom.function != "floordiv"
            or name in sizes.names(atom.right)
            or not _never_falls(atom.left, name, space)
        ):
            return False
    return True


class _Digits:
    def __init__(self, spaces: Sequence[Space]) -> None:
        self.spaces = spaces
        # The indices on which the two iterations may still differ.
        self.unknown = set[str]().union(*(space.names for space in spaces))
        self.unknown -= {
            index.name
            for index in spaces[0].indices
            if index.low == index.high == 0 and all(index in space.indices for space in spaces)
        }
        self.known_calls: set[str] = set()

    def is_known(self, atom: str) -> bool:
        if isinstance(atom, Call):
            return atom in self.known_calls or self.unknown.isdisjoint(atom.names)
        return atom not in self.unknown

    def known_part(self, size: Size) -> Size:
        return sizes.from_terms({m: c for m, c in sizes.terms(size) if all(map(self.is_known, m))})

    def strides(self, size: Size) -> Iterator[tuple[list[str], Size]]:
        """For each term that is not known, its unknown atoms and the rest without its sign."""
        for monomial, coefficient in sizes.terms(size):
            if unknown := [atom for atom in monomial if not self.is_known(atom)]:
                rest = tuple(filter(self.is_known, monomial))
                yield unknown, sizes.from_terms({rest: abs(coefficient)})

    def take_apart(self, equation: Shape) -> list[Shape]:
        """The equations that take its place."""
        known = self.known_part(equation[0])
        bare = tuple(size - known for size in equation)
        strides = [stride for size in set(bare) for stride in self.strides(size)]
        if not strides:
            return []
        atoms = {tuple(unknown) for unknown, _ in strides}
        if len(set(bare)) == 1 and len(atoms) == 1 and len(strides[0][0]) == 1:
            atom = strides[0][0][0]
            slope = sizes.divide(bare[0], sizes.symbol(atom))[0]
            if all(
                space.ranges.nonnegative(slope - 1) or space.ranges.nonnegative(-1 - slope)
                for space in self.spaces
            ):
                (self.known_calls.add if isinstance(atom, Call) else self.unknown.discard)(atom)
                return []
        for radix in self.radices(bare, [stride for _, stride in strides]):
            for form in dict.fromkeys((equation, bare)):
                if parts := self.split(form, radix):
                    return parts
        self.unknown -= {n for n in self.unknown & sizes.names(bare[0]) if self.has_blocks(bare, n)}
        return [equation]

    def has_blocks(self, equation: Shape, name: str) -> bool:
        """Whether each value lies in [start(name), start(name + 1)) for a start that never falls,
        as when threads take shares of a length that they do not divide."""
        others = (self.unknown - {name}).isdisjoint
        start = sizes.from_terms(
            {
                monomial: c
                for monomial, c in sizes.terms(equation[0])
                if name in (used := sizes.names(sizes.from_terms({monomial: 1}))) and others(used)
                if all(not isinstance(a, Call) or a.function == "floordiv" for a in monomial)
            }
        )
        end = sizes.substitute(start, {name: sizes.symbol(name) + 1})
        return start != 0 and all(
            _never_falls(start, name, space) and space.ranges.within(size - start, end - start)
            for size, space in zip(equation, self.spaces, strict=True)
        )

    def radices(self, equation: Shape, strides: list[Size]) -> list[Size]:
        """The terms' strides, what they have in common, and the indices' whole slopes."""
        found = set(strides)
        found.add(math.gcd(*(c for stride in strides for _, c in sizes.terms(stride))))
        for name in self.unknown & sizes.names(equation[0]):
            line = sizes.linear_in(equation[0], name)
            if line and self.known_part(line[0]) == line[0]:
                found.add(line[0] if sizes.limit(line[0]) >= 0 else -line[0])
        return sorted(found - {0, 1}, key=lambda radix: (-sizes.limit(radix), str(radix)))

    def split(self, equation: Shape, radix: Size) -> list[Shape]:
        least = self.least(sizes.divide(equation[0], radix)[1])
        for base in dict.fromkeys((0, least)):
            parts = []
            for size, space in zip(equation, self.spaces, strict=True):
                high, low = sizes.divide(size, radix)
                low = low - base
                if isinstance(radix, int) and base == 0:
                    carry = sizes.constant_term(low) // radix
                    high, low = high + carry, low - carry * radix
                if not space.ranges.within(low, radix):
                    break
                parts.append((high, low))
            else:
                return list(zip(*parts, strict=True))
        # Equal numbers have equal quotients too, which helps if they need no new division.
        highs = tuple(size // radix for size in equation)
        for size, high, space in zip(equation, highs, self.spaces, strict=True):
            is_new = not set(sizes.atoms(high)) <= set(sizes.atoms(size))
            if high == 0 or is_new or not space.ranges.nonnegative(radix - 1):
                return []
        return [highs, tuple(e - radix * high for e, high in zip(equation, highs, strict=True))]

    def least(self, size: Size) -> Size:
        """A guess at its least value in the first space, in terms of what is known."""
        for index in reversed(self.spaces[0].indices):
            if index.name in self.unknown and (line := sizes.linear_in(size, index.name)):
                size = line[1] + line[0] * (index.high if sizes.limit(line[0]) < 0 else index.low)
        return self.known_part(size)
