"""What the recipes of `routine.scatter` share: its operands as matrices, and its join."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensmith.analysis.interior import holds_in_the_middle
from tensmith.kernel.point import Point
from tensmith.kernel.routine import Tensors
from tensmith.kernel.scalar import pointwise
from tensmith.loop.builder import Buffer, Var
from tensmith_dialect import sizes
from tensmith_dialect.sizes import Shape, Size


@dataclass(frozen=True)
class Scatter:
    """`count` updates go to the rows of each of `batch` matrices of `rows` x `width`."""

    tensors: Tensors
    result: Buffer  # it starts out with the first operand's elements
    batch: Size
    rows: Size
    width: Size
    count: Size

    @staticmethod
    def of(tensors: Tensors) -> Scatter:
        op, result = tensors.op, tensors.buffer(0)
        batch, count, width = op.operands[2].tensor.shape
        return Scatter(tensors, result, batch, op["rows"], width, count)

    def offset(self, matrix: Size, row: Size, column: Size) -> Size:
        return (matrix * self.rows + row) * self.width + column

    def row(self, matrix: Size, number: Size, lanes: int = 1, tail: Shape = ()) -> Var:
        """Where an update goes."""
        is_shared = self.tensors.op.operands[1].tensor.shape[0] == 1
        return self.tensors.read(1, (0 if is_shared else matrix, number), lanes, tail)

    def update(
        self, matrix: Size, number: Size, column: Size, lanes: int = 1, tail: Shape = ()
    ) -> Var:
        return self.tensors.read(2, (matrix, number, column), lanes, tail)

    def versions(self, matrix: Size, first: Size, last: Size) -> Iterator[Scatter]:
        """Branches for these updates: one without the guards that most pass, and one with them."""
        frame, guards, ends = self.tensors.frame, list[Size](), list[Size]()
        for table in (x.op for x in self.tensors.op.operands[1 : 2 + (self.width == 1)] if x.op):
            for guard in frame.kernel.conditions(frame.kernel.cone(table.operands[0])):
                if holds_in_the_middle(frame.kernel, guard):
                    own = 0 if table.result.tensor.shape[0] == 1 else matrix
                    places = (
                        dict(zip(table["axes"], (own, n, 0), strict=False)) for n in (first, last)
                    )
                    guards.append(guard)
                    ends += [sizes.substitute(guard, place) for place in places]
        for is_inside in frame.b.branch(frame.b.holds(*ends)):
            kernel = frame.kernel.assuming(guards) if is_inside else frame.kernel
            yield replace(self, tensors=Tensors(replace(frame, kernel=kernel)))

    def prefetch_update(self, matrix: Size, number: Size, column: Size) -> None:
        """Starts to fetch whatever the update's columns run through in memory."""
        frame, table = self.tensors.frame, self.tensors.op.operands[2].op
        assert table is not None
        point = Point(frame, dict(zip(table["axes"], (matrix, number, column), strict=True)))
        for read in frame.kernel.reads(table.operands[0]):
            if frame.kernel.stride(read, table["axes"][-1]) == 1:
                point[read.result]  # names the gathered positions; the load itself is dead
                frame.b.prefetch(frame.inputs[read.operands[0]], point.access(read)[0])

    @property
    def replaces(self) -> bool:
        return bool(self.tensors.op["kind"] == "replace")

    def join(self, old: Var, update: Var) -> Var:
        return pointwise(self.tensors.op["kind"], [old, update], {})

    def join_at(self, offset: Size, update: Var, tail: Shape = ()) -> None:
        b = self.tensors.frame.b
        if not self.replaces:
            update = self.join(b.load(self.result, offset, update.lanes, tail=tail), update)
        b.store(self.result, offset, update, update.lanes, tail)
