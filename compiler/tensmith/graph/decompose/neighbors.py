"""A neighbour search builds a tree and walks it, or measures every distance. Both are exact."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.routines.neighbors import LEAF, TREE_DIMENSIONS
from tensmith_dialect.types import I64
from tensmith_dialect.views import moved, reshaped, resized

# Building costs a point about as much as this many distances, and so does a query's walk.
_FEW = 512


def search(constant: set[Value], b: Builder, op: Op, *operands: Value) -> Sequence[Value]:
    points, queries = operands
    # A tree of constant points is built once, so it pays for any number of queries.
    counted = [points] if op.operands[0] in constant else operands
    are_few = any(isinstance(n := x.tensor.shape[0], int) and n <= _FEW for x in counted)
    count, dimensions = points.tensor.shape
    wanted = {"k": op["k"], "radius": op["radius"]}
    if dimensions in TREE_DIMENSIONS and not are_few:
        tree = b.create("routine.build_tree", [points]).results
        found = b.create("routine.search_tree", [*tree, queries], wanted).results
    else:
        panels = sizes.ceildiv(count, LEAF)
        padded = reshaped(b, resized(b, points, 0, panels * LEAF), 0, 1, panels, LEAF)
        operands = b.graph("materialize", moved(b, padded, 1, 2)), queries
        found = b.create("routine.search_panels", operands, {"points": count, **wanted}).results
    if op["kind"] == "knn":
        return found
    filled = b.graph("cast", b.graph("compare", found[1], 0, kind="ge"), to=I64)
    return [*found, b.graph("reduce", filled, kind="sum", axes=[1], keepdims=False)]
