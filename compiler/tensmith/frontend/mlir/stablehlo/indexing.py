"""Slices, gathers and scatters at indices from data.

No index fails. One that is read from is clamped, so that its whole slice lies inside the operand.
An update that falls outside is dropped.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.counters import clamped, lies_in, widened
from tensmith.frontend.mlir.kernels import Kernel
from tensmith.frontend.mlir.nodes import Node, Region
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith.graph.simplify.fold import made_by
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.kernel import LOAD, STORE
from tensmith_dialect.ops.movement.positions import row_major
from tensmith_dialect.ops.reductions.reduction import identity
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I1, I64, UI8
from tensmith_dialect.views import reshaped, resized

from .reductions import KINDS, promoted
from .regions import is_elementwise, join_of


def _offsets(t: Translator, x: Value, starts: dict[int, Value], shape: Shape) -> dict[int, Value]:
    """For the axes that a part of this shape does not cover."""
    room = [whole - size for whole, size in zip(x.tensor.shape, shape, strict=True)]
    axes = (axis for axis, left in enumerate(room) if left != 0)
    return {n: clamped(t, starts[n], room[n]) if n in starts else t.g.size(0) for n in axes}


def _part(t: Translator, x: Value, starts: dict[int, Value], shape: Shape) -> Value:
    if not (at := _offsets(t, x, starts, shape)):
        return x
    return t.g.dynamic_slice(x, *at.values(), axes=[*at], sizes=[shape[axis] for axis in at])


def _updated(t: Translator, x: Value, starts: dict[int, Value], part: Value) -> Value:
    at = _offsets(t, x, starts, part.tensor.shape)
    return t.g.dynamic_update(x, part, *at.values(), axes=[*at]) if at else part


@importer("stablehlo.dynamic_slice")
def _dynamic_slice(t: Translator, n: Node, x: Value, *starts: Value) -> Value:
    return _part(t, x, dict(enumerate(starts)), tuple(n.ints("slice_sizes")))


@importer("stablehlo.dynamic_update_slice")
def _dynamic_update_slice(t: Translator, n: Node, x: Value, part: Value, *starts: Value) -> Value:
    return _updated(t, x, dict(enumerate(starts)), part)


def _component(g: Broadcasting, indices: Value, axis: int, at: int) -> Value:
    """One index of each tuple. JAX joins them just before, and their bounds show only apart."""
    shape, join = indices.tensor.shape, made_by(indices, "concat")
    if join and join["axis"] == axis and all(x.tensor.shape[axis] == 1 for x in join.operands):
        indices = join.operands[at]
    elif axis < len(shape) and shape[axis] != 1:
        indices = g.part(indices, axis, at, at + 1)
    return g.reshaped(indices, (*shape[:axis], *shape[axis + 1 :]))


@dataclass(frozen=True)
class _Slices:
    """One slice of an operand for each point of a `batch`."""

    batch: Shape
    starts: dict[int, Value]  # for some axes of the operand, each over the batch
    shape: Shape

    @staticmethod
    def of(
        g: Broadcasting, indices: Value, vector: int, axes: Sequence[Sequence[int]], shape: Shape
    ) -> _Slices:
        """`axes` lists the indexed axes, and the batched ones of the operand and the indices."""
        indexed, *batched = axes
        batch = (*indices.tensor.shape[:vector], *indices.tensor.shape[vector + 1 :])
        starts = {axis: _component(g, indices, vector, at) for at, axis in enumerate(indexed)}
        for axis, own in zip(*batched, strict=True):
            place = own - (own > vector)
            starts[axis] = g.spread(g.positions(batch[place], place, len(batch)), batch)
        return _Slices(batch, dict(sorted(starts.items())), shape)

    def lone(self, g: Broadcasting) -> dict[int, Value] | None:
        if sizes.product(self.batch) != 1:
            return None
        return {axis: g.reshaped(x, ()) for axis, x in self.starts.items()}

    def indices(self, g: Broadcasting, starts: dict[int, Value]) -> list[Value]:
        """Along each of these axes, over the batch and the slices' extents along all of them."""
        found, rank = [], len(starts)
        for at, (axis, start) in enumerate(starts.items()):
            index, size = g.reshaped(start, (*self.batch, *[1] * rank)), self.shape[axis]
            found.append(index if size == 1 else g.add(index, g.positions(size, at, rank)))
        return found

    def rows(self, g: Broadcasting, x: Value, axes: Sequence[int]) -> tuple[Value, list[int]]:
        """x with these axes as one, in front, and the order that its axes were put in."""
        order = [*axes, *(axis for axis in range(x.tensor.rank) if axis not in axes)]
        count = sizes.product(x.tensor.shape[axis] for axis in axes)
        return reshaped(g, g.permuted(x, order), 0, len(axes), count), order

    def position(self, g: Broadcasting, x: Value, indices: dict[int, Value]) -> Value:
        """In those rows."""
        extents = tuple(x.tensor.shape[axis] for axis in indices)
        flat = row_major(g, [*indices.values()], extents) if indices else g.size(0)
        return g.spread(flat, (*self.batch, *(self.shape[axis] for axis in indices)))


