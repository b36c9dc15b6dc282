"""Random numbers as functions of a ui64 key and of each element's flat index.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, "Parallel random
numbers: as easy as 1, 2, 3", 2011). It needs only 32-bit additions, rotations and exclusive ors,
which every target has in vectors. `graph.random_fold_in` is that function itself, and the other
ops are pointwise ones around it, so they fuse as those do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import ELEMENT, POSITIVE, SIZES
from tensmith_dialect.backward import ZERO
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.limits import MAX_RESULTS
from tensmith_dialect.numerics import ErrorModel, Probe, Promise, exact
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import Site
from tensmith_dialect.types import (
    BF16,
    BITS,
    F16,
    F32,
    F64,
    FLOATS,
    I1,
    I8,
    I32,
    I64,
    INTEGRAL,
    UI32,
    UI64,
    Array,
    DType,
    Kind,
    TensorType,
    describe_kinds,
    float_for,
)
from tensmith_dialect.views import OpBuilder, cast, with_shape

from .complex import pointwise_op

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS, _ROUNDS_PER_KEY, _PARITY = 20, 4, 0x1BD11BDA
# For a uniform number: how many raw bits are drawn, and how many of them fill its fraction.
_FRACTIONS = {F64: (64, 52), F32: (32, 23), F16: (16, 10), BF16: (8, 7)}


# Shape rules


def _key(site: Site) -> TensorType:
    key = site.tensors[0]
    if key.element is not UI64:
        raise CompileError(f"a key is ui64, not {key.element}: convert a seed with graph.cast")
    return key


def _infer_fold_in(site: Site) -> TensorType:
    key, data = _key(site), site.tensors[1]
    site.element([data], INTEGRAL)
    return TensorType(site.broadcast(key.shape, data.shape), UI64)


def _infer_split(site: Site) -> list[TensorType]:
    if site["count"] > MAX_RESULTS:
        hint = "graph.random_bits gives a tensor of keys"
        raise CompileError(f"it gives at most {MAX_RESULTS} results: {hint}")
    return [_key(site)] * site["count"]


def _drawn(kinds: Collection[Kind]) -> Callable[[Site], TensorType]:
    def infer(site: Site) -> TensorType:
        if site["to"].kind not in kinds:
            raise CompileError(f"it gives {describe_kinds(kinds)}, not {site['to']}")
        for size in site["shape"]:
            site.at_least(size, 0, "a size cannot be negative")
        shape = (*_key(site).shape, *site["shape"])
        for bound in site.tensors[1:]:
            site.element([bound], INTEGRAL)
            if not site.broadcasts_to(shape, bound.shape):
                raise CompileError(f"a bound of type {bound} does not broadcast to {list(shape)}")
        return TensorType(shape, site["to"])

    return infer


# References


def _threefry(key: Array, counter: Array) -> Array:
    def words(x: Array) -> list[Array]:
        wide = np.asarray(x).astype(np.uint64)
        return [(wide >> 32).astype(np.uint32), wide.astype(np.uint32)]

    keys, (x, y) = words(key), words(counter)
    keys.append(keys[0] ^ keys[1] ^ np.uint32(_PARITY))
    for round in range(_ROUNDS + 1):
        if round % _ROUNDS_PER_KEY == 0:
            n = round // _ROUNDS_PER_KEY
            x, y = np.add(x, keys[n % 3]), np.add(np.add(y, keys[(n + 1) % 3]), np.uint32(n))
        if round < _ROUNDS:
            x, by = np.add(x, y), _ROTATIONS[round % len(_ROTATIONS)]
            y = (y << by | y >> (32 - by)) ^ x
    return np.asarray(x.astype(np.uint64) << 32 | y)


def _blocks(op: Concrete, key: Array, each: int = 1) -> list[Array]:
    """`each` blocks of 64 bits for every element."""
    shape = op.shape[key.ndim :]
    at = np.arange(math.prod(shape)).reshape(shape)
    keys = key.reshape(key.shape + (1,) * len(shape))
    return [_threefry(keys, each * at + n) for n in range(each)]


def _raw(op: Concrete, key: Array, bits: int) -> Array:
    (block,) = _blocks(op, key)
    return np.asarray(block if bits == 64 else (block >> 32 ^ block) & (2**bits - 1))


def _bits(op: Concrete, key: Array) -> Array:
    return _raw(op, key, op.element.bits).astype(op.element.dtype)


def _uniform(op: Concrete, key: Array) -> Array:
    drawn, kept = _FRACTIONS[op.element]
    return convert(widen(_raw(op, key, drawn) >> (drawn - kept)) / 2**kept, op.element)


def _normal(op: Concrete, key: Array) -> Array:
    if op.element is F64:
        real, (radial, angular) = F64, _blocks(op, key, 2)
    else:
        (block,) = _blocks(op, key)
        real, radial, angular = F32, block >> 32, block
    number, whole = real.dtype.type, real.signed.dtype
    u = widen((radial >> 1 | 1).astype(whole).astype(number)) * 2.0 ** (1 - real.bits)
    angle = (angular | 1).astype(whole).astype(number) * number(math.pi * 2.0**-real.bits)
    return convert(np.sqrt(-2 * np.log(u)) * np.sin(widen(angle)), op.element)


def _integer(op: Concrete, key: Array, *bounds: Array) -> Array:
    """In Python's integers, which do not overflow."""
    wide = np.uint64 if op.element is UI64 else np.int64
    low, high = (np.broadcast_to(x.astype(wide), op.shape).ravel().astype(object) for x in bounds)
    blocks = [x.ravel().astype(object) for x in _blocks(op, key, 1 + (op.element.bits == 64))]
    fraction = sum(block << 64 * n for n, block in enumerate(reversed(blocks)))
    drawn = low + (fraction * np.maximum(high - low, 0) >> 64 * len(blocks))
    return np.asarray(drawn.astype(wide).astype(op.element.dtype).reshape(op.shape))


