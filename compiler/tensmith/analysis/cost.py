"""A static cost model: operations, compulsory bytes and rough cycles, all symbolic."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import ROUTINES, definition_of
from tensmith_dialect.ops.flow import LOOPS, REPEAT
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size

from .kernel import Kernel

_DIVISIONS = ("graph.div", "graph.rem", "graph.mod", "graph.sqrt", "graph.reciprocal")
# Threefry has 20 rounds of three instructions, and adds its key to both words six times.
_EXACT_CYCLES = {**dict.fromkeys(_DIVISIONS, 8), "graph.random_fold_in": 72}
_DECODING_OPS = 3  # a cast, a zero point and a scale
# Of a loop whose length data decides.
_GUESSED_STEPS = 64
# A loop that may never end must not pass for a call so short that nothing could interrupt it.
_OPEN_CYCLES = 2**15


def op_cycles(op: Op) -> int:
    """Vector instructions for one op: a polynomial takes about 20, a division as long as 8."""
    definition = definition_of(op.name)
    if definition.pointwise and not definition.exact:
        return 20
    return _EXACT_CYCLES.get(op.name, 1)


def codes_of(value: Value, steps: int = _DECODING_OPS) -> Value | None:
    """The narrower integers that it is dequantized from by scalars. It is cheaper for each reader
    to do that again than to load the floats."""
    op = value.op
    if not (op and steps and op.name in ("graph.cast", "graph.sub", "graph.mul")):
        return None
    (x, *others), element = op.operands, value.tensor.element
    if not element.is_float or any(each.tensor.rank for each in others):
        return None
    is_narrower = x.tensor.element.is_integer and x.tensor.element.bytes < element.bytes
    return x if is_narrower else codes_of(x, steps - 1)


@dataclass(frozen=True)
class Cost:
    operations: Size  # one for each pointwise op or summed element, two for a multiply-add
    bytes: Size  # each element that is read or written, once
    cycles: Size  # on one core


def steps_around(kernel: Kernel) -> dict[Op, Size]:
    """For each op, the steps of the loops that it stands in."""
    steps: dict[Op, Size] = dict.fromkeys(kernel.ops, 1)
    for op in kernel.all_ops:
        for region in op.regions:
            steps |= dict.fromkeys(region.ops, steps[op] * _steps_of(op))
    return steps


def _steps_of(op: Op) -> Size:
    if _is_open(op):
        return _GUESSED_STEPS
    return sizes.maximum(op["steps"], 0) if op.name == REPEAT else 1


def _is_open(op: Op) -> bool:
    """Whether it is a loop whose steps do not follow from the kernel's sizes."""
    if op.name != REPEAT:
        return op.name in LOOPS
    return any(name[0] == "$" for name in sizes.names(op["steps"]))


def work_in_step(kernel: Kernel, loop: Op) -> Size:
    """The most steps and terms behind one op, in one step of a loop at one point."""
    steps: dict[Op, Size] = dict.fromkeys(loop.regions[0].ops, 1)
    works: dict[Size, None] = {1: None}  # a maximum for each op would nest too deeply
    for op in loop.regions[0].walk():
        for region in op.regions:
            steps |= dict.fromkeys(region.ops, steps[op] * _steps_of(op))
        axes = kernel.depends[op].union(kernel.over.get(op, ())) - kernel.depends[loop]
        works[steps[op] * kernel.count(axes)] = None
    return functools.reduce(sizes.maximum, works)


def executions(kernel: Kernel) -> dict[Op, Size]:
    """How often each op runs, where a sum counts its terms."""
    return {
        op: steps * kernel.count(kernel.depends[op].union(kernel.over.get(op, ())))
        for op, steps in steps_around(kernel).items()
    }


def kernel_cost(kernel: Kernel, target: Target) -> Cost:
    operations: Size = 0
    instructions: Size = 0
    for op, count in (counts := executions(kernel)).items():
        if op is kernel.routine:
            count = ROUTINES[op.name].operations(op)
            operations += count
            instructions += count
        elif op in kernel.sums:
            if op.name == "kernel.winograd":  # a tile's outputs share its products
                products = kernel.depends[op].union(kernel.over[op][:2])
                count = kernel.count(products) // op["tile"] ** 2
            operations += count * (1 if op.name in ("kernel.reduce", "kernel.scan") else 2)
            instructions += count
        elif definition_of(op.name).pointwise:
            operations += count
            instructions += count * op_cycles(op)
    moved = _bytes_moved(kernel, counts)
    cycles = instructions // target.lane_operations_per_cycle + moved // target.bytes_per_cycle
    cycles += _OPEN_CYCLES * any(map(_is_open, kernel.all_ops))
    return Cost(operations, moved, cycles)


def _bytes_moved(kernel: Kernel, counts: Mapping[Op, Size]) -> Size:
    def touched(input: Value) -> Size:
        count = sizes.total(count for op, count in counts.items() if input in op.operands)
        stored = input.tensor.stored
        return Ranges().simplify(sizes.minimum(count, stored.count)) * stored.element.bytes

    read = [*map(touched, kernel.inputs)]
    written = [result.tensor.bytes for result in kernel.op.results]
    for result, into in overwritten(kernel.op.attributes).items():
        width = kernel.op.results[result].tensor.element.bytes
        if kernel.routine:  # it changes no more cells than it has operations
            changed = ROUTINES[kernel.routine.name].operations(kernel.routine)
            read[into] = written[result] = sizes.minimum(written[result], changed * width)
        else:
            own = (op for op, at in kernel.touched.items() if at == result)
            written[result] = sizes.total(counts[op] for op in own) * width
    return sizes.total((*read, *written))