@importer("stablehlo.gather", "stablehlo.dynamic_gather")
def _gather(t: Translator, n: Node, x: Value, indices: Value, given: Value | None = None) -> Value:
    g, axes, whole = t.g, n.fields("dimension_numbers"), x.tensor.shape
    shape = g.sizes_in(given) if given else tuple(n.ints("slice_sizes"))
    names = "start_index_map", "operand_batching_dims", "start_indices_batching_dims"
    s = _Slices.of(
        g, indices, (axes["index_vector_dim"] or [0])[0], [axes[x] for x in names], shape
    )
    dropped = *axes["collapsed_slice_dims"], *axes["operand_batching_dims"]
    wanted = (*s.batch, *(size for axis, size in enumerate(shape) if axis not in dropped))
    if 0 in (*wanted, *shape):
        y = g.filled(0, x.tensor.with_shape(wanted))
    elif (lone := s.lone(g)) is not None:
        y = _part(t, x, lone, shape)
    else:
        starts = {a: clamped(t, i, whole[a] - shape[a]) for a, i in s.starts.items()}
        ends = [whole[axis] if axis in starts else size for axis, size in enumerate(shape)]
        position = s.position(g, x, dict(zip(starts, s.indices(g, starts), strict=True)))
        rows, order = s.rows(g, g.sliced(x, [0] * len(ends), ends), [*starts])
        y, lead = g.gather(rows, position), range(len(s.batch))
        y = g.arranged(y, [*lead, *(len(lead) + axis for axis in order)])
    outer = (axis for axis in range(len(wanted)) if axis not in axes["offset_dims"])
    return g.arranged(g.reshaped(y, wanted), [*outer, *axes["offset_dims"]])


def _inside(t: Translator, indices: dict[int, Value], lasts: Sequence[Size]) -> Value | None:
    """Where each index lies from 0 to the last of its axis, unless all are proved to."""
    g, flags = t.g, []
    for axis, index in indices.items():
        if not lies_in(t, index, 0, last := lasts[axis]):
            flags += [g.compare(index, 0, kind="ge"), g.compare(index, g.size(last), kind="le")]
    return functools.reduce(g.and_, flags) if flags else None


@importer("stablehlo.scatter")
def _scatter(t: Translator, n: Node, *operands: Value) -> list[Value]:
    g, axes, (region,), count = (
        t.g,
        n.fields("scatter_dimension_numbers"),
        n.regions,
        len(n.results),
    )
    xs, updates = (promoted(g, region, x) for x in (operands[:count], operands[count + 1 :]))
    whole, window, given = xs[0].tensor.shape, axes["update_window_dims"], updates[0].tensor.shape
    if 0 in (*whole, *given):
        return xs
    dropped, own = (*axes["inserted_window_dims"], *axes["input_batching_dims"]), [*window]
    shape = tuple(1 if axis in dropped else given[own.pop(0)] for axis in range(len(whole)))
    names = "scatter_dims_to_operand_dims", "input_batching_dims", "scatter_indices_batching_dims"
    vector = (axes["index_vector_dim"] or [0])[0]
    s = _Slices.of(g, operands[count], vector, [axes[x] for x in names], shape)
    order = [*(axis for axis in range(len(given)) if axis not in window), *window]
    updates = [g.reshaped(g.permuted(x, order), (*s.batch, *shape)) for x in updates]
    lone = s.lone(g) if is_elementwise(region) else None
    if lone is not None and (found := _scattered_once(t, region, xs, lone, shape, updates)):
        return found
    zeros = g.spread(g.size(0), s.batch)
    indexed = [axis for axis in range(len(whole)) if axis in s.starts or shape[axis] != whole[axis]]
    starts = {a: _within_reach(t, s.starts.get(a, zeros), shape[a], whole[a]) for a in indexed}
    indices = dict(zip(starts, s.indices(g, starts), strict=True))
    is_valid = _inside(t, indices, [size - 1 for size in whole])
    position = s.position(g, xs[0], {a: clamped(t, i, whole[a] - 1) for a, i in indices.items()})
    rows, orders = zip(*(s.rows(g, x, indexed) for x in xs), strict=True)
    lead = range(len(s.batch))
    updates = [g.permuted(x, [*lead, *(len(lead) + axis for axis in orders[0])]) for x in updates]
    results = scattered(t, region, rows, position, is_valid, updates)
    return [g.arranged(g.reshaped(y, [whole[a] for a in orders[0]]), orders[0]) for y in results]


