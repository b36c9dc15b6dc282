"""A static cost model: operations, compulsory bytes and rough cycles, all symbolic."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import ROUTINES, definition_of
from tensmith_dialect.ops.kernel import OVER_AXES
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size

from .kernel import Kernel

_DIVISIONS = ("graph.div", "graph.rem", "graph.mod", "graph.sqrt", "graph.reciprocal")
# Threefry has 20 rounds of three instructions, and adds its key to both words six times.
_EXACT_CYCLES = {**dict.fromkeys(_DIVISIONS, 8), "graph.random_fold_in": 72}


def op_cycles(op: Op) -> int:
    """Vector instructions for one op: a polynomial takes about 20, a division as long as 8."""
    definition = definition_of(op.name)
    if definition.pointwise and not definition.exact:
        return 20
    return _EXACT_CYCLES.get(op.name, 1)


@dataclass(frozen=True)
class Cost:
    operations: Size  # one for each pointwise op or summed element, two for a multiply-add
    bytes: Size  # each element that is read or written, once
    cycles: Size  # on one core


def kernel_cost(kernel: Kernel, target: Target) -> Cost:
    operations: Size = 0
    instructions: Size = 0
    for op in kernel.ops:
        if op is kernel.routine:
            count = ROUTINES[op.name].operations(op)
            operations += count
            instructions += count
        elif op.name in OVER_AXES:
            count = kernel.count(kernel.depends[op].union(kernel.over[op]))
            if op.name == "kernel.winograd":  # a tile's outputs share its products
                products = kernel.depends[op].union(kernel.over[op][:2])
                count = kernel.count(products) // op["tile"] ** 2
            operations += count * (1 if op.name in ("kernel.reduce", "kernel.scan") else 2)
            instructions += count
        elif definition_of(op.name).pointwise:
            count = kernel.count(kernel.depends[op])
            operations += count
            instructions += count * op_cycles(op)
    moved = _bytes_moved(kernel)
    cycles = instructions // target.lane_operations_per_cycle + moved // target.bytes_per_cycle
    return Cost(operations, moved, cycles)


def _bytes_moved(kernel: Kernel) -> Size:
    def touched(input: Value) -> Size:
        reads = [op for op in kernel.ops if input in op.operands]
        count = sizes.total(kernel.count(kernel.depends[op]) for op in reads)
        stored = input.tensor.stored
        return Ranges().simplify(sizes.minimum(count, stored.count)) * stored.element.bytes

    read = [*map(touched, kernel.inputs)]
    written = [result.tensor.bytes for result in kernel.op.results]
    if (into := kernel.op["into"]) is not None and kernel.routine is None:
        written[0] = kernel.count(kernel.written_axes()) * kernel.root.tensor.element.bytes
    elif into is not None and kernel.routine:  # it changes no more cells than it has operations
        changed = ROUTINES[kernel.routine.name].operations(kernel.routine)
        bytes = changed * kernel.op.results[0].tensor.element.bytes
        read[into] = written[0] = sizes.minimum(written[0], bytes)
    return sizes.total((*read, *written))
