"""Writes composite ops in terms of the few that fusion knows. Fusion puts them together again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.reductions.reduction import PRIMITIVE_KINDS, identity, reduced_axes
from tensmith_dialect.types import I32, I64, TensorType
from tensmith_dialect.views import cast

from .index_checks import shown_below, with_safe_indices
from .indexing import with_plain_indexing
from .sorts import with_sorts_in_runs
from .stencils import stencil
from .windows import bare_convolution, is_bare_convolution, pool


@define_pass("decompose")
def decompose(module: Module, options: Options) -> Module:
    """Expands composite ops, such as softmax, pools and sorts, and checks gathers' indices."""
    module = with_plain_indexing(module, options.target)
    module = with_sorts_in_runs(module, options.target)
    return with_safe_indices(rewrite_generated(module, _decompose))


def _decompose(b: Builder, op: Op, operands: Sequence[Value]) -> Value | list[Value] | None:
    match op.name, operands:
        case "graph.softmax" | "graph.log_softmax", [x]:
            return _softmax(b, x, op["axis"], log=op.name == "graph.log_softmax")
        case "graph.layer_norm" | "graph.rms_norm", [x, *affine]:
            axes = tuple(range(op["axis"] % x.tensor.rank, x.tensor.rank))
            if op.name == "graph.layer_norm":
                x = b.graph("sub", x, _mean(b, x, axes=axes))
            variance = _mean(b, b.graph("mul", x, x), axes=axes)
            y = b.graph("mul", x, b.graph("rsqrt", b.graph("add", variance, op["epsilon"])))
            for name, operand in zip(("mul", "add"), affine, strict=False):
                y = b.graph(name, y, operand)
            return y
        case "graph.reduce", [x] if op["kind"] not in PRIMITIVE_KINDS:
            return _derived_reduction(b, op, x)
        case "graph.matmul", [x, y] if y.tensor.rank == 1:
            # A chain of FMAs along each row would need the matrix transposed, to fill the lanes.
            return b.graph("reduce", b.graph("mul", x, y), kind="sum", axes=[-1], keepdims=False)
        case "graph.conv", [x, filters, *bias] if not is_bare_convolution(op):
            return bare_convolution(b, op, x, filters, bias)
        case "graph.max_pool" | "graph.average_pool", [x]:
            return pool(b, op, x)
        case "graph.stencil", [x, *velocity]:
            return stencil(b, op, x, velocity)
        case "graph.split", [x]:
            return _split(b, op, x)
    return None


def _softmax(b: Builder, x: Value, axis: int, log: bool) -> Value:
    # A NaN reaches the whole row through the sum, so the cheaper maximum that skips it will do.
    shifted = b.graph("sub", x, b.graph("reduce", x, kind="fmax", axes=[axis]))
    weights = b.graph("exp", shifted)

    def total(terms: Value) -> Value:
        return b.graph("reduce", terms, kind="sum", axes=[axis])

    if not log:
        return b.graph("mul", weights, b.graph("reciprocal", total(weights)))
    # A maximum's weight of 1 would round the others away, so those ones are counted apart.
    is_peak = b.graph("compare", shifted, 0, kind="eq")
    ties = b.graph("sub", total(b.graph("cast", is_peak, to=x.tensor.element)), 1)
    rest = b.graph("add", total(b.graph("select", is_peak, 0, weights)), ties)
    return b.graph("sub", shifted, b.graph("log1p", rest))


def _mean(b: Builder, x: Value, axes: Sequence[int], **over: Any) -> Value:
    length = b.graph("size", of=sizes.product(x.tensor.shape[axis] for axis in axes))
    total = b.graph("reduce", x, kind="sum", axes=axes, **over)
    element = x.tensor.element
    if element.is_float or element.bits == 64:
        return b.graph("div", total, b.graph("cast", length, to=element))
    # The length may not fit in a narrow integer.
    return b.graph("cast", b.graph("div", b.graph("cast", total, to=I64), length), to=element)


def _derived_reduction(b: Builder, op: Op, x: Value) -> Value:
    axes = reduced_axes(op.attributes, x.tensor.rank)
    over = {"axes": axes, "noop_with_empty_axes": not axes, "block": op["block"]}
    if op["kind"] == "mean":
        return _mean(b, x, keepdims=op["keepdims"], **over)
    if op["kind"] == "l2":
        squares = b.graph("mul", x, x)
        return b.graph(
            "sqrt", b.graph("reduce", squares, kind="sum", keepdims=op["keepdims"], **over)
        )
    return _position_of_extreme(b, op, x, over)


def _position_of_extreme(b: Builder, op: Op, x: Value, over: dict[str, Any]) -> Value:
    """One reduction finds the extreme, and another the first or last place that has it."""
    shape = tuple(size if axis in over["axes"] else 1 for axis, size in enumerate(x.tensor.shape))
    count, is_last = sizes.product(shape), op["select_last_index"]
    element = I32 if isinstance(count, int) and 2 * count <= I32.limits[1] else I64
    counted = b.graph("iota", type=TensorType((count,), element))
    ranks, length = b.graph("reshape", counted, shape=shape), b.graph("size", of=count)
    if x.tensor.element.is_float:
        # The maximum that skips NaN is the cheap one. A NaN's rank is moved ahead of all others.
        x = b.graph("neg", x) if op["kind"] == "argmin" else x
        loses = b.graph("compare", x, b.graph("reduce", x, kind="fmax", **over), kind="lt")
        wins = b.graph("not", loses)
        ahead = b.graph("add" if is_last else "sub", ranks, cast(b, length, element))
        ranks = b.graph("select", b.graph("is_nan", x), ahead, ranks)
    else:
        best = b.graph("reduce", x, kind=op["kind"].removeprefix("arg"), **over)
        wins = b.graph("compare", x, best, kind="eq")
    kind = "max" if is_last else "min"
    candidates = b.graph("select", wins, ranks, identity(kind, element))
    winner = cast(b, b.graph("reduce", candidates, kind=kind, keepdims=op["keepdims"], **over), I64)
    if x.tensor.element.is_float:
        edge, beyond = (length, "ge") if is_last else (0, "lt")
        is_nan = b.graph("compare", winner, edge, kind=beyond)
        back = b.graph("sub" if is_last else "add", winner, length)
        winner = b.graph("select", is_nan, back, winner)
    return shown_below(b, winner, count)


def _split(b: Builder, op: Op, x: Value) -> list[Value]:
    parts, axis = [], op["axis"] % x.tensor.rank
    start: sizes.Size = 0
    for result in op.results:
        end = start + result.tensor.shape[axis]
        # Negative pads crop, and keep the part's size as it is spelled.
        pads = [-start, end - x.tensor.shape[axis]]
        parts.append(b.graph("pad", x, axes=[axis], pads=pads))
        start = end
    return parts
