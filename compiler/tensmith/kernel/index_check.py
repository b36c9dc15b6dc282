"""The code of `graph.check_index`, and what it says of an index that is out of range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.loop.builder import Buffer, LoopBuilder, Var
from tensmith_dialect import sizes
from tensmith_dialect.details import DETAILS, WORDS
from tensmith_dialect.errors import in_steps
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.elementwise.pointwise import out_of_range
from tensmith_dialect.ops.loop import FAULT, STATUS
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I32, I64, UI64


def checks_in(kernel: Op) -> list[Op]:
    """A kernel that was written by hand may have several. They share one message."""
    return [op for op in kernel.regions[0].walk() if op.name == "graph.check_index"]


def _has_span(checks: Sequence[Op]) -> bool:
    return any(check["span"] != 1 for check in checks)


def _told(steps: Shape) -> Shape:
    """The innermost first, as far as there is room after the index, the span and the size."""
    return steps[::-1][: WORDS - 3]


def messages_of(checks: Sequence[Op], steps: Shape) -> dict[str, str]:
    """The launch's attributes, inside loops with these indices."""
    index = "{u}" if all(x.operands[0].tensor.element is UI64 for x in checks) else "{}"
    where = out_of_range("{}", "{}" if _has_span(checks) else 1)
    return {
        "fault": f"an index {out_of_range(checks[0]['size'], checks[0]['span'])}",
        "details": f"index {index} {where}{in_steps(['{}' for _ in _told(steps)])}",
    }


@dataclass(frozen=True)
class IndexCheck:
    status: Buffer
    details: Buffer
    has_span: bool
    steps: Shape

    @staticmethod
    def of(b: LoopBuilder, checks: Sequence[Op], steps: Shape) -> IndexCheck:
        status, details = b.argument(STATUS, "status"), b.argument(DETAILS, "details")
        return IndexCheck(status, details, _has_span(checks), _told(steps))

    def checked(self, index: Var, size: Size, span: Size, tail: Shape, lanes: int) -> Var:
        """The index counted from the start, or 0 where it is out of range."""
        b = index.b
        wide = given = index.convert(I64)
        if index.element.kind == "signed":
            wide = b.select(wide < 0, wide + b.index(size), wide)
        bad = (wide < 0) | (wide > b.index(size - span))
        counts = bad & b.holds(*tail, lanes=lanes)
        for failed in b.branch(b.any(counts)):
            # A GPU goes on after a fault, and what later launches find may only follow from it.
            for is_first in b.branch(b.load(self.status, 0).eq(0)) if failed else ():
                if is_first:
                    self._report(_first_where(counts, given.widened(counts.lanes)), size, span)
        return b.select(bad, 0, wide)

    def _report(self, index: Var, size: Size, span: Size) -> None:
        """Tasks that fail at the same time differ only in the index, which is one word."""
        b, numbers = index.b, [*[span] * self.has_span, size, *self.steps]
        for at, word in enumerate([index, *map(b.index, numbers)]):
            b.store(self.details, at, word)
        b.store(self.status, 0, b.index(sizes.symbol(FAULT), I32))


def _first_where(mask: Var, x: Var) -> Var:
    b = x.b
    while x.lanes > 1:  # of each two neighbours, the first if it counts
        pairs = [range(0, x.lanes, 2), [min(at + 1, x.lanes - 1) for at in range(0, x.lanes, 2)]]
        (left, right), halves = ([b.shuffle(y, y, lanes) for lanes in pairs] for y in (mask, x))
        mask, x = left | right, b.select(left, *halves)
    return x
