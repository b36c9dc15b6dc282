"""A part of an axis whose offset is a run-time value."""

from __future__ import annotations

from tensmith_dialect.attributes import INTEGER, SIZE
from tensmith_dialect.definition import INTEGRAL, Concrete, Definition, Site, normal_axis
from tensmith_dialect.errors import CompileError
from tensmith_dialect.numerics import MOVES, Probe
from tensmith_dialect.ops.elementwise.pointwise import checked_index
from tensmith_dialect.types import I64, Array, TensorType


def _axis(site: Site) -> int:
    x, *_, offset = site.tensors
    if offset.rank or offset.element.kind not in INTEGRAL:
        raise CompileError(f"its offset must be an integer of rank 0, not a {offset}")
    return normal_axis(site["axis"], x.rank)


def _infer_slice(site: Site) -> TensorType:
    x, axis = site.tensors[0], _axis(site)
    site.at_least(site["size"], 0, "a size cannot be negative")
    site.at_least(x.shape[axis], site["size"], "the slice must fit in its axis")
    return x.with_shape((*x.shape[:axis], site["size"], *x.shape[axis + 1 :]))


def _infer_update(site: Site) -> TensorType:
    (x, update, _), axis = site.tensors, _axis(site)
    site.element([x, update])
    if update.rank != x.rank:
        raise CompileError(f"{x} and {update} differ in rank")
    for position, (whole, part) in enumerate(zip(x.shape, update.shape, strict=True)):
        if position == axis:
            site.at_least(whole, part, "the update must fit in its axis")
        else:
            site.unify(whole, part, f"{x} and {update} may differ only along axis {axis}")
    return x


def _part(op: Concrete, x: Array, offset: Array, length: int) -> tuple[slice, ...]:
    axis = op["axis"] % x.ndim
    start = int(checked_index(offset, x.shape[axis], length))
    return (*[slice(None)] * axis, slice(start, start + length))


def _update(op: Concrete, x: Array, update: Array, offset: Array) -> Array:
    result = x.copy()
    result[_part(op, x, offset, update.shape[op["axis"]])] = update
    return result


# fmt: off
OPS = (
    Definition("graph.dynamic_slice",
               "`size` elements of an axis from an offset, which counts from the end if it is "
               "negative. A part that does not lie inside the axis fails the call.",
               ("x", "offset"), _infer_slice,
               lambda op, x, offset: x[_part(op, x, offset, op["size"])],
               {"axis": INTEGER.optional(0), "size": SIZE}, literals={1: I64}, form="gather",
               promises=[MOVES], probes=[Probe(["M+3 N", ""], {"size": 1}, elements={1: I64})]),
    Definition("graph.dynamic_update",
               "`x` with `update` in place of the part that graph.dynamic_slice takes at this "
               "offset.", ("x", "update", "offset"), _infer_update, _update,
               {"axis": INTEGER.optional(0)}, literals={2: I64}, form="store", promises=[MOVES],
               probes=[Probe(["M+3 N", "1 N", ""], elements={2: I64})]),
)
# fmt: on
