"""When a reduction, a scan or a contraction fits into a kernel, and which axes it reduces.

A kernel has reductions over one set of axes, or one contraction. Attention has both: its
contraction weighs the values by a row of weights, which may come from reductions along that row,
and those from scores that an inner contraction gives. A product `in_tiles` may have several.
A scan or a routine shares its kernel with none of these. Only a reduction that is too large to
store nests in another, on axes of its own.
"""

from __future__ import annotations

from tensmith.analysis.index_maps import IndexedValue, contracted_extents, contraction_sources
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.movement.views import broadcast_index
from tensmith_dialect.ops.reductions.reduction import reduced_axes
from tensmith_dialect.sizes import Shape, Size

from .group import Computed, Group

# The axes that an op reduces over, and its operands' elements.
_Joined = tuple[tuple[str, ...], list[IndexedValue]]


def _is_plain(group: Group, element: IndexedValue) -> bool:
    return not element.where and sizes.names_of(element.index).isdisjoint(group.gathered)


def _visits_once(group: Group, element: IndexedValue, axes: frozenset[str]) -> bool:
    index, count = element.index, element.value.tensor.count
    return group.axes_in(index) == axes and group.pairs_off(axes, index, count)


def _is_apart(group: Group, index: Shape, position: int) -> bool:
    others = (at for n, at in enumerate(index) if n != position % len(index))
    return group.axes_in([index[position]]).isdisjoint(group.axes_in(others))


def contraction_fits(group: Group, element: IndexedValue) -> bool:
    """The kernel must visit each element of the product once, with rows and columns apart."""
    if group.reduced or not _is_plain(group, element):
        return False
    apart = not element.index or _is_apart(group, element.index, -1)
    op = element.value.op
    if op and op.name == "graph.matmul" and min(x.tensor.rank for x in op.operands) > 1:
        # An axis that counts both rows and right matrices would make each row a product of its own.
        batch = broadcast_index(element.index[:-2], op.operands[1].tensor.shape[:-2])
        apart &= group.axes_in(batch).isdisjoint(group.axes_in(element.index[-2:-1]))
    return apart and _visits_once(group, element, frozenset(group.extents))


def tiles_fit(group: Group, element: IndexedValue) -> bool:
    """Winograd's tiles are cut from rows and columns, so each has to be an axis of the kernel."""
    index, axes = element.index, (0, *map(sizes.symbol, group.extents))
    is_image = all(at in axes for at in index[2:])
    apart = is_image and all(_is_apart(group, index, n) for n in (1, 2))
    return apart and contraction_fits(group, element)


def scores_fit(group: Group, op: Op, element: IndexedValue) -> bool:
    """As the inner contraction, whose rows or columns alone run along the row of weights."""
    if op.name != "graph.matmul" or op["in_tiles"] or not _is_plain(group, element):
        return False
    if group.has_nested or (group.inner and not group.is_tiled):
        return False
    if min(operand.tensor.rank for operand in op.operands) < 2:
        return False
    assert group.contraction is not None
    if op.result.tensor.element is not group.contraction.results[0].tensor.element:
        return False  # the scores become the weights in place
    along = [sizes.symbol(group.reduced[0]) == at for at in element.index[-2:]]
    fits = any(along) and _is_apart(group, element.index, along.index(True) - 2)
    return fits and _visits_once(group, element, group.kept.union(group.reduced))


def join_contraction(group: Group, op: Op, index: Shape) -> _Joined:
    axes = tuple(group.new_axis(extent, may_be_empty=True) for extent in contracted_extents(op))
    sources = contraction_sources(op, index, tuple(map(sizes.symbol, axes)))
    if group.contraction:
        group.inner = axes
    else:
        group.reduced, group.contraction = axes, op
        group.kept = group.axes_in(sources[0].index).difference(axes)
    return axes, sources


