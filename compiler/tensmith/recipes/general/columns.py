"""Which of a kernel's parallel axes a CPU's vectors run along, and whether that pays."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensmith.analysis.cost import op_cycles, steps_around
from tensmith.kernel.cpu.axes import contiguous_run
from tensmith.kernel.fixed_order import UNROLLED_LENGTH
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import LANES
from tensmith_dialect.sizes import Size

from .nest import Nest
from .scratch import inner_run

# What a size is taken for that only the call gives: a parallel axis, and any other.
_LONG, _MODERATE = 4096, 64
# Cycles for an element of a gather or a scatter, of a tile that is turned, and of a vector that a
# few shuffles pick. A scalar op takes 1, and a vector op 1 for all its lanes.
_GATHERED, _TURNED, _SHUFFLED = 6.0, 1.0, 0.25
_ACCESSES = ("kernel.read", "kernel.write", "kernel.load", "kernel.store")


def is_scattered(nest: Nest, op: Op, axis: str, lanes: int) -> bool:
    """Whether it is an access whose lanes do not lie side by side."""
    return op.name in _ACCESSES and not nest.kernel.is_dense(op, axis, lanes)


def kept_in(nest: Nest, columns: Sequence[str], lanes: int) -> list[Op]:
    """What scratch holds for vectors of so many lanes, or with 0 for scalars: costly values that
    are needed again, and the reads that tiles fetch sooner than gathers would."""
    kernel, rows = nest.kernel, [axis for axis in nest.parallel if axis not in columns]

    def is_costly(op: Op) -> bool:
        if op.name == "kernel.read" and not kernel.positions_in(op):
            return lanes > 0 and is_scattered(nest, op, columns[-1], lanes)
        is_slow = nest.is_nested(op) or op_cycles(op) > 1
        return is_slow and bool(nest.inner_axes(op)) and not kernel.has_stores

    costly = [op for op in kernel.ops if is_costly(op) and _is_linear(nest, op)]
    again = nest.needed_again(costly, rows[-1] if rows else None)
    turned = [op for op in costly if inner_run(nest, op) and not _is_close(nest, op, columns[-1])]
    return [op for op in costly if op in again or op in turned]


def _is_linear(nest: Nest, op: Op) -> bool:
    return sum(not isinstance(nest.length([axis]), int) for axis in nest.inner_axes(op)) <= 1


def _is_close(nest: Nest, op: Op, axis: str) -> bool:
    return op.name == "kernel.read" and nest.kernel.stride(op, axis) in (2, 3, 4)


def is_shared(nest: Nest, op: Op, columns: Sequence[str]) -> bool:
    """Whether it is the same in all of a task's rows, or if it has none, in all its columns."""
    rows = [axis for axis in nest.parallel if axis not in columns]
    return nest.axes[op].isdisjoint(rows[-1:] or columns)


def shares_columns(nest: Nest, columns: Sequence[str], lanes: int) -> bool:
    """Whether a task keeps something of each column for all its rows."""
    kept = (op for op in kept_in(nest, columns, lanes) if is_shared(nest, op, columns))
    return any(not nest.axes[op].isdisjoint(columns) for op in kept)


def _guess(size: Size, otherwise: int) -> int:
    return size if isinstance(size, int) else min(sizes.limit(size), otherwise)


def cycles(nest: Nest, columns: Sequence[str], lanes: int) -> float:
    """A rough cost with vectors along `columns`, or without any, along each long reduction."""
    kernel = nest.kernel
    inner = UNROLLED_LENGTH // 2 if nest.longest else _MODERATE
    extents = {
        a: _guess(n, _LONG if a in nest.parallel else inner) for a, n in kernel.extents.items()
    }
    runs = [columns] if columns else [
        axes for op, axes in kernel.over.items()
        if "kind" in op.attributes and math.prod(extents[a] for a in axes) > UNROLLED_LENGTH
    ]  # fmt: skip
    total = 0.0
    for op, steps in steps_around(kernel).items():
        axes = nest.axes[op].union(kernel.over.get(op, ()))
        count = math.prod(extents[axis] for axis in axes) * _guess(steps, _MODERATE)
        run = next((run for run in runs if not axes.isdisjoint(run)), None)
        if run is None:
            total += count * op_cycles(op)
        elif is_scattered(nest, op, run[-1], lanes):
            is_turned = columns and op in kernel.ops and inner_run(nest, op)
            is_close = _is_close(nest, op, run[-1])
            total += count * (_SHUFFLED if is_close else _TURNED if is_turned else _GATHERED)
        else:
            length = max(math.prod(extents[axis] for axis in run), 1)
            total += count * op_cycles(op) * -(-length // lanes) / length
            total += count * LANES / length if not columns and op in kernel.over else 0
    return total


def best_columns(nest: Nest, lanes: int) -> list[str]:
    """The parallel axes, next to each other in memory, along which vectors cost the least."""
    parallel = nest.parallel
    runs = (contiguous_run(nest.kernel, parallel[:stop]) for stop in range(len(parallel), 0, -1))
    return min(runs, key=lambda run: cycles(nest, run, lanes), default=[])
