"""Symbolic integers: the sizes of tensors, and the indices into them.

A `Size` is an `int` or an `Expr`, a polynomial with integer coefficients over atoms. An atom is a
name, or a `floordiv`, `min` or `max` of two sizes. `mod` and `ceildiv` are written in terms of
`floordiv`, so splitting an index into digits and joining it again cancels by plain arithmetic.

Names that start with `$` are the compiler's own indices and cannot clash with a user's sizes.
A divisor that is not a constant counts as `max(divisor, 1)`: it is zero only for an empty tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import TypeAlias

from .errors import CompileError
from .limits import MAX_SIZE_DEGREE, MAX_SIZE_LENGTH, MAX_SIZE_TERMS

# Lowering asks the same few questions of the same few sizes over and over.
_REMEMBERED = 2048
_NO_NAMES = frozenset[str]()
# What a name is taken for, where a choice needs a number and no call has given one.
TYPICAL = 1 << 10


class Call(str):
    """An atom that is not a name. It is its own text, which orders and hashes it."""

    function: str
    left: Size
    right: Size
    names: frozenset[str]

    @staticmethod
    def of(function: str, left: Size, right: Size) -> Expr:
        if function == "floordiv":
            atom = Call(f"({_operand(left)} floordiv {_operand(right)})")
        else:
            atom = Call(f"{function}({left}, {right})")
        if len(atom) > MAX_SIZE_LENGTH:
            raise CompileError(f"a size takes more than {MAX_SIZE_LENGTH} characters to spell")
        atom.function, atom.left, atom.right = function, left, right
        atom.names = names(left) | names(right)
        return symbol(atom)


Monomial: TypeAlias = tuple[str, ...]


class Expr:
    """A polynomial that is not a constant, in normal form: equal polynomials compare equal."""

    __slots__ = ("_hash", "_names", "_text", "terms")

    def __init__(
        self, terms: tuple[tuple[Monomial, int], ...], names: frozenset[str] | None = None
    ) -> None:
        self.terms = terms
        self._hash = hash(terms)
        self._names = names  # if they are known yet
        self._text = ""

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __reduce__(self) -> tuple[object, ...]:
        return Expr, (self.terms,)  # the hash of a string differs between processes

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, Expr):
            if not other:
                return self
            # The constant term sorts first, so the others keep their order.
            monomial, constant = self.terms[0]
            rest, constant = (self.terms, other) if monomial else (self.terms[1:], constant + other)
            return Expr((((), constant), *rest) if constant else rest, self._names)
        total = dict(self.terms)
        for monomial, coefficient in other.terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        return from_terms(total)

    __radd__ = __add__

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            if other == 1:
                return self
            return Expr(tuple([(m, c * other) for m, c in self.terms]), self._names) if other else 0
        return _product_of(self, other)

    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        if not isinstance(other, Expr):
            return self + -other
        total = dict(self.terms)
        for monomial, coefficient in other.terms:
            total[monomial] = total.get(monomial, 0) - coefficient
        return from_terms(total)

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * floordiv(other, self)

    def __repr__(self) -> str:
        if self._text:
            return self._text
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda t: (t[1] < 0, not t[0])):
            factor = [] if abs(coefficient) == 1 and monomial else [str(abs(coefficient))]
            text += ("-" if coefficient < 0 else "+") + "*".join([*factor, *monomial])
        self._text = text.removeprefix("+")
        return self._text


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


@lru_cache(maxsize=_REMEMBERED)
def _product_of(first: Expr, second: Expr) -> Size:
    if len(first.terms) * len(second.terms) > MAX_SIZE_TERMS:
        raise CompileError(f"a size multiplies out to more than {MAX_SIZE_TERMS} terms")
    total: dict[Monomial, int] = {}
    for left, a in first.terms:
        for right, b in second.terms:
            monomial = tuple(sorted(left + right))
            if len(monomial) > MAX_SIZE_DEGREE:
                raise CompileError(f"a size is a product of more than {MAX_SIZE_DEGREE} others")
            total[monomial] = total.get(monomial, 0) + a * b
    return from_terms(total)


def _operand(size: Size) -> str:
    plain = size >= 0 if isinstance(size, int) else as_atom(size) is not None
    return str(size) if plain else f"({size})"


@lru_cache(maxsize=_REMEMBERED, typed=True)
def symbol(name: str) -> Expr:
    return Expr((((name,), 1),))


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def from_terms(total: Mapping[Monomial, int]) -> Size:
    kept = sorted([term for term in total.items() if term[1]])
    if not kept:
        return 0
    return Expr(tuple(kept)) if kept[-1][0] else kept[0][1]


def as_atom(size: Size) -> str | None:
    """The atom that `size` is, if it is just one."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        monomial, coefficient = size.terms[0]
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def constant_term(size: Size) -> int:
    if not isinstance(size, Expr):
        return size
    monomial, coefficient = size.terms[0]
    return 0 if monomial else coefficient


