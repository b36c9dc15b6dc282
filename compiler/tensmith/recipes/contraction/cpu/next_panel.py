"""Packed weights come from memory. While the tiles pass over one panel, they fetch the next."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.kernel.cpu.sweep import Span
from tensmith.kernel.point import Point
from tensmith.loop.builder import Buffer, LoopBuilder, Var
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Size


@dataclass(frozen=True)
class NextPanel:
    b: LoopBuilder
    memory: Buffer
    start: Size
    depth: Size
    width: int

    def fetch(self, share: Size, shares: int, k: Size, steps: int) -> None:
        """For some steps of a tile, which is to fetch one of so many equal shares."""
        # A large share has to come fast, and the hardware follows two streams faster than one.
        streams = 2 if shares <= 2 else 1
        pace = -(-self.width // (shares * streams))
        for stream in range(streams):
            at = self.start + ((stream * shares + share) * self.depth + k) * pace
            for line in range(
                0, steps * pace, self.b.target.line_bytes // self.memory.element.bytes
            ):
                self.b.prefetch(self.memory, at + line, level=2)


@dataclass(frozen=True)
class PanelOrder:
    """A product takes its `columns` for one `block` of its `depth` after another. Then the product
    at `successor` may follow."""

    origin: Point
    successor: Point | None
    depth: Span
    block: int
    columns: Span
    width: int

    def after(self, read: Op, depth: Span, panel: Size) -> NextPanel:
        frame, columns, deeper = self.origin.frame, self.columns, depth.start + self.block
        b, column = frame.b, (panel + 1) * self.width

        def offset(origin: Point, k: Size, column: Size = 0) -> Var:
            point = origin.at(**{depth.axis: k, columns.axis: columns.start + column})
            return b.index(point.access(read)[0])

        later = offset(self.origin, deeper)
        if self.successor:
            is_last = b.holds(deeper - self.depth.start - self.depth.count)
            later = b.select(is_last, offset(self.successor, self.depth.start), later)
        beside = offset(self.origin, depth.start, column)
        start = b.let("ahead", b.select(b.holds(columns.count - column - 1), beside, later))
        return NextPanel(b, frame.inputs[read.operands[0]], start, depth.most, self.width)
