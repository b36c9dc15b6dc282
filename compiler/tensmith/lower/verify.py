"""The pass that asks the legality analysis about every kernel."""

from __future__ import annotations

from tensmith.analysis.legality import doubts, findings_in, loop_findings
from tensmith.analysis.space import Space
from tensmith.options import Options
from tensmith.passes.discardable import REMARK, nodes_of
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module

PASS = "verify-legality"


@define_pass(PASS)
def verify_legality(module: Module, options: Options, *, strict: bool = False) -> Module:
    """Refuses a kernel with a race, an access out of bounds or a gap in its result.

    What it cannot decide becomes a remark, or under `strict` an error.
    """
    if all(function.is_kernel for function in module.functions.values()):
        for function in module.functions.values():  # there is no graph to hold a remark
            doubts(loop_findings(function, Space(), ()), strict=True)
        return module
    entry, b = module.entry, Builder()
    for op, findings in findings_in(module):
        for reason, doubt in {str(doubt): doubt for doubt in doubts(findings, strict)}.items():
            b.location = doubt.location
            said = {"rewrite": PASS, "applied": False, "nodes": nodes_of(op), "reason": reason}
            b.create(REMARK, (), said)
    kept = [op for op in entry.body.ops if op.name != REMARK or op["rewrite"] != PASS]
    if not b.ops and len(kept) == len(entry.body.ops):
        return module
    return module.with_functions(entry.with_ops([*b.ops, *kept]))
