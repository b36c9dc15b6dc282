"""Symbolic indices to LLVM. Each partial sum goes in the outermost loop that has its names."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Call, Monomial, Size
from tensmith_dialect.types import I1, I32, I64, DType, with_lanes

from .text import Body, Scope, llvm_type, mangled, splat_literal, vector_literal

_FEWEST_LANES = 8  # in a part of a vector that is too wide for one AVX-512 register


@cache
def _index_type(lanes: int) -> str:
    return llvm_type(with_lanes(I64, lanes))


class Index(NamedTuple):
    """An LLVM value of i64 or a vector of them, and the depth of the scope that it depends on."""

    text: str
    depth: int = 0
    lanes: int = 1

    @property
    def type(self) -> str:
        return _index_type(self.lanes)


# Parts that change less often come first.
_PLACE = attrgetter("lanes", "depth")


def _wrapped(number: int, bits: int) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class Indices:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.names: dict[str, Index] = {}
        self._terms_made: dict[tuple[Monomial, int, int], tuple[Scope, Index]] = {}

    def varies(self, size: Size) -> bool:
        return any(name == LANE or self.names[name].lanes > 1 for name in sizes.names(size))

    def line_of(self, size: Size) -> tuple[Size, int] | None:
        """(first, step) if lane l has first + step * l."""
        step, first = sizes.linear_in(size, LANE) or (None, 0)
        return (first, step) if isinstance(step, int) and not self.varies(first) else None

    def splat(self, text: str, depth: int, element: DType, lanes: int) -> str:
        type = with_lanes(element, lanes)
        if lanes == 1 or not text.startswith("%"):
            return splat_literal(text, type)
        vector = llvm_type(type)
        first = self.body.hoisted(
            depth, f"insertelement {vector} poison, {llvm_type(element)} {text}, i64 0"
        )
        return self.body.hoisted(
            depth,
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer",
        )

    def _apply(self, operation: str, a: Index, b: Index) -> Index:
        lanes, depth = max(a.lanes, b.lanes), max(a.depth, b.depth)
        if a.lanes not in (1, lanes) or b.lanes not in (1, lanes):
            raise CompileError("an index mixes vectors of different lengths")
        x = a.text if a.lanes == lanes else self.splat(a.text, a.depth, I64, lanes)
        y = b.text if b.lanes == lanes else self.splat(b.text, b.depth, I64, lanes)
        spelled = _index_type(lanes)
        if operation in ("min", "max"):
            name = f"llvm.s{operation}.{mangled(with_lanes(I64, lanes))}"
            instruction = self.body.call(spelled, name, (spelled, x), (spelled, y))
        else:
            instruction = f"{operation} {spelled} {x}, {y}"
        return Index(self.body.hoisted(depth, instruction), depth, lanes)

    def _floordiv(self, a: Index, divisor: Size, lanes: int) -> Index:
        if isinstance(divisor, int) and divisor & (divisor - 1) == 0:
            return self._apply("ashr", a, Index(str(divisor.bit_length() - 1)))
        b = self.value(sizes.maximum(divisor, 1), lanes)
        # For a < 0, a floordiv b = ~(~a / b), and the sign mask flips nothing otherwise.
        sign = self._apply("ashr", a, Index("63"))
        return self._apply("xor", self._apply("udiv", self._apply("xor", a, sign), b), sign)

    def _atom(self, atom: str, lanes: int) -> Index:
        if atom == LANE:
            return Index(vector_literal(list(range(lanes)), 64) if lanes > 1 else "0", 0, lanes)
        if not isinstance(atom, Call):
            return self.names[atom]
        left, right = atom.left, atom.right
        if atom.function != "floordiv":
            return self._apply(atom.function, self.value(left, lanes), self.value(right, lanes))
        if isinstance(right, int) and sizes.constant_term(left) >= 2**62:
            # Rounding up adds nearly the divisor, which would overflow.
            less_one = self._floordiv(self.value(left - right, lanes), right, lanes)
            return self._apply("add", less_one, Index("1"))
        return self._floordiv(self.value(left, lanes), right, lanes)

    def _fold(self, operation: str, parts: Sequence[Index]) -> Index:
        result, *rest = sorted(parts, key=_PLACE)
        for part in rest:
            result = self._apply(operation, result, part)
        return result

    def _term(self, monomial: Monomial, coefficient: int, lanes: int) -> Index:
        """The rows of a tile differ in a term or two, so each is kept while its scope is open."""
        key, scopes = (monomial, coefficient, lanes), self.body.scopes
        scope, term = self._terms_made.get(key, (None, None))
        if term is None or scope is not scopes[-1]:
            scaled = coefficient != 1 or not monomial
            factors = [Index(str(_wrapped(coefficient, 64)))] if scaled else []
            term = self._fold("mul", factors + [self._atom(atom, lanes) for atom in monomial])
            self._terms_made[key] = scopes[-1], term
        return term

    def _terms(self, size: Size, lanes: int) -> list[Index]:
        return [self._term(*term, lanes) for term in sizes.terms(size)]

    def value(self, size: Size, lanes: int = 1) -> Index:
        """A vector if `size` varies by lane, and otherwise a scalar."""
        result = self._fold("add", self._terms(size, lanes) or [Index("0")])
        if result.lanes not in (1, lanes):
            raise CompileError(f"the index {size} has {result.lanes} lanes, not {lanes}")
        return result

    def by_depth(self, size: Size, lanes: int) -> Iterator[Index]:
        """Parts that add up to `size`, the outermost first."""
        terms = sorted(self._terms(size, lanes), key=_PLACE)
        return (self._fold("add", list(group)) for _, group in itertools.groupby(terms, key=_PLACE))

    def narrowed(self, size: Size, element: DType, lanes: int) -> str:
        """`size` in every lane, wrapped to an integer type."""
        first, step = self.line_of(size) or (size, 0)
        index, type = self.value(first, lanes), llvm_type(with_lanes(element, lanes))
        text = index.text
        if element.bits < 64:
            narrow = llvm_type(with_lanes(element, index.lanes))
            text = self.body.hoisted(index.depth, f"trunc {index.type} {text} to {narrow}")
        if index.lanes < lanes:
            text = self.splat(text, index.depth, element, lanes)
        if step == 0:
            return text
        steps = vector_literal(
            [_wrapped(step * at, element.bits) for at in range(lanes)], element.bits
        )
        return self.body.hoisted(index.depth, f"add {type} {text}, {steps}")

    def _at_least(self, bound: Index, floors: Sequence[int]) -> Index:
        """For each lane, whether a bound that fits an i32 reaches that lane's floor.

        The bound is hidden behind an empty `asm`. Where LLVM 22 can tell that a part of a computed
        mask is false, its x86 back end may load that part with no mask at all.
        """
        body, depth, lanes = self.body, bound.depth, len(floors)
        narrow = body.hoisted(depth, f"trunc i64 {bound.text} to i32")
        hidden = body.hoisted(depth, f'call i32 asm "", "=r,0"(i32 {narrow}) memory(none)')
        operands = f"{self.splat(hidden, depth, I32, lanes)}, {vector_literal(tuple(floors), 32)}"
        return Index(body.hoisted(depth, f"icmp sge <{lanes} x i32> {operands}"), depth, lanes)

    def _holds(self, condition: Size, lanes: int) -> Index:
        first, step = self.line_of(condition) or (condition, 0)
        if lanes > 1 and 0 < (reach := abs(step) * lanes) < 2**30:
            # Clamped to the range in which the lanes can differ, it fits a 32-bit comparison.
            near = self.value(sizes.maximum(sizes.minimum(first, reach), -reach))
            return self._at_least(near, [-step * at for at in range(lanes)])
        index = self.value(condition, lanes)
        text = self.body.hoisted(
            index.depth, f"icmp sge {index.type} {index.text}, zeroinitializer"
        )
        return Index(text, index.depth, index.lanes)

    def mask(self, where: Sequence[Size], lanes: int, may_truncate: bool = False) -> str:
        """An i1 in every lane: whether no size in `where` is negative.

        If LLVM 22 sees that a truncating store has one lane of a register, its x86 back end stores
        that lane at its old width. So for a store that `may_truncate`, such a mask is hidden.
        """
        fixed = [condition for condition in where if sizes.names(condition) <= {LANE}]
        admitted = [all(sizes.evaluate(c, {LANE: at}) >= 0 for c in fixed) for at in range(lanes)]
        parts = [self._holds(condition, lanes) for condition in where if condition not in fixed]
        is_hidden = may_truncate and any(
            sum(admitted[at : at + _FEWEST_LANES]) == 1 for at in range(0, lanes, _FEWEST_LANES)
        )
        if not (parts or is_hidden) or not any(admitted):
            bits = [int(bit) for bit in admitted]
            return vector_literal(bits, 1) if lanes > 1 else str(admitted[0]).lower()
        if not all(admitted):
            parts.append(self._at_least(Index("0"), [int(not bit) for bit in admitted]))
        first, *rest = (
            part.text if part.lanes == lanes else self.splat(part.text, part.depth, I1, lanes)
            for part in parts
        )
        depth, type = parts[0].depth, llvm_type(with_lanes(I1, lanes))
        for part, text in zip(parts[1:], rest, strict=True):
            depth = max(depth, part.depth)
            first = self.body.hoisted(depth, f"and {type} {first}, {text}")
        return first
