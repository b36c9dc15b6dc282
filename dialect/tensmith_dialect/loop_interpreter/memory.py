"""Buffers that know their bounds, and which of their bytes have been written."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensmith_dialect.errors import counted
from tensmith_dialect.types import I1, I8, Array, DType

from .undefined import UNWRITTEN, Register, marked, marks_of, numbers_of


class Violation(Exception):
    """What an op must not do, and the row of the first thread that did it."""

    def __init__(self, message: str, culprits: Array) -> None:
        self.message, self.row = message, int(np.argwhere(culprits)[0][0])


@dataclass(frozen=True)
class Pointer:
    """A place for each thread and lane. A buffer is the pointer to its start.

    Each task or thread that has a copy of the buffer has its own part of `cells`.
    """

    name: str
    count: int
    cells: Array
    marks: Array | None  # one in each byte of a cell, for memory that may be written
    starts: Array  # of each thread's part
    at: Array

    @staticmethod
    def to_array(name: str, array: Array, element: DType, is_writable: bool = False) -> Pointer:
        """To memory that is written already. An i1 takes a byte."""
        data = np.array(array, order="C", copy=is_writable or None).reshape(-1)
        cells = data.view((I8 if element is I1 else element).dtype)
        marks = np.zeros(cells.size, f"u{cells.itemsize}") if is_writable else None
        zero = np.zeros((1, 1), np.int64)
        return Pointer(name, cells.size, cells, marks, zero, zero)

    @staticmethod
    def to_new(name: str, count: int, element: DType, owners: Array) -> Pointer:
        """`owners` numbers the copy that each thread sees. Each is aligned for any view."""
        stride = -(-count * element.bytes // 16) * 16
        data = np.zeros((owners.max() + 1) * stride, np.uint8)
        whole = Pointer(name, count, data, data + UNWRITTEN, owners * stride, np.zeros((1, 1), int))
        return whole.viewed(count, element)

    def viewed(self, count: int, element: DType) -> Pointer:
        assert self.marks is not None
        cells = self.cells.view((I8 if element is I1 else element).dtype)
        marks, starts = self.marks.view(f"u{element.bytes}"), self.starts * self.cells.itemsize
        return Pointer(self.name, count, cells, marks, starts // element.bytes, self.at)

    def moved(self, by: Array | int) -> Pointer:
        return replace(self, at=self.at + by)

    def marks_at(self, places: Array | slice) -> Array:
        assert self.marks is not None
        words = self.marks[places]
        if not words.any():
            return np.zeros(words.shape, np.uint8)
        return np.asarray(np.ascontiguousarray(words[..., None]).view(np.uint8).max(-1))

    def _forbid(self, message: str, culprits: Array) -> None:
        if culprits.any():
            at = np.broadcast_to(self.at, culprits.shape)[culprits][0]
            raise Violation(message.format(f"element {at} of %{self.name}"), culprits)

    def _places(self, verb: str, mask: Array) -> Array:
        outside = mask & (self.at.view(np.uint64) >= self.count)
        self._forbid(f"it {verb} {{}}, which has {counted(self.count, 'element')}", outside)
        return np.asarray(self.starts + self.at)

    def check_aligned(self, alignment: int, mask: Array) -> None:
        misplaced = mask & (self.at * self.cells.itemsize % alignment != 0)
        self._forbid(f"{{}} is not aligned to {alignment} bytes", misplaced)

    def read(self, mask: Array) -> Register:
        """0 where the mask is false."""
        places = np.where(mask, self._places("reads", mask), 0)
        if not self.count:
            return np.zeros(places.shape, self.cells.dtype)
        numbers = np.where(mask, self.cells[places], np.zeros((), self.cells.dtype))
        return numbers if self.marks is None else marked(numbers, self.marks_at(places) * mask)

    def join(self, by: np.ufunc, values: Array, mask: Array) -> Array:
        """One thread after the other, on the cells' bits. It gives what each one found."""
        places = np.broadcast_to(self._places("changes", mask), mask.shape)
        if self.marks is None:
            self._forbid("it changes {}, which is an operand of the launch", mask)
        cells, found = self.cells.view(values.dtype), np.zeros_like(values)
        for row in np.flatnonzero(mask):
            found[row] = cells[places[row]]
            cells[places[row]] = by(found[row], values[row])
        return found

    def write(self, x: Register, mask: Array) -> None:
        places = self._places("writes", mask)
        if self.marks is None:
            return self._forbid("it writes {}, which is an operand of the launch", mask)
        places, numbers, marks, mask = np.broadcast_arrays(places, numbers_of(x), marks_of(x), mask)
        in_each_byte = self.marks.dtype.type(np.iinfo(self.marks.dtype).max // 255)
        self.cells[places[mask]] = numbers[mask]
        self.marks[places[mask]] = marks[mask] * in_each_byte
