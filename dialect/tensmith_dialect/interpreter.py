"""Runs a module with NumPy. It shares nothing with the code generator."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import sizes
from .builder import conditions_of
from .errors import BadIndex, InputError, ResourceError
from .evaluation import evaluate
from .ir import Block, Function, Module, Op, Value
from .kernels.normal_form import runnable
from .loop_interpreter.launch import run_launch
from .ops import flow
from .ops.kernel import overwritten
from .ops.structure import call_note, callee_sizes
from .parameters import check_given, fit_parameter
from .pins import Pin, pins_in
from .signature import Guard, Signature, check_guard
from .support.lazy import cached_property
from .types import ENCODINGS, Array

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

    @cached_property
    def normal_forms(self) -> dict[Op, Op]:
        """For each `kernel.compute`, the op that `evaluator` is handed."""
        functions = self.module.functions
        ops = (op for function in functions.values() for op in function.ops)
        return {op: runnable(op, functions) for op in ops if op.name == "kernel.compute"}

    def __call__(self, /, *positional: Any, **named: Any) -> list[Array]:
        signature = Signature.of(self.module.entry, pins=pins_in(self.module.entry).values())
        given = signature.arrange(positional, named)
        arrays = [input.accept(value) for input, value in zip(signature.inputs, given, strict=True)]
        native = [array.astype(array.dtype.newbyteorder("="), copy=False) for array in arrays]
        native = [x.view(np.uint8) if x.dtype.name in ENCODINGS else x for x in native]
        check_given(self._parameters(self.module.entry, ""), self.constants)
        self._check_sizes(self.module.entry, bound := signature.bind(arrays))
        results = self._call(self.module.entry, native, bound, "")
        try:
            arrays = [np.array(result, order="C") for result in results]
        except MemoryError:
            raise ResourceError("the results do not fit in memory") from None
        pairs = zip(signature.outputs, arrays, strict=True)
        return [x.view(output.dtype) if output.encoding else x for output, x in pairs]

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
        """Before anything runs, and so also for the body of a loop that has no steps. That leaves
        the branches, and the sizes that only the run gives."""
        pins, parents, later = pins_in(function), function.parents(), flow.in_branches(function)
        for outer in (op for op in function.ops if op not in later):
            inner = outer.regions[0].walk() if outer.name == "kernel.compute" else ()
            for op in (outer, *inner):
                for condition in conditions_of(op, self.module.functions, parents.get(op)):
                    if sizes.names_of((condition.left, condition.right)) <= bound.keys():
                        check_guard(Guard(condition, op.location), bound, pins)
            if outer.name == "func.call":
                with self._calling(outer, bound) as (callee, own):
                    self._check_sizes(callee, own)

    @contextmanager
    def _calling(
        self, call: Op, bound: Mapping[str, int]
    ) -> Iterator[tuple[Function, dict[str, int]]]:
        """The function, and those of its own sizes that are known. An error tells of the call."""
        callee = self.module.functions[call["callee"]]
        given = callee_sizes(callee, [operand.tensor for operand in call.operands], call["sizes"])
        known = (name for name, size in given.items() if sizes.names(size) <= bound.keys())
        own = {name: sizes.evaluate(given[name], bound) for name in known}
        try:
            yield callee, dict(own)
        except InputError as error:
            error.notes += (call_note(call, own),)
            raise

    def _call(
        self, function: Function, arguments: Sequence[Array], bound: Mapping[str, int], prefix: str
    ) -> list[Array]:
        values = dict(zip(function.arguments, arguments, strict=True))
        frame = _Frame(values, dict(bound), prefix, pins_in(function))
        last_use = {value: op for op in function.body.ops for value in op.reads}
        for op in function.body.ops[:-1]:
            self._step(op, frame)
            for value in op.reads:
                if last_use[value] is op:
                    del values[value]
        return [values[result] for result in function.results]

    def _step(self, op: Op, frame: _Frame, parent: Op | None = None) -> None:
        operands = [frame.values[operand] for operand in op.operands]
        for condition in conditions_of(op, self.module.functions, parent):
            check_guard(Guard(condition, op.location), frame.sizes, frame.pins)
        results: Sequence[Array] | None = ()
        if op.name in flow.LOOPS:
            results = self._loop(op, operands, frame)
        elif op.name == flow.IF:
            results = self._region(op, op.regions[not operands[0]], frame)
        elif op.name == flow.BIND:
            frame.sizes[op["name"]] = max(int(operands[0]), 0) if op["clamp"] else int(operands[0])
            check_guard(Guard(flow.size_condition(op), op.location), frame.sizes, {})
        elif op.name == flow.FAIL:
            raise InputError(op["reason"], op.location)
        elif op.name not in (flow.YIELD, flow.CONDITION):
            results = self._run(op, operands, frame)
        assert results is not None
        frame.take(op, op.results, results)

    def _region(self, op: Op, region: Block, frame: _Frame) -> list[Array] | None:
        """What it yields, or None if its condition is false."""
        for inner in region.ops:
            self._step(inner, frame, op)
            if inner.name == flow.CONDITION and not frame.values[inner.operands[0]]:
                return None
        return [frame.values[value] for value in region.ops[-1].operands]

    def _loop(self, op: Op, operands: Sequence[Array], frame: _Frame) -> Sequence[Array]:
        (body,), carried = op.regions, operands[op.name == flow.FOR :]
        numbers: Iterable[int] = itertools.count()
        if op.name != flow.WHILE:
            steps = int(operands[0]) if op.name == flow.FOR else op["steps"]
            numbers = range(sizes.evaluate(steps, frame.sizes))
        for number in numbers:
            frame.take(op, flow.carried_by(op), carried)
            if op.name == flow.FOR:
                frame.values[body.arguments[0]] = np.array(number, np.int64)
            elif op["index"] is not None:
                frame.sizes[op["index"]] = number
            try:
                following = self._region(op, body, frame)
            except BadIndex as error:
                raise error.in_step(number) from None
            if following is None:
                break
            carried = following
        return carried

    def _run(self, op: Op, operands: Sequence[Array], frame: _Frame) -> Sequence[Array]:
        if "plan.needed" in op.attributes and not sizes.evaluate(op["plan.needed"], frame.sizes):
            return _left_out(op, operands, frame.sizes)
        if op.name == "graph.parameter":
            name = frame.prefix + op["name"]
            type = op.result.tensor.substitute(frame.sizes)
            return [fit_parameter(name, self.constants[name], type, op.location)]
        if op.name == "func.call":
            with self._calling(op, frame.sizes) as (callee, own):
                return self._call(callee, operands, own, frame.prefix + op["prefix"])
        if op.name == "loop.launch":
            return self.launcher(self.module, op, operands, frame.sizes)
        return self.evaluator(self.normal_forms.get(op, op), operands, frame.sizes)


def _left_out(op: Op, operands: Sequence[Array], bound: Mapping[str, int]) -> list[Array]:
    """A kernel that these sizes do not need hands on what it would have overwritten."""
    into = overwritten(op.attributes)
    return [
        operands[into[at]] if at in into else np.zeros(x.concrete_shape(bound), x.element.dtype)
        for at, x in enumerate(result.tensor for result in op.results)
    ]


@dataclass(frozen=True)
class _Frame:
    """One running call of a function."""

    values: dict[Value, Array]
    sizes: dict[str, int]
    prefix: str
    pins: Mapping[str, Pin]

    def take(self, op: Op, values: Sequence[Value], arrays: Sequence[Array]) -> None:
        """Gives values their arrays, and with those the sizes that `op` binds."""
        self.values.update(zip(values, arrays, strict=True))
        if names := op.attributes.get("binds"):
            types, shapes = [x.tensor for x in values], [array.shape for array in arrays]
            self.sizes.update(flow.sizes_taken(names, types, shapes))
