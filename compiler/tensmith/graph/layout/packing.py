"""Stores a constant right operand of a matmul as the panels that the register tile reads.

The layout is spelled with ordinary views around a `graph.materialize`. What comes before it runs
once; what comes after it undoes the layout, and fuses into the contraction as index arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache

from tensmith.analysis.constants import compact_constants, constant_values, dequantized_rows
from tensmith.options import Options
from tensmith.passes.discardable import SCHEDULE, is_external, nodes_of, rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith.plan.planner import stated_instructions
from tensmith.targets.dot_instructions import instruction_for
from tensmith.targets.gpus import SECTOR_BYTES
from tensmith.targets.register_tiles import register_tile
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.movement.views import permutation
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import bytes_of, moved, resized, with_shape

from .codes import Decoding

_PRODUCTS = ("graph.matmul", "graph.winograd")
# What follows these is never stored again. Quantized weights are packed as their bytes.
_LAID_OUT = ("graph.materialize", "graph.dequantize")
# A row of a table takes a cache line for each element in the panels. A small table is stored twice.
_WORTH_TYING = 4 << 20
_PADDED_SHARE = 4  # a row grows by at most one part in so many


@define_pass("pack-weights")
def pack_weights(module: Module, options: Options) -> Module:
    """Repacks constant matmul weights: in panels for a CPU, and by rows for a GPU's GEMV."""
    constant, target = constant_values(module.entry), options.target
    # Only weights that exist in memory: a mask made from iotas is cheaper to compute.
    weights: set[Value] = set()
    for op in module.entry.ops:
        is_data = op.name == "graph.parameter" or (
            op.name == "graph.constant" and not op["value"].is_splat
        )
        if is_data or (op.name not in _LAID_OUT and not weights.isdisjoint(op.operands)):
            weights.update(constant.intersection(op.results))
    compact, parents = compact_constants(module.entry, constant) & weights, module.entry.parents()
    stored = (op.result for op in module.entry.ops if op.name == "graph.materialize")
    compact |= {x for x in stored if x in constant and x.tensor.element.is_integer}
    statements = (op for op in module.entry.ops if op.name == SCHEDULE)
    stated = {node: op["settings"] for op in statements for node in op["nodes"]}

    instruction_of = stated_instructions(module, options.registry)
    uses = cache(module.entry.use_counts)

    def panel_width(op: Op) -> int:
        """That of the node's own register tile. A setting that is no width is refused later."""
        weight = op.operands[1].tensor
        tile = register_tile(target, weight.element, weight.shape[-1])
        own: Mapping[str, int] = next((stated[node] for node in nodes_of(op) if node in stated), {})
        factors = own.get("tile_vectors", tile.vectors), own.get("lanes", tile.lanes)
        is_width = all(isinstance(n, int) and 0 < n <= 64 for n in factors)
        return math.prod(factors) if is_width else tile.columns

    # A table that is also a matmul's transposed weight, as a language model's embedding is.
    tied = {
        turned.operands[0]: op
        for op in module.entry.ops
        if op.name == "graph.matmul" and op.result not in constant and not is_external(op)
        if (turned := op.operands[1].op) and turned.name == "graph.transpose"
        if turned.operands[0] in weights and turned.result.tensor.rank == 2
        if permutation(turned.attributes, 2) == (1, 0)
        if sizes.evaluate(turned.result.tensor.bytes, {}) >= _WORTH_TYING
    }

    def decoding_for(op: Op) -> Decoding | None:
        weight = op.operands[1]
        if op.name != "graph.matmul" or weight.tensor.rank < 2:
            return None
        if (found := Decoding.of(weight, compact)) is None or weight not in constant:
            return found if found and found.sources else None
        # A loop finds small floats in the cache, which is faster than decoding them in each step.
        is_small = sizes.at_most(weight.tensor.bytes, target.private_cache_bytes)
        return found if found.has_codes and not (is_small and is_in_loop(op)) else None

    def is_in_loop(op: Op) -> bool:
        return op in parents and (parents[op].name != "graph.if" or is_in_loop(parents[op]))

    def is_stored_for_one_row(op: Op) -> bool:
        """In a call with one row and no tensor cores, a GPU's threads take neighbouring columns, a
        sector at a time. The copy of a weight that has other users, or fewer bits, would take more
        memory."""
        (x, weight), source = op.operands, op.operands[1].op
        has_one_row = sizes.smallest(sizes.product(x.tensor.shape[:-1])) == 1
        if not has_one_row or x.tensor.element.bits < 32 or not source or weight not in compact:
            return False
        is_turned = source.name == "graph.transpose"
        is_unshared = uses()[source.operands[0] if is_turned else weight] == 1
        return (is_turned or _to_whole_sectors(weight) != 0) and is_unshared

    def pack(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        product = tied.get(op.operands[0]) if op.name == "graph.gather" else None
        if product and target.packs_panels and op.result not in constant:
            width = panel_width(product)
            table = b.shared(
                (product.operands[1], width, 1),
                lambda: through_panels(b, b.graph("transpose", operands[0]), width),
            )
            return b.graph("gather", b.graph("transpose", table), operands[1], **op.meaning)
        if op.name not in _PRODUCTS or op.result in constant:
            return None
        (x, weight), chain = operands, dequantized_rows(operands[1])
        decoding = decoding_for(op)
        if op.operands[1] not in weights and not (chain or decoding):
            return None
        type = weight.tensor
        if not 2 <= type.rank < MAX_RANK - 1 or type.count == 0:
            return None
        if op.name == "graph.winograd" and not target.packs_panels:
            # Transformed filters are larger than their source, so they are stored only on request.
            return b.graph("winograd", x, b.graph("materialize", weight), **op.meaning)
        if target.is_simt and op.name == "graph.matmul" and is_stored_for_one_row(op):
            return b.create(op.name, [x, _in_rows(b, weight)], op.meaning).result
        if not target.packs_panels or (op.name == "graph.matmul" and type.shape[-1] == 1):
            return None  # with one column, the vectors run along the other operand's rows
        width = panel_width(op)
        run = instruction_for(target, x, weight, type.shape[-2], instruction_of(op)).depth

        def lay_out() -> Value:
            if chain:
                return _blocks_in_panels(b, chain, width)
            if decoding:
                return decoding.rebuilt(b, lambda x, axis: _columns_in_panels(b, x, axis, width))
            return through_panels(b, weight, width, run)

        packed = b.shared((op.operands[1], width, run), lay_out)
        return b.create(op.name, [x, packed], op.meaning).result

    return rewrite_generated(module, pack, lambda op: op.name in (*_PRODUCTS, "graph.gather"))


def _to_whole_sectors(weight: Value) -> Size:
    """The columns that its rows lack. Short rows would grow by too much."""
    columns, unit = weight.tensor.shape[-1], SECTOR_BYTES // weight.tensor.element.bytes
    return -columns % unit if isinstance(columns, int) and columns > _PADDED_SHARE * unit else 0


def _in_rows(b: Builder, weight: Value) -> Value:
    columns = weight.tensor.shape[-1]
    padded = resized(b, weight, weight.tensor.rank - 1, columns + _to_whole_sectors(weight))
    return b.graph("slice", b.graph("materialize", padded), axes=[-1], starts=[0], ends=[columns])


def _blocks_in_panels(b: Builder, chain: Sequence[Op], width: int) -> Value:
    """A row of a panel has one byte of each column's blocks, so a vector decodes side by side."""
    discardable, b.discardable = b.discardable, chain[1].discardable
    x = moved(b, through_panels(b, moved(b, bytes_of(b, chain[0]), -1, -2), width), -1, -2)
    for op in chain[1:]:
        b.discardable = op.discardable
        x = b.create(op.name, [x], op.meaning).result
    b.discardable = discardable
    return x


def _columns_in_panels(b: Builder, x: Value, axis: int, width: int) -> Value:
    def lay_out() -> Value:
        turned = moved(b, x, axis, -1)
        *rows, columns = turned.tensor.shape
        matrix = through_panels(b, with_shape(b, turned, (sizes.product(rows), columns)), width)
        return moved(b, with_shape(b, matrix, turned.tensor.shape), -1, axis)

    return b.shared((x, axis, width), lay_out)


def through_panels(b: Builder, weight: Value, width: int, run: int = 1) -> Value:
    """In a panel, each `run` rows are interleaved, as a dot instruction takes them."""
    *batch, depth, columns = weight.tensor.shape
    panels, first = sizes.ceildiv(columns, width), len(batch)
    rows = [depth] if run == 1 else [depth // run, run]
    order = [*range(first), *(first + at for at in ((1, 0, 2) if run == 1 else (2, 0, 3, 1)))]
    x = b.graph("pad", weight, axes=[-1], pads=[0, panels * width - columns])
    x = b.graph("reshape", x, shape=[*batch, *rows, panels, width])
    x = b.graph("materialize", b.graph("transpose", x, perm=order))
    x = b.graph("transpose", x, perm=[*map(order.index, range(len(order)))])
    x = b.graph("reshape", x, shape=[*batch, depth, panels * width])
    return b.graph("slice", x, axes=[-1], starts=[0], ends=[columns])
