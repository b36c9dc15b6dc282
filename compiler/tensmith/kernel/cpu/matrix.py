"""A matrix in a task's scratch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensmith.loop.builder import Buffer, LoopBuilder, Var, run_from
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import DType


@dataclass(frozen=True)
class Matrix:
    b: LoopBuilder
    buffer: Buffer
    pitch: Size
    corner: Size = 0

    @staticmethod
    def allocate(b: LoopBuilder, rows: Size, columns: Size, element: DType, name: str) -> Matrix:
        """An extra cache line keeps the rows out of each other's sets."""
        pitch = columns + (0 if rows == 1 else b.target.line_bytes // element.bytes)
        return Matrix(b, b.alloc(rows * pitch, element, name), pitch)

    def moved(self, row: Size, column: Size) -> Matrix:
        return replace(self, corner=self.offset(row, column))

    def offset(self, row: Size, column: Size, lanes: int = 1) -> Size:
        return run_from(self.corner + row * self.pitch + column, lanes)

    def load(self, row: Size, column: Size, lanes: int = 1) -> Var:
        return self.b.load(self.buffer, self.offset(row, column, lanes), lanes)

    def store(self, row: Size, column: Size, value: Var, lanes: int = 1) -> None:
        lanes = max(lanes, value.lanes)
        self.b.store(self.buffer, self.offset(row, column, lanes), value, lanes)

    def clear(self, rows: Size, columns: Size, lanes: int) -> None:
        """Zeros, in whole vectors."""
        for row in self.b.range(rows, hint="row"):
            for vector in self.b.range(sizes.ceildiv(columns, lanes), hint="zero"):
                self.store(row, vector * lanes, self.b.constant(0, self.buffer.element), lanes)
