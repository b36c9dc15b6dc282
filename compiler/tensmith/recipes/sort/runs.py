"""The rows and runs of `routine.sort_runs` and `routine.merge_runs`, as both devices see them."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from tensmith.kernel.routine import Tensors
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.routines.sorting import WHOLE
from tensmith_dialect.sizes import Shape, Size

from .entries import key_of


@dataclass(frozen=True)
class Runs:
    """An axis of `length` in runs of `run` elements, each of which keeps its first `keep`."""

    length: Size
    run: int
    keep: Size

    @staticmethod
    def made_by(op: Op) -> Runs:
        length = op.attributes.get("length", op.operands[0].tensor.shape[op["axis"]])
        return Runs(length, op["run"], op["keep"])

    @staticmethod
    def merged_by(op: Op) -> Runs:
        return Runs(op["length"], op["sorted"], op["keep"])

    @property
    def count(self) -> Size:
        return 1 if self.run >= WHOLE else sizes.ceildiv(self.length, self.run)

    @property
    def longest(self) -> Size:
        return self.length if self.run >= WHOLE else sizes.minimum(self.length, self.run)

    @property
    def stride(self) -> Size:
        """How far apart the kept parts of the runs lie."""
        return self.keep if self.run >= WHOLE else sizes.minimum(self.keep, self.run)

    def length_of(self, number: Size) -> Size:
        rest = self.length - number * self.run
        return self.length if self.run >= WHOLE else sizes.minimum(rest, self.run)

    def kept_of(self, number: Size) -> Size:
        rest = self.length - number * self.run
        return self.keep if self.run >= WHOLE else sizes.minimum(rest, self.stride)


def rows_of(op: Op) -> Size:
    """The rows to work on, which are none if nothing is kept of them."""
    return sizes.product(_row_shape(op)) * sizes.minimum(op["keep"], 1)


def _row_shape(op: Op) -> Shape:
    shape = op.operands[0].tensor.shape
    return tuple(size for axis, size in enumerate(shape) if axis != op["axis"] % len(shape))


@dataclass(frozen=True)
class Row:
    tensors: Tensors
    others: Shape  # its index along the other axes

    @staticmethod
    def numbered(tensors: Tensors, number: Size) -> Row:
        return Row(tensors, tensors.frame.b.digits(number, _row_shape(tensors.op), "row"))

    def _index(self, at: Size) -> Shape:
        axis = self.tensors.op["axis"] % (len(self.others) + 1)
        return (*self.others[:axis], at, *self.others[axis:])

    def keys(self, at: Size, lanes: int = 1, tail: Shape = ()) -> Var:
        values = self.tensors.read(0, self._index(at), lanes, tail)
        return key_of(values, self.tensors.op["descending"])

    def place_of(self, key: Var, start: Var, end: Var, after_equals: Var | None = None) -> Var:
        """Where a key would go among the sorted positions [start, end), by bisection."""
        b, span = key.b, [start, end]
        for _ in b.as_long_as(operator.lt, span):
            middle = span[0] + span[1] >> 1
            other = self.keys(b.let("middle", middle))
            later = other < key
            if after_equals is not None:
                later |= other.eq(key) & after_equals
            span[:] = b.select(later, middle + 1, span[0]), b.select(later, span[1], middle)
        return span[0]

    def move(self, source: Size, to: Size, lanes: int = 1, tail: Shape = ()) -> None:
        """Writes the value at `source`, with all its bits, and the index that it had at first."""
        tensors, index = self.tensors, self._index(source)
        origin = (
            tensors.read(1, index, lanes, tail)
            if tensors.op.operands[1:]
            else tensors.frame.b.index(source, lanes=lanes).widened(lanes)
        )
        results = {1: origin}
        if tensors.frame.kernel.elements_of(0):
            results[0] = tensors.read(0, index, lanes, tail)
        tensors.write(self._index(to), results, tail)
