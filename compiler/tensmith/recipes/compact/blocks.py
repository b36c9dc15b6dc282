"""What the recipes of `routine.compact` share: a block's part of the mask and of the result."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.kernel.routine import Tensors
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.sizes import Size


def blocks_of(op: Op) -> Size:
    return op.operands[2].tensor.count


@dataclass(frozen=True)
class Block:
    """`picks` of the `length` elements from `first` on go to the result, from `start` on."""

    first: Size
    length: Size
    start: Size
    picks: Size

    @staticmethod
    def of(tensors: Tensors, number: Size) -> Block:
        """Whatever its operands say, it lies inside the result."""
        b, op = tensors.frame.b, tensors.op
        most, total = op["block"], op["count"]

        def clamped(hint: str, operand: int, high: Size) -> Size:
            told = b.apply("max", tensors.read(operand, (number,)), 0)
            return b.let(hint, b.apply("min", told, b.index(high)), 0, high)

        rest = op.operands[0].tensor.count - number * most
        length = b.let("length", sizes.minimum(rest, most), 1, most)
        start = clamped("start", 2, total)
        picks = clamped("picks", 3, sizes.minimum(length, total - start))
        return Block(number * most, length, start, picks)
