"""A vector of bytes from a table of 256, by shuffles in place of a load for each lane.

An instruction picks from a run of 16 or 64 bytes. So each run of the table is tried, and the upper
bits of the positions select among the results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensmith.analysis.kernel import BYTE_VALUES
from tensmith.backends.llvm.text import Body, llvm_type
from tensmith.loop.builder import Var
from tensmith.targets import Cpu
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op
from tensmith_dialect.types import lanes_in

# By the architecture, the lanes and the run: the feature, if it needs one, and the intrinsic.
_PICKS = {
    ("x86_64", 64, 64): ("avx512vbmi", "x86.avx512.permvar.qi.512"),
    ("x86_64", 64, 16): ("avx512bw", "x86.avx512.pshuf.b.512"),
    ("x86_64", 32, 16): ("avx2", "x86.avx2.pshuf.b"),
    ("x86_64", 16, 16): ("sse4.2", "x86.ssse3.pshuf.b.128"),
    ("aarch64", 16, 16): ("", "aarch64.neon.tbl1.v16i8"),
}
_LONGEST_RUN = 64


def _picks(target: Cpu) -> dict[tuple[int, int], str]:
    return {
        (lanes, run): name
        for (architecture, lanes, run), (feature, name) in _PICKS.items()
        if architecture == target.architecture and feature in ("", *target.requires)
    }


def looked_up(target: Cpu, codes: Var, read: Callable[[int, int], Var]) -> Var | None:
    """`read` gives so many of the table's bytes from an offset. None if loads would be as fast."""
    b, count = codes.b, codes.lanes
    fitting = (
        x for x in _picks(target) if count % x[0] == 0 or (x[1] == _LONGEST_RUN and count < x[0])
    )
    if count.bit_count() > 1 or (shape := next(fitting, None)) is None:
        return None
    lanes, run = shape

    def cycled(x: Var, first: int = 0) -> Var:
        return (
            x
            if x.lanes == lanes
            else b.shuffle(x, x, ((first + n) % x.lanes for n in range(lanes)))
        )

    runs = [cycled(read(start, run)) for start in range(0, BYTE_VALUES, run)]

    def chosen(own: Var, among: Sequence[Var]) -> Var:
        if (half := len(among) // 2) == 0:
            return b.pure("pick", [among[0], own & run - 1], among[0].value.type, run=run)
        return b.select(
            (own & half * run).eq(0), chosen(own, among[:half]), chosen(own, among[half:])
        )

    parts = [chosen(cycled(codes, first), runs) for first in range(0, count, lanes)]
    while parts[1:]:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [b.shuffle(x, y, range(2 * x.lanes)) for x, y in pairs]
    return b.shuffle(parts[0], parts[0], range(count)) if count < lanes else parts[0]


def native_pick(body: Body, op: Op, operands: Sequence[str], target: Cpu) -> str:
    if (name := _picks(target).get((lanes_in(op.result.type), op["run"]))) is None:
        raise CompileError("this target has no such instruction")
    type = llvm_type(op.result.type)
    return body.value(body.call(type, f"llvm.{name}", *((type, x) for x in operands)))
