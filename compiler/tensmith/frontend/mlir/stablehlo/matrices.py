"""Triangular solves and Cholesky factors, a row or a column in each step of a loop."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.frontend.formulas import conjugate
from tensmith.frontend.loops import Outcome
from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.counters import looped
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect.ir import Value
from tensmith_dialect.views import flipped, moved


def _transposed(g: Broadcasting, x: Value) -> Value:
    return moved(g, x, -1, -2)


def _line(g: Broadcasting, x: Value, axis: int, at: Value) -> Value:
    return g.dynamic_slice(x, at, axis=axis, size=1)


def _substituted(t: Translator, a: Value, b: Value, is_unit: bool) -> Value:
    """The x with a x = b, from a's lower triangle."""
    g, size = t.g, a.tensor.shape[-1]

    def step(at: Value, carried: Sequence[Value]) -> Outcome:
        (x,), row = carried, _line(g, a, -2, at)
        before = g.select(g.compare(g.positions(size), at, kind="lt"), row, 0)
        rest = g.sub(_line(g, b, -2, at), g.matmul(before, x))
        solved = rest if is_unit else g.div(rest, _line(g, row, -1, at))
        return Outcome([g.dynamic_update(x, solved, at, axis=-2)])

    return looped(t, [g.filled(0, b.tensor)], step, size)[0]


@importer("stablehlo.triangular_solve")
def _triangular_solve(t: Translator, n: Node, a: Value, b: Value) -> Value:
    g, how, is_left, is_lower = t.g, n.word("transpose_a"), n["left_side"], n["lower"]
    a = conjugate(g, a) if how == "ADJOINT" else a
    if (how != "NO_TRANSPOSE") == is_left:
        a, is_lower = _transposed(g, a), not is_lower
    b = b if is_left else _transposed(g, b)
    if not is_lower:
        a, b = flipped(g, flipped(g, a, -1), -2), flipped(g, b, -2)
    x = _substituted(t, a, b, n["unit_diagonal"])
    x = x if is_lower else flipped(g, x, -2)
    return x if is_left else _transposed(g, x)


@importer("stablehlo.cholesky")
def _cholesky(t: Translator, n: Node, given: Value) -> Value:
    g, size, is_lower = t.g, given.tensor.shape[-1], n.get("lower", False)
    a = given if is_lower else _transposed(g, given)

    def step(at: Value, carried: Sequence[Value]) -> Outcome:
        (factor,) = carried
        taken = g.matmul(factor, _transposed(g, conjugate(g, _line(g, factor, -2, at))))
        rest = g.sub(_line(g, a, -1, at), taken)
        pivot = _line(g, rest, -2, at)
        root = g.sqrt(g.real(pivot) if a.tensor.element.is_complex else pivot)
        is_below = g.compare(g.positions(size, 0, 2), at, kind="ge")
        column = g.select(is_below, g.div(rest, g.to(root, a.tensor.element)), 0)
        return Outcome([g.dynamic_update(factor, column, at, axis=-1)])

    (factor,) = looped(t, [g.filled(0, a.tensor)], step, size)
    return factor if is_lower else _transposed(g, factor)
