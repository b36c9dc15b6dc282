"""The runtime repeats launches and keeps no counter, so a loop that reads its step carries one."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Module, Op, Value
from tensmith_dialect.ops.flow import COUNT, FOR, YIELD
from tensmith_dialect.types import I64


@define_pass("count-steps")
def count_steps(module: Module, options: Options) -> Module:
    """Makes the step's number one more carried tensor, in each loop that uses it."""
    uses = module.entry.use_counts()

    def carry(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != FOR or not uses[op.regions[0].arguments[0]]:
            return None
        (body,) = b.regions_of(op.regions)
        (number, *carried), (*ops, end) = body.arguments, body.ops
        with b.nested() as last:
            b.create(YIELD, [*end.operands, b.graph("add", number, 1)])
        region = Block([Value(COUNT), *carried, number], [*ops, *last])
        return b.create(FOR, [*operands, b.scalar(0, I64)], regions=[region]).results[:-1]

    return module.with_functions(rewrite(module.entry, carry))
