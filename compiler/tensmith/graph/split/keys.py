"""Attention with few queries, as in decoding, has few blocks of them for a GPU, but many keys.

Online softmax takes the keys in parts, side by side. Each gives its weighted sum o, its maximum m
and its total l, which a second kernel rescales to the greatest of the maxima, M:

    result = sum of o exp(m - M) / sum of l exp(m - M)

That rounds otherwise than one pass does. So it needs the licence `online-softmax`, and depends on
the sizes alone, never on a schedule.

Plain softmax has to keep its bits. The scores of a few queries are small, so it stores them, and
becomes a product, a softmax and a product, each of which can be split in its own fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tensmith.analysis.kernel import Kernel
from tensmith.analysis.scheduled import is_scheduled
from tensmith.options import Options
from tensmith.passes.discardable import SPLIT, scheduled_nodes
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.ops.kernel import CHAIN, STATISTIC
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size

from .copies import Excerpt, is_dataflow, new_axis, symbols
from .products import BUSY_TILE
from .versions import few_and_long, whole_unless

# The most queries that a block takes, without and with tensor cores.
_QUERIES = 32, 64
# The blocks for each multiprocessor. With a few, the last of them leave little of it idle.
_WAVES = 4


@define_pass("split-keys")
def split_keys(module: Module, options: Options, *, min_keys: int = 1024) -> Module:
    """Shares the keys of an attention with few queries among a GPU's blocks."""
    if not (gpu := options.target).multiprocessors:
        return module
    scheduled = scheduled_nodes(module.entry)

    def split(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != "kernel.compute" or SPLIT in op.attributes or op["into"] is not None:
            return None
        kernel = Kernel.of(op)
        if kernel.family != "attention" or not is_dataflow(kernel):
            return None
        if len(kernel.written_axes()) >= MAX_RANK:
            return None
        outer, surplus = kernel.sums[-1], kernel.count(kernel.summed) - min_keys
        rows, each = _rows(kernel), _QUERIES[outer["instruction"] is not None]
        queries, filling = kernel.count(rows), gpu.multiprocessors * each
        spare = filling - 1 - queries
        if outer.name == "kernel.attend":
            most = _WAVES * gpu.multiprocessors
            parts = sizes.ceildiv(most * each, sizes.maximum(queries, each))
            is_licensed = options.policy.settings["online-softmax"] != "off"
            suits = few_and_long(spare, surplus) if is_licensed else 0
            return _in_parts(b, kernel, operands, suits, parts, most) if suits != 0 else None
        if outer["instruction"] is not None:  # it must have the bits of its product alone
            spare = gpu.multiprocessors * BUSY_TILE - 1 - kernel.count(kernel.row_axes())
        elif is_scheduled(op, scheduled, options):
            return None
        else:
            sharing = kernel.count({*rows} - kernel.axes_of(outer.operands[1]))
            spare = sizes.minimum(spare, each - sharing)
        suits = few_and_long(spare, surplus)
        return _stored(b, kernel, operands, suits) if suits != 0 else None

    return module.with_functions(rewrite(module.entry, split))


def _extents(kernel: Kernel, axes: Iterable[str]) -> dict[str, Size]:
    """In the result's order, with the keys last."""
    own = {*axes}
    return {x: kernel.extents[x] for x in (*kernel.row_axes(), *kernel.summed) if x in own}


def _rows(kernel: Kernel) -> dict[str, Size]:
    """The axes that count the queries."""
    weights, _, *mask = map(kernel.axes_of, kernel.sums[-1].operands)
    written = map(kernel.axes_in, kernel.statistic_writes)
    return _extents(kernel, weights.union(*mask, *written) - {*kernel.summed})


def _stored(b: Builder, kernel: Kernel, operands: Sequence[Value], suits: Size) -> Sequence[Value]:
    *before, outer = kernel.sums
    whole, part = whole_unless(b, kernel.op, operands, suits), Excerpt(kernel, operands)
    b.discardable = {name: x for name, x in b.discardable.items() if name != SPLIT}
    for value in (*(op.result for op in before if op.name == outer.name), outer.operands[0]):
        extents, stored = _extents(kernel, kernel.axes_of(value)), part.stored
        part.store(part[value], extents)
        (tensor,), part = part.build(b, extents), Excerpt(kernel, operands)
        part.stored = {**stored, value: (tensor, symbols(extents))}
    part.write(kernel.write)
    return part.build(b, _extents(kernel, kernel.row_axes()), whole)


def _in_parts(
    b: Builder, kernel: Kernel, operands: Sequence[Value], suits: Size, wanted: Size, most: int
) -> Sequence[Value]:
    op, keys = kernel.sums[-1], kernel.count(kernel.summed)
    whole, rows = whole_unless(b, kernel.op, operands, suits), _rows(kernel)
    axis, k = new_axis(kernel, "$part"), new_axis(kernel, "$k")
    cells = _extents(kernel, kernel.row_axes())
    unit = math.lcm(op["block"], CHAIN)
    length = unit * sizes.maximum(sizes.ceildiv(sizes.ceildiv(keys, unit), wanted), 1)
    # The minimum changes nothing, but shows that their reductions have a single block.
    parts = {axis: sizes.minimum(sizes.ceildiv(keys, length), most)}

    key = sizes.symbol(axis) * length + sizes.symbol(k)
    inside = (keys - 1 - key,) * (keys % length != 0)
    part = Excerpt(kernel, operands, kernel.digits(kernel.summed, key), inside)
    score, value, *mask = map(part.__getitem__, op.operands)
    if inside:
        mask = [part.b.graph("and", *mask, part.holds(*inside)) if mask else part.holds(*inside)]
    stated = {"axes": (k,), "partial": True, "zero_nan_rows": False}
    part.store(part.like(op, [score, value, *mask], **stated), parts | cells)
    for kind in ("peak", "total"):
        statistic = part.b.create(STATISTIC, [score, *mask], {"kind": kind, "axes": (k,)})
        part.store(statistic.result, rows | parts)
    extents = {**parts, **cells, k: length}
    weighted, peaks, totals = part.build(b, extents, schedule=kernel.op["schedule"])

    def merged(writes: Sequence[Op], extents: dict[str, Size]) -> dict[Op, Value]:
        part = Excerpt(kernel, operands)
        graph, peak = part.b.graph, part.read(peaks, symbols(rows | parts))

        def over_parts(kind: str, x: Value) -> Value:
            return part.b.create("kernel.reduce", [x], {"kind": kind, "axes": (axis,)}).result

        greatest = over_parts("max", peak)
        is_empty = graph("compare", greatest, -math.inf, kind="eq")  # -inf less -inf would be NaN
        factor = graph("exp", graph("sub", peak, graph("select", is_empty, 0, greatest)))
        total = over_parts("sum", graph("mul", part.read(totals, symbols(rows | parts)), factor))
        for each in kernel.statistics:
            part.known[each.result] = greatest if each["kind"] == "peak" else total
        if kernel.write in writes:
            terms = graph("mul", part.read(weighted, symbols(parts | cells)), factor)
            result = graph("add", graph("div", over_parts("sum", terms), total), 0)
            if not Ranges().nonnegative(keys - 1):
                result = graph("select", part.holds(keys - 1), result, 0)
            if op["zero_nan_rows"]:
                result = graph("select", graph("compare", total, 0, kind="gt"), result, 0)
            part.known[op.result] = result
        for write in writes:
            part.write(write)
        results = part.build(b, extents | parts, [whole[kernel.touched[x]] for x in writes])
        return dict(zip(writes, results, strict=True))

    results = merged([kernel.write], cells)
    results |= merged(kernel.statistic_writes, rows) if kernel.statistic_writes else {}
    return [results[write] for write in kernel.writes]
