"""What the recipe of a routine, such as a sort or an FFT, sees of its kernel.

It reads and writes by the indices of its own operands and results. Whatever was fused before and
after it runs in those reads and writes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensmith.loop.builder import Buffer, Var
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Shape, Size

from .point import Frame, Point


@dataclass(frozen=True)
class Tensors:
    frame: Frame

    @property
    def op(self) -> Op:
        """The graph op, with its attributes and its operands' and results' types."""
        op = self.frame.kernel.routine
        assert op is not None
        return op

    def read(self, operand: int, index: Sequence[Size], lanes: int = 1, tail: Shape = ()) -> Var:
        """An operand's element, or a vector of them where `index` mentions `lane`."""
        table = self.op.operands[operand].op
        assert table is not None
        point = Point(self.frame, dict(zip(table["axes"], index, strict=True)), lanes, tail)
        return point[table.operands[0]].widened(lanes)

    def write(self, index: Sequence[Size], results: Mapping[int, Var], tail: Shape = ()) -> None:
        """Hands on the elements at one index of these results. One that nobody uses is dropped."""
        kernel = self.frame.kernel
        point = Point(self.frame, {}, max(value.lanes for value in results.values()), tail)
        for number, value in results.items():
            for element in kernel.elements_of(number):
                point.values[element.result] = value
                axes = zip(map(sizes.as_atom, element["at"]), index, strict=True)
                point.names.update({axis: at for axis, at in axes if axis})
        for write in kernel.writes:
            if any(op.results and op.result in point.values for op in kernel.elements_in(write)):
                point.write(write)

    def buffer(self, result: int) -> Buffer:
        """Where a routine without an epilogue keeps a result, in row-major order."""
        return self.frame.outputs[result]
