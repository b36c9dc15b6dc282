"""Names the ops that exporters spell out: norms, GELU, SiLU, log-softmax and atan2.

A model means the op, so it gets the op's kernel and numerics however it was exported.
IR text is never read this way: there, each `+ - * / sqrt` keeps its own rounding.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from tensmith.graph.simplify.fold import literal_of, made_by
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.reductions.reduction import reduced_axes

# The norms that can take over each op after them.
_AFFINE = {"graph.mul": ("layer_norm", "rms_norm"), "graph.add": ("layer_norm",)}
_ENDS = ("graph.sub", "graph.select", "graph.mul", "graph.div")  # of the patterns


def recognize(function: Function) -> Function:
    function = rewrite(function, _named, among=lambda op: op.name in _ENDS)
    users = Counter(value for op in function.ops for value in op.operands)
    alone: set[Value] = set()

    def absorb(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        """A norm takes over the scale and the bias that are its only users."""
        for old, new in zip(op.operands, operands, strict=True):
            if users[old] == 1:
                alone.add(new)
        for y, other in (operands, operands[::-1]):
            norm = made_by(y, *_AFFINE[op.name])
            is_next = norm and len(norm.operands) == 1 + (op.name == "graph.add")
            is_weight = made_by(other, "parameter", "constant")
            if norm and is_next and y in alone and y.type == op.result.type and is_weight:
                return b.create(norm.name, [*norm.operands, other], norm.attributes).result
        return None

    return rewrite(function, absorb, among=lambda op: op.name in _AFFINE)


def _number(value: Value) -> float | None:
    literal = literal_of(value)
    return float(literal.elements[0]) if literal and literal.type.count == 1 else None


def _is_about(number: float | None, wanted: float, like: Value) -> bool:
    """Exporters write sqrt(2) and the like to the precision of the element type."""
    slack = {"f16": 2**-9, "bf16": 2**-6, "f32": 2**-21}.get(like.tensor.element.name, 2**-50)
    return number is not None and math.isclose(number, wanted, rel_tol=slack)


def _orders(value: Value, name: str) -> Iterator[Sequence[Value]]:
    """The operands of a commutative op, both ways round."""
    if op := made_by(value, name):
        yield from (op.operands, op.operands[::-1])


def _product(name: str, operands: Sequence[Value], depth: int = 3) -> tuple[float, list[Value]]:
    """The numeric factor of a product, and its other factors."""
    scale, factors = 1.0, list[Value]()
    for position, operand in enumerate(operands):
        number, inner = _number(operand), operand.op
        if name == "graph.div" and position == 1:
            scale /= number or math.nan
        elif number is not None:
            scale *= number
        elif inner and depth and _is_scaled(inner):
            more, others = _product(inner.name, inner.operands, depth - 1)
            scale, factors = scale * more, factors + others
        else:
            factors.append(operand)
    return scale, factors


def _is_scaled(op: Op) -> bool:
    return op.name == "graph.mul" or (op.name == "graph.div" and bool(_number(op.operands[1])))


def _is_multiple(value: Value, scale: float, *factors: Value) -> bool:
    """Whether `value` is `scale` times the factors, however the product is bracketed."""
    (ours, found), (theirs, wanted) = _product("", [value], 4), _product("", factors, 4)
    return Counter(found) == Counter(wanted) and _is_about(ours, scale * theirs, value)


def _named(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
    start, found = len(b.ops), None
    if op.name == "graph.sub":
        found = _log_softmax(b, *operands)
    elif op.name == "graph.select":
        found = _angle(b, *operands)
    elif op.result.tensor.element.is_float:
        rules = (rule(b, op.name, operands) for rule in (_norm, _scaled_norm, _gated))
        found = next(filter(None, rules), None)
    if found and found.type != op.result.type:  # a number of higher rank has broadcast it
        del b.ops[start:]
        return None
    return found


def _angle(b: Builder, is_left: Value, turned: Value, plain: Value) -> Value | None:
    """atan(y / x), and half a turn more or less where x < 0. Unlike the atan2 that it stands for,
    it is NaN at the origin and -pi on the negative axis, where spectra have bins."""

    def is_sign(flag: Value, value: Value, *kinds: str) -> bool:
        op = made_by(flag, "compare")
        return bool(
            op and op["kind"] in kinds and op.operands[0] is value and _number(op.operands[1]) == 0
        )

    def is_turn(value: Value, name: str) -> bool:
        op = made_by(value, name)
        return bool(
            op and op.operands[0] is plain and _is_about(_number(op.operands[1]), math.pi, plain)
        )

    arc, choice = made_by(plain, "atan"), made_by(turned, "select")
    if not (arc and choice and (slope := made_by(arc.operands[0], "div"))):
        return None
    (y, x), (is_above, more, less) = slope.operands, choice.operands
    is_angle = is_sign(is_left, x, "lt") and is_sign(is_above, y, "gt", "ge")
    return (
        b.graph("atan2", y, x)
        if is_angle and is_turn(more, "add") and is_turn(less, "sub")
        else None
    )


def _gated(b: Builder, name: str, operands: Sequence[Value]) -> Value | None:
    """x * sigmoid(x), x * (1 + erf(x / sqrt 2)) / 2, and the same with tanh's approximation."""
    for x, gate in (operands, operands[::-1]) if name == "graph.mul" else ():
        if (sigmoid := made_by(gate, "sigmoid")) and sigmoid.operands[0] is x:
            return b.graph("silu", x)
    scale, factors = _product(name, operands)
    for gate in factors:
        for one, curve in _orders(gate, "add"):
            if _number(one) != 1 or not (op := made_by(curve, "erf", "tanh")):
                continue
            for x in _candidates(op.operands[0]):
                own, parts = _product("", [x], 3)
                is_rest = Counter([gate, *parts]) == Counter(factors)
                if is_rest and _is_about(scale, own / 2, x) and _is_argument(op, x):
                    kind = "none" if op.name == "graph.erf" else "tanh"
                    return b.graph("gelu", x, approximate=kind)
    return None


