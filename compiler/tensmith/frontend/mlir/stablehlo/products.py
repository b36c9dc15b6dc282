"""Matrix products, and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith.graph.simplify.fold import made_by
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I1, I32

from .elementwise import converted


def multiplied(g: Broadcasting, a: Value, b: Value) -> Value:
    if a.tensor.element is I1:
        return g.to(g.matmul(g.to(a, I32), g.to(b, I32)), I1)
    return g.matmul(a, b)


def _is_normalized(x: Value) -> bool:
    """Whether it may be a softmax, which has to stand on a product's left to become attention."""
    while view := made_by(x, "reshape", "transpose", "cast"):
        x = view.operands[0]
    return bool((ratio := made_by(x, "div")) and made_by(ratio.operands[0], "exp"))


def _product(
    g: Broadcasting, a: Value, b: Value, batch: Sequence[list[int]], summed: Sequence[list[int]]
) -> Value:
    """The result has the batch's axes, then a's other axes, then b's."""
    free = [
        [axis for axis in range(x.tensor.rank) if axis not in (*batch[at], *summed[at])]
        for at, x in enumerate((a, b))
    ]
    lead, rows = [a.tensor.shape[n] for n in batch[0]], [a.tensor.shape[n] for n in free[0]]
    columns = [b.tensor.shape[n] for n in free[1]]
    if _is_normalized(b) and not _is_normalized(a):
        axes, count = range(len(lead) + len(rows) + len(columns)), len(lead) + len(columns)
        order = [*axes[: len(lead)], *axes[count:], *axes[len(lead) : count]]
        return g.permuted(_product(g, b, a, batch[::-1], summed[::-1]), order)
    left = g.permuted(a, [*batch[0], *free[0], *summed[0]])
    right = g.permuted(b, [*batch[1], *summed[1], *free[1]])
    if not summed[0]:
        left = g.reshaped(left, [*lead, *rows, *[1] * len(columns)])
        right = g.reshaped(right, [*lead, *[1] * len(rows), *columns])
        return g.graph("and" if a.tensor.element is I1 else "mul", left, right)
    depth = sizes.product(a.tensor.shape[n] for n in summed[0])
    stacked = rows if rows and not lead else [sizes.product(rows)]
    left = g.reshaped(left, [*lead, *stacked, depth])
    right = g.reshaped(right, [*lead, depth, sizes.product(columns)])
    return g.reshaped(multiplied(g, left, right), [*lead, *rows, *columns])


@importer("stablehlo.dot_general", "stablehlo.dot")
def _dot_general(t: Translator, n: Node, a: Value, b: Value) -> Value:
    """Every precision that it may ask for is met by that of the widest of its types."""
    g, result = t.g, n.type.dtype
    if n.name == "stablehlo.dot":
        batch, summed = [list[int](), list[int]()], [[a.tensor.rank - 1], [0]]
    else:
        axes = n.fields("dot_dimension_numbers")
        batch, summed = (
            [axes[f"{side}_{what}_dimensions"] for side in ("lhs", "rhs")]
            for what in ("batching", "contracting")
        )
    alike = (x.tensor.element for x in (a, b) if x.tensor.element.is_float == result.is_float)
    wide = max(result, *alike, result, key=lambda element: element.bits)
    return converted(
        g, _product(g, converted(g, a, wide), converted(g, b, wide), batch, summed), result
    )


@importer("stablehlo.fft")
def _fft(t: Translator, n: Node, x: Value) -> Value:
    g, kind, lengths = t.g, n.word("fft_type"), n.ints("fft_length")
    if kind == "RFFT":
        x = g.rfft(x)
    for axis in range(-len(lengths), -1 if kind.endswith("RFFT") else 0):
        x = g.fft(x, axis=axis, inverse=kind.startswith("I"))
    return g.irfft(x, n=lengths[-1]) if kind == "IRFFT" else x
