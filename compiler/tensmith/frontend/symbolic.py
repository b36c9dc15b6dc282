"""Evaluates graph ops on arrays whose elements are symbolic sizes.

Exporters compute shapes with tensors. Such a tensor is an array of objects here, each an `int` or
an `Expr`. Ops that only move elements run their NumPy reference on it. A float counts as a size
while it is a whole number.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.movement.views import BIJECTIONS
from tensmith_dialect.ops.reductions.reduction import reduced_axes
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Expr, Size
from tensmith_dialect.types import Array, DType

_MOVES = (*BIJECTIONS, "graph.broadcast", "graph.slice", "graph.split", "graph.concat")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": lambda *many: Ranges().simplify(functools.reduce(sizes.minimum, many)),
    "max": lambda *many: Ranges().simplify(functools.reduce(sizes.maximum, many)),
    "abs": lambda x: Ranges().simplify(sizes.maximum(x, -x)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda x: x),
}
# It chooses a guard, and no schedule. Any other number changes which calls a saved program takes.
_NEITHER_SHORT_NOR_FULL = 128
# Answers whether a >= b. Where that depends on the call, it may assume the third argument.
AtLeast: TypeAlias = Callable[[Size, Size, bool], bool]


class NotSymbolic(Exception):
    """The result is no polynomial of the sizes."""


def is_symbolic(array: Array) -> bool:
    return array.dtype == object


def settled(array: Array, element: DType) -> Array:
    """An ordinary array, if no element is symbolic any more."""
    if any(isinstance(item, Expr) for item in array.flat):
        return array
    try:
        return array.astype(element.dtype)
    except OverflowError:
        raise NotSymbolic from None


def _whole(array: Array) -> Array:
    if is_symbolic(array):
        return array
    if not (np.isfinite(array) & (array == np.trunc(array.astype(np.float64)))).all():
        raise NotSymbolic
    return _each(int, array)


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def evaluate_symbolic(op: Op, operands: Sequence[Array], at_least: AtLeast) -> list[Array]:
    name, type = op.name.removeprefix("graph."), op.results[0].tensor
    x, *others = arrays = [_whole(operand) for operand in operands]
    if op.name in _MOVES or (name == "gather" and not is_symbolic(operands[1])):
        moved = evaluate(op, (x, operands[1]) if name == "gather" else arrays, {})
        return [settled(array, type.element) for array in moved]
    if type.element.is_integer and type.element.bits < 32:
        raise NotSymbolic  # ordinary numbers make it wrap
    if name in _ARITHMETIC:
        result = _each(_ARITHMETIC[name], *arrays)
    elif name == "select":
        result = _each(lambda condition, a, b: a if condition else b, *arrays)
    elif name == "cast" and type.element.bits >= 32:
        result = x
    elif name == "cast" and type.element.kind == "bool":
        result = _each(lambda a: _compare("ne", a, 0, at_least), x)
    elif name == "compare":
        result = _each(lambda a, b: _compare(op["kind"], a, b, at_least), *arrays)
    elif name in ("div", "rem", "mod"):
        exactly = type.element.is_float
        result = _each(lambda a, b: _divide(name, a, b, exactly, at_least), x, *others)
    elif name == "reduce" and op["kind"] in ("sum", "prod"):
        total = np.sum if op["kind"] == "sum" else np.prod
        axes = reduced_axes(op.attributes, x.ndim)
        result = total(x, axes, keepdims=True).reshape(type.concrete_shape())
    else:
        raise NotSymbolic
    if type.element.kind == "unsigned" and not all(at_least(n, 0, True) for n in result.flat):
        raise NotSymbolic  # it wraps
    return [settled(result, type.element)]


def equal(a: Size, b: Size, at_least: AtLeast) -> bool:
    """Two sizes that a model compares mostly agree. A size and a number mostly do not."""
    distance = Ranges().simplify(sizes.maximum(a - b, b - a))
    return not at_least(distance, 1, isinstance(a, int) or isinstance(b, int))


def is_likely_nonnegative(size: Size) -> bool:
    """A model compares a size with a small number to single out short inputs, and with a large one
    as its capacity. The general variant takes the outcome that sizes between the two give."""
    return sizes.estimate(size, _NEITHER_SHORT_NOR_FULL) >= 0


def _compare(kind: str, a: Size, b: Size, at_least: AtLeast) -> bool:
    if kind in ("eq", "ne"):
        return equal(a, b, at_least) == (kind == "eq")
    high, low = (a, b) if kind in ("gt", "ge") else (b, a)
    low += int(kind in ("gt", "lt"))
    return at_least(high, low, is_likely_nonnegative(high - low))


def _divide(name: str, a: Size, b: Size, exactly: bool, at_least: AtLeast) -> Size:
    if b == 0 or not at_least(b, 1, True) or not at_least(a, 0, True):
        raise NotSymbolic
    quotient = Ranges().simplify(sizes.floordiv(a, b))
    rest = a - quotient * b
    if name == "div" and exactly and rest != 0:
        raise NotSymbolic
    return quotient if name == "div" else rest