def _within_reach(t: Translator, start: Value, size: Size, whole: Size) -> Value:
    """As an i64 that does not wrap when a slice's extent is added."""
    wide = widened(t, start)
    return wide if size == 1 else t.g.min(wide, t.g.size(whole))


def _scattered_once(
    t: Translator,
    region: Region,
    xs: Sequence[Value],
    starts: dict[int, Value],
    shape: Shape,
    updates: Sequence[Value],
) -> list[Value] | None:
    """One slice is updated where it lies, unless it may lie partly outside."""
    g, whole, parts = t.g, xs[0].tensor.shape, [t.g.reshaped(x, shape) for x in updates]
    lasts = [size - part for size, part in zip(whole, shape, strict=True)]
    starts = {axis: widened(t, start) for axis, start in starts.items()}
    if any(shape[axis] != 1 and not lies_in(t, x, 0, lasts[axis]) for axis, x in starts.items()):
        return None
    olds, is_valid = [_part(t, x, starts, shape) for x in xs], _inside(t, starts, lasts)
    news = [g.spread(x, shape) for x in t.lifted(region, *olds, *parts)]
    if is_valid:
        news = [g.select(is_valid, *pair) for pair in zip(news, olds, strict=True)]
    return [_updated(t, x, starts, new) for x, new in zip(xs, news, strict=True)]


def scattered(
    t: Translator,
    region: Region,
    xs: Sequence[Value],
    position: Value,
    is_valid: Value | None,
    updates: Sequence[Value],
) -> list[Value]:
    """With the updates joined to the rows at these positions, where they are valid."""
    g, x, update = t.g, xs[0], updates[0]
    (rows, *rest), element = x.tensor.shape, x.tensor.element
    if [*region.results] == [*region.arguments[1:]] and len(xs) == 1:
        if not is_valid:
            return [g.scatter(x, position, update, kind="replace")]
        spare = g.select(is_valid, position, g.size(rows))
        return [
            g.part(g.scatter(resized(g, x, 0, rows + 1), spare, update, kind="replace"), 0, 0, rows)
        ]
    if not (join := join_of(region)):
        return _scattered_in_turn(t, region, xs, position, is_valid, updates)
    if is_valid:
        neutral = -0.0 if join == "add" and element.is_float else identity(KINDS[join], element)
        flags = g.reshaped(is_valid, (*is_valid.tensor.shape, *[1] * len(rest)))
        update = g.select(flags, update, g.scalar(neutral, element))
    wide = UI8 if element is I1 else element
    return [g.to(g.scatter(g.to(x, wide), position, g.to(update, wide), kind=join), element)]


def _scattered_in_turn(
    t: Translator,
    region: Region,
    xs: Sequence[Value],
    position: Value,
    is_valid: Value | None,
    updates: Sequence[Value],
) -> list[Value]:
    g, k, count, (rows, *rest) = t.g, Kernel(t), position.tensor.count, xs[0].tensor.shape
    place = k.axes(rest)
    positions = g.reshaped(
        g.select(is_valid, position, g.scalar(-1, I64)) if is_valid else position, [count]
    )

    def step(turn: Shape) -> list[Value]:
        s, row = k.g, k.read(positions, turn)
        at, where = (k.let(row, rows), *place), [] if isinstance(rows, int) else [rows - 1]
        cells = [{"result": n, "at": at, "where": where} for n in range(len(xs))]
        types = (x.tensor.with_shape(()) for x in xs)
        olds = [
            s.create(LOAD, (), cell, [type]).result for cell, type in zip(cells, types, strict=True)
        ]
        given = (k.read(g.reshaped(x, (count, *rest)), (*turn, *place)) for x in updates)
        for cell, old, new in zip(cells, olds, k.run(region, *olds, *given), strict=True):
            s.create(STORE, [s.select(s.compare(row, 0, kind="ge"), new, old)], cell)
        return []

    k.folded([count], [], step)
    return k.stored(xs)
