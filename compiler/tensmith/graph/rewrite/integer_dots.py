"""Multiplies by quantized weights in integers, after quantizing the activations too.

    matmul(x, transpose(dequantize(w)))   becomes   quantized_matmul(x, codes, scales)

The two operands are the bytes of `w` in panels. That layout is views, which run once.
"""

from __future__ import annotations

from tensmith.analysis.constants import dequantized_rows
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.products.quantized import CODES, PANEL, WORD
from tensmith_dialect.types import F64, QUANTIZED
from tensmith_dialect.views import bytes_of, moved, reshaped, resized

from .licensed import Declined, Graph, Match, Rebuilder, define_rewrite

_SETTING = "integer-dots"


def _in_panels(b: Rebuilder, data: Value, format: str) -> list[Value]:
    (rows, length), size, codes = data.tensor.shape, QUANTIZED[format].bytes, CODES[format]
    panels = sizes.ceildiv(rows, PANEL)
    padded = resized(b, data, 0, panels * PANEL)
    blocks = reshaped(b, padded, 0, 2, panels, PANEL, length // size, size)

    def part(start: int, stop: int) -> Value:
        return b.graph("slice", blocks, axes=[3], starts=[start], ends=[stop])

    words = reshaped(b, part(codes.start, codes.stop), 3, 4, len(codes) // WORD, WORD)
    scales = part(0, codes.start) if codes.start else part(codes.stop, size)
    return [b.graph("materialize", moved(b, x, 1, 3)) for x in (words, scales)]


def _product(graph: Graph, op: Op) -> Match | Declined | None:
    if op.name != "graph.matmul":
        return None
    x, weight = op.operands
    view = graph.made_by(weight, "transpose")
    if not (dequantize := graph.made_by(view.operands[0] if view else weight, "dequantize")):
        return None
    if view is None or weight.tensor.rank != 2:
        return Declined("the weights are not one matrix whose blocks run along the summed axis")
    if not (chain := dequantized_rows(weight)):
        return Declined("the weights are not a constant, and would be laid out in every call")
    if not graph.options.target.packs_panels:
        return Declined("it is for a CPU")
    if x.tensor.element is F64:
        return Declined("it sums in f32, and the product is f64")
    if not weight.tensor.is_static or weight.tensor.count == 0:
        return Declined("the weights are empty, or have sizes that are not fixed")

    def build(b: Rebuilder) -> Value:
        format, columns = dequantize["format"], weight.tensor.shape[1]
        panels = _in_panels(b, bytes_of(b, chain[0]), format)
        return b.graph("quantized_matmul", x, *panels, format=format, columns=columns)

    return Match(_SETTING, "activations are quantized to 8 bits, for integer dot products", build)


integer_dots = define_rewrite(
    _SETTING,
    "Turns a matmul with quantized weights into `graph.quantized_matmul`, which sums integers.",
    _product,
)
