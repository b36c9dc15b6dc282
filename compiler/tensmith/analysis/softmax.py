"""Finds a softmax that is spelled out as max, subtract, exp, sum and divide."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.reductions.reduction import reduced_axes

# (value, *names) -> the `graph.<name>` that gives it, if a pattern may take that in.
Maker: TypeAlias = Callable[..., Op | None]


def _any_maker(value: Value, *names: str) -> Op | None:
    return value.op if value.op and value.op.name.removeprefix("graph.") in names else None


def _row_reduction(made_by: Maker, value: Value, of: Value, *kinds: str) -> int | None:
    """The axis, if `value` is `of` reduced along one axis and broadcasts back along it."""
    if view := made_by(value, "broadcast"):
        value = view.operands[0]
    kept = value.tensor.shape
    if view := made_by(value, "reshape", "unsqueeze"):
        value = view.operands[0]
    reduce = made_by(value, "reduce")
    if reduce is None or reduce["kind"] not in kinds or reduce.operands[0] is not of:
        return None
    shape, axes = of.tensor.shape, reduced_axes(reduce.attributes, of.tensor.rank)
    wanted = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return axes[0] if len(axes) == 1 and (1,) * (len(shape) - len(kept)) + kept == wanted else None


def normalized_exponentials(op: Op, made_by: Maker = _any_maker) -> tuple[Value, int] | None:
    """(x, axis), if `op` gives exp(x) over its sum along that axis."""
    if op.name != "graph.div" or not (exp := made_by(op.operands[0], "exp")):
        return None
    weights, total = op.operands
    axis = _row_reduction(made_by, total, weights, "sum")
    return None if axis is None or op.result.type != weights.type else (exp.operands[0], axis)


def spelled_softmax(op: Op, made_by: Maker = _any_maker) -> tuple[Value, int] | None:
    """(x, axis), if the exponent is moreover x less its maximum along that axis."""
    found = normalized_exponentials(op, made_by)
    if found is None or not (shift := made_by(found[0], "sub")):
        return None
    (x, peak), axis = shift.operands, found[1]
    is_shifted = (
        x.type == op.result.type and _row_reduction(made_by, peak, x, "max", "fmax") == axis
    )
    return (x, axis) if is_shifted else None
