"""A byte has 256 values, so a costly function from bytes to bytes is looked up in a table.

That is what an activation between a dequantization and a quantization is. A small kernel makes the
table with the function's own ops, so no bit changes, and the scales need not be constants.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.index_maps import PURE_POINTWISE
from tensmith.analysis.kernel import BYTE_VALUES, Kernel
from tensmith.analysis.scheduled import is_tuned
from tensmith.graph.split.copies import copy_at
from tensmith.options import Options
from tensmith.passes.discardable import NODES, nodes_of
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Module, Op, Value, fresh_name
from tensmith_dialect.ops.kernel import WRITE
from tensmith_dialect.types import I8, I64, UI8
from tensmith_dialect.views import cast

_BYTES = (I8, UI8)
# Two divisions, or one polynomial. A CPU that shuffles only 16 bytes at once gains nothing below.
_LEAST_CYCLES = 16
# So many elements repay the table's launch.
_FEWEST_ELEMENTS = 8 * BYTE_VALUES
_FAMILIES = ("map", "contraction", "direct")


@define_pass("tabulate-bytes")
def tabulate_bytes(module: Module, options: Options) -> Module:
    """On a CPU, looks up costly pointwise functions from bytes to bytes in tables."""

    def tabulate(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != "kernel.compute" or op["schedule"] is not None or not _has_bytes(op):
            return None
        kernel = Kernel.of(op)
        if kernel.family not in _FAMILIES or is_tuned(op, options):
            return None
        if sizes.at_most(kernel.count(kernel.written_axes()), _FEWEST_ELEMENTS - 1):
            return None
        if not (functions := _costly_functions(kernel)):
            return None
        b.discardable = {NODES: nodes_of(op)}
        tables = [_table(b, kernel, operands, *each) for each in functions.items()]
        b.discardable = op.discardable
        body, types = _looking_up(kernel, functions, tables), [x.type for x in op.results]
        return b.create(op.name, [*operands, *tables], op.attributes, types, [body]).results

    if options.target.is_simt or not any(map(_has_bytes, module.entry.ops)):
        return module
    return module.with_functions(rewrite(module.entry, tabulate))


def _has_bytes(op: Op) -> bool:
    inner = op.regions[0].ops if op.name == "kernel.compute" else ()
    return any(x.name == "graph.cast" and x.result.tensor.element in _BYTES for x in inner)


def _sources(kernel: Kernel) -> dict[Value, frozenset[Value]]:
    """For each value, the earliest ones that it is a pointwise function of, apart from numbers that
    are the same at every point. A byte that has several stands for itself."""
    sources: dict[Value, frozenset[Value]] = {}
    for op in (op for op in kernel.ops if len(op.results) == 1):
        if op.name == "kernel.read":
            is_number = op.operands[0].tensor.count == 1 and not (
                op["where"] or kernel.names_in(op)
            )
            own = frozenset([] if is_number else op.results)
        elif op.name == "graph.constant" or op.name in PURE_POINTWISE:
            own = frozenset[Value]().union(*(sources[x] for x in op.operands))
        else:
            own = frozenset(op.results)
        is_new = op.result.tensor.element in _BYTES and own and _one_byte(own) is None
        sources[op.result] = frozenset(op.results) if is_new else own
    return sources


def _one_byte(values: frozenset[Value]) -> Value | None:
    return next((x for x in values if len(values) == 1 and x.tensor.element in _BYTES), None)


def _costly_functions(kernel: Kernel) -> dict[Value, Value]:
    """The last bytes on the way to a result that are worth a table, each with its argument."""
    sources, functions, needed = _sources(kernel), {}, {x.op for x in kernel.written}
    for op in reversed(kernel.cone(kernel.written)):
        if op not in needed:
            continue
        is_byte = bool(op.results) and op.result.tensor.element in _BYTES
        x = _one_byte(sources[op.result]) if is_byte else None
        steps = (
            step for step in (kernel.cone(op.result, [x]) if x else ()) if sources[step.result]
        )
        if x and sum(map(op_cycles, steps)) >= _LEAST_CYCLES:
            functions[op.result] = x
        needed.update([x.op] if x and op.result in functions else kernel.needs[op])
    return functions


def _table(b: Builder, kernel: Kernel, operands: Sequence[Value], y: Value, x: Value) -> Value:
    ops, inner, entry = kernel.cone(y, [x]), Builder(), sizes.symbol("$entry")
    used = {operand for op in ops for operand in op.operands}
    given = {own: each for own, each in zip(kernel.inputs, operands, strict=True) if own in used}
    values = {own: Value(own.type) for own in given}
    arguments, code = [*values.values()], inner.create("kernel.index", (), {"of": entry}).result
    values[x] = cast(inner, code, x.tensor.element)  # it wraps
    for op in ops:
        copy_at(inner, op, values, dict.fromkeys(kernel.extents, 0))
    inner.create(WRITE, [values[y]], {"at": (entry,)})
    stated, type = (
        {"axes": ("$entry",), "extents": (BYTE_VALUES,)},
        y.tensor.with_shape((BYTE_VALUES,)),
    )
    return b.create(
        "kernel.compute", [*given.values()], stated, [type], [Block(arguments, inner.ops)]
    ).result


def _looking_up(kernel: Kernel, functions: dict[Value, Value], tables: Sequence[Value]) -> Block:
    b, values = Builder(), {x: Value(x.type) for x in kernel.inputs}
    inputs = {y: Value(table.type) for y, table in zip(functions, tables, strict=True)}
    arguments, needed = [*values.values(), *inputs.values()], set[Op | None](kernel.writes)
    needed.update(op for op in kernel.ops if op.name == "graph.check_index")
    for op in reversed(kernel.ops):
        if op in needed:
            needed.update(
                [functions[y].op for y in op.results if y in functions] or kernel.needs[op]
            )
    taken = {*kernel.extents, *kernel.positions}
    for op in filter(needed.__contains__, kernel.ops):
        if functions.keys().isdisjoint(op.results):
            copy_at(b, op, values, {})
            continue
        taken.add(name := fresh_name("$code", taken))
        b.location, code = op.location, cast(b, values[functions[op.result]], UI8)
        b.create("kernel.let", [cast(b, code, I64)], {"name": name})
        at = {"at": (sizes.symbol(name),)}
        values[op.result] = b.create("kernel.read", [inputs[op.result]], at).result
    return Block(arguments, b.ops)