# In terms of other ops


def _threefry_formula(m: Any, key: Any, data: Any) -> Any:
    def words(x: Any) -> list[Any]:
        return [m.cast(half, to=UI32) for half in (m.right_shift(m.cast(x, to=UI64), 32), x)]

    keys, (x, y) = words(key), words(data)
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    x, y = x + keys[0], y + keys[1]
    for n in range(1, _ROUNDS // _ROUNDS_PER_KEY + 1):
        for by in _ROTATIONS[:_ROUNDS_PER_KEY] if n % 2 else _ROTATIONS[_ROUNDS_PER_KEY:]:
            x = x + y
            y = (m.left_shift(y, by) | m.right_shift(y, 32 - by)) ^ x
        x, y = x + keys[n % 3], y + (keys[(n + 1) % 3] + n)
    return m.left_shift(m.cast(x, to=UI64), 32) | m.cast(y, to=UI64)


def _draw(b: OpBuilder, op: Op, key: Value, each: int = 1) -> list[Value]:
    """`each` blocks of 64 bits for every element."""
    shape, count = op["shape"], sizes.product(op["shape"])
    counter = UI32 if sizes.at_most(each * count, 2**32) else UI64
    at = with_shape(b, b.graph("iota", type=TensorType((count,), counter)), shape)
    keys = with_shape(b, key, (*key.tensor.shape, *[1] * len(shape)))
    counters = [at] if each == 1 else [b.graph("fma", at, each, n) for n in range(each)]
    return [b.graph("random_fold_in", keys, x) for x in counters]


def _halves(b: OpBuilder, x: Value) -> list[Value]:
    return [cast(b, half, UI32) for half in (b.graph("right_shift", x, 32), x)]


def _draw_raw(b: OpBuilder, op: Op, key: Value, bits: int) -> Value:
    (block,) = _draw(b, op, key)
    if bits == 64:
        return block
    word = b.graph("xor", *_halves(b, block))
    return word if bits == 32 else b.graph("and", word, 2**bits - 1)


def _decompose_bits(b: OpBuilder, op: Op, key: Value) -> Value:
    return cast(b, _draw_raw(b, op, key, op["to"].bits), op["to"])


def _decompose_uniform(b: OpBuilder, op: Op, key: Value) -> Value:
    """The bits become the fraction of a number in [1, 2)."""
    element, (drawn, kept) = op["to"], _FRACTIONS[op["to"]]
    whole = element.unsigned
    fraction = cast(b, b.graph("right_shift", _draw_raw(b, op, key, drawn), drawn - kept), whole)
    one = int(np.array(1, element.dtype).view(whole.dtype))
    return b.graph("sub", b.graph("bitcast", b.graph("or", fraction, one), to=element), 1)


def _decompose_normal(b: OpBuilder, op: Op, key: Value) -> Value:
    """Box and Muller's transform. The sine of an angle in (-pi/2, pi/2) is distributed as the
    cosine of one on the whole circle, and has no zero at which a rounded angle would cancel.
    Odd integers keep the logarithm's operand from 0, and make the angles symmetric."""
    real = float_for(op["to"])
    radial, angular = _draw(b, op, key, 2) if real is F64 else _halves(b, *_draw(b, op, key))

    def scaled(bits: Value, unit: float) -> Value:
        return b.graph("mul", cast(b, cast(b, b.graph("or", bits, 1), real.signed), real), unit)

    u = scaled(b.graph("right_shift", radial, 1), 2.0 ** (1 - real.bits))
    radius = b.graph("sqrt", b.graph("mul", b.graph("log", u), -2))
    sine = b.graph("sin", scaled(angular, math.pi * 2.0**-real.bits))
    return cast(b, b.graph("mul", radius, sine), op["to"])


def _high_product(b: OpBuilder, x: Value, y: Value) -> Value:
    """The upper 64 bits of x * y, by long multiplication with digits of 32 bits."""

    def digits(number: Value) -> tuple[Value, Value]:
        return b.graph("right_shift", number, 32), b.graph("and", number, 2**32 - 1)

    (x1, x0), (y1, y0) = digits(x), digits(y)
    carry, middle = digits(b.graph("fma", x1, y0, digits(b.graph("mul", x0, y0))[0]))
    carries = b.graph("add", carry, digits(b.graph("fma", x0, y1, middle))[0])
    return b.graph("fma", x1, y1, carries)


def _decompose_integer(b: OpBuilder, op: Op, key: Value, *bounds: Value) -> Value:
    """The bits are a fraction below 1, which scales the span. It has twice the bits of any result,
    so the chances of two results differ by a share of at most 2^-32, or of 2^-64."""
    wide = UI64 if op["to"] is UI64 else I64
    low, high = (cast(b, bound, wide) for bound in bounds)
    span = cast(b, b.graph("sub", b.graph("max", high, low), low), UI64)
    first, *more = _draw(b, op, key, 1 + (op["to"].bits == 64))
    offset = _high_product(b, first, span)
    for second in more:
        rest = b.graph("mul", first, span)
        total = b.graph("add", rest, _high_product(b, second, span))
        offset = b.graph("add", offset, cast(b, b.graph("compare", total, rest, kind="lt"), UI64))
    return cast(b, b.graph("add", low, cast(b, offset, wide)), op["to"])


def _sampler(
    name: str,
    summary: str,
    kinds: Collection[Kind],
    reference: Callable[..., Array],
    tried: tuple[DType, ...],
    *bounds: str,
    **more: Any,
) -> Definition:
    """The first of the element types that `certify` tries is the default."""
    shapes, elements = ["M", *["M+3"] * len(bounds)], dict.fromkeys((1, 2), I32)
    return Definition(
        f"graph.random_{name}",
        summary,
        ("key", *bounds),
        _drawn(kinds),
        reference,
        {"shape": SIZES.optional(()), "to": ELEMENT.optional(tried[0])},
        form="composite",
        derivative=ZERO,
        probes=[Probe(shapes, {"shape": ["M+3"], "to": to}, elements=elements) for to in tried],
        literals={0: UI64, 1: I64, 2: I64},
        **{"promises": [exact("threefry")], **more},
    )


# fmt: off
OPS = (
    pointwise_op("random_fold_in",
                 "A new key from a key and an integer: Threefry-2x32 of that counter.", "key data",
                 _infer_fold_in, lambda op, key, data: _threefry(key, data),
                 literals={0: UI64, 1: I64}, promises=[exact("threefry")],
                 formula=_threefry_formula, derivative=ZERO),
    Definition("graph.random_split", "`count` new keys, one result each: 0, 1, ... folded in.",
               ("key",), _infer_split,
               lambda op, key: [_threefry(key, np.array(n)) for n in range(op["count"])],
               {"count": POSITIVE.optional(2)}, form="composite", promises=[exact("threefry")],
               probes=[Probe(["M N"])], literals={0: UI64}, derivative=ZERO,
               decompose=lambda b, op, key: [b.graph("random_fold_in", key, n)
                                             for n in range(op["count"])]),
    _sampler("bits", "For each key, a tensor of this `shape` in which every bit is random.", BITS,
             _bits, (UI32, UI64, I8, I1), decompose=_decompose_bits),
    _sampler("uniform", "For each key, numbers that are uniform in [0, 1).", FLOATS, _uniform,
             (F32, F64, F16, BF16), decompose=_decompose_uniform),
    _sampler("normal", "For each key, standard normal numbers.", FLOATS, _normal, (F32, F64, F16),
             decompose=_decompose_normal, promises=[Promise("threefry", "none", 8)],
             bound=ErrorModel.in_ulps),
    _sampler("integer", "For each key, integers that are uniform in [low, high), or `low` if that "
             "is empty.", INTEGRAL, _integer, (I64, I32), "low", "high",
             decompose=_decompose_integer),
)
# fmt: on
