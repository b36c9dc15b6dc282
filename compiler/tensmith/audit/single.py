"""Compiles and runs one op alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensmith.driver import compile_module, results_of
from tensmith.graph.simplify.specialize import require_under, specialize
from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE, NODES, is_node
from tensmith.plan.planner import capsule_for, select_capsules
from tensmith_dialect.builder import Builder
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.ir import Block, Function, Module, Op, Port, Value, default_outputs
from tensmith_dialect.ops.flow import names_bound_by
from tensmith_dialect.ops.routines.fourier import TRANSFORMS
from tensmith_dialect.ops.routines.fourier_factors import length_of
from tensmith_dialect.sizes import names_of, symbol
from tensmith_dialect.types import I1, Array, TensorType
from tensmith_runtime import Program, load
from tensmith_runtime.devices import HOST

from .scopes import OUTERMOST, Execution, Scope


def function_of(
    arguments: Sequence[Value],
    builder: Builder,
    results: Sequence[Value],
    donors: Mapping[int, int] = {},
) -> Module:
    """A module whose `@main` is the builder's ops. Some results take the memory of `donors`."""
    builder.discardable = {}
    builder.create("func.return", results)
    takers = {argument: result for result, argument in donors.items()}
    ports = tuple(Port(f"x{at}", donate=takers.get(at)) for at in range(len(arguments)))
    return Module.of(
        Function("main", Block(arguments, builder.ops), ports, default_outputs(len(results)))
    )


def carriers_of(names: Sequence[str]) -> list[Value]:
    """Arguments that hold nothing, and give these sizes."""
    return [Value(TensorType((symbol(name), 0), I1)) for name in names]


def carried(names: Sequence[str], sizes: Mapping[str, int]) -> list[Array]:
    return [np.empty((sizes[name], 0), bool) for name in names]


def _names_that_change_bits(op: Op) -> list[str]:
    """A Fourier transform of a symbolic length has other stages than one of a fixed length."""
    ops = (op, *(inner for region in op.regions for inner in region.ops))
    return sorted(names_of(length_of(each) for each in ops if each.name in TRANSFORMS))


@dataclass(frozen=True)
class Alone:
    """One op as a program."""

    module: Module
    options: Options
    device: str
    kept: Sequence[str]  # the sizes that stay symbolic

    def arguments(self, operands: Sequence[Array], sizes: Mapping[str, int]) -> list[Array]:
        return [*operands, *carried(self.kept, sizes)]


@dataclass(frozen=True)
class SingleOps:
    """Runs each op, or fused kernel, as a program of its own, with the capsule that it states.
    Equal ops compile once, and so do all the steps of a loop.

    An op that states none is a part of a generated node, or a node that is gone before planning.
    So it is generated, or interpreted if it cannot be.
    """

    options: Options
    device: str
    programs: dict[str, Program] = field(default_factory=dict)
    ready: dict[object, tuple[Alone, Program] | None] = field(default_factory=dict)

    def __call__(
        self, op: Op, operands: Sequence[Array], sizes: Mapping[str, int], scope: Scope = OUTERMOST
    ) -> list[Array]:
        key = (op, *(x for x in sizes.items() if x[0] not in scope.varying))
        if key not in self.ready:
            alone = self.module_for(op, sizes, scope)
            self.ready[key] = (alone, self._program(alone)) if alone else None
        if (found := self.ready[key]) is None:
            return evaluate(op, operands, sizes)
        return results_of(found[1], found[0].arguments(operands, sizes))

    def run(self, run: Execution) -> list[Array]:
        return self(run.op, run.operands, run.sizes, run.scope)

    def _program(self, alone: Alone) -> Program:
        if (text := str(alone.module)) not in self.programs:
            self.programs[text] = load(compile_module(alone.module, alone.options), alone.device)
        return self.programs[text]

    def module_for(self, op: Op, sizes: Mapping[str, int], scope: Scope) -> Alone | None:
        builder, device = Builder(), self.device
        options = replace(self.options, dims={}, constants={})
        stated = {name: value for name, value in op.attributes.items() if name != NODES}
        if CAPSULE not in stated:
            options = replace(options, provider="auto")
            if is_node(op) and isinstance(capsule_for(op, options.policy, options.registry), list):
                return None
        elif options.registry.capsules[stated[CAPSULE]].device != options.policy.device:
            device, options = HOST, replace(options, machine=None)  # it runs once, on this machine
        kept = sorted(scope.varying.union(_names_that_change_bits(op)))
        unfixed = (*kept, *names_bound_by(op))
        fixed = {name: size for name, size in sizes.items() if name not in unfixed}
        arguments = [Value(operand.tensor.substitute(fixed)) for operand in op.operands]
        for fact in scope.facts if op.name == "kernel.compute" else ():
            require_under(builder, fact, fixed, None)
        types = [result.type for result in op.results]
        alone = Op(op.name, op.operands, stated, types, op.regions, op.location)
        results = specialize(builder, alone, arguments, fixed)
        module = function_of([*arguments, *carriers_of(kept)], builder, results)
        if is_node(op):  # once it states a capsule, no rewrite makes another op of it
            module = select_capsules.run(module, options)
        return Alone(module, options, device, kept)
