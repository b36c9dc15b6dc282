"""IEEE 754's f64 in integer arithmetic, for the few f32 ops that use it on a target that lacks it.

Every function takes and gives the bits in a ui64, and rounds correctly. A number is taken apart
into significand x 2^exponent. Where bits are shifted out of a significand, its last one records
whether any of them was set, which is all that the one rounding at the end needs to know.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from tensmith.loop.builder import Var
from tensmith.loop.math.floats import FORMATS
from tensmith_dialect.ir import Op
from tensmith_dialect.types import F64, I1, I32, I64, UI64, DType, element_in

_SIGN, _INFINITY, _NAN = 1 << 63, 0x7FF << 52, 0xFFF << 51
_ONE, _HALF, _FRACTION = 0x3FF << 52, 0x3FE << 52, (1 << 52) - 1
_EXPONENT_OF_ZERO = -(1 << 14)  # below that of any product
_Wide: TypeAlias = tuple[Var, Var]  # the high and the low half of 128 bits


class _Number(NamedTuple):
    is_negative: Var
    significand: Var  # with its first bit in the format's place, unless it is 0
    exponent: Var  # an i32


def _magnitude(x: Var) -> Var:
    return x & _SIGN - 1


def _is_nan(x: Var) -> Var:
    return _magnitude(x) > _INFINITY


def _is_beyond(x: Var) -> Var:
    return _magnitude(x) >= _INFINITY


def _leading_zeros(x: Var) -> Var:
    """As an i32, and 63 for 0."""
    for distance in (1, 2, 4, 8, 16, 32):
        x |= x >> distance
    return 64 - x.b.apply("popcount", x | 1).convert(I32)


def _count(count: Var) -> Var:
    """An i32, as a shift may have it."""
    return count.b.apply("min", count.b.apply("max", count, 0), 63).convert(UI64)


def _noting(x: Var, lost: Var) -> Var:
    return x | lost.ne(0).convert(UI64)


def _shifted(x: Var, count: Var) -> Var:
    kept = x >> _count(count)
    return _noting(kept, x ^ kept << _count(count))


def _apart(x: Var, element: DType = F64) -> _Number:
    b, format = x.b, FORMATS[element]
    stored = (x >> format.fraction_bits).convert(I32) & 2 * format.bias + 1
    whole = x & format.fraction_mask | stored.ne(0).convert(UI64) << format.fraction_bits
    short = _leading_zeros(whole) - (63 - format.fraction_bits)
    exponent = b.apply("max", stored, 1) - short - (format.bias + format.fraction_bits)
    exponent = b.select(whole.eq(0), _EXPONENT_OF_ZERO, exponent)
    return _Number((x >> element.bits - 1).ne(0), whole << _count(short), exponent)


def _rounded(is_negative: Var, significand: Var, exponent: Var, element: DType = F64) -> Var:
    """To nearest, ties to even. A carry out of the significand goes into the exponent."""
    b, format, zeros = exponent.b, FORMATS[element], _leading_zeros(significand)
    stored, dropped = exponent - zeros + (63 + format.bias), 63 - format.fraction_bits
    whole = _shifted(significand << _count(zeros), 1 - stored)
    kept, beyond = whole >> dropped, 2 * format.bias + 1
    goes_up = (whole & (1 << dropped) - 1) + (kept & 1) > 1 << dropped - 1
    above = b.apply("min", b.apply("max", stored - 1, 0), beyond).convert(UI64)
    bits = (above << format.fraction_bits) + kept + goes_up.convert(UI64)
    bits = b.select(significand.eq(0), 0, b.apply("min", bits, beyond << format.fraction_bits))
    return bits | is_negative.convert(UI64) << element.bits - 1


def _unless_beyond(x: Var, y: Var, total: Var) -> Var:
    """x + y, given what it is if both are finite."""
    b, is_void = x.b, _is_nan(x) | _is_nan(y) | _is_beyond(x) & (x ^ y).eq(_SIGN)
    return b.select(is_void, _NAN, b.select(_is_beyond(x), x, b.select(_is_beyond(y), y, total)))


def _add(x: Var, y: Var) -> Var:
    b, is_first = x.b, _magnitude(x) >= _magnitude(y)
    large, small = _apart(b.select(is_first, x, y)), _apart(b.select(is_first, y, x))
    first = large.significand << 10
    second = _shifted(small.significand << 10, large.exponent - small.exponent)
    total = b.select(large.is_negative ^ small.is_negative, first - second, first + second)
    is_negative = large.is_negative & (small.is_negative | total.ne(0))
    return _unless_beyond(x, y, _rounded(is_negative, total, large.exponent - 10))


def _product(x: Var, y: Var) -> _Wide:
    (a, b), (c, d) = ((z >> 32, z & 0xFFFFFFFF) for z in (x, y))
    middle = a * d + (b * d >> 32)
    return a * c + (middle >> 32) + (b * c + (middle & 0xFFFFFFFF) >> 32), x * y


def _product_unless_beyond(x: Var, y: Var, product: Var) -> Var:
    b, has_zero = x.b, _magnitude(x).eq(0) | _magnitude(y).eq(0)
    beyond = b.select(_is_nan(x) | _is_nan(y) | has_zero, _NAN, (x ^ y) & _SIGN | _INFINITY)
    return b.select(_is_beyond(x) | _is_beyond(y), beyond, product)


def _multiply(x: Var, y: Var) -> Var:
    p, q = _apart(x), _apart(y)
    high = _noting(*_product(p.significand << 11, q.significand << 11))
    exact = p.is_negative ^ q.is_negative, high, p.exponent + q.exponent + 42
    return _product_unless_beyond(x, y, _rounded(*exact))


def _wide_shifted(x: _Wide, count: Var) -> _Wide:
    (high, low), b, is_far = x, count.b, count > 63
    near = _shifted(low, count) | high << 1 << 63 - _count(count)
    far = _noting(_shifted(high, count - 64), low)
    return b.select(is_far, 0, high >> _count(count)), b.select(is_far, far, near)


def _wide_negated(x: _Wide, where: Var) -> _Wide:
    (high, low), b = x, where.b
    return b.select(where, -high - low.ne(0).convert(UI64), high), b.select(where, -low, low)


def _fma(x: Var, y: Var, z: Var) -> Var:
    """Both terms are below 2^126, so their sum's first bit is its sign."""
    b, (p, q, r) = x.b, map(_apart, (x, y, z))
    terms = _product(p.significand << 10, q.significand << 10), (r.significand << 9, x.like(0))
    signs = p.is_negative ^ q.is_negative, r.is_negative
    exponents = p.exponent + q.exponent - 20, r.exponent - 73
    exponent = b.apply("max", *exponents)
    first, second = (
        _wide_negated(_wide_shifted(term, exponent - own), is_negative)
        for term, own, is_negative in zip(terms, exponents, signs, strict=True)
    )
    low = first[1] + second[1]
    high = first[0] + second[0] + (low < first[1]).convert(UI64)
    high, low = _wide_negated((high, low), is_negative := high >= _SIGN)
    excess = b.select(high.eq(0), 0, 64 - _leading_zeros(high))
    _, total = _wide_shifted((high, low), excess)
    finite = _rounded(is_negative | signs[0] & signs[1], total, exponent + excess)
    return _unless_beyond(_product_unless_beyond(x, y, x.like(0)), z, finite)


