"""Tables in a CPU task's scratch, with a line of neighbouring columns for each inner index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.kernel.cpu.sweep import MAX_TILE, Span, vectors
from tensmith.kernel.point import Point
from tensmith.loop.builder import lane
from tensmith.loop.transpose import transpose
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Size
from tensmith_dialect.support.lazy import cached_property

from .nest import Index, Nest
from .walk import Table, Walk

# Vectors keep no more lines than this of a read, which has to stay in the cache to be of use, and
# of a value that is dearer than memory.
_MOST_READ, _MOST_COMPUTED = 1024, 16384
_WIDEST_UNPADDED = 64


def inner_run(nest: Nest, read: Op) -> list[str]:
    """The inner axes along which a read's elements follow each other, from the outermost."""
    kernel, run = nest.kernel, list[str]()
    if read.name != "kernel.read" or read["where"] or kernel.positions_in(read):
        return run
    rest = nest.inner_axes(read)
    while axis := next((x for x in rest if kernel.stride(read, x) == kernel.count(run)), None):
        run.insert(0, axis)
        rest.remove(axis)
    return run


def most_lines(op: Op) -> int:
    return _MOST_READ if op.name == "kernel.read" else _MOST_COMPUTED


def lines_of(nest: Nest, op: Op) -> Size:
    return sizes.product(nest.length([axis]) for axis in nest.inner_axes(op))


@dataclass(frozen=True)
class Kept:
    """An op's results at some `columns`, which are steps of the last of the `axes`."""

    walk: Walk
    op: Op
    axes: Sequence[str]
    columns: Span
    lanes: int  # 1 for scalars

    @property
    def is_wide(self) -> bool:
        return not self.walk.nest.axes[self.op].isdisjoint(self.axes)

    @cached_property
    def run(self) -> list[str]:
        return inner_run(self.walk.nest, self.op) if self.is_wide and self.lanes > 1 else []

    @cached_property
    def table(self) -> Table:
        """A last tile may have lines to spare, which those of the next run then replace."""
        nest, b, width = self.walk.nest, self.walk.b, self.columns.most if self.is_wide else 1
        if not sizes.at_most(width, _WIDEST_UNPADDED):  # keeps the lines out of each other's sets
            width += self.lanes
        axes = [*(x for x in nest.inner_axes(self.op) if x not in self.run), *self.run]
        lines = lines_of(nest, self.op)
        if self.lanes > 1:
            lines = sizes.minimum(lines, most_lines(self.op)) + MAX_TILE * bool(self.run)

        def offset(index: Index) -> Size:
            line = sizes.linearize([index[x] for x in axes], [nest.kernel.extents[x] for x in axes])
            return line * width + (index[self.axes[-1]] - self.columns.start if self.is_wide else 0)

        elements = (result.tensor.element for result in self.op.results)
        return Table([b.alloc(lines * width, element, "kept") for element in elements], offset)

    def turn(self, origin: Index) -> None:
        """Fills it with a read that has a run for each column, as square tiles that are transposed
        in registers. Columns beyond the last repeat that."""
        b, kernel, columns = self.walk.b, self.walk.frame.kernel, self.columns
        side, length = min(self.lanes, MAX_TILE), kernel.count(self.run)
        longest = sizes.product(self.walk.nest.length([axis]) for axis in self.run)
        outer = [axis for axis in self.walk.nest.inner_axes(self.op) if axis not in self.run]
        for number in b.range(kernel.count(outer), hint="run"):
            index = {**origin, **dict.fromkeys(self.run, 0), **kernel.digits(outer, number)}

            def at(column: Size, k: Size, index: Index = index) -> dict[str, Size]:
                return {**index, self.axes[-1]: columns.start + column, self.run[-1]: k}

            for k, tail in vectors(b, length, side, hint="k", most=longest):
                is_fixed = tail and isinstance(length, int)
                for tile in b.range(sizes.ceildiv(columns.count, side), hint="tile"):
                    rows = (sizes.minimum(side * tile + n, columns.count - 1) for n in range(side))
                    points = (Point(self.walk.frame, at(r, k + lane), side, tail) for r in rows)
                    lines = transpose([point[self.op.result].widened(side) for point in points])
                    for n, x in enumerate(
                        lines[: sizes.limit(length % side) if is_fixed else side]
                    ):
                        b.store(
                            self.table.buffers[0],
                            self.table.offset(at(side * tile + lane, k + n)),
                            x,
                        )
