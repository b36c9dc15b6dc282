"""A neighbour search builds a tree and walks it, or measures every distance. Both are exact."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.routines.neighbors import LEAF, TREE_DIMENSIONS
from tensmith_dialect.types import I64
from tensmith_dialect.views import moved, reshaped, resized

from .trees import tree_by_levels

# Building costs a point about as much as this many distances, and so does a query's walk.
_FEW = 512
# One block of a GPU builds a tree of so many points, whose levels would be a few blocks each.
_ONE_BLOCK = 1024


def search(
    constant: set[Value],
    target: Target,
    counts_in_tensors: bool,
    b: Builder,
    op: Op,
    *operands: Value,
) -> Sequence[Value]:
    points, queries = operands
    # A tree of constant points is built once, so it pays for any number of queries.
    counted = [points] if op.operands[0] in constant else operands
    are_few = any(isinstance(n := x.tensor.shape[0], int) and n <= _FEW for x in counted)
    count, dimensions = points.tensor.shape
    wanted = {"k": op["k"], "radius": op["radius"]}
    if dimensions in TREE_DIMENSIONS and not are_few:
        is_small = sizes.at_most(count, _ONE_BLOCK)
        if target.is_simt and not is_small and op.operands[0] not in constant:
            tree = tree_by_levels(b, points, counts_in_tensors)
        else:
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