def _digits(count: int, rest: Var, step: Callable[[Var, Var, Var], tuple[Var, Var]]) -> Var:
    """So many binary digits of a quotient or a root, as by hand. `step(number, digits, rest)` gives
    the rest with more brought down, and what a next digit of 1 takes from that."""
    b, state = rest.b, [rest.like(0), rest.like(0), rest]
    for again in b.repeat(state):
        number, digits, _ = state
        rest, taken = step(*state)
        fits = rest >= taken
        state[:] = number + 1, digits << 1 | fits.convert(UI64), b.select(fits, rest - taken, rest)
        again(state[0] < count)
    return _noting(state[1], state[2])


def _divide(x: Var, y: Var) -> Var:
    b, p, q = x.b, _apart(x), _apart(y)
    quotient = _digits(58, p.significand, lambda _, __, rest: (rest << 1, q.significand << 1))
    sign, size, by = (x ^ y) & _SIGN, _magnitude(x), _magnitude(y)
    finite = _rounded(sign.ne(0), quotient, p.exponent - q.exponent - 57)
    result = b.select(_is_beyond(x) | by.eq(0), sign | _INFINITY, finite)
    is_void = _is_nan(x) | _is_nan(y) | size.eq(by) & (by.eq(0) | _is_beyond(y))
    return b.select(is_void, _NAN, b.select(_is_beyond(y), sign, result))