def atoms(size: Size) -> list[str]:
    """The outermost atoms, with repeats."""
    return [atom for monomial, _ in terms(size) for atom in monomial]


@lru_cache(maxsize=_REMEMBERED)
def shared(names: frozenset[str]) -> frozenset[str]:
    """An equal set. Thousands of sizes and ops keep the same few, at over 200 bytes for each."""
    return names


def names(size: Size) -> frozenset[str]:
    if isinstance(size, int):
        return _NO_NAMES
    if size._names is None:
        found: set[str] = set()
        for monomial, _ in size.terms:
            for atom in monomial:
                if isinstance(atom, Call):
                    found |= atom.names
                else:
                    found.add(atom)
        size._names = shared(frozenset(found))
    return size._names


def names_of(many: Iterable[Size]) -> frozenset[str]:
    found = [names(size) for size in many if not isinstance(size, int)]
    return found[0] if len(found) == 1 else _NO_NAMES.union(*found)


def product(many: Iterable[Size]) -> Size:
    return math.prod(many)


def total(many: Iterable[Size]) -> Size:
    result: dict[Monomial, int] = {}
    for size in many:
        for monomial, coefficient in terms(size):
            result[monomial] = result.get(monomial, 0) + coefficient
    return from_terms(result)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


@lru_cache(maxsize=_REMEMBERED)
def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Some (q, r) with size = q * divisor + r, where q takes the terms that divide evenly."""
    lead, scale = max(terms(divisor), key=lambda term: len(term[0]))
    quotient = from_terms(
        {
            rest: coefficient // scale
            for monomial, coefficient in terms(size)
            if coefficient % scale == 0 and (rest := _without(monomial, lead)) is not None
        }
    )
    remainder = size - quotient * divisor
    return (quotient, remainder) if len(terms(remainder)) < len(terms(size)) else (0, size)


@lru_cache(maxsize=_REMEMBERED)
def linear_in(size: Size, name: str) -> tuple[Size, Size] | None:
    """(slope, offset) with size = slope * name + offset, where neither mentions `name`."""
    slope, offset = divide(size, symbol(name))
    return None if name in names(slope) or name in names(offset) else (slope, offset)


@lru_cache(maxsize=_REMEMBERED)
def floordiv(size: Size, divisor: Size) -> Size:
    if isinstance(divisor, Expr):
        quotient, rest = divide(size, divisor)
        return quotient if rest == 0 else quotient + Call.of("floordiv", rest, divisor)
    if divisor <= 1:
        return size
    whole, offset = divmod(constant_term(size), divisor)
    quotient, rest = divide(size - constant_term(size), divisor)
    if rest == 0:
        return quotient + whole
    common = math.gcd(divisor, *(c for _, c in terms(rest)))
    rest, offset, divisor = divide(rest, common)[0], offset // common, divisor // common
    inner = as_atom(rest)
    if isinstance(inner, Call) and inner.function == "floordiv" and isinstance(inner.right, int):
        return quotient + whole + floordiv(inner.left + offset * inner.right, inner.right * divisor)
    return quotient + whole + Call.of("floordiv", rest + offset, divisor)


def ceildiv(size: Size, divisor: Size) -> Size:
    return floordiv(size + divisor - 1, divisor)


def round_up(size: Size, multiple: Size) -> Size:
    return ceildiv(size, multiple) * multiple


@lru_cache(maxsize=_REMEMBERED)
def minimum(a: Size, b: Size) -> Size:
    if isinstance(difference := a - b, int):
        return a if difference <= 0 else b
    return Call.of("min", *sorted((a, b), key=str))


@lru_cache(maxsize=_REMEMBERED)
def maximum(a: Size, b: Size) -> Size:
    if isinstance(difference := a - b, int):
        return a if difference >= 0 else b
    return Call.of("max", *sorted((a, b), key=str))


def all_hold(*where: Size) -> Size:
    """1 where no size in `where` is negative, and else 0."""
    unknown: list[Size] = [size for size in where if not isinstance(size, int)]
    if any(isinstance(size, int) and size < 0 for size in where):
        return 0
    return minimum(maximum(reduce(minimum, unknown) + 1, 0), 1) if unknown else 1


FUNCTIONS: Mapping[str, Callable[[Size, Size], Size]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
}


def map_atoms(size: Size, replace: Callable[[str], Size]) -> Size:
    result: dict[Monomial, int] = {}
    for monomial, scale in terms(size):
        new = replace(monomial[0]) if len(monomial) == 1 else product(map(replace, monomial))
        for factors, coefficient in terms(new):
            result[factors] = result.get(factors, 0) + scale * coefficient
    return from_terms(result)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with names replaced, all at once."""
    if isinstance(size, int) or values.keys().isdisjoint(names(size)):
        return size
    if (atom := as_atom(size)) is not None and not isinstance(atom, Call):
        return values[atom]

    def replace(atom: str) -> Size:
        if not isinstance(atom, Call):
            return values[atom] if atom in values else symbol(atom)
        if values.keys().isdisjoint(atom.names):
            return symbol(atom)
        return _substituted(atom, tuple([(x, values[x]) for x in atom.names if x in values]))

    return map_atoms(size, replace)


