"""Symbolic indices to integers. Each partial sum goes in the outermost loop that has its names."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Call, Monomial, Size
from tensmith_dialect.types import ELEMENTS, DType, element_in, with_lanes

from .scopes import Placed, Scopes

# Parts that change less often come first.
_PLACE = attrgetter("lanes", "depth")


def _wrapped(number: int, element: DType) -> int:
    low, _ = element.limits
    return (number - low) % (1 << element.bits) + low


class Indices:
    def __init__(self, scopes: Scopes, type: DType) -> None:
        self.scopes, self.type = scopes, type
        self.names: dict[str, Placed] = {}

    def varies(self, size: Size) -> bool:
        return any(name == LANE or self.names[name].lanes > 1 for name in sizes.names(size))

    def line_of(self, size: Size) -> tuple[Size, int] | None:
        """(first, step) if lane l has first + step * l."""
        step, first = sizes.linear_in(size, LANE) or (None, 0)
        return (first, step) if isinstance(step, int) and not self.varies(first) else None

    def number(self, number: int) -> Placed:
        """Sizes have 64 bits, so only those may wrap."""
        if self.type.bits < 64 and _wrapped(number, self.type) != number:
            raise CompileError(f"{number} does not fit in this target's {self.type} indices")
        return Placed(self.scopes.constant(number, self.type))

    def numbers(self, numbers: Sequence[int], element: DType) -> Placed:
        """One in each lane."""
        lanes, values = len(numbers), tuple(_wrapped(number, element) for number in numbers)
        type = with_lanes(element, lanes)
        return Placed(self.scopes.constant(values if lanes > 1 else values[0], type), 0, lanes)

    def spread(self, x: Placed, lanes: int) -> Placed:
        if x.lanes == lanes:
            return x
        if x.lanes > 1:
            raise CompileError("an index mixes vectors of different lengths")
        type = with_lanes(element_in(x.value.type), lanes)
        return self.scopes.hoisted("loop.splat", [x], type, lanes)

    def cast(self, x: Placed, element: DType) -> Placed:
        if (old := element_in(x.value.type)) is element:
            return x
        name = "loop.bitcast" if old.bits == element.bits else "loop.convert"
        return self.scopes.hoisted(name, [x], with_lanes(element, x.lanes), x.lanes)

    def apply(self, operation: str, a: Placed, b: Placed) -> Placed:
        if a.lanes != b.lanes:
            a, b = (self.spread(x, max(a.lanes, b.lanes)) for x in (a, b))
        return self.scopes.hoisted(f"loop.{operation}", (a, b), a.value.type, a.lanes)

    def _floordiv(self, a: Placed, divisor: Size, lanes: int) -> Placed:
        if isinstance(divisor, int) and divisor & (divisor - 1) == 0:
            return self.apply("shr", a, self.number(divisor.bit_length() - 1))
        b = self.value(sizes.maximum(divisor, 1), lanes)
        # For a < 0, a floordiv b = ~(~a / b), and the sign mask flips nothing otherwise.
        sign = self.apply("shr", a, self.number(self.type.bits - 1))
        unsigned = (
            self.cast(x, ELEMENTS[f"u{self.type}"]) for x in (self.apply("xor", a, sign), b)
        )
        return self.apply("xor", self.cast(self.apply("div", *unsigned), self.type), sign)

    def _atom(self, atom: str, lanes: int) -> Placed:
        if atom == LANE:
            return self.numbers(range(lanes), self.type)
        if not isinstance(atom, Call):
            return self.names[atom]
        left, right = atom.left, atom.right
        if atom.function != "floordiv":
            return self.apply(atom.function, self.value(left, lanes), self.value(right, lanes))
        if isinstance(right, int) and sizes.constant_term(left) >= 1 << self.type.bits - 2:
            # Rounding up adds nearly the divisor, which would overflow.
            less_one = self._floordiv(self.value(left - right, lanes), right, lanes)
            return self.apply("add", less_one, self.number(1))
        return self._floordiv(self.value(left, lanes), right, lanes)

    def _fold(self, operation: str, parts: Sequence[Placed]) -> Placed:
        result, *rest = sorted(parts, key=_PLACE)
        for part in rest:
            result = self.apply(operation, result, part)
        return result

    def _term(self, monomial: Monomial, coefficient: int, lanes: int) -> Placed:
        """The rows of a tile differ in a term or two, so each is remembered."""
        if found := self.scopes.known.get(key := (monomial, coefficient, lanes)):
            return found
        factors = [self.number(coefficient)] if coefficient != 1 or not monomial else []
        factors += [self._atom(atom, lanes) for atom in monomial]
        return self.scopes.remember(key, self._fold("mul", factors))

    def _terms(self, size: Size, lanes: int) -> list[Placed]:
        return [self._term(*term, lanes) for term in sizes.terms(size)]

    def value(self, size: Size, lanes: int = 1) -> Placed:
        """A vector if `size` varies by lane, and otherwise a scalar."""
        result = self._fold("add", self._terms(size, lanes) or [self.number(0)])
        if result.lanes not in (1, lanes):
            raise CompileError(f"the index {size} has {result.lanes} lanes, not {lanes}")
        return result

    def by_depth(self, size: Size, lanes: int) -> Iterator[Placed]:
        """Parts that add up to `size`, the outermost first."""
        terms = sorted(self._terms(size, lanes), key=_PLACE)
        return (self._fold("add", list(group)) for _, group in itertools.groupby(terms, key=_PLACE))

    def in_lanes(self, size: Size, element: DType, lanes: int) -> Placed:
        """`size` in every lane, wrapped to an integer type."""
        first, step = self.line_of(size) or (size, 0)
        index = self.spread(self.cast(self.value(first, lanes), element), lanes)
        if step == 0:
            return index
        return self.apply("add", index, self.numbers([step * at for at in range(lanes)], element))