def _candidates(value: Value, depth: int = 2) -> Iterator[Value]:
    """What a GELU's x may be: an operand near the argument of its erf or tanh."""
    if depth and (op := made_by(value, "mul", "div", "add")):
        yield from (operand for operand in op.operands if _number(operand) is None)
        for operand in op.operands:
            yield from _candidates(operand, depth - 1)


def _is_argument(curve: Op, x: Value) -> bool:
    (argument,) = curve.operands
    if curve.name == "graph.erf":
        return _is_multiple(argument, math.sqrt(0.5), x)
    for total in _product("", [argument])[1]:
        for linear, cubic in _orders(total, "add"):
            root = math.sqrt(2 / math.pi)
            if linear is x and _is_multiple(cubic, 0.044715, x, x, x):
                return _is_multiple(argument, root, total)
            if _number(linear) == 1 and _is_multiple(cubic, 0.044715, x, x):
                return _is_multiple(argument, root, x, total)
    return False


def _reduction(value: Value, kind: str) -> tuple[Value, tuple[int, ...]] | None:
    """(x, axes), if `value` is such a reduction of x that keeps the axes."""
    op = made_by(value, "reduce")
    if op is None or op["kind"] != kind or not op["keepdims"]:
        return None
    return op.operands[0], reduced_axes(op.attributes, value.tensor.rank)


def _log_softmax(b: Builder, shifted: Value, normalizer: Value) -> Value | None:
    """s - log(sum(exp(s))), where s is x - max(x)."""
    shift, log = made_by(shifted, "sub"), made_by(normalizer, "log")
    if not (shift and log and (total := _reduction(log.operands[0], "sum"))):
        return None
    (x, peak), exp, axes = shift.operands, made_by(total[0], "exp"), total[1]
    if (
        exp
        and exp.operands[0] is shifted
        and len(axes) == 1
        and _reduction(peak, "max") == (x, axes)
    ):
        return b.graph("log_softmax", x, axis=axes[0])
    return None


def _trailing_mean(value: Value) -> tuple[Value, int] | None:
    """(x, axis), if `value` is the mean of x over all the axes from there on."""
    x, axes = _reduction(value, "mean") or (value, ())
    rank = value.tensor.rank
    return (x, axes[0] - rank) if axes and axes == tuple(range(axes[0], rank)) else None


def _roots(name: str, operands: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
    """(a, b) for a / sqrt(b), which may be written a * (1 / sqrt(b)) or a * rsqrt(b)."""
    for a, divisor in (operands, operands[::-1]) if name == "graph.mul" else (operands,):
        if name == "graph.div":
            root = made_by(divisor, "sqrt")
        elif op := made_by(divisor, "reciprocal", "div"):
            is_inverse = op.name == "graph.reciprocal" or _number(op.operands[0]) == 1
            root = made_by(op.operands[-1], "sqrt") if is_inverse else None
        else:
            root = made_by(divisor, "rsqrt")
        if root:
            yield a, root.operands[0]


def _squared(value: Value) -> Value | None:
    op = made_by(value, "mul")
    return op.operands[0] if op and op.operands[0] is op.operands[1] else None


def _mean_square(value: Value) -> tuple[Value, int] | None:
    """(y, axis), if `value` is the trailing mean of y * y."""
    mean = _trailing_mean(value)
    return (y, mean[1]) if mean and (y := _squared(mean[0])) else None


def _centred(y: Value) -> tuple[Value, int] | None:
    """(x, axis), if y is x less its trailing mean."""
    op = made_by(y, "sub")
    return (
        mean
        if op and (mean := _trailing_mean(op.operands[1])) and mean[0] is op.operands[0]
        else None
    )


def _variance(value: Value) -> tuple[Value, int] | None:
    """(x, axis), for the mean square of a centred x, or Flax's max(0, mean(x * x) - mean(x)^2)."""
    if square := _mean_square(value):
        centred = _centred(square[0])
        return centred if centred and centred[1] == square[1] else None
    for zero, gap in _orders(value, "max"):
        if (
            _number(zero) == 0
            and (op := made_by(gap, "sub"))
            and (mean := _squared(op.operands[1]))
        ):
            square = _mean_square(op.operands[0])
            return square if square == _trailing_mean(mean) else None
    return None


def _norm(b: Builder, name: str, operands: Sequence[Value]) -> Value | None:
    """y / sqrt(mean(y * y) + epsilon), where y is x or x - mean(x)."""
    for y, radicand in _roots(name, operands):
        for spread, small in _orders(radicand, "add"):
            if (epsilon := _number(small)) is None:
                continue
            if (centred := _centred(y)) and centred == _variance(spread):
                return b.graph("layer_norm", centred[0], axis=centred[1], epsilon=epsilon)
            if (square := _mean_square(spread)) and square[0] is y:
                return b.graph("rms_norm", y, axis=square[1], epsilon=epsilon)
    return None


def _scaled_norm(b: Builder, name: str, operands: Sequence[Value]) -> Value | None:
    """Flax multiplies the reciprocal root by the scale first."""
    for y, factor in (operands, operands[::-1]) if name == "graph.mul" else ():
        for root, scale in _orders(factor, "mul"):
            if made_by(root, "rsqrt") and (normal := _norm(b, name, [y, root])):
                return b.graph("mul", normal, scale)
    return None
