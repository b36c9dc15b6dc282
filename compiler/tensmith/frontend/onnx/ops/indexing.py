"""Ops that read or write where indices say, and those that find indices."""

from __future__ import annotations

from tensmith.analysis.index_formulas import formula_of, varies
from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import IMPORTERS, Node, imports
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.site import normal_axis
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64

IMPORTERS.update(
    Gather=lambda g, n, x, index: g.gather(x, index, **n.pick("axis")),
    GatherElements=lambda g, n, x, index: g.gather_elements(x, index, **n.pick("axis")),
)


@imports("GatherND", "ScatterND")
def _by_tuples(g: Graph, n: Node, x: Value, index: Value, *updates: Value) -> Value:
    g.number(index.tensor.shape[-1])  # the tuples' length decides a rank
    if not updates:
        return g.gather_nd(x, index, **n.pick("batch_dims"))
    result = g.scatter_nd(x, index, *updates, **n.pick("reduction"))  # which checks the operands
    replaces = n["reduction"] in (None, "none")
    if not (replaces and (block := _block_at(g, index, x.tensor.shape))):
        return result
    starts, lengths = zip(*block, strict=True)
    part = g.shaped(updates[0], (*lengths, *x.tensor.shape[len(block) :]))
    return g.dynamic_update(x, part, *map(g.size, starts), axes=[*range(len(block))])


def _block_at(g: Graph, index: Value, shape: Shape) -> list[tuple[Size, Size]] | None:
    """The start and the length along each axis, if the tuples count through a block in row-major
    order. That is how PyTorch exports an assignment to a slice."""
    (*outer, count), ranges, block = index.tensor.shape, Ranges(), []
    cell = [0 if size == 1 else sizes.symbol(f"$i{axis}") for axis, size in enumerate(outer)]
    axes = [(at, size) for at, size in zip(cell, outer, strict=True) if size != 1]
    for at, size in axes:
        ranges = ranges.below(str(at), size)
    for column, extent in enumerate(shape[: g.number(count)]):
        if (place := formula_of(index, (*cell, column), ranges, g.constant_in)) is None:
            return None
        at, length = axes.pop(0) if axes and str(axes[0][0]) in sizes.names(place) else (0, 1)
        if varies(start := place - at):
            return None
        start += extent if ranges.nonnegative(-1 - place) else 0
        if not (ranges.within(start + at, extent) and Ranges().nonnegative(extent - length)):
            return None
        # An empty block may start anywhere.
        start = sizes.maximum(sizes.minimum(start, extent - length), 0)
        block.append((Ranges().simplify(start), length))
    return None if axes else block


@imports("ScatterElements", "Scatter")
def _scatter_elements(g: Graph, n: Node, x: Value, index: Value, updates: Value) -> Value:
    return g.scatter_elements(x, index, updates, **n.pick("axis", "reduction"))


@imports("TopK")
def _top_k(g: Graph, n: Node, x: Value, k: Value | None = None) -> list[Value]:
    count = g.size_in(k, signed=False) if k else n["k"]
    return [*g.results("top_k", x, k=count, **n.pick("axis", "largest"))]


@imports("OneHot")
def _one_hot(g: Graph, n: Node, indices: Value, depth: Value, values: Value) -> Value:
    rank, count = indices.tensor.rank + 1, g.size_in(g.to(depth, I64), signed=False)
    index = g.unsqueeze(g.to(indices, I64), axes=[n["axis"]])
    if n.version >= 11:
        index = g.select(g.compare(index, 0, kind="lt"), g.add(index, g.size(count)), index)
    pair = g.shaped(values, (2,))
    is_hot = g.compare(index, g.positions(count, n["axis"], rank), kind="eq")
    return g.select(is_hot, g.part(pair, 0, 1, 2), g.part(pair, 0, 0, 1))


@imports("ReverseSequence")
def _reverse_sequence(g: Graph, n: Node, x: Value, lengths: Value) -> Value:
    shape, rank, axis = x.tensor.shape, x.tensor.rank, normal_axis(n["time_axis"], x.tensor.rank)
    time, length = g.positions(shape[axis], axis, rank), g.along(lengths, n["batch_axis"], rank)
    mirrored = g.sub(g.sub(length, 1), time)
    index = g.select(g.compare(time, length, kind="lt"), mirrored, time)
    return g.gather_elements(x, g.broadcast(index, shape=shape), axis=axis)


@imports("TensorScatter")
def _tensor_scatter(
    g: Graph, n: Node, cache: Value, update: Value, starts: Value | None = None
) -> Value:
    rank, axis = cache.tensor.rank, normal_axis(n["axis"], cache.tensor.rank)
    if axis == 0 or update.tensor.rank != rank:
        raise CompileError("it needs a batch axis before `axis`, in the cache and in the update")
    index = g.positions(update.tensor.shape[axis], axis, rank)
    index = g.add(index, g.along(starts, 0, rank)) if starts else index
    if n["mode"] == "circular":
        index = g.mod(index, g.size(sizes.maximum(cache.tensor.shape[axis], 1)))
    return g.scatter_elements(
        cache, g.broadcast(index, shape=update.tensor.shape), update, axis=axis
    )