@lru_cache(maxsize=_REMEMBERED)
def _substituted(call: Call, pairs: tuple[tuple[str, Size], ...]) -> Size:
    """One call stands in many others, so that a count of tasks is a tree of thousands."""
    values = dict(pairs)
    return FUNCTIONS[call.function](substitute(call.left, values), substitute(call.right, values))


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    result = substitute(size, values)
    assert isinstance(result, int), f"{result} has unbound names"
    return result


def at_most(size: Size, bound: int) -> bool:
    """Whether it is so whatever its names stand for."""
    if isinstance(atom := as_atom(size), Call) and atom.function == "min":
        return at_most(atom.left, bound) or at_most(atom.right, bound)
    return isinstance(size, int) and size <= bound


def estimate(size: Size, each: int = TYPICAL) -> int:
    """What it comes to if every name stands for `each`."""
    return evaluate(size, dict.fromkeys(names(size), each))


def limit(size: Size) -> int:
    """What it comes to as all its names grow. They outgrow every coefficient here, so limits
    compare as polynomials do: by degree, and then by coefficients."""
    return estimate(size, 1 << 64)


def smallest(size: Size) -> int:
    """What it comes to for the smallest tensors that are not empty."""
    return estimate(size, 1)


@lru_cache(maxsize=_REMEMBERED)
def complexity(size: Size) -> int:
    """The number of its terms and atoms, at every depth."""
    nested = (complexity(a.left) + complexity(a.right) for a in atoms(size) if isinstance(a, Call))
    return len(terms(size)) + len(atoms(size)) + sum(nested)


def clamps_in(size: Size) -> int:
    """The number of its divisions, minima and maxima, at every depth."""
    return str(size).count("(")


def rough_log2(size: Size) -> Size:
    """A staircase that stays within 2 of the logarithm, up to 2**24."""
    return 2 + 4 * total(minimum(size // 16**step, 1) for step in range(1, 6))


def linearize(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset of `index`."""
    offset: Size = 0
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    return offset


def delinearize(offset: Size, shape: Sequence[Size]) -> Shape:
    """The index at a row-major offset that lies inside `shape`."""
    index = []
    outer: Size = 0
    for axis, extent in enumerate(shape):
        digits = outer if extent == 1 else floordiv(offset, product(shape[axis + 1 :]))
        index.append(digits - outer * extent)
        outer = digits
    return tuple(index)
