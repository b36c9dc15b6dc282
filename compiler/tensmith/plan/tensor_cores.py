"""A matrix instruction decides bits, so it comes from a capsule and never from a schedule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith.targets.matrix_instructions import BY_NAME, KEY_BLOCK
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Module, Op, Value

from .planner import stated_instructions

_PRODUCTS = ("kernel.contract", "kernel.attend", "kernel.winograd")


@define_pass("use-tensor-cores")
def use_tensor_cores(module: Module, options: Options) -> Module:
    """Marks each product in a kernel with the matrix instruction that its capsule names."""
    instruction = stated_instructions(module, options.registry)

    def changes(op: Op) -> dict[str, Any]:
        if op.name not in _PRODUCTS or (name := instruction(op)) is None:
            return {}
        in_registers = op.name == "kernel.attend" and name in BY_NAME
        return {"instruction": name} | ({"block": KEY_BLOCK} if in_registers else {})

    def state(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != "kernel.compute" or not any(map(changes, op.regions[0].ops)):
            return None
        (body,), inner, renamed = op.regions, Builder(), dict[Value, Value]()
        for x in body.ops:
            results = inner.keep(x, [renamed.get(v, v) for v in x.operands], **changes(x))
            renamed.update(zip(x.results, results, strict=True))
        types, region = [result.type for result in op.results], Block(body.arguments, inner.ops)
        return b.create(op.name, operands, op.attributes, types, [region]).results

    return rewrite_generated(module, state) if any(map(instruction, module.entry.ops)) else module
