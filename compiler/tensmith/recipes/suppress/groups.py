"""What the recipes of `routine.suppress` share: a task's group, which is a class in an image."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.kernel.routine import Tensors
from tensmith.kernel.scalar import apply
from tensmith.loop.builder import Var
from tensmith.recipes.sort.entries import Entry, key_of
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.ops.selection.suppression import Box
from tensmith_dialect.sizes import Shape, Size

_BOXES, _SCORES, _LIMIT, _THRESHOLD, _CANDIDATES = range(5)


def groups_of(op: Op) -> Size:
    return sizes.product(op.operands[_SCORES].tensor.shape[:2])


def longest_group(op: Op) -> Size:
    return sizes.minimum(op.operands[_SCORES].tensor.shape[2], op.result.tensor.count)


@dataclass(frozen=True)
class Group:
    """It has `count` candidates from `first` on, and these places of the result."""

    tensors: Tensors
    image: Size
    kind: Size
    origin: Size  # the flat position of its first score
    first: Size
    count: Size

    @staticmethod
    def of_task(tensors: Tensors) -> Group:
        b, op = tensors.frame.b, tensors.op
        images, classes, boxes = op.operands[_SCORES].tensor.shape
        image, kind = b.split(TASK, image=images, kind=classes)
        origin = (image * classes + kind) * boxes
        start, stop = (_candidates_below(tensors, origin + n) for n in (0, boxes))
        first = b.let("first", start, 0, op.result.tensor.count)
        length = b.apply("min", b.apply("max", stop - start, 0), b.index(boxes))
        count = b.let("count", length, 0, sizes.minimum(op.result.tensor.count - first, boxes))
        return Group(tensors, image, kind, origin, first, count)

    @property
    def limit(self) -> Var:
        return self.tensors.read(_LIMIT, ())

    def candidate(self, at: Size, lanes: int = 1, tail: Shape = ()) -> Var:
        return self.tensors.read(_CANDIDATES, (self.first + at,), lanes, tail)

    def _number(self, candidate: Var) -> Size:
        """Its box in the image. Whatever the operand says, that exists."""
        b, last = candidate.b, self.tensors.op.operands[_BOXES].tensor.shape[1] - 1
        number = b.apply("max", candidate - b.index(self.origin), 0)
        return b.let("box", b.apply("min", number, b.index(last)), 0, last)

    def entry(self, candidate: Var, position: Var, tail: Shape = ()) -> Entry:
        """The least is that of the best score, and of the lowest position among equals."""
        index = self.image, self.kind, self._number(candidate)
        score = self.tensors.read(_SCORES, index, candidate.lanes, tail)
        return Entry.of(key_of(score, descending=True), position)

    def box(self, candidate: Var) -> Box:
        number = self._number(candidate)
        parts = [self.tensors.read(_BOXES, (self.image, number, n)) for n in range(4)]
        return Box.of(apply, parts, self.tensors.op["center_point_box"])

    def overlap(self, box: Box, other: Box) -> Var:
        found: Var = box.overlaps(apply, other, self.tensors.read(_THRESHOLD, ()))
        return found


def _candidates_below(tensors: Tensors, position: Size) -> Var:
    """By bisection."""
    b, total = tensors.frame.b, tensors.op.result.tensor.count
    ends = [b.index(0), b.index(total)]
    for _ in b.as_long_as(lambda low, high: low < high, ends):
        middle = (ends[0] + ends[1]) >> 1
        found = tensors.read(_CANDIDATES, (b.let("middle", middle, 0, total - 1),))
        is_below = found < b.index(position)
        ends[:] = b.select(is_below, middle + 1, ends[0]), b.select(is_below, ends[1], middle)
    return ends[0]
