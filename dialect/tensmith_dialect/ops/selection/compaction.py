"""The elements that a condition picks. Their number becomes a size.

The picks of each block are counted, and a scan of the counts says where the block's own go. The
last sum is the size. `routine.compact` then fills the result, and its blocks are independent.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import INTEGER, POSITIVE, SIZE
from tensmith_dialect.backward import ZERO, Backward
from tensmith_dialect.definition import BINDS, Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.forms import Routine
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import Probe, exact
from tensmith_dialect.site import Site, normal_axis
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I1, I32, I64, Array, TensorType
from tensmith_dialect.views import OpBuilder, cast, iota, resized, row_sums, shown_below, with_shape

# Its positions stay in L1, and its count is little beside it.
BLOCK = 1024


def binding_op(
    name: str, summary: str, operands: str, *rules: Any, attributes: Any = (), **more: Any
) -> Definition:
    more |= {"attributes": {**dict(attributes), "binds": BINDS}, "form": "composite"}
    return Definition(f"graph.{name}", summary, tuple(operands.split()), *rules, **more)


def bound_size(site: Site, axis: int) -> Size:
    """The one size that the op binds, which stands on this axis of its first result."""
    if len(site["binds"]) > 1:
        raise CompileError(f"it binds one size, not {len(site['binds'])}")
    return site.new_size(0, axis)


def size_of(op: Op) -> Size:
    return sizes.symbol(op["binds"][0])


def along(site: Site) -> tuple[Shape, int]:
    """The first operand's shape and the op's axis. Without an axis it is taken as flat."""
    x = site.tensors[0]
    return ((x.count,), 0) if site["axis"] is None else (x.shape, normal_axis(site["axis"], x.rank))


def flat(b: OpBuilder, x: Value) -> Value:
    return with_shape(b, x, (x.tensor.count,))


def taken(b: OpBuilder, x: Value, positions: Value, axis: int = 0) -> Value:
    """A gather by positions that are known to lie inside the axis."""
    return b.graph("gather", x, shown_below(b, positions, x.tensor.shape[axis]), axis=axis)


def compacted(b: OpBuilder, mask: Value, size: Size, values: Value | None = None) -> Value:
    """The values where a vector is true, or else the positions. It binds their number."""
    (length,) = mask.tensor.shape
    block = min(BLOCK, max(length, 1)) if isinstance(length, int) else BLOCK
    blocks = sizes.ceildiv(length, block)
    rows = with_shape(b, resized(b, mask, 0, blocks * block), (blocks, block))
    counts = cast(b, row_sums(b, cast(b, rows, I32)), I64)
    b.create("graph.bind_size", [row_sums(b, counts)], {"name": str(size)})
    # It always holds, but the proofs about the kernels have to be told.
    b.create("graph.require", (), {"left": length, "relation": "ge", "right": size})
    starts = b.graph("scan", counts, kind="sum", exclusive=True)
    operands = [mask, values or iota(b, (length,), 0), starts, counts]
    return b.create("routine.compact", operands, {"count": size, "block": block}).result


def coordinates(b: OpBuilder, positions: Value, shape: Shape, axis: int) -> Value:
    """A matrix with the index that each row-major position stands for, along `axis`."""
    lines, digits = b.graph("unsqueeze", positions, axes=[axis]), list[Value]()
    for at, extent in enumerate(shape):
        digit, stride = lines, sizes.product(shape[at + 1 :])
        if stride != 1:
            digit = b.graph("div", digit, b.graph("size", of=stride))
        digits.append(b.graph("rem", digit, b.graph("size", of=extent)) if at else digit)
    return b.graph("concat", *digits, axis=axis) if digits[1:] else digits[0]


def _infer_nonzero(site: Site) -> TensorType:
    return TensorType((site.tensors[0].rank, bound_size(site, 1)), I64)


def _decompose_nonzero(b: OpBuilder, op: Op, x: Value) -> Value:
    mask = x if x.tensor.element is I1 else b.graph("compare", x, 0, kind="ne")
    positions = compacted(b, flat(b, mask), size_of(op))
    if x.tensor.rank == 0:
        return iota(b, op.result.tensor.shape, 0)
    return coordinates(b, positions, x.tensor.shape, 0)


def _infer_compress(site: Site) -> TensorType:
    (x, condition), (shape, axis) = site.tensors, along(site)
    if condition.element is not I1:
        raise CompileError(f"its condition must be i1, not {condition.element}")
    if condition.rank != 1:
        reason = "its condition must be a vector, or without an axis have the shape of x"
        if site["axis"] is not None:
            raise CompileError(reason)
        site.unify_shapes(x.shape, condition.shape, reason)
    return x.with_shape((*shape[:axis], bound_size(site, axis), *shape[axis + 1 :]))


def _compress(op: Concrete, x: Array, condition: Array) -> Array:
    length = x.size if op["axis"] is None else x.shape[op["axis"]]
    return np.compress(condition.ravel()[:length], x, op["axis"])


def _decompose_compress(b: OpBuilder, op: Op, x: Value, condition: Value) -> Value:
    x, axis = (flat(b, x), 0) if op["axis"] is None else (x, op["axis"])
    mask = resized(b, flat(b, condition), 0, x.tensor.shape[axis])
    if x.tensor.rank == 1:
        return compacted(b, mask, size_of(op), x)
    return taken(b, x, compacted(b, mask, size_of(op)), axis)


def _places(b: OpBuilder, mask: Value, count: Size) -> Value:
    """For each element, the number of picks before it, or `count` if it is not picked."""
    before = b.graph("scan", cast(b, mask, I64), kind="sum", exclusive=True)
    return b.graph("select", mask, before, b.graph("size", of=count))


def _of_compress(d: Backward, x: Value, condition: Value) -> Value:
    """A gather by the count of earlier picks. What was not picked reads a 0 at the end."""
    b, axis = d.b, d["axis"] or 0
    length = x.tensor.count if d["axis"] is None else x.tensor.shape[axis]
    mask, count = resized(b, flat(b, condition), 0, length), d.cotangent.tensor.shape[axis]
    places = _places(b, mask, count)
    share = taken(b, resized(b, d.cotangent, axis, count + 1), places, axis)
    return with_shape(b, share, x.tensor.shape)


def _infer_compact(site: Site) -> TensorType:
    mask, values, *lists = site.tensors
    if mask.rank != 1 or mask.element is not I1 or any(x.element is not I64 for x in lists):
        raise CompileError("it takes a vector of i1, its values, and two lists of i64")
    site.unify_shapes(mask.shape, values.shape, "it needs a value for each element of the mask")
    for each in lists:
        blocks = sizes.ceildiv(mask.count, site["block"])
        site.unify_shapes(each.shape, (blocks,), "it needs a start and a count for each block")
    site.at_least(site["count"], 0, "a size cannot be negative")
    return values.with_shape((site["count"],))


def _by_scatter(b: OpBuilder, op: Op, mask: Value, values: Value, *lists: Value) -> Value:
    """What is not picked goes to one more place at the end."""
    count = op["count"]
    places = _places(b, mask, count)
    empty = b.graph("broadcast", b.scalar(0, values.tensor.element), shape=[count + 1])
    filled = b.graph("scatter", empty, shown_below(b, places, count + 1), values, kind="replace")
    return resized(b, filled, 0, count)


AXIS = {"axis": INTEGER.optional()}

# fmt: off
OPS = (
    binding_op("nonzero",
               "The indices of the elements that are not 0, in row-major order, as [rank, count].",
               "x", _infer_nonzero,
               lambda op, x: np.argwhere(x != 0).T.astype(np.int64), aliases=("graph.non_zero",),
               promises=[exact("compaction")], probes=[Probe(["M N"], {"binds": ["K"]})],
               decompose=_decompose_nonzero, derivative=ZERO, keeps_narrow=lambda op: True),
    binding_op("compress",
               "The slices along an axis, or else the elements, at which the condition holds. It "
               "is false beyond its end.", "x condition", _infer_compress, _compress,
               attributes=AXIS, promises=[exact("compaction")],
               probes=[Probe(["M N", "N"], {"binds": ["K"], "axis": 1}, elements={1: I1}),
                       Probe(["M N", "M N"], {"binds": ["K"]}, elements={1: I1})],
               decompose=_decompose_compress, derivative=_of_compress,
               keeps_narrow=lambda op: True),
    Definition("routine.compact",
               "The `count` values at which a mask is true. For each `block` of the mask, "
               "`starts` has the number of true elements before it, and `counts` the number "
               "inside it.",
               ("mask", "values", "starts", "counts"), _infer_compact,
               lambda op, mask, values, *_: values[mask], {"count": SIZE, "block": POSITIVE},
               form="routine", promises=[exact("compaction")], decompose=_by_scatter,
               routine=Routine(lambda op: op.operands[0].tensor.count + 4 * op["count"],
                               prologues=(0, 1), epilogue=True)),
)
# fmt: on
