"""A neighbour search builds a tree and walks it, or measures every distance. Both are exact."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.analysis.constants import constant_values
from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.routines.neighbors import LEAF, TREE_DIMENSIONS
from tensmith_dialect.types import I64
from tensmith_dialect.views import moved, reshaped, resized

# Building costs a point about as much as this many distances, and so does a query's walk.
_FEW = 512


@define_pass("expand-searches")
def expand_searches(module: Module, options: Options) -> Module:
    """Splits a neighbour search into the work on the points, and that on the queries."""
    if all(op.name != "graph.neighbor" for op in module.entry.ops):
        return module
    constant = constant_values(module.entry)

    def expand(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != "graph.neighbor":
            return None
        # A tree of constant points is built once, so it pays for any number of queries.
        counted = operands[:1] if op.operands[0] in constant else operands
        are_few = any(isinstance(n := x.tensor.shape[0], int) and n <= _FEW for x in counted)
        return _search(b, op, operands[0], operands[1], are_few)

    return rewrite_generated(module, expand)


def _search(b: Builder, op: Op, points: Value, queries: Value, are_few: bool) -> Sequence[Value]:
    count, dimensions = points.tensor.shape
    wanted = {"k": op["k"], "radius": op["radius"]}
    if dimensions in TREE_DIMENSIONS and not are_few:
        tree = b.create("routine.build_tree", [points]).results
        found = b.create("routine.search_tree", [*tree, queries], wanted).results
    else:
        panels = sizes.ceildiv(count, LEAF)
        padded = reshaped(b, resized(b, points, 0, panels * LEAF), 0, 1, panels, LEAF)
        operands = [b.graph("materialize", moved(b, padded, 1, 2)), queries]
        found = b.create("routine.search_panels", operands, {"points": count, **wanted}).results
    if op["kind"] == "knn":
        return found
    filled = b.graph("cast", b.graph("compare", found[1], 0, kind="ge"), to=I64)
    return [*found, b.graph("reduce", filled, kind="sum", axes=[1], keepdims=False)]
