"""A matrix instruction decides bits, so it comes from a capsule and never from a schedule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensmith.options import Options
from tensmith.passes.discardable import nodes_of, rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith.targets.matrix_instructions import KEY_BLOCK
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Module, Op, Value

from .planner import audit_rows

_PRODUCTS = ("kernel.contract", "kernel.attend")


@define_pass("use-tensor-cores")
def use_tensor_cores(module: Module, options: Options) -> Module:
    """States on each product in a kernel the tensor-core instruction of its node's capsule."""
    names = {
        node: row.capsule.numerics.instruction
        for row in audit_rows(module, options.registry)
        if row.capsule.numerics.instruction
        for node in row.nodes
    }

    def changes(op: Op) -> dict[str, Any]:
        name = next((names[node] for node in nodes_of(op) if node in names), None)
        if name is None or op.name not in _PRODUCTS:
            return {}
        return {"instruction": name} | ({"block": KEY_BLOCK} if op.name == "kernel.attend" else {})

    def state(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != "kernel.compute" or not any(map(changes, op.regions[0].ops)):
            return None
        (body,), inner, renamed = op.regions, Builder(), dict[Value, Value]()
        for x in body.ops:
            results = inner.keep(x, [renamed.get(v, v) for v in x.operands], **changes(x))
            renamed.update(zip(x.results, results, strict=True))
        types, region = [result.type for result in op.results], Block(body.arguments, inner.ops)
        return b.create(op.name, operands, op.attributes, types, [region]).results

    return rewrite_generated(module, state) if names else module
