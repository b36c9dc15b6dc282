"""A kernel tries each part of a concat for each element, so its code and its time grow with their
number. Many parts are joined as a tree of stored concats, which copies each a few times instead."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module, Op, Value


@define_pass("split-concats")
def split_concats(module: Module, options: Options, *, max_parts: int = 16) -> Module:
    """Turns a concat of many parts into a tree of concats, with `max-parts` parts at most."""
    if max_parts < 2:
        raise CompileError(f"split-concats: 'max-parts' must be at least 2, not {max_parts}")

    def split(b: Builder, op: Op, parts: Sequence[Value]) -> Value:
        while len(parts) > max_parts:
            runs = (parts[at : at + max_parts] for at in range(0, len(parts), max_parts))
            parts = [
                b.graph("materialize", b.graph("concat", *run, **op.meaning)) if run[1:] else run[0]
                for run in runs
            ]
        return b.graph("concat", *parts, **op.meaning)

    def is_long(op: Op) -> bool:
        return op.name == "graph.concat" and len(op.operands) > max_parts

    return rewrite_generated(module, split, is_long)
