"""Sums of products."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tensmith_dialect.attributes import BOOL
from tensmith_dialect.backward import THROUGH_PARTS
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import (
    LEAST_NORMAL,
    PRODUCTS,
    ErrorModel,
    Probe,
    Promise,
    exact,
    finite_magnitude,
)
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.elementwise.complex import joined
from tensmith_dialect.ops.elementwise.pointwise import EXP_ULPS
from tensmith_dialect.site import Site
from tensmith_dialect.types import COMPLEX, FLOATS, I1, I16, I32, NUMBERS, Array, TensorType
from tensmith_dialect.views import OpBuilder, cast, row_sums

from .derivatives import of_matmul

ZERO_NAN_ROWS = {"zero_nan_rows": BOOL.optional(False)}
IN_TILES = {"in_tiles": BOOL.optional()}
STATISTICS = ("peak", "total")  # of a row of scores


def _infer_matmul(site: Site) -> TensorType:
    a, b = site.tensors[:2]
    element = site.element([a, b], NUMBERS + COMPLEX)
    if not a.rank or not b.rank:
        raise CompileError("its operands need at least one axis; graph.mul scales by a scalar")
    depth = b.shape[-2] if b.rank > 1 else b.shape[0]
    site.unify(a.shape[-1], depth, f"the inner sizes of {a} and {b} must agree")
    columns = b.shape[-1:] if b.rank > 1 else ()
    batch = site.broadcast(a.shape[:-2], b.shape[:-2])
    return TensorType((*batch, *a.shape[-2:-1], *columns), element)


def _matmul(op: Concrete, a: Array, b: Array) -> Array:
    if not op.element.is_integer:
        a, b = widen(a), widen(b)
    if op.element.is_complex:  # BLAS would scale by 1 + 0i, which makes NaN of an infinity
        return joined(op, a.real @ b.real - a.imag @ b.imag, a.real @ b.imag + a.imag @ b.real)
    return convert(np.matmul(a, b), op.element)


def _infer_pairs(site: Site) -> TensorType:
    if site.element(site.tensors) is not I32:
        raise CompileError("pairs are held in i32")
    return _infer_matmul(site)


def by_halves(multiply: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """The sum of two products, where each i32 holds a pair of i16."""
    return np.asarray(multiply(a << 16 >> 16, b << 16 >> 16) + multiply(a >> 16, b >> 16))


def _halves(b: OpBuilder, op: Op, *words: Value) -> Value:
    low = (cast(b, cast(b, x, I16), I32) for x in words)
    high = (cast(b, cast(b, b.graph("right_shift", x, 16), I16), I32) for x in words)
    return b.graph("add", b.graph("matmul", *low), b.graph("matmul", *high))


def _infer_attend(site: Site) -> list[TensorType]:
    scores, values, *mask = site.tensors
    site.element([scores, values], FLOATS)
    if scores.rank < 2 or values.rank < 2:
        raise CompileError("its scores and values need at least two axes")
    for each in mask:
        if not site.broadcasts_to(scores.shape, each.shape) or each.element is not I1:
            raise CompileError(f"its mask must be i1 and broadcast to {scores}, unlike {each}")
    rows = scores.with_shape((*scores.shape[:-1], 1))
    return [_infer_matmul(site), *[rows] * (len(STATISTICS) if site["statistics"] else 0)]


def row_statistics(scores: Array, mask: Array | bool, axes: tuple[int, ...]) -> list[Array]:
    """In float64, the greatest admitted score, and the sum of exp(score - that). A NaN makes the
    sum NaN, and the maximum may skip it."""
    scores = np.where(mask, widen(scores), -np.inf)
    peak = np.fmax.reduce(scores, axes, keepdims=True, initial=-np.inf)
    return [peak, np.exp(scores - np.where(peak == -np.inf, 0, peak)).sum(axes, keepdims=True)]


def attention_weights(scores: Array, mask: Array | bool = True) -> Array:
    """Softmax along the last axis, in float64, over the keys that the mask admits."""
    scores = np.where(mask, widen(scores), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _attend(op: Concrete, scores: Array, values: Array, mask: Array | bool = True) -> list[Array]:
    weights, finite = attention_weights(scores, mask), np.isfinite(values)
    result = weights @ np.where(finite, widen(values), 0)
    admitted = np.broadcast_to(mask, weights.shape)
    for key in np.flatnonzero(~finite.all((*range(values.ndim - 2), -1))):
        odd = np.where(finite, 0, widen(values))[..., key : key + 1, :]
        result += np.where(admitted[..., key, None], weights[..., key, None] * odd, 0)
    if op["zero_nan_rows"]:
        result = np.where(np.isnan(weights).any(-1, keepdims=True), 0, result)
    rows = row_statistics(scores, mask, (-1,)) if op["statistics"] else []
    return [convert(x, op.element) for x in (result, *rows)]


def _attend_bound(e: ErrorModel) -> Array:
    """Each weight errs as in softmax, once more for each later block that rescales it."""
    scores, values, *mask = e.inputs
    weights = np.nan_to_num(attention_weights(scores, *(each != 0 for each in mask)))
    shift = finite_magnitude(np.log(weights / weights.max(-1, keepdims=True, initial=0)))
    length, sizes = scores.shape[-1], finite_magnitude(values)
    steps = shift + (weights * shift).sum(-1, keepdims=True) + 2 * e.summing(length)
    block, faint, huge = e.key_block, e.tiny, e.huge
    if e.multiplied:
        # The weights, and tf32's values, are rounded. The exponential flushes subnormals to 0.
        unit, faint, huge = e.multiplied
        faint, steps = max(faint, LEAST_NORMAL), 3 * steps + 2 * unit / e.unit
    # With bf16 dots only the weights take a coarse exponential, and the rescaling does not.
    ulps = min(e.ulps, EXP_ULPS) if e.order == "pairs" else e.ulps
    steps += (4 * ulps + 4) * (length / block + 2) + 4 * (e.ulps - ulps)
    if e.result:  # the peak is exact, and the total errs as the weights do
        allowed = (weights * steps).sum(-1, keepdims=True) * e.unit * e.expected * (e.result > 1)
        return np.where(np.isnan(scores).any(-1, keepdims=True), np.inf, allowed)
    allowed = (weights * steps * e.unit + 4 * faint) @ sizes + (length + 2) * e.tiny
    allowed = allowed + 2 * (length + 1) * faint * e.flushes
    if e.rounds_operands:
        allowed = np.where((sizes > huge).any(-2, keepdims=True), np.inf, allowed + faint)
    # Whether a weight underflows to 0 decides between an infinity and NaN.
    odd = np.isinf(values).any(-2, keepdims=True)
    counts = np.isfinite(scores) & (mask[0] != 0 if mask else True)
    is_faint = (counts & (weights < max(e.tiny / e.unit, faint))).any(-1, keepdims=True)
    allowed = np.where(odd & is_faint, np.inf, allowed)
    return e.unless_overflow(allowed, sizes.sum(-2, keepdims=True))


def _by_rows(b: OpBuilder, op: Op, x: Value, y: Value) -> Value | None:
    """For a vector, a chain of FMAs would need the matrix transposed, to fill the lanes."""
    return row_sums(b, b.graph("mul", x, y)) if y.tensor.rank == 1 else None


def _by_softmax(b: OpBuilder, op: Op, scores: Value, values: Value, *mask: Value) -> list[Value]:
    scores = b.graph("select", mask[0], scores, -math.inf) if mask else scores
    weights = b.graph("softmax", scores, axis=-1)
    if op["zero_nan_rows"]:
        weights = b.graph("select", b.graph("is_nan", weights), 0, weights)
    result = b.graph("matmul", weights, values)
    if not op["statistics"]:
        return [result]
    peak = b.graph("reduce", scores, kind="fmax", axes=[-1])
    shift = b.graph("select", b.graph("compare", peak, -math.inf, kind="eq"), 0, peak)
    terms = b.graph("exp", b.graph("sub", scores, shift))
    return [result, peak, b.graph("reduce", terms, kind="sum", axes=[-1])]


IN_BLOCKS = Promise("contraction", "blocks", 0)
_MATVEC = Promise(
    "reduction", "lanes", 0, "matvec", when=lambda op: op.operands[1].tensor.rank == 1
)
_ONLINE = Promise("online", "blocks", EXP_ULPS)
_WITH_ROWS = replace(_ONLINE, operation="attend.statistics", when=lambda op: len(op.results) > 1)

# fmt: off
OPS = (
    Definition("graph.attend",
               "softmax(scores) times values, by online softmax over blocks of 256 keys. A key "
               "that the mask excludes contributes nothing, even if its values are not finite. "
               "With `zero_nan_rows`, a row whose softmax is NaN gives zeros. With "
               "`statistics`, it also gives each row's maximum, and its sum of exp(score - "
               "maximum).",
               ("scores", "values", "mask?"), _infer_attend, _attend,
               {**ZERO_NAN_ROWS, "statistics": BOOL.optional()},
               literals={2: I1}, form="contraction",
               promises=[_ONLINE, _WITH_ROWS], bound=_attend_bound,
               probes=[Probe(["M K", "K N", "M K"][:n], stated, PRODUCTS, {2: I1})
                       for stated in ({}, {"statistics": True}) for n in (2, 3)],
               decompose=_by_softmax, derivative=THROUGH_PARTS),
    Definition("graph.matmul",
               "The matrix product, with NumPy's rules for batches and vectors. With `may_round`, "
               "the setting `accuracy-level` may round a to 8 bits, if b is quantized. With "
               "`in_tiles`, each tile of a is computed where it is multiplied, with the products "
               "that it comes from, and tiles of zeros are skipped: -0 may then come out as +0.",
               ("a", "b"), _infer_matmul, _matmul,
               {"may_round": BOOL.optional(), **IN_TILES},
               aliases=("graph.mat_mul",), form="contraction",
               promises=[IN_BLOCKS, _MATVEC], bound=lambda e: e.products(e.inputs[0].shape[-1]),
               probes=[Probe(["M K", "K N"], {}, PRODUCTS), Probe(["2 M K", "K"], {}, PRODUCTS)],
               decompose=_by_rows, derivative=of_matmul),
    Definition("routine.matmul_pairs",
               "graph.matmul where each i32 holds two i16: the product of the low halves plus "
               "that of the high halves. It is kept so that text from the first release still "
               "compiles.", ("a", "b"), _infer_pairs,
               lambda op, a, b: by_halves(np.matmul, a, b), form="composite",
               promises=[exact("contraction")], decompose=_halves),
)
# fmt: on
