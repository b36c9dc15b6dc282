"""A part of a tensor whose offsets are run-time values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensmith_dialect.attributes import INTEGER, INTEGERS, SIZE, SIZES
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.ir import Attributes, Op
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.numerics import MOVES, Probe
from tensmith_dialect.ops.elementwise.pointwise import checked_index
from tensmith_dialect.site import Site, normal_axes
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, INTEGRAL, Array, TensorType

from .index_derivatives import of_dynamic_slice, of_dynamic_update

SLICE, UPDATE = "graph.dynamic_slice", "graph.dynamic_update"


class Offset(NamedTuple):
    """The operand at `position` says where `span` elements start in an axis of this `size`."""

    position: int
    axis: int
    size: Size
    span: Size


def offsets_of(op: Op) -> list[Offset]:
    """Those of a dynamic slice or update, in either spelling."""
    whole = op.operands[0].tensor.shape
    part = (op.operands[1] if op.name == UPDATE else op.result).tensor.shape
    axes = _axes(op.attributes, len(whole))
    first = len(op.operands) - len(axes)
    return [Offset(at, axis, whole[axis], part[axis]) for at, axis in enumerate(axes, first)]


def _axes(attributes: Attributes, rank: int) -> tuple[int, ...]:
    return normal_axes(attributes["axes"] or [attributes["axis"]], rank)


def _checked_axes(site: Site, offsets: Sequence[TensorType]) -> tuple[int, ...]:
    for offset in offsets:
        if offset.rank or offset.element.kind not in INTEGRAL:
            raise CompileError(f"its offset must be an integer of rank 0, not a {offset}")
    if site["axes"] is not None and site["axis"] != 0:
        raise CompileError("it takes 'axis' or 'axes', but not both")
    if len(offsets) != (1 if site["axes"] is None else len(site["axes"])):
        raise CompileError(f"it got {counted(len(offsets), 'offset')}: 'axes' needs one for each")
    return _axes(site.attributes, site.tensors[0].rank)


def _infer_slice(site: Site) -> TensorType:
    x, *offsets = site.tensors
    axes, shape = _checked_axes(site, offsets), list(x.shape)
    if site["size"] is None and site["axes"] is None:
        raise CompileError("it needs the attribute 'size', a size, or else 'axes' and 'sizes'")
    spans = [site["size"]] if site["sizes"] is None else site["sizes"]
    if (site["size"] is None) == (site["sizes"] is None) or len(spans) != len(axes):
        raise CompileError("it needs 'sizes', with one for each of its 'axes', in place of 'size'")
    for axis, span in zip(axes, spans, strict=True):
        site.at_least(span, 0, "a size cannot be negative")
        site.at_least(x.shape[axis], span, "the slice must fit in its axis")
        shape[axis] = span
    return x.with_shape(tuple(shape))


def _infer_update(site: Site) -> TensorType:
    x, update, *offsets = site.tensors
    axes = _checked_axes(site, offsets)
    site.element([x, update])
    if update.rank != x.rank:
        raise CompileError(f"{x} and {update} differ in rank")
    along = f"axes {list(axes)}" if axes[1:] else f"axis {axes[0]}"
    for axis, (whole, part) in enumerate(zip(x.shape, update.shape, strict=True)):
        if axis in axes:
            site.at_least(whole, part, "the update must fit in its axis")
        else:
            site.unify(whole, part, f"{x} and {update} may differ only along {along}")
    return x


def _part(
    op: Concrete, x: Array, offsets: Sequence[Array], shape: Sequence[int]
) -> tuple[slice, ...]:
    part = [slice(None)] * x.ndim
    for axis, offset in zip(_axes(op.attributes, x.ndim), offsets, strict=True):
        start = int(checked_index(offset, x.shape[axis], shape[axis]))
        part[axis] = slice(start, start + shape[axis])
    return tuple(part)


def _update(op: Concrete, x: Array, update: Array, *offsets: Array) -> Array:
    result = x.copy()
    result[_part(op, x, offsets, update.shape)] = update
    return result


_ALONG = {"axis": INTEGER.optional(0), "axes": INTEGERS.optional()}

# fmt: off
OPS = (
    Definition(SLICE,
               "`size` elements of an axis from an offset, which counts from the end if it is "
               "negative. With `axes` and `sizes`, there is one offset for each axis. A part that "
               "does not lie inside its axis fails the call.",
               ("x", "offset", "offsets*"), _infer_slice,
               lambda op, x, *offsets: x[_part(op, x, offsets, op.shape)],
               {**_ALONG, "size": SIZE.optional(), "sizes": SIZES.optional()},
               literals=dict.fromkeys(range(1, 1 + MAX_RANK), I64), form="gather",
               promises=[MOVES], probes=[Probe(["M+3 N", ""], {"size": 1}, elements={1: I64})],
               derivative=of_dynamic_slice),
    Definition(UPDATE,
               "`x` with `update` in place of the part that graph.dynamic_slice takes at these "
               "offsets.", ("x", "update", "offset", "offsets*"), _infer_update, _update, _ALONG,
               literals=dict.fromkeys(range(2, 2 + MAX_RANK), I64), form="store", promises=[MOVES],
               probes=[Probe(["M+3 N", "1 N", ""], elements={2: I64})],
               derivative=of_dynamic_update),
)
# fmt: on
