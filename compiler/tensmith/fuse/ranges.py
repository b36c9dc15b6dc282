"""Lets a product's kernel find the extremes of its own result, while that is in the task's cache.

They are maxima of integers over runs of a row, as dynamic quantization asks for. Those come out the
same in any order, and a task that owns whole runs shares none of them with another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tensmith.analysis.families import RANGED, finds_extremes
from tensmith.analysis.kernel import Kernel
from tensmith.analysis.scheduled import is_scheduled
from tensmith.graph.split.copies import copy_at
from tensmith.options import Options
from tensmith.passes.discardable import NODES, nodes_of, scheduled_nodes
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Module, Op, Value, fresh_name
from tensmith_dialect.ops.kernel import WRITE


@define_pass("fuse-ranges")
def fuse_ranges(module: Module, options: Options) -> Module:
    """Lets a product's kernel also find the range that a following dynamic quantization needs."""
    entry, searches = module.entry, defaultdict[Op, list[Kernel]](list)
    scheduled = scheduled_nodes(entry)

    def is_free(op: Op) -> bool:
        is_plain = op.name == "kernel.compute" and op["into"] is None and len(op.results) == 1
        return is_plain and not is_scheduled(op, scheduled, options)

    parents = entry.parents()
    for op in () if options.target.is_simt else entry.ops:
        source = op.operands[0].op if len(op.operands) == 1 else None
        if not (source and is_free(op) and is_free(source)):
            continue
        if parents.get(op) is parents.get(source) and _searches_runs(kernel := Kernel.of(op)):
            searches[source].append(kernel)
    joined = {op: x for op, own in searches.items() if (x := _joined(Kernel.of(op), own))}
    moved = {search.op for op in joined for search in searches[op]}

    def build(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op in joined:
            product, *extremes = b.keep(joined[op], operands)
            b.renamed.update(zip((x.op.result for x in searches[op]), extremes, strict=True))
            return [product]
        return [b.current(op.result)] if op in moved else None

    return module.with_functions(rewrite(entry, build)) if joined else module


def _searches_runs(kernel: Kernel) -> bool:
    """Whether all that it does is to find one extreme in each run of its operand's rows."""
    read = kernel.ops[0]
    if len(kernel.sums) != 1 or read.name != "kernel.read" or read["where"] or not kernel.writes:
        return False
    if not finds_extremes(kernel, kernel.write, read.result):
        return False
    (axis,), shape = kernel.summed, kernel.op.operands[0].tensor.shape
    run, cell = kernel.extents[axis], kernel.accesses[kernel.write].offset
    return (
        bool(shape)
        and (*shape[:-1], *sizes.divide(shape[-1], run)) == (*kernel.op.result.tensor.shape, 0)
        and kernel.accesses[read].offset == cell * run + sizes.symbol(axis)
    )


def _joined(product: Kernel, searches: Sequence[Kernel]) -> Op | None:
    """The product's columns become two axes, of which the inner one is reduced."""
    run, *others = {search.count(search.summed) for search in searches}
    if others or product.family != "contraction":
        return None
    *rows, column = product.write["at"]
    outer = sizes.as_atom(column) or ""
    if outer not in product.extents or outer in sizes.names_of(rows):
        return None
    inner, b = fresh_name("$run", {*product.extents, *product.positions}), Builder()
    values = {x: Value(x.type) for x in product.inputs}
    arguments, writes = [*values.values()], []
    for op in product.ops:
        if op is not product.write:
            copy_at(b, op, values, {outer: column * run + sizes.symbol(inner)})
    for search in searches:
        (reduce,), values[search.ops[0].result] = search.sums, values[product.root]
        for op in search.cone(reduce.operands[0], values):
            copy_at(b, op, values, {})
        stated, types = {**reduce.attributes, "axes": (inner,)}, [reduce.result.type]
        writes.append(b.create(reduce.name, [values[reduce.operands[0]]], stated, types).result)
    b.create(WRITE, [values[product.root]], {"at": (*rows, column * run + sizes.symbol(inner))})
    for extreme in writes:
        b.create(WRITE, [extreme], {"at": (*rows, column)})
    extents = {**product.extents, outer: product.extents[outer] // run, inner: run}
    kernels = [product.op, *(search.op for search in searches)]
    nodes = tuple(sorted({node for op in kernels for node in nodes_of(op)}))
    stated = {"axes": tuple(extents), "extents": tuple(extents.values()), NODES: nodes}
    types, body = [op.result.type for op in kernels], Block(arguments, b.ops)
    old = product.op
    op = Op(old.name, old.operands, {**old.attributes, **stated}, types, [body], old.location)
    return op if Kernel.of(op).family == RANGED else None
