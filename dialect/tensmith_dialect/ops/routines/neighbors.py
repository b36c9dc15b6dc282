"""Exact nearest neighbours.

A distance is the square root of the squared differences, added in the order of the coordinates,
with every operation rounded. The `routine` ops are the steps that `expand-searches` makes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import SIZE, Attribute, choice
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.forms import Routine
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import Probe, exact
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import FLOATS, I64, Array, TensorType, float_for
from tensmith_dialect.views import OpBuilder, row_sums

from .derivatives import of_neighbor
from .sorting import WHOLE, first_by_counting

LEAF = 32  # the most points in a leaf of the tree, and the points in a panel
TREE_DIMENSIONS = (1, 2, 3)
_PAIRS_AT_A_TIME = 1 << 22


def _coordinates(site: Site, points: TensorType) -> tuple[Size, Size]:
    if points.rank != 2:
        raise CompileError(f"it needs a row of coordinates for each point, not a {points}")
    site.element([points], FLOATS)
    return points.shape[0], points.shape[1]


def _found(site: Site, points: TensorType, queries: TensorType) -> list[TensorType]:
    (count, dimensions), (rows, others) = _coordinates(site, points), _coordinates(site, queries)
    site.element([points, queries])
    site.unify(dimensions, others, "points and queries need the same number of coordinates")
    site.at_least(WHOLE - 1, count, "there must be fewer than 2^32 points")
    site.at_least(site["k"], 0, "k cannot be negative")
    return [queries.with_shape((rows, site["k"])), TensorType((rows, site["k"]), I64)]


def _infer_neighbor(site: Site) -> Sequence[TensorType]:
    found = _found(site, *site.tensors)
    if (site["kind"] == "radius") != (site["radius"] is not None):
        raise CompileError('kind = "radius" needs a `radius`, and kind = "knn" takes none')
    return found + [TensorType(found[0].shape[:1], I64)] * (site["kind"] == "radius")


def nodes_for(count: Size) -> Size:
    """Room for the nodes of a tree of so many points."""
    return 4 * sizes.ceildiv(count, LEAF) + 2


def _tree(site: Site, points: TensorType) -> list[TensorType]:
    count, dimensions = _coordinates(site, points)
    if dimensions not in TREE_DIMENSIONS:
        raise CompileError(f"a tree has 1, 2 or 3 dimensions, not {dimensions}")
    site.at_least(WHOLE - 1, count, "there must be fewer than 2^32 points")
    nodes = nodes_for(count)
    return [
        points.with_shape((dimensions, count + LEAF)),
        TensorType((count,), I64),
        points.with_shape((nodes, 2, dimensions)),
        TensorType((nodes,), I64),
    ]


def _infer_search_tree(site: Site) -> Sequence[TensorType]:
    *tree, queries = site.tensors
    points = tree[0].with_shape((*tree[1].shape, *tree[0].shape[:1]))
    if tree != _tree(site, points):
        raise CompileError("it needs the results of routine.build_tree")
    return _found(site, points, queries)


def _infer_search_panels(site: Site) -> Sequence[TensorType]:
    panels, queries = site.tensors
    if panels.rank != 3 or panels.shape[::2] != (sizes.ceildiv(site["points"], LEAF), LEAF):
        raise CompileError(f"it needs its {site['points']} points in panels of {LEAF}")
    return _found(site, panels.with_shape((site["points"], panels.shape[1])), queries)


def _nearest(op: Concrete, points: Array, queries: Array) -> list[Array]:
    working = float_for(op.element).dtype
    points, queries, k = points.astype(working), queries.astype(working), op["k"]
    limit = working.type(np.inf if op["radius"] is None else op["radius"])
    distances, indices = np.full(op.shape, np.inf, working), np.full(op.shape, -1, np.int64)
    step = max(_PAIRS_AT_A_TIME // max(len(points), 1), 1)
    for rows in (slice(start, start + step) for start in range(0, len(queries), step)):
        total = np.zeros((len(queries[rows]), len(points)), working)
        for ours, theirs in zip(queries[rows].T, points.T, strict=True):
            total += np.square(theirs - ours[:, None])
        every = np.where(np.sqrt(total) <= limit, np.sqrt(total), np.inf)
        order = np.argsort(every, stable=True)[:, :k]
        nearest = np.take_along_axis(every, order, 1)
        distances[rows, : len(points)] = nearest
        indices[rows, : len(points)] = np.where(nearest < np.inf, order, -1)
    return [convert(distances, op.element), indices]


def _neighbor(op: Concrete, points: Array, queries: Array) -> list[Array]:
    found = _nearest(op, points, queries)
    return found + [(found[1] >= 0).sum(1, np.int64)] * (op["kind"] == "radius")


def _build_tree(op: Concrete, points: Array) -> list[Array]:
    columns, order, boxes, least = (np.zeros(t.concrete_shape(), t.element.dtype) for t in op.types)
    count = len(points)
    order[:], depth = np.arange(count), (max(count - 1, 0) // LEAF).bit_length()
    for node in range(1, 2 << depth):
        level = node.bit_length() - 1
        own = order[slice(*((node - (1 << level) + end) * count >> level for end in (0, 1)))]
        finite = own[np.isfinite(points[own]).all(1)]
        low, high = points[finite].min(0, initial=np.inf), points[finite].max(0, initial=-np.inf)
        boxes[node], least[node] = (low, high), finite.min(initial=WHOLE - 1)
        if level < depth:
            own[:] = own[np.lexsort((own, points[own, np.argmax(high - low)]))]
    columns[:, :count] = points[order].T
    return [columns, order, boxes, least]


def _search_tree(op: Concrete, columns: Array, order: Array, *others: Array) -> list[Array]:
    return _nearest(op, columns.T[np.argsort(order)], others[-1])


def _search_panels(op: Concrete, panels: Array, queries: Array) -> list[Array]:
    points = panels.swapaxes(1, 2).reshape(len(panels) * LEAF, panels.shape[1])
    return _nearest(op, points[: op["points"]], queries)


def _by_every_distance(b: OpBuilder, op: Op, points: Value, queries: Value) -> list[Value]:
    gaps = b.graph("sub", points, b.graph("unsqueeze", queries, axes=[1]))
    distances = b.graph("sqrt", row_sums(b, b.graph("mul", gaps, gaps)))
    radius = math.inf if op["radius"] is None else op["radius"]
    near = b.graph("compare", distances, radius, kind="le")
    distances = b.graph("select", near, distances, math.inf)
    padded = b.graph("pad", distances, math.inf, axes=[1], pads=[0, op["k"]])
    nearest, order = first_by_counting(b, padded, -1, False, op["k"])
    found = b.graph("compare", nearest, math.inf, kind="lt")
    counts = [row_sums(b, b.graph("cast", found, to=I64))] if op["kind"] == "radius" else []
    return [nearest, b.graph("select", found, order, -1), *counts]


def _measuring(op: Op) -> Size:
    """Three operations for each coordinate of each pair."""
    return 3 * op.operands[0].tensor.count * op.operands[1].tensor.shape[0]


_RADIUS = Attribute(
    "a number that is at least 0",
    lambda value: abs(float(value)) if type(value) in (int, float) and value >= 0 else None,
)
_WANTED = {"k": SIZE, "radius": _RADIUS.optional()}
# For a point or a query in a tree of a million: 100 rounds of merges, or 40 boxes and 4 leaves.
_BUILDING, _WALKING = 800, 2000

# fmt: off
OPS = (
    Definition("graph.neighbor",
               "For each row of `queries`, the Euclidean distances to the `k` nearest rows of "
               "`points`, and their i64 indices: ascending, with ties by lower index. Only a "
               "finite distance of at most `radius` counts, and places left over have inf and -1. "
               'Kind "radius" also gives the number of places filled.',
               ("points", "queries"), _infer_neighbor, _neighbor,
               {"kind": choice("knn", "radius").optional("knn"), **_WANTED}, form="composite",
               promises=[exact("search")],
               probes=[Probe([f"N {d}", f"M {d}"], {"k": 5}) for d in (3, 4)],
               decompose=_by_every_distance, derivative=of_neighbor),
    Definition("routine.build_tree",
               "A balanced k-d tree: the points' coordinates and indices in the leaves' order, and "
               "the box and the lowest index of each node's finite points. Node n has the children "
               "2n and 2n + 1. Node 0, and what lies beyond the last node or point, is zero.",
               ("points",), lambda site: _tree(site, site.tensors[0]), _build_tree, form="routine",
               promises=[exact("search")],
               routine=Routine(lambda op: _BUILDING * op.operands[0].tensor.shape[0])),
    Definition("routine.search_tree", "graph.neighbor without the count, in a built k-d tree.",
               ("coordinates", "indices", "boxes", "lowest", "queries"), _infer_search_tree,
               _search_tree, _WANTED, form="routine", promises=[exact("search")],
               routine=Routine(lambda op: _WALKING * op.operands[4].tensor.shape[0], (4,))),
    Definition("routine.search_panels",
               "graph.neighbor without the count, by computing every distance. The points are in "
               "transposed panels of 32.",
               ("panels", "queries"), _infer_search_panels, _search_panels,
               {"points": SIZE, **_WANTED}, form="routine", promises=[exact("search")],
               routine=Routine(_measuring)),
)
# fmt: on
