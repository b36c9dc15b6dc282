"""Finds a softmax that is spelled out as max, subtract, exp, sum and divide, and attention's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.reductions.reduction import reduced_axes
from tensmith_dialect.sizes import Size

PRODUCTS = ("graph.matmul", "graph.einsum")
_CARRYING = ("reshape", "transpose", "cast", "select", "mul", "div")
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
    if stop := made_by(peak, "stop_gradient"):  # the shift cancels in the derivative too
        peak = stop.operands[0]
    is_shifted = (
        x.type == op.result.type and _row_reduction(made_by, peak, x, "max", "fmax") == axis
    )
    return (x, axis) if is_shifted else None


def softmax_behind(value: Value, depth: int = 8) -> Op | None:
    """The softmax, or its division, of which `value` is a view or a cast. A guard or dropout may
    have zeroed and scaled its elements."""
    op = value.op
    if op and (op.name == "graph.softmax" or spelled_softmax(op)):
        return op
    if not (op and depth and _any_maker(value, *_CARRYING)):
        return None
    sides = op.operands[:1] if op.name == "graph.div" else op.operands[-2:]
    whole = (x for x in sides if x.tensor.count == value.tensor.count)
    return next(filter(None, (softmax_behind(x, depth - 1) for x in whole)), None)


def attention_in(ops: Sequence[Op]) -> set[Op]:
    """Those that make an attention's probabilities, from the product of queries and keys on."""
    found, wanted = set[Op](), dict[Op | None, Size]()  # with the number of the probabilities
    for op in reversed(ops):
        counts = [x.tensor.count for x in (*op.results, *op.operands)]
        if op in wanted and _is_plain(op) and (wanted[op] in counts or op.name == "graph.reshape"):
            found.add(op)
        if op.name in PRODUCTS:
            wanted |= {softmax_behind(x): x.tensor.count for x in op.operands}
        elif op in found:
            wanted |= {x.op: wanted[op] for x in op.operands}
    return found


def _is_plain(op: Op) -> bool:
    is_cheap = definition_of(op.name).form in ("pointwise", "reshape", "transpose", "view")
    return is_cheap or op.name in (*PRODUCTS, "graph.reduce", "graph.softmax")
