"""f16 and bf16 are for storage: an op on them computes in f32, and rounds its result once.

A pointwise op does that for itself when it is lowered. Any other op is put between casts here,
while it is still whole, so that no later pass and no recipe needs to know these types. The casts
fuse like any pointwise op, and a kernel shows which of its f32 values are exactly narrow ones.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import is_node, rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.numerics import MOVES
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.ops.movement.views import VIEWS
from tensmith_dialect.types import F32, NARROW, TensorType

# Every element of their result is one of their first operand's, or a zero.
COPIES = (*VIEWS, "graph.materialize", "graph.gather", "graph.pad")


def needs_f32(op: Op) -> bool:
    if not is_node(op) or all(x.tensor.element not in NARROW for x in op.operands):
        return False
    definition = definition_of(op.name)
    moves = all(promise.method == MOVES.method for promise in definition.promises)
    return not (moves or definition.pointwise or definition.keeps_narrow(op))


def in_f32(b: Builder, op: Op, *operands: Value) -> Sequence[Value]:
    wide = {x: b.graph("cast", x, to=F32) for x in operands if x.tensor.element in NARROW}
    old = [result.tensor for result in op.results]
    types = [TensorType(t.shape, F32) if t.element in NARROW else t for t in old]
    results = b.create(op.name, [wide.get(x, x) for x in operands], op.meaning, types).results
    return [
        x if x.type == type else b.graph("cast", x, to=type.element)
        for x, type in zip(results, old, strict=True)
    ]


@define_pass("store-narrow")
def store_narrow(module: Module, options: Options) -> Module:
    """Moves widening casts after views and layouts, so that stored tensors stay narrow."""
    ops = module.entry.ops
    if not any(narrow_source(op.result) for op in ops if op.name == "graph.cast"):
        return module
    return rewrite_generated(module, _cast_last, lambda op: op.name in COPIES)


def _cast_last(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
    if op.name == "graph.pad" and len(operands) > 1:
        return None
    (wide, *rest), source = operands, narrow_source(operands[0])
    if source is None or wide.op is None:
        return None
    type = TensorType(op.result.tensor.shape, source.tensor.element)
    moved = b.create(op.name, [source, *rest], op.meaning, [type]).result
    b.discardable = wide.op.discardable
    return b.graph("cast", moved, to=wide.tensor.element)
