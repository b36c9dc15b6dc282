"""Interval reasoning over symbolic integers. A yes is a proof; a no only means "not proved"."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import TypeAlias

from . import sizes
from .sizes import Call, Expr, Shape, Size
from .support.lazy import cached_property

# Steps that one query may take. The deepest proofs in the recipes need about twenty.
_FUEL = 120
_FUEL_WITH_FACTS = 300
_MOST_CONSEQUENCES = 256  # of one fact, which has twice as many with each minimum in it

_Bounds: TypeAlias = tuple[tuple[str, tuple[Size | None, Size | None]], ...]


class Ranges:
    """What is known about the names in scope. Any other name is a size, so at least 0."""

    def __init__(
        self, bounds: dict[str, tuple[Size | None, Size | None]] | None = None, facts: Shape = ()
    ) -> None:
        # Inclusive bounds, outermost first: a bound mentions only sizes and earlier names.
        self._bounds = bounds or {}
        self._facts = facts
        self._order = {name: position for position, name in enumerate(self._bounds)}
        self._simplified: dict[Call, Size] = {}
        self._tried: dict[Expr, bool] = {}
        self._fuel = 0

    def between(self, name: str, low: Size | None, high: Size | None) -> Ranges:
        """These ranges, and low <= name <= high."""
        high = high if high is None or low != 0 else _unclamped(high + 1) - 1
        return Ranges({**self._bounds, name: (low, high)}, self._facts)

    def below(self, name: str, extent: Size) -> Ranges:
        """These ranges, and 0 <= name < extent. So no factor of the extent is zero."""
        factors = sizes.atoms(extent) if len(sizes.terms(extent)) == 1 else ()
        positive = {atom: (1, None) for atom in factors if not isinstance(atom, Call)}
        return Ranges({**positive, **self._bounds, name: (0, _unclamped(extent) - 1)}, self._facts)

    def assuming(self, *facts: Size) -> Ranges:
        """These ranges, at the points where none of `facts` is negative."""
        symbolic = (fact for fact in facts if isinstance(fact, Expr))
        return Ranges(self._bounds, tuple(dict.fromkeys((*self._facts, *symbolic))))

    def nonnegative(self, size: Size) -> bool:
        if isinstance(size, int):
            return size >= 0
        if self._facts:
            self._fuel = _FUEL_WITH_FACTS
            return self._prove(size)
        return _follows(size, self._bounds_on(size))

    def _bounds_on(self, size: Size) -> _Bounds:
        """The bounds that a proof about `size` can come to, outermost first."""
        if not self._bounds:
            return ()
        reached = list(sizes.names(size))
        for name in reached:  # it grows
            for bound in self._bounds.get(name, ()):
                if isinstance(bound, Expr):
                    reached += sizes.names(bound).difference(reached)
        known = sorted(self._order.keys() & reached, key=self._order.__getitem__)
        return tuple([(name, self._bounds[name]) for name in known])

    def within(self, size: Size, extent: Size) -> bool:
        return self.nonnegative(size) and self.nonnegative(extent - 1 - size)

    def _rank(self, atom: str) -> tuple[int, int]:
        """Atoms are eliminated from the inside out, and a call before the names in it."""
        if isinstance(atom, Call):
            return max(self._order.get(name, -1) for name in atom.names), len(atom)
        return self._order.get(atom, -1), 0

    @cached_property
    def _facts_on(self) -> dict[str, list[tuple[Size, Size]]]:
        """Each fact and its slope, under the atoms that it would lose first."""
        found: dict[str, list[tuple[Size, Size]]] = {}
        for stated in reversed(self._facts):
            for atom, fact, slope in _consequences(stated, self._bounds_on(stated)):
                found.setdefault(atom, []).append((fact, slope))
        return found

    def _consequences(self, stated: Size) -> Iterator[tuple[str, Size, Size]]:
        pending = [stated]
        while pending:
            fact = pending.pop()
            ranks = {atom: self._rank(atom) for atom in sizes.atoms(fact)}
            for atom in (atom for atom in ranks if ranks[atom] == max(ranks.values())):
                slope, rest = sizes.divide(fact, sizes.symbol(atom))
                yield atom, fact, slope
                match atom, slope:  # it also says something of what is inside the atom
                    case Call(function="floordiv", left=a, right=int(b)), int():
                        pending.append(slope * (a if slope > 0 else a - b + 1) + b * rest)
                    case Call(function=function), int() if function == ("max", "min")[slope > 0]:
                        pending += [slope * side + rest for side in (atom.left, atom.right)]
                low, high = self._bounds.get(atom, (0, None))
                if low is not None and low == high:
                    pending.append(slope * low + rest)

    def _prove(self, size: Size) -> bool:
        if isinstance(size, int):
            return size >= 0
        if not self._facts:
            return self._eliminate(size)
        # Facts lead to the same goal along many paths. One that is met again on its own path fails.
        if size not in self._tried:
            self._tried[size] = False
            self._tried[size] = self._eliminate(size)
            if self._fuel < 0 and not self._tried[size]:
                del self._tried[size]
                return False
        return self._tried[size]

    def _eliminate(self, size: Expr) -> bool:
        self._fuel -= 1
        if self._fuel < 0:
            return False
        atom = max(sizes.atoms(size), key=self._rank)
        slope, rest = sizes.divide(size, sizes.symbol(atom))
        rising = self._prove(slope)
        if not rising and not self._prove(-slope):
            return False
        if self._facts and self._prove_by_fact(size, atom, slope, 1 if rising else -1):
            return True
        if not isinstance(atom, Call):
            bound = self._bounds.get(atom, (0, None))[0 if rising else 1]
            return bound is not None and self._prove(slope * bound + rest)
        a, b = atom.left, atom.right
        if atom.function != "floordiv":
            cases = (self._prove(slope * side + rest) for side in (a, b))
            return any(cases) if rising == (atom.function == "max") else all(cases)
        if rising and self._prove(rest) and self._prove(a):
            return True
        common = math.gcd(*(c for monomial, c in size.terms if monomial))
        if common > 1:  # or the rounding below would be lost that many times
            return self._prove(sizes.floordiv(size, common))
        # For b >= 1, b * (a floordiv b) lies in [a - b + 1, a].
        multiple = a - b + 1 if rising else a
        scale, uneven = sizes.divide(slope, b)
        relaxed = scale * multiple + rest if uneven == 0 else slope * multiple + b * rest + b - 1
        return self._prove(b - 1) and self._prove(relaxed)

    def _prove_by_fact(self, size: Size, atom: str, slope: Size, sign: int) -> bool:
        """A step of Fourier-Motzkin elimination: a multiple of a fact cancels the atom."""
        known = self._facts_on
        facts = known.pop(atom, [])  # or two facts could hand two atoms back and forth
        try:
            for fact, own in facts:
                if isinstance(own, int):
                    scale = sign * own
                    if scale > 0 and self._prove(scale * size - sign * slope * fact + scale - 1):
                        return True
                    continue
                times, uneven = sizes.divide(slope, own)
                if uneven == 0 and self._prove(times) and self._prove(size - times * fact):
                    return True
            return False
        finally:
            known[atom] = facts

    def simplify(self, size: Size) -> Size:
        """`size` without the divisions, minima and maxima that the ranges decide."""
        for monomial, _ in sizes.terms(size):
            for atom in monomial:
                if type(atom) is Call and self._simplify_atom(atom) != sizes.symbol(atom):
                    return sizes.map_atoms(size, self._simplify_atom)
        return size

    def _simplify_atom(self, atom: str) -> Size:
        if not isinstance(atom, Call):
            return sizes.symbol(atom)
        if atom not in self._simplified:
            self._simplified[atom] = (
                self._simplify_call(atom)
                if self._facts
                else _simplest(atom, self._bounds_on(sizes.symbol(atom)))
            )
        return self._simplified[atom]

    def _simplify_call(self, atom: Call) -> Size:
        a, b = self.simplify(atom.left), self.simplify(atom.right)
        if atom.function == "floordiv":
            return self._simplify_quotient(a, b)
        for low, high in ((a, b), (b, a)):
            if self.nonnegative(high - low):
                return low if atom.function == "min" else high
        return sizes.FUNCTIONS[atom.function](a, b)

    def _simplify_quotient(self, size: Size, divisor: Size) -> Size:
        # Mixed radix: (radix * high + low) floordiv (radix * n) = high floordiv n for a digit low.
        for radix in _radices(size, divisor) if divisor != 0 else ():
            high, low = sizes.divide(size, radix)
            if isinstance(radix, int):
                carry = sizes.constant_term(low) // radix
                high, low = high + carry, low - carry * radix
            if self.within(low, radix):
                rest = sizes.divide(divisor, radix)[0]
                return high if rest == 1 else self._simplify_quotient(high, rest)
        return sizes.floordiv(size, divisor)


def _unclamped(extent: Size) -> Size:
    """What lies in [0, max(0, n)) lies below n."""
    atom = sizes.as_atom(extent)
    is_clamped = isinstance(atom, Call) and atom.function == "max" and atom.left == 0
    return atom.right if isinstance(atom, Call) and is_clamped else extent


@lru_cache(maxsize=4096)
def _follows(size: Expr, bounds: _Bounds) -> bool:
    """Nested scopes, and kernels of one recipe, ask the same questions under the same bounds."""
    if not bounds and min(sizes.smallest(size), sizes.limit(size)) < 0:  # a proof is slow to fail
        return False
    ranges = Ranges(dict(bounds))
    ranges._fuel = _FUEL
    return ranges._prove(size)


@lru_cache(maxsize=4096)
def _consequences(fact: Size, bounds: _Bounds) -> tuple[tuple[str, Size, Size], ...]:
    """A function's facts come again with each question that adds one of its own."""
    return tuple(itertools.islice(Ranges(dict(bounds))._consequences(fact), _MOST_CONSEQUENCES))


@lru_cache(maxsize=4096)
def _simplest(atom: Call, bounds: _Bounds) -> Size:
    return Ranges(dict(bounds))._simplify_call(atom)


def _radices(size: Size, divisor: Size) -> Iterator[Size]:
    """The divisor, and its greatest common factor with each term of `size`."""
    yield divisor
    if len(sizes.terms(divisor)) != 1:
        return
    ((factors, scale),) = sizes.terms(divisor)
    seen = {1, divisor}
    for monomial, coefficient in sorted(sizes.terms(size), key=lambda term: -abs(term[1])):
        shared = tuple(sorted((Counter(factors) & Counter(monomial)).elements()))
        radix = sizes.from_terms({shared: math.gcd(scale, coefficient)})
        if monomial and radix not in seen:
            seen.add(radix)
            yield radix