def add_statistics(group: Group, op: Op) -> None:
    """The kernel that has just taken in an attention stores its rows' maxima and sums too."""
    step = group.steps[-1]
    row = (*step.sources[0].index[:-1], 0)
    group.siblings = [IndexedValue(x, row) for x in op.results[1:]]
    group.steps += [Computed(x, step.sources[::2], step.reduced) for x in group.siblings]


def scan_fits(group: Group, op: Op, element: IndexedValue) -> bool:
    """The kernel must visit each element once, and one of its axes must be the scanned one."""
    if group.reduced or not _is_plain(group, element):
        return False
    axis = sizes.as_atom(element.index[op["axis"]])
    is_whole = axis is not None and group.extents.get(axis) == op.result.tensor.shape[op["axis"]]
    apart = is_whole and _is_apart(group, element.index, op["axis"])
    return apart and _visits_once(group, element, frozenset(group.extents))


def join_scan(group: Group, op: Op, index: Shape) -> _Joined:
    axis = sizes.as_atom(index[op["axis"]]) or group.new_axis(1)
    group.kept, group.reduced, group.has_scan = frozenset(group.extents) - {axis}, (axis,), True
    return group.reduced, [IndexedValue(op.operands[0], index)]


def routine_fits(group: Group, element: IndexedValue) -> bool:
    """Each axis of its result must be an axis of the kernel."""
    axes = [sizes.as_atom(at) or "" for at in element.index if at != 0]
    shape = [size for size in element.value.tensor.shape if size != 1]
    is_whole = sorted(axes) == sorted(group.extents) and [*map(group.extents.get, axes)] == shape
    return is_whole and not (group.reduced or group.has_routine or element.where)


def join_routine(group: Group, op: Op) -> _Joined:
    """Each of its operands gets axes of its own."""
    group.has_routine = True
    axes = [[group.new_axis(n, may_be_empty=True) for n in x.tensor.shape] for x in op.operands]
    indices = (tuple(map(sizes.symbol, own)) for own in axes)
    sources = [group.simplified(IndexedValue(x, next(indices)), ()) for x in op.operands]
    return tuple(axis for own in axes for axis in own), sources


def _reduced_extents(op: Op) -> list[Size]:
    shape = op.operands[0].tensor.shape
    axes = reduced_axes(op.attributes, len(shape))
    return [shape[axis] for axis in axes if shape[axis] != 1] or [1]


def reduction_fits(group: Group, op: Op, element: IndexedValue) -> bool:
    """The axes along which its result is broadcast, if there are any, must be the reduced ones."""
    if group.has_scan:
        return False
    kept = group.kept if group.reduced else group.axes_in(element.index)
    others = group.reduced or [axis for axis in group.extents if axis not in kept]
    fits = [group.extents[axis] for axis in others] in ([], _reduced_extents(op))
    return fits and _is_plain(group, element) and _visits_once(group, element, kept)


def join_reduction(group: Group, op: Op, index: Shape) -> _Joined:
    if not group.reduced:
        group.kept = group.axes_in(index)
        others = tuple(axis for axis in group.extents if axis not in group.kept)
        new = (group.new_axis(n, may_be_empty=True) for n in _reduced_extents(op))
        group.reduced = others or tuple(new)
    return _reducing(op, index, group.reduced)


def nest_reduction(group: Group, op: Op, index: Shape) -> _Joined:
    group.has_nested = True
    axes = tuple(group.new_axis(n, may_be_empty=True) for n in _reduced_extents(op))
    return _reducing(op, index, axes)


def _reducing(op: Op, index: Shape, over: tuple[str, ...]) -> _Joined:
    (x,) = op.operands
    axes, reduced = reduced_axes(op.attributes, x.tensor.rank), map(sizes.symbol, over)
    kept = (at for axis, at in enumerate(index) if not op["keepdims"] or axis not in axes)
    source = (
        next(kept) if axis not in axes else 0 if size == 1 else next(reduced)
        for axis, size in enumerate(x.tensor.shape)
    )
    return over, [IndexedValue(x, tuple(source))]