def _sqrt(x: Var) -> Var:
    b, p = x.b, _apart(x)
    radicand = p.significand << (p.exponent & 1).convert(UI64) + 10

    def step(number: Var, root: Var, rest: Var) -> tuple[Var, Var]:
        pair = radicand << b.apply("min", number * 2, 62) >> 62
        return rest << 2 | pair, root << 2 | 1

    root = _rounded(p.is_negative, _digits(56, x.like(0), step), (p.exponent >> 1) - 29)
    return b.select(x > _SIGN, _NAN, b.select(_is_beyond(x), x, root))


def _whole(how: str, x: Var) -> Var:
    b, size, sign = x.b, _magnitude(x), x & _SIGN
    places = _count((size >> 52).convert(I32) - 1023)
    fraction = x.like(_FRACTION) >> places
    if how == "round":
        is_odd = (x & fraction + 1).ne(0).convert(UI64) & fraction
        added, reaches_one = (fraction >> 1) + is_odd, size > _HALF
    else:
        goes_out = sign.ne(0) if how == "floor" else sign.eq(0) & b.constant(how == "ceil", I1)
        added, reaches_one = b.select(goes_out, fraction, 0), goes_out & size.ne(0)
    small = b.select(reaches_one, sign | _ONE, sign)
    return b.select(size < _ONE, small, x + added & ~fraction)


def _compare(kind: str, x: Var, y: Var) -> Var:
    sizes = (_magnitude(z).bitcast(I64) for z in (x, y))
    keys = (x.b.select(z >= _SIGN, -size, size) for z, size in zip((x, y), sizes, strict=True))
    holds, is_unordered = x.b.compare(kind, *keys), _is_nan(x) | _is_nan(y)
    return holds | is_unordered if kind == "ne" else holds & ~is_unordered


def _extreme(kind: str, x: Var, y: Var) -> Var:
    """A NaN wins, and -0 is less than 0."""
    keys = (x.b.select(z >= _SIGN, ~z, z | _SIGN) for z in (x, y))
    return x.b.select(_is_nan(x) | _is_nan(y), _NAN, x.b.select(x.b.compare(kind, *keys), x, y))


def _between_floats(x: Var, old: DType, new: DType) -> Var:
    b, number = x.b, _apart(x, old)
    first, second = ((2 * FORMATS[x].bias + 1) << FORMATS[x].fraction_bits for x in (old, new))
    size, sign = x & (1 << old.bits - 1) - 1, number.is_negative.convert(UI64) << new.bits - 1
    beyond = b.select(size > first, second | 1 << FORMATS[new].fraction_bits - 1, sign | second)
    return b.select(size >= first, beyond, _rounded(*number, new))


def _to_integer(x: Var, new: DType) -> Var:
    """It truncates and saturates, and NaN becomes 0."""
    b, (is_negative, significand, exponent), (low, high) = x.b, _apart(x), new.limits
    size = b.select(exponent > 11, -1, significand << _count(exponent) >> _count(-exponent))
    signed = b.select(is_negative, -b.apply("min", size, -low), b.apply("min", size, high))
    return b.select(_is_nan(x), 0, signed).convert(new)


def _convert(x: Var, old: DType, new: DType) -> Var:
    if old.is_float and new.is_float:
        bits = _between_floats(x.bitcast(FORMATS[old].unsigned).convert(UI64), old, new)
        return bits if new is F64 else bits.convert(FORMATS[new].unsigned).bitcast(new)
    if old is F64:
        return _magnitude(x).ne(0) if new is I1 else _to_integer(x, new)
    b, wide = x.b, x.convert(UI64)
    is_negative = wide >= _SIGN if old.kind == "signed" else b.constant(0, I1)
    return _rounded(is_negative, b.select(is_negative, -wide, wide), b.constant(0, I32))


_PLAIN: Mapping[str, Callable[..., Var]] = {
    "add": _add,
    "sub": lambda x, y: _add(x, y ^ _SIGN),
    "mul": _multiply,
    "div": _divide,
    "fma": _fma,
    "sqrt": _sqrt,
    "neg": lambda x: x ^ _SIGN,
    "abs": _magnitude,
    "max": partial(_extreme, "gt"),
    "min": partial(_extreme, "lt"),
    **{how: partial(_whole, how) for how in ("floor", "ceil", "trunc", "round")},
}
NAMES = tuple(_PLAIN)


def in_integers(op: Op, operands: Sequence[Var]) -> Var:
    """One of the `NAMES`, a comparison or a conversion, with a ui64 in place of each f64."""
    if op.name == "loop.convert":
        return _convert(operands[0], element_in(op.operands[0].type), element_in(op.result.type))
    if op.name == "loop.compare":
        return _compare(op["kind"], *operands)
    return _PLAIN[op.name.removeprefix("loop.")](*operands)
