"""Symbolic indices to integers. Each partial sum goes in the outermost loop that has its names."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import add, attrgetter

from tensmith.loop.builder import LoopBuilder, Var, wrapped
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Call, Monomial, Size
from tensmith_dialect.types import DType, element_in, with_lanes

from .reciprocals import quotient

# Parts that change less often come first.
_PLACE = attrgetter("lanes", "depth")
_LOWER_BOUNDS: dict[str, Callable[[float, float], float]] = {
    "add": add,
    "mul": lambda a, b: a * b if a >= 0 and b >= 0 else -math.inf,
    "min": min,
    "max": max,
}


def cast(x: Var, element: DType) -> Var:
    """Wraps. What was only widened from that type needs no way back."""
    op = x.value.op
    source = op.operands[0] if op is not None and op.name == "loop.convert" else None
    if source is not None and element_in(source.type) is element and element.bits < x.element.bits:
        return Var(x.b, source, x.depth)
    return x.bitcast(element) if x.element.bits == element.bits else x.convert(element)


class Indices:
    def __init__(self, b: LoopBuilder, type: DType) -> None:
        self.b, self.type, self.pointer_type = b, type, type
        self.names: dict[str, Var] = {}
        self._lows: dict[Value, float] = {}
        self._numbers: dict[tuple[int, DType, DType], Var] = {}
        self.reciprocals: dict[Size, Var] = {}  # by divisor

    @contextlib.contextmanager
    def narrowed(self, type: DType) -> Iterator[None]:
        """Meanwhile indices have fewer bits than the offsets of pointers."""
        outer = self.type, self.names
        self.type, self.names = type, {name: cast(x, type) for name, x in self.names.items()}
        yield
        self.type, self.names = outer

    def least(self, x: Var) -> float:
        """A lower bound that takes no proof, and is often -inf."""
        return self._lows.get(x.value, -math.inf)

    def at_least(self, x: Var, low: float) -> Var:
        self._lows[x.value] = low
        return x

    def varies(self, size: Size) -> bool:
        return any(name == LANE or self.names[name].lanes > 1 for name in sizes.names(size))

    def line_of(self, size: Size) -> tuple[Size, int] | None:
        """(first, step) if lane l has first + step * l."""
        # A tile's accesses differ by constants, and `linear_in` remembers the rest.
        constant = sizes.constant_term(size)
        step, first = sizes.linear_in(size - constant, LANE) or (None, 0)
        first += constant
        return (first, step) if isinstance(step, int) and not self.varies(first) else None

    def number(self, number: int, type: DType | None = None) -> Var:
        """Sizes have 64 bits, so only those may wrap."""
        if (key := (number, type or self.type, self.type)) not in self._numbers:
            if self.pointer_type.bits < 64 and wrapped(number, self.type) != number:
                raise CompileError(f"{number} does not fit in this target's {self.type} indices")
            self._numbers[key] = self.at_least(self.b.constant(number, key[1]), number)
        return self._numbers[key]

    def numbers(self, numbers: Sequence[int], element: DType) -> Var:
        """One in each lane."""
        if len(numbers) == 1:
            return self.b.constant(numbers[0], element)
        values = tuple(wrapped(number, element) for number in numbers)
        return self.b.pure("lanes", [], with_lanes(element, len(values)), values=values)

    def _floordiv(self, a: Var, divisor: Size, lanes: int) -> Var:
        is_natural = self.least(a) >= 0
        if isinstance(divisor, int) and divisor & (divisor - 1) == 0:
            return self.at_least(a >> divisor.bit_length() - 1, 0 if is_natural else -math.inf)
        by, unsigned = self.value(sizes.maximum(divisor, 1), lanes), self.type.unsigned

        def divided(natural: Var) -> Var:
            n, d = natural.bitcast(unsigned), by.bitcast(unsigned)
            reciprocal = self.reciprocals.get(divisor)
            return (n / d if reciprocal is None else quotient(n, d, reciprocal)).bitcast(self.type)

        if is_natural:
            return self.at_least(divided(a), 0)
        # For a < 0, a floordiv b = ~(~a / b), and the sign mask flips nothing otherwise.
        sign = a >> self.type.bits - 1
        return divided(a ^ sign) ^ sign

    def _atom(self, atom: str, lanes: int) -> Var:
        if atom == LANE:
            return self.numbers(range(lanes), self.type)
        if not isinstance(atom, Call):
            if (named := self.names[atom]).lanes not in (1, lanes):
                raise CompileError(f"the index {atom} has {named.lanes} lanes, not {lanes}")
            return named
        left, right = atom.left, atom.right
        if atom.function != "floordiv":
            return self._apply(atom.function, self.value(left, lanes), self.value(right, lanes))
        if isinstance(right, int) and sizes.constant_term(left) >= 1 << self.type.bits - 2:
            # Rounding up adds nearly the divisor, which would overflow.
            return self._floordiv(self.value(left - right, lanes), right, lanes) + 1
        return self._floordiv(self.value(left, lanes), right, lanes)

    def _apply(self, operation: str, a: Var, b: Var) -> Var:
        low = _LOWER_BOUNDS[operation](self.least(a), self.least(b))
        return self.at_least(self.b.apply(operation, a, b), low)

    def _fold(self, operation: str, parts: Iterable[Var]) -> Var:
        total, *others = sorted(parts, key=_PLACE)
        for part in others:
            total = self._apply(operation, total, part)
        return total

    def _term(self, monomial: Monomial, coefficient: int, lanes: int) -> Var:
        """The rows of a tile differ in a term or two, so each is remembered."""
        term: Var | None = self.b.known.get(key := (monomial, coefficient, lanes, self.type))
        if term is None:
            factors = [self.number(coefficient)] if coefficient != 1 or not monomial else []
            factors += [self._atom(atom, lanes) for atom in monomial]
            term = self.b.remember(key, self._fold("mul", factors))
        return term

    def _terms(self, size: Size, lanes: int) -> list[Var]:
        return [self._term(*term, lanes) for term in sizes.terms(size)]

    def value(self, size: Size, lanes: int = 1) -> Var:
        """A vector if `size` varies by lane, and otherwise a scalar."""
        if isinstance(size, int):
            return self.number(size)
        total: Var | None = self.b.known.get(key := (size, lanes, self.type))
        if total is None:  # a size stands in each of the divisions and limits that are made of it
            total = self.b.remember(key, self._fold("add", self._terms(size, lanes)))
        return total

    def by_depth(self, size: Size, lanes: int) -> Iterator[Var]:
        """Offsets that add up to `size`, the outermost first. Parts of a narrow one may wrap."""
        terms = sorted(self._terms(size, lanes), key=_PLACE)
        if terms and self.type is not self.pointer_type:
            return iter([self._fold("add", terms)])
        return (self._fold("add", group) for _, group in itertools.groupby(terms, key=_PLACE))

    def in_lanes(self, size: Size, element: DType, lanes: int) -> Var:
        """`size` in every lane, wrapped to an integer type."""
        first, step = self.line_of(size) or (size, 0)
        index = cast(self.value(first, lanes), element).widened(lanes)
        return index + self.numbers([step * at for at in range(lanes)], element) if step else index
