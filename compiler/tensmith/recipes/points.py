"""What recipes do at a point of a kernel, besides computing its values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel, Values
from tensmith.kernel.point import Point
from tensmith.loop.builder import LoopBuilder
from tensmith_dialect.ir import Op


@dataclass(frozen=True)
class AtPoint:
    """A part of a recipe, whose loops bind the axes that `origin` leaves open."""

    origin: Point

    @property
    def b(self) -> LoopBuilder:
        return self.origin.frame.b

    @property
    def kernel(self) -> Kernel:
        return self.origin.frame.kernel


def within(point: Point, kernel: Kernel) -> Point:
    """The point in another form of its kernel, such as one with fewer guards."""
    return replace(point, frame=replace(point.frame, kernel=kernel))


def with_invariants(point: Point, values: Values) -> Point:
    """Computes now what is costly towards `values`, and varies along no axis that is still open.
    The builder would move it out of the loops too, but not past a math function's rare branch."""
    kernel = point.frame.kernel
    later = {op.result for op in kernel.sums} - point.values.keys()  # the recipe gives these
    for op in kernel.cone(values, point.values):
        is_invariant = op_cycles(op) > 1 and kernel.depends[op] <= point.names.keys()
        if is_invariant and later.isdisjoint(kernel.used_by(op.result, point.values)):
            point.values[op.result] = point[op.result]
    return point


def prefetch(
    point: Point, ops: Iterable[Op], axis: str, count: int, level: int = 1, write: bool = False
) -> None:
    """Fetches the lines of `count` elements from `point` on, for each access along `axis`."""
    frame, kernel = point.frame, point.frame.kernel
    for op in ops:
        is_read = op.name == "kernel.read"
        is_moved = (is_read or op in kernel.full_writes) and not kernel.positions_in(op)
        if is_moved and kernel.stride(op, f"${axis}") == 1:
            buffer = frame.inputs[op.operands[0]] if is_read else frame.outputs[kernel.touched[op]]
            for at in range(0, count, frame.b.target.line_bytes // buffer.element.bytes):
                frame.b.prefetch(buffer, point.access(op)[0] + at, level, write)
