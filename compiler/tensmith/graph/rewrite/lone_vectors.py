"""A product with one row or one column, whose matrix lies along the summed axis.

A contraction has one chain of FMAs for each result, so it has to transpose such a matrix in
registers, at under half the speed of the cache. `matvec` sums in lanes along the matrix's rows.
"""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.views import permutation

from .licensed import Graph, Match, Rebuilder

# Shorter rows would leave lanes of the reduction empty.
_LEAST_DEPTH = 32


def _before_transposing(graph: Graph, matrix: Value) -> Value | None:
    op = graph.made_by(matrix, "transpose")
    is_flipped = op and matrix.tensor.rank == 2 and permutation(op.attributes, 2) == (1, 0)
    return op.operands[0] if op and is_flipped else None


def _matrix_and_vector(graph: Graph, a: Value, b: Value) -> tuple[Value, Value] | None:
    depth = a.tensor.shape[-1]
    if b.tensor.shape == (depth, 1):
        return None if graph.made_by(a, "transpose") else (a, b)
    # Constant weights are stored anew, along the columns.
    if sizes.product(a.tensor.shape[:-1]) == 1 and b not in graph.constants:
        matrix = _before_transposing(graph, b)
        return (matrix, a) if matrix else None
    return None


def lone_vector(graph: Graph, op: Op) -> Match | None:
    if op.name != "graph.matmul" or not op.result.tensor.element.is_float:
        return None
    depth = op.operands[0].tensor.shape[-1]
    if op.result in graph.constants or (isinstance(depth, int) and depth < _LEAST_DEPTH):
        return None
    if not (found := _matrix_and_vector(graph, *op.operands)):
        return None
    matrix, vector = found
    # Memory gives the contraction's several streams sooner than one.
    stored = matrix.tensor.bytes
    if isinstance(stored, int) and stored > graph.options.target.last_level_bytes:
        return None

    def build(b: Rebuilder) -> Value:
        sums = b.graph("matmul", matrix, b.graph("reshape", vector, shape=[depth], allowzero=True))
        return b.graph("reshape", sums, shape=op.result.tensor.shape, allowzero=True)

    return Match("reassociation", "a product with one row or column became a matvec", build)
