"""Multiplies by quantized weights in integers, after quantizing the activations too.

    matmul(x, transpose(dequantize(w)))      becomes   quantized_matmul(x, codes, scales)
    matmul(x, dequantize_linear(w, s, z))    becomes   matmul_nbits(x, codes, scales, zeros)

The new operands are the weights in panels. That layout is views and shifts, which run once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tensmith.analysis.blocks import code_bits
from tensmith.analysis.constants import dequantized_rows
from tensmith.graph.layout.few_bits import LinearWeights, joined_fields, unsigned
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.products.nbits import GROUPS
from tensmith_dialect.ops.products.quantized import CODES, PANEL, RUN, WORD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F64, QUANTIZED
from tensmith_dialect.views import bytes_of, moved, reshaped, resized, with_shape

from .licensed import Declined, Graph, Match, Rebuilder, define_rewrite

_SETTING, _STATED = "integer-dots", "accuracy-level"
_ACROSS = Declined("the weights are not one matrix whose blocks run along the summed axis")
_VARYING = Declined("the weights are not a constant, and would be laid out in every call")


def _licensed(graph: Graph, op: Op, build: Callable[[Rebuilder], Value]) -> Match | Declined:
    x, weight = (each.tensor for each in op.operands)
    if not graph.options.target.packs_panels:
        return Declined("it is for a CPU")
    if x.element is F64:
        return Declined("it sums in f32, and the product is f64")
    if not weight.is_static or weight.count == 0:
        return Declined("the weights are empty, or have sizes that are not fixed")
    reason = "activations are quantized to 8 bits, for integer dot products"
    if op.attributes.get("may_round") and graph.options.policy.settings[_SETTING] == "off":
        return Match(_STATED, f"{reason}, as the model's accuracy level allows", build)
    return Match(_SETTING, reason, build)


def _by_panel(b: Rebuilder, rows: Value, *inner: Size) -> Value:
    """A matrix as [panel, row in it, *inner]."""
    panels = sizes.ceildiv(rows.tensor.shape[0], PANEL)
    return with_shape(b, resized(b, rows, 0, panels * PANEL), (panels, PANEL, *inner))


def _blocks_in_panels(b: Rebuilder, data: Value, format: str) -> list[Value]:
    length, size, codes = data.tensor.shape[1], QUANTIZED[format].bytes, CODES[format]
    blocks = _by_panel(b, data, length // size, size)

    def part(start: int, stop: int) -> Value:
        return b.graph("slice", blocks, axes=[3], starts=[start], ends=[stop])

    words = reshaped(b, part(codes.start, codes.stop), 3, 4, len(codes) // WORD, WORD)
    scales = part(0, codes.start) if codes.start else part(codes.stop, size)
    return [b.graph("materialize", moved(b, x, 1, 3)) for x in (words, scales)]


def _by_blocks(graph: Graph, op: Op) -> Match | Declined | None:
    """GGUF's formats."""
    if op.name != "graph.matmul":
        return None
    x, weight = op.operands
    view = graph.made_by(weight, "transpose")
    if not (dequantize := graph.made_by(view.operands[0] if view else weight, "dequantize")):
        return None
    if view is None or weight.tensor.rank != 2:
        return _ACROSS
    if not (chain := dequantized_rows(weight)):
        return _VARYING

    def build(b: Rebuilder) -> Value:
        format, columns = dequantize["format"], weight.tensor.shape[1]
        panels = _blocks_in_panels(b, bytes_of(b, chain[0]), format)
        return b.graph("quantized_matmul", x, *panels, format=format, columns=columns)

    return _licensed(graph, op, build)


def _by_codes(graph: Graph, op: Op) -> Match | Declined | None:
    """Linear quantization."""
    if (found := LinearWeights.of(op, graph.made_by)) is None:
        return None
    if not found.block and graph.made_by(op.operands[0], "dequantize_linear"):
        return None  # both are integers already, which `qdq` multiplies as they are
    if not found.is_matrix or found.block is None:
        return _ACROSS
    if found.dequantize.result not in graph.constants:
        return _VARYING
    if not found.is_narrow:
        return Declined("the codes have more than 8 bits, or their values are f64")
    if 0 < found.block < GROUPS[0] // 2:
        return Declined(f"padding its blocks to {GROUPS[0]} would cost more than it saves")
    return _licensed(graph, op, partial(_nbits, graph, op, found))


def _nbits(graph: Graph, op: Op, found: LinearWeights, b: Rebuilder) -> Value:
    """Each block is padded to whole groups. Weights that share a scale all along are one block."""
    (x, weight), (codes, scales, *zeros) = op.operands, found.dequantize.operands
    (depth, columns), bits, summed = weight.tensor.concrete_shape(), code_bits(codes), found.summed
    block = min(found.block or depth, depth)
    blocks, padded = -(-depth // block), -(-block // GROUPS[0]) * GROUPS[0]
    group = math.gcd(padded, GROUPS[-1] if found.block else RUN)
    groups = -(-(depth if padded == block else blocks * padded) // group)

    def in_groups(rows: Value) -> Value:
        if padded != block:
            last = rows.tensor.rank - 1
            rows = reshaped(b, resized(b, rows, -1, blocks * block), last, last + 1, blocks, block)
            rows = reshaped(b, resized(b, rows, -1, padded), last, last + 2, blocks * padded)
        return resized(b, rows, -1, groups * group)

    def by_column(given: Value) -> Value:
        return given if summed == 1 or given.tensor.rank < 2 else moved(b, given, 0, 1)

    def for_each_group(parameter: Value) -> Value:
        if (rows := by_column(parameter)).tensor.shape != (columns, groups):
            rows = with_shape(b, rows, (*rows.tensor.shape, 1, 1, 1)[:3])
            rows = b.graph("broadcast", rows, shape=[columns, blocks, repeats := padded // group])
            rows = resized(b, with_shape(b, rows, (columns, blocks * repeats)), 1, groups)
        return b.graph("materialize", moved(b, _by_panel(b, rows, groups), 1, 2))

    codes, offset = unsigned(b, codes, bits)
    if zeros and (zero := graph.number_in(zeros[0])) is not None:
        offset, zeros = offset + int(zero), []
    rows, each = in_groups(by_column(codes)), 8 // bits
    fields = _by_panel(b, rows, groups, group // (each * WORD), each, WORD)
    words = b.graph("materialize", moved(b, joined_fields(b, fields, 4, bits), 1, 3))
    panels = words, *map(for_each_group, (scales, *zeros))
    return b.graph("matmul_nbits", in_groups(x), *panels, bits=bits, columns=columns, offset=offset)


integer_dots = define_rewrite(
    _SETTING,
    "Turns a matmul with quantized weights into one that rounds its activations and sums integers.",
    _by_blocks,
    _by_codes,
)
