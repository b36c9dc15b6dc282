"""Holds each launch's machine code to the interpreter of the loop dialect.

Where the two agree on a wrong result, `lower` is at fault. Where they differ, the legalized kernel
is interpreted too, which tells `legalize` from LLVM.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensmith.driver import compile_lowered, results_of
from tensmith.lower.legalize import legalize
from tensmith.memory.slots import plan_memory
from tensmith.options import Options
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import Note
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.loop_interpreter.launch import is_read, run_launch
from tensmith_dialect.loop_interpreter.tasks import Allowance, LoopFault, OutOfWork
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.ops.loop import FAULT, WORKERS, passed_to
from tensmith_dialect.sizes import names_of
from tensmith_dialect.types import F32, Array, size_names
from tensmith_runtime import Program, load

from .findings import LLVM, Finding
from .scopes import Execution, scopes_in
from .single import carried, carriers_of, function_of
from .verdicts import Verdict, difference, nearness

# The loop dialect leaves the last bits of these to the GPU. Scores that differ in those may round
# to neighbouring bf16 numbers afterwards.
_APPROXIMATE, _NEAR = ("loop.mma", "loop.exp2"), 2.0**-7


@dataclass(frozen=True)
class SingleLaunches:
    """A launcher for the interpreter that runs each launch as a program of its own."""

    options: Options
    device: str
    programs: dict[object, Program] = field(default_factory=dict)

    def __call__(
        self, module: Module, op: Op, operands: Sequence[Array], sizes: Mapping[str, int]
    ) -> list[Array]:
        kernel, into = module.functions[op["kernel"]], overwritten(op.attributes)
        types = tuple(value.tensor for value in (*op.operands, *op.results))
        used = names_of(passed_to(kernel)).union(*map(size_names, types))
        names = sorted(used - {FAULT, WORKERS})
        if (key := (kernel, types, op["into"], op["fault"] and op.location)) not in self.programs:
            builder, arguments = Builder(module.functions), [Value(x.type) for x in op.operands]
            builder.location = op.location
            launch = builder.create(op.name, arguments, op.meaning, types[len(arguments) :])
            alone = function_of([*arguments, *carriers_of(names)], builder, launch.results, into)
            lowered = plan_memory.run(alone.with_functions(kernel), self.options)
            self.programs[key] = load(compile_lowered(lowered, self.options), self.device)
        given = [
            np.array(x, order="C") if at in into.values() else x for at, x in enumerate(operands)
        ]
        return results_of(self.programs[key], [*given, *carried(names, sizes)])


@dataclass
class LaunchAudit:
    """A launcher that interprets each launch before its machine code runs, for as long as that
    kernel's share of the `work` lasts."""

    compiled: SingleLaunches
    work: float
    allowances: dict[str, Allowance] = field(default_factory=dict)
    compared: set[str] = field(default_factory=set)  # the kernels of which a launch ran to its end
    failure: Finding | None = None

    def __call__(
        self, module: Module, op: Op, operands: Sequence[Array], sizes: Mapping[str, int]
    ) -> list[Array]:
        def interpreted(module: Module, stage: str, allowance: Allowance) -> list[Array]:
            try:
                return run_launch(module, op, operands, sizes, allowance)
            except LoopFault as fault:
                fault.notes += (Note(f"in the loop IR after the pass '{stage}'", op.location),)
                raise

        share = self.work / sum(function.is_kernel for function in module.functions.values())
        allowance = self.allowances.setdefault(op["kernel"], Allowance(share))
        try:
            if allowance.left < 0 or self.failure:
                raise OutOfWork
            meant = interpreted(module, "lower", allowance)
        except OutOfWork:
            return self.compiled(module, op, operands, sizes)
        self.compared.add(op["kernel"])
        got = self.compiled(module, op, operands, sizes)
        if verdict := _apart(module, op, got, meant):
            kernel = Module.of(module.functions[op["kernel"]])
            legal = module.with_functions(
                *legalize.run(kernel, self.compiled.options).functions.values()
            )
            changed = _apart(module, op, interpreted(legal, "legalize", Allowance()), meant)
            steps = Execution(op, operands, sizes, scopes_in(module)[op], module).steps
            self.failure = Finding(op, verdict, stage="legalize" if changed else LLVM, steps=steps)
        return got


def _apart(module: Module, op: Op, got: Sequence[Array], meant: Sequence[Array]) -> Verdict | None:
    ops = module.functions[op["kernel"]].body.walk()
    is_exact = not any(x.name in _APPROXIMATE and x.results[0].type is F32 for x in ops)
    for result, a, b in zip(op.results, got, meant, strict=True):
        verdict = difference([a], [b]) if is_exact else nearness(a, b, licensed=False, near=_NEAR)
        if verdict and not verdict.holds and is_read(result, module):
            return verdict
    return None
