"""Runs a module with NumPy. It shares nothing with the code generator."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import sizes
from .attributes import substitute_in
from .builder import conditions_of, origin_of_conditions
from .definition import Concrete
from .errors import CompileError, InputError, ResourceError, counted
from .ir import Function, Module, Op, Value
from .kernels.interpreter import KernelInterpreter
from .loop_interpreter.launch import run_launch
from .ops import definition_of
from .ops.flow import FOR
from .ops.structure import call_note, callee_sizes
from .parameters import fit_parameter
from .pins import pins_in
from .signature import Guard, Signature, check_guard
from .support.ieee import ieee_arithmetic
from .types import Array

# NumPy counts even a view's bytes in an i64.
_MAX_ELEMENTS = 2**58


def evaluate(op: Op, operands: Sequence[Array], bound: Mapping[str, int]) -> list[Array]:
    """The results of one graph or kernel op, where `bound` gives the sizes."""
    try:
        for result in op.results:
            if math.prod(filter(None, result.tensor.concrete_shape(bound))) >= _MAX_ELEMENTS:
                raise MemoryError
        with np.errstate(all="ignore"), ieee_arithmetic():
            if op.name == "kernel.compute":
                return KernelInterpreter(op, bound, evaluate).run(operands)
            reference = definition_of(op.name).reference
            if reference is None:
                raise CompileError(f"the interpreter cannot run {op.name}", op.location)
            types = [result.tensor.substitute(bound) for result in op.results]
            results = reference(Concrete(substitute_in(op.meaning, bound), types), *operands)
    except InputError as error:
        raise InputError(f"{op.name}: {error.message}", op.location) from None
    except MemoryError:
        raise ResourceError(f"{op.name}: its result does not fit in memory", op.location) from None
    return [np.asarray(r) for r in (results if isinstance(results, list) else [results])]


Evaluator = Callable[[Op, Sequence[Array], Mapping[str, int]], Sequence[Array]]
Launcher = Callable[[Module, Op, Sequence[Array], Mapping[str, int]], Sequence[Array]]


@dataclass(frozen=True)
class Interpreter:
    """Walks a module's calls and parameters. It hands each launch to `launcher`, and every other
    op to `evaluator`."""

    module: Module
    constants: Mapping[str, Array] = field(default_factory=dict)
    evaluator: Evaluator = evaluate
    launcher: Launcher = run_launch

    def __call__(self, /, *positional: Any, **named: Any) -> list[Array]:
        signature = Signature.of(self.module.entry, pins=pins_in(self.module.entry).values())
        given = signature.arrange(positional, named)
        arrays = [input.accept(value) for input, value in zip(signature.inputs, given, strict=True)]
        native = [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]
        wanted = dict.fromkeys(self._parameters(self.module.entry, ""))
        if missing := [f"'{name}'" for name in wanted if name not in self.constants]:
            lacking = counted(len(missing), "parameter")
            raise CompileError(f"the constants lack {lacking}: {', '.join(missing)}")
        self._check_sizes(self.module.entry, bound := signature.bind(arrays))
        results = self._call(self.module.entry, native, bound, "")
        try:
            return [np.array(result, order="C") for result in results]
        except MemoryError:
            raise ResourceError("the results do not fit in memory") from None

    def donating(self, named: Mapping[str, Any]) -> list[Any]:
        """A call that leaves each donated result in its argument, as a compiled program does."""
        signature = Signature.of(self.module.entry)
        given = signature.arrange((), named)
        arrays = [input.accept(value) for input, value in zip(signature.inputs, given, strict=True)]
        signature.check_apart(arrays)
        results: list[Any] = self(*arrays)
        for position, donor in signature.donors.items():
            arrays[donor][...], results[position] = results[position], given[donor]
        return results

    def _parameters(self, function: Function, prefix: str) -> Iterator[str]:
        for op in function.body.walk():
            if op.name == "graph.parameter":
                yield prefix + op["name"]
            elif op.name == "func.call":
                callee = self.module.functions[op["callee"]]
                yield from self._parameters(callee, prefix + op["prefix"])

    def _check_sizes(self, function: Function, bound: Mapping[str, int]) -> None:
        """Before anything runs, and so also for the body of a loop that has no steps."""
        pins = pins_in(function)
        for op in function.body.walk():
            for condition in conditions_of(op, self.module.functions):
                check_guard(Guard(condition, origin_of_conditions(op)), bound, pins)
            if op.name == "func.call":
                callee, inner = self._callee(op, bound)
                try:
                    self._check_sizes(callee, inner)
                except InputError as error:
                    error.notes += (call_note(op, inner),)
                    raise

    def _callee(self, call: Op, bound: Mapping[str, int]) -> tuple[Function, dict[str, int]]:
        """The function, and its own sizes."""
        callee = self.module.functions[call["callee"]]
        inner = callee_sizes(callee, [operand.tensor for operand in call.operands], call["sizes"])
        return callee, {name: sizes.evaluate(size, bound) for name, size in inner.items()}

    def _call(
        self, function: Function, arguments: Sequence[Array], bound: Mapping[str, int], prefix: str
    ) -> list[Array]:
        values = dict(zip(function.arguments, arguments, strict=True))
        last_use = {value: op for op in function.body.ops for value in op.reads}
        for op in function.body.ops[:-1]:
            self._step(op, values, bound, prefix)
            for value in op.reads:
                if last_use[value] is op:
                    del values[value]
        return [values[result] for result in function.results]

    def _step(
        self, op: Op, values: dict[Value, Array], bound: Mapping[str, int], prefix: str
    ) -> None:
        operands = [values[operand] for operand in op.operands]
        if op.name != FOR:
            values.update(zip(op.results, self._run(op, operands, bound, prefix), strict=True))
            return
        (count, *carried), (body,) = operands, op.regions
        for number in range(int(count)):
            values.update(zip(body.arguments, (np.array(number, np.int64), *carried), strict=True))
            for inner in body.ops[:-1]:
                self._step(inner, values, bound, prefix)
            carried = [values[value] for value in body.ops[-1].operands]
        values.update(zip(op.results, carried, strict=True))

    def _run(
        self, op: Op, operands: Sequence[Array], bound: Mapping[str, int], prefix: str
    ) -> Sequence[Array]:
        if op.name == "graph.parameter":
            name = prefix + op["name"]
            type = op.result.tensor.substitute(bound)
            return [fit_parameter(name, self.constants[name], type, op.location)]
        if op.name == "func.call":
            callee, bound = self._callee(op, bound)
            return self._call(callee, operands, bound, prefix + op["prefix"])
        if op.name == "loop.launch":
            return self.launcher(self.module, op, operands, bound)
        return self.evaluator(op, operands, bound)
