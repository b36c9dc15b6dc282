"""Where a slice lies in the tensor that it was taken from, once offsets have been checked."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from tensmith.passes.discardable import is_external
from tensmith_dialect.builder import site_of
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.dynamic import SLICE, offsets_of
from tensmith_dialect.ops.movement.slices import slice_strides
from tensmith_dialect.ops.movement.views import RESHAPES
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size


def known_position(index: Value) -> Size | None:
    """The value of a checked index, if the sizes alone give it."""
    while index.op and index.op.name in (*RESHAPES, "graph.broadcast"):
        index = index.op.operands[0]
    if (op := index.op) and op.name == "graph.constant" and op["value"].is_splat:
        return int(op["value"].elements[0])
    return op["of"] if op and op.name == "graph.size" else None


@dataclass(frozen=True)
class Start:
    """The sum of a size and of offsets that data gives."""

    known: Size = 0
    data: tuple[Value, ...] = ()

    def __add__(self, other: Start) -> Start:
        return Start(self.known + other.known, self.data + other.data)

    def is_same(self, other: Start) -> bool:
        return self.known == other.known and Counter(self.data) == Counter(other.data)


def starts_of(op: Op) -> list[Start]:
    """Where the part of a dynamic slice or update starts along each axis."""
    starts = [Start()] * op.result.tensor.rank
    for offset in offsets_of(op):
        known = known_position(value := op.operands[offset.position])
        starts[offset.axis] = Start(data=(value,)) if known is None else Start(known)
    return starts


@dataclass(frozen=True)
class Window:
    """A box of cells in `whole`."""

    whole: Value
    starts: tuple[Start, ...]
    shape: Shape

    @staticmethod
    def of(value: Value) -> Window:
        """The cells that `value` is, through any slices without steps."""
        shape = value.tensor.shape
        window = Window(value, (Start(),) * len(shape), shape)
        while (op := window.whole.op) and (starts := _sliced_at(op)) is not None:
            window = replace(window.part(starts, shape), whole=op.operands[0])
        return window

    @staticmethod
    def written_by(update: Op) -> Window:
        x, part, *_ = update.operands
        return Window.of(x).part(starts_of(update), part.tensor.shape)

    def part(self, starts: list[Start], shape: Shape) -> Window:
        return Window(self.whole, tuple(map(Start.__add__, self.starts, starts)), shape)

    def is_same(self, other: Window) -> bool:
        is_alike = (self.whole, self.shape) == (other.whole, other.shape)
        return is_alike and all(map(Start.is_same, self.starts, other.starts))

    def is_apart(self, other: Window) -> bool:
        """Whether both lie in one tensor, and the sizes show that one ends before the other."""
        axes = zip(self.starts, self.shape, other.starts, other.shape, strict=True)
        return self.whole is other.whole and any(
            Ranges().nonnegative(gap)
            for a, a_size, b, b_size in axes
            if not a.data + b.data
            for gap in (b.known - a.known - a_size, a.known - b.known - b_size)
        )


def _sliced_at(op: Op) -> list[Start] | None:
    if is_external(op) or op.name not in (SLICE, "graph.slice"):
        return None
    if op.name == SLICE:
        return starts_of(op)
    strides = slice_strides(site_of(op))
    return [Start(x.start) for x in strides] if all(x.step == 1 for x in strides) else None
