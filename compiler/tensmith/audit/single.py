"""Compiles and runs one op alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensmith.driver import compile_module, results_of
from tensmith.graph.simplify.specialize import specialize
from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE, NODES, is_node
from tensmith.plan.planner import capsule_for, select_capsules
from tensmith_dialect.builder import Builder
from tensmith_dialect.interpreter import evaluate
from tensmith_dialect.ir import Block, Function, Module, Op, Port, Value, default_outputs
from tensmith_dialect.ops.routines.fourier import TRANSFORMS
from tensmith_dialect.ops.routines.fourier_factors import length_of
from tensmith_dialect.sizes import names_of, symbol
from tensmith_dialect.types import I1, Array, TensorType
from tensmith_runtime import Program, load
from tensmith_runtime.devices import HOST


def function_of(arguments: Sequence[Value], builder: Builder, results: Sequence[Value]) -> Module:
    """A module whose `@main` is the builder's ops."""
    builder.discardable = {}
    builder.create("func.return", results)
    ports = tuple(Port(f"x{at}") for at in range(len(arguments)))
    return Module.of(
        Function("main", Block(arguments, builder.ops), ports, default_outputs(len(results)))
    )


def _names_that_change_bits(op: Op) -> list[str]:
    """A Fourier transform of a symbolic length has other stages than one of a fixed length."""
    ops = (op, *(inner for region in op.regions for inner in region.ops))
    return sorted(names_of(length_of(each) for each in ops if each.name in TRANSFORMS))


@dataclass(frozen=True)
class SingleOps:
    """An evaluator for the interpreter that runs each op, or fused kernel, as a program of its own,
    with the capsule that it states. Equal ops compile once.

    An op that states none is a part of a generated node, or a node that is gone before planning.
    So it is generated, or interpreted if it cannot be.
    """

    options: Options
    device: str
    programs: dict[str, Program] = field(default_factory=dict)

    def __call__(self, op: Op, operands: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        builder, options = Builder(), replace(self.options, dims={}, constants={})
        kept = {name: sizes[name] for name in _names_that_change_bits(op)}
        fixed = {name: size for name, size in sizes.items() if name not in kept}
        arguments = [Value(operand.tensor.substitute(fixed)) for operand in op.operands]
        stated = {name: value for name, value in op.attributes.items() if name != NODES}
        device = self.device
        if CAPSULE not in stated:
            options = replace(options, provider="auto")
            if is_node(op) and isinstance(capsule_for(op, options.policy, options.registry), list):
                return list(evaluate(op, operands, sizes))
        elif options.registry.capsules[stated[CAPSULE]].device != options.policy.device:
            device, options = HOST, replace(options, machine=None)  # it runs once, on this machine
        types = [result.type for result in op.results]
        alone = Op(op.name, op.operands, stated, types, op.regions, op.location)
        carriers = [Value(TensorType((symbol(name), 0), I1)) for name in kept]
        results = specialize(builder, alone, arguments, fixed)
        module = function_of([*arguments, *carriers], builder, results)
        if (key := str(module)) not in self.programs:
            if is_node(op):  # once it states a capsule, no rewrite makes another op of it
                module = select_capsules.run(module, options)
            self.programs[key] = load(compile_module(module, options), device)
        return results_of(
            self.programs[key], [*operands, *(np.empty((size, 0), bool) for size in kept.values())]
        )
