"""Identities of the reals that floats keep only approximately, each under its own licence.

Every rule holds for all real operands, so it moves roundings and never a domain: log(a * a) stays,
since 2 log(a) is NaN for a < 0. Work on constants alone runs once, and so counts as free.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensmith.graph.simplify.fold import literal_of
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import F16, F64, Array

from .batch_norm import fold_batch_norm
from .licensed import Declined, Graph, Match, Rebuilder, define_rewrite
from .lone_vectors import lone_vector

# x^n by squaring is off by at most n - 1 roundings of half an ulp: inside pow's own 4 ulp.
_MAX_POWER = 8


def _is_float(op: Op, *names: str) -> bool:
    return op.name.removeprefix("graph.") in names and op.result.tensor.element.is_float


def _varies(graph: Graph, op: Op, *names: str) -> bool:
    return _is_float(op, *names) and op.result not in graph.constants


def _leaves_range(combine: Callable[..., Array], *constants: Value) -> bool:
    """Whether literals combine to an infinity, or to a number too small to keep its digits."""
    literals = [literal for value in constants if (literal := literal_of(value))]
    if len(literals) < len(constants):
        return False
    element = constants[0].tensor.element
    arrays = [widen(x.elements if x.is_splat else x.array()) for x in literals]
    least = 2.0 ** {F16: -14, F64: -1022}.get(element, -126)
    with np.errstate(all="ignore"):
        exact = combine(*arrays)
        rounded = np.abs(widen(convert(exact, element)))
        vanishes = combine is np.multiply and np.any((exact == 0) & np.logical_and(*arrays))
        return bool(vanishes or np.any(~np.isfinite(rounded) | ((rounded < least) & (exact != 0))))


def _greatest_product(weights: Array, scale: Array) -> Array:
    return np.atleast_1d(np.abs(weights).max(initial=0) * np.abs(scale).max(initial=0))


def _unscalable(graph: Graph, weights: Value, scale: Value) -> Declined | None:
    if graph.users[weights] > 1:
        return Declined("the weights have another user, and would be stored twice")
    if _leaves_range(_greatest_product, weights, scale):
        return Declined("the scaled weights are out of range")
    return None


def _division_by_constant(graph: Graph, op: Op) -> Match | Declined | None:
    if not _varies(graph, op, "div") or op.operands[1] not in graph.constants:
        return None
    x, divisor = op.operands
    if _leaves_range(np.reciprocal, divisor):
        return Declined("the divisor's reciprocal is out of range")
    reason = "a division by a constant became a multiplication"
    return Match("reciprocals", reason, lambda b: b.graph("mul", x, b.graph("reciprocal", divisor)))


def _small_power(graph: Graph, op: Op) -> Match | None:
    if not _varies(graph, op, "pow") or op.operands[0].type != op.result.type:
        return None
    x, n = op.operands[0], graph.number_in(op.operands[1])
    if n is None or not 1 <= abs(n) <= _MAX_POWER or n != int(n) or n == 1:
        return None

    def power(b: Rebuilder, n: int) -> Value:
        if n == 1:
            return x
        half = power(b, n // 2)
        square = b.graph("mul", half, half)
        return b.graph("mul", square, x) if n % 2 else square

    if n > 0:
        return Match("reassociation", "a small power became products", lambda b: power(b, int(n)))
    return Match(
        "reciprocals",
        "a negative power became a reciprocal",
        lambda b: b.graph("reciprocal", x if n == -1 else b.graph("pow", x, -n)),
    )


def _covers(shape: Shape, other: Shape) -> bool:
    """Whether `other` broadcasts to `shape`."""
    pairs = zip(shape[::-1], other[::-1], strict=False)
    return len(other) <= len(shape) and all(size in (1, own) for own, size in pairs)


def _step(graph: Graph, op: Op | None) -> tuple[Value, str, Value] | None:
    """`op` as x + c, x - c or x * c."""
    if op is not None and _varies(graph, op, "add", "sub", "mul"):
        for x, constant in (op.operands, op.operands[::-1])[: 1 if op.name == "graph.sub" else 2]:
            if constant in graph.constants:
                return x, op.name.removeprefix("graph."), constant
    return None


def _constants_together(graph: Graph, op: Op) -> Match | Declined | None:
    """(x + c) + d = x + (c + d), and so with differences and with products."""
    if not (outer := _step(graph, op)):
        return None
    y, then, d = outer
    family = ("mul",) if then == "mul" else ("add", "sub")
    if not (inner := _step(graph, graph.made_by(y, *family))):
        return None
    x, first, c = inner
    name = "mul" if then == "mul" else "add" if first == then else "sub"
    if graph.users[y] > 1:
        return Declined("the inner result has another user")
    if not (_covers(c.tensor.shape, d.tensor.shape) or _covers(d.tensor.shape, c.tensor.shape)):
        return Declined("the constants would broadcast to a larger one")
    if _leaves_range({"mul": np.multiply, "add": np.add, "sub": np.subtract}[name], c, d):
        return Declined("the constants combine to a number out of range")
    reason = "two constants were combined"
    return Match("reassociation", reason, lambda b: b.graph(first, x, b.graph(name, c, d)))


def _scaled_weights(
    graph: Graph, y: Value, scale: Value
) -> Callable[[Rebuilder], Value] | Declined | None:
    """Builds y * scale, for a matmul or a convolution y of constant weights, with any bias."""
    if (op := graph.made_by(y, "add")) and (step := _step(graph, op)):
        product, _, bias = step
        inner = _scaled_weights(graph, product, scale)
        if inner is None or isinstance(inner, Declined):
            return inner
        if graph.users[y] > 1 or product.type != y.type:
            return Declined("the unscaled product has another user")
        return lambda b: b.graph("add", inner(b), b.graph("mul", bias, scale))
    op = graph.made_by(y, "matmul", "conv")
    if op is None or not graph.constants.issuperset(op.operands[1:]):
        return None
    x, weights, *biases = op.operands
    shape, is_conv = y.tensor.shape, op.name == "graph.conv"
    # The axis of the result that counts the weights' columns, or the filters.
    own = 1 if is_conv else len(shape) - 1 if weights.tensor.rank > 1 else None
    per_column = tuple(n if axis == own else 1 for axis, n in enumerate(shape))
    if not _covers(per_column, scale.tensor.shape):
        return Declined("the scale changes along an axis that the weights lack")
    if graph.users[y] > 1:
        return Declined("the unscaled product has another user")
    if declined := _unscalable(graph, weights, scale):
        return declined

    def build(b: Rebuilder) -> Value:
        def times_scale(value: Value) -> Value:
            ones = (1,) * (value.tensor.rank - 1) if is_conv else ()
            spread = b.graph("reshape", scale, shape=(scale.tensor.count, *ones), allowzero=True)
            return b.graph("mul", value, spread)

        scaled = map(times_scale, (weights, *biases))
        return b.graph(op.name.removeprefix("graph."), x, *scaled, **op.meaning)

    return build


def _scale_after_weights(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.mul" or not (step := _step(graph, op)):
        return None
    build = _scaled_weights(graph, step[0], step[2])
    if build is None or isinstance(build, Declined):
        return build
    return Match("reassociation", "a scale was folded into constant weights", build)


def _scale_before_weights(graph: Graph, op: Op) -> Match | Declined | None:
    if not _varies(graph, op, "matmul", "conv") or op.operands[1] not in graph.constants:
        return None
    scaled, weights, *bias = op.operands
    if not (step := _step(graph, graph.made_by(scaled, "mul"))) or step[2].tensor.count != 1:
        return None
    x, _, scale = step
    if graph.users[scaled] > 1 or x.type != scaled.type:
        return None  # the multiplication would stay
    if declined := _unscalable(graph, weights, scale):
        return declined

    def build(b: Rebuilder) -> Value:
        folded = b.graph("mul", weights, b.graph("reshape", scale, shape=()))
        return b.graph(op.name.removeprefix("graph."), x, folded, *bias, **op.meaning)

    return Match("reassociation", "a scale was folded into constant weights", build)


def _contraction(graph: Graph, op: Op) -> Match | None:
    if not _varies(graph, op, "add", "sub"):
        return None
    for side, value in enumerate(op.operands):
        product, addend = graph.made_by(value, "mul"), op.operands[1 - side]
        # A product that something else needs is cheaper to add than to make again.
        is_spare = graph.users[value] == 1 and value is not addend
        if product and is_spare and value not in graph.constants:
            break
    else:
        return None

    def build(b: Rebuilder) -> Value:
        assert product is not None
        (p, q), c = sorted(product.operands, key=graph.constants.__contains__), addend
        if op.name == "graph.sub":
            q, c = (b.graph("neg", q), c) if side else (q, b.graph("neg", c))
        return b.graph("fma", p, q, c)

    return Match("contraction", "a product and a sum became one fused multiply-add", build)


fp_algebra = define_rewrite(
    "fp-algebra",
    "Combines constants, folds scales into weights, turns divisions and small powers into "
    "multiplications, and forms fused multiply-adds.",
    fold_batch_norm,
    _division_by_constant,
    _small_power,
    _scale_after_weights,
    _scale_before_weights,
    _constants_together,
    last=(lone_vector, _contraction),
)
