"""What could fail in a loop's body has to fail on the host, which can say at which step.

A condition on the step's number needs no data. It stays in a loop of its own before the kernel,
which takes steps only in a call that is going to fail.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from tensmith.analysis.bounds import Bounds
from tensmith.graph.simplify.redundancy import checks_index
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Block, Op
from tensmith_dialect.ops import definition_of, flow
from tensmith_dialect.ops.elementwise.pointwise import out_of_range
from tensmith_dialect.ops.structure import stated_condition
from tensmith_dialect.sizes import Size

from .nest import Nest
from .terms import Declined, described


@dataclass(frozen=True)
class Checks:
    nest: Nest
    bounds: Bounds
    late: Collection[Op]  # the requirements that are checked where they stand

    def move_out(self, b: Builder) -> None:
        """Appends the loop's statements, and then its checks."""
        loop = self.nest.loop
        inside = list(loop.regions[0].tensor_ops())
        for op in inside:
            is_statement = definition_of(op.name).effects and not (op.results or op.operands)
            if op.name == flow.FAIL or (op.name == flow.BIND and not op["clamp"]):
                raise _could_fail(op)
            if is_statement and op.name != flow.YIELD and op not in self.late:
                b.keep(op, ())
        from_data = {name for op in inside for name in flow.names_bound_by(op)}
        with b.nested() as ops:
            gaps = self._copy(b, loop, from_data)
        if gaps is not None and ops:
            fails: Size = 0
            for gap in gaps:
                fails = sizes.maximum(fails, sizes.minimum(-gap, 1))
            b.keep(ops[0], (), steps=ops[0]["steps"] * fails)
        else:
            b.ops += ops

    def _copy(self, b: Builder, loop: Op, from_data: set[str]) -> list[Size] | None:
        """Appends the loop with nothing but its checks, if it has any. They all pass if none of the
        sizes that this gives is negative."""
        gaps: list[Size] | None = []
        with b.nested() as ops:
            for op in (op for region in loop.regions for op in region.ops):
                made, own = len(ops), []
                if op.is_control_flow:
                    inner = self._copy(b, op, from_data)
                    own, gaps = inner or [], None if inner is None else gaps
                elif condition := self._condition(op):
                    b.location, own = op.location, condition.slacks
                    b.create("graph.require", (), vars(condition))
                needs = sizes.names_of((*own, loop.attributes.get("steps", 0)))
                if ops[made:] and (loop.name != flow.REPEAT or needs & from_data):
                    raise _could_fail(op)
                gaps = None if gaps is None else gaps + own
            if not ops:
                return []
            b.create(flow.YIELD)
        b.location, index = loop.location, loop["index"]
        b.create(flow.REPEAT, (), {"index": index, "steps": loop["steps"]}, None, [Block([], ops)])
        if gaps is None or any(sizes.linear_in(gap, index) is None for gap in gaps):
            return None
        ends = (0, loop["steps"] - 1)
        return [*dict.fromkeys(sizes.substitute(x, {index: at}) for x in gaps for at in ends)]

    def _condition(self, op: Op) -> Condition | None:
        if op in self.late:
            return stated_condition(op.attributes)
        if op.name != "graph.check_index":
            if checks_index(op):
                raise _could_fail(op)
            return None
        start = self.nest.size_of(op.operands[0])
        # A requirement that mentions no step would be checked even for a loop that has none.
        if start is None or sizes.names(start).isdisjoint(self.nest.binders[op]):
            raise _could_fail(op)
        reason = f"the index {start} {out_of_range(op['size'], op['span'])}"
        fits = Condition(op["size"], "ge", start + op["span"], reason)
        if fits.decide() is False or not self.bounds.at(op).given.ranges.nonnegative(start):
            raise _could_fail(op)
        return fits


def _could_fail(op: Op) -> Declined:
    return Declined(f"{described(op)} may fail, and a kernel could not report the step")
