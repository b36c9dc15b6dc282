"""Runs graph and kernel ops with NumPy. It shares nothing with the code generator."""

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
from .ops import definition_of
from .ops.arithmetic import convert, widen
from .ops.flow import FOR
from .ops.kernel import is_routine
from .ops.layers.winograd import Transforms
from .ops.products.contraction import by_halves
from .ops.reductions.reduction import reduce_rows
from .ops.reductions.scan import scan_along
from .ops.structure import call_note, callee_sizes
from .parameters import fit_parameter
from .pins import pins_in
from .signature import Guard, Signature, check_guard
from .sizes import Call, Size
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
                return _Kernel(op, bound).run(operands)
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


@dataclass(frozen=True)
class Interpreter:
    """Walks a module's calls and parameters, and hands every other op to `evaluator`."""

    module: Module
    constants: Mapping[str, Array] = field(default_factory=dict)
    evaluator: Evaluator = evaluate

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
        return self.evaluator(op, operands, bound)


class _Kernel:
    """Each value is an array with one axis per kernel axis, of size 1 where it does not vary."""

    def __init__(self, op: Op, bound: Mapping[str, int]) -> None:
        self.op, self.bound = op, bound
        self.extents = [sizes.evaluate(extent, bound) for extent in op["extents"]]
        grids = np.ix_(*(np.arange(extent) for extent in self.extents))
        self.names: dict[str, Any] = {**bound, **dict(zip(op["axes"], grids, strict=True))}

    def index(self, size: Size) -> Array:
        total = np.zeros([1] * len(self.extents), np.int64)
        for monomial, coefficient in sizes.terms(size):
            total = total + math.prod(map(self.atom, monomial), start=coefficient)
        return total

    def atom(self, atom: str) -> Any:
        if not isinstance(atom, Call):
            return self.names[atom]
        a, b = self.index(atom.left), self.index(atom.right)
        if atom.function == "floordiv":
            return a // np.maximum(b, 1)
        return np.minimum(a, b) if atom.function == "min" else np.maximum(a, b)

    def holds(self, where: Sequence[Size]) -> Array:
        mask: Array = self.index(0) == 0
        for condition in where:
            mask = mask & (self.index(condition) >= 0)
        return mask

    def inside(self, index: Sequence[Array], array: Array) -> tuple[Array, ...]:
        for positions, size in zip(index, array.shape, strict=True):
            if all(self.extents) and ((positions < 0) | (positions >= size)).any():
                raise InputError(f"an index lies outside an axis of size {size}")
        return tuple(index)

    def read(self, op: Op, source: Array) -> Array:
        exists = self.holds(op.attributes.get("where", ()))
        mask, *index = np.broadcast_arrays(exists, *map(self.index, op["at"]))
        result = np.zeros(mask.shape, source.dtype)
        # In an empty index space, an index that does not vary along the empty axis is never used.
        if source.size:
            result[mask] = source[self.inside([at[mask] for at in index], source)]
        return result

    def axes_of(self, op: Op) -> list[int]:
        return [self.op["axes"].index(axis) for axis in op["axes"]]

    def whole(self, value: Array, axes: Sequence[int]) -> Array:
        """With its full extent along these axes, whether it varies along them or not."""
        full = [self.extents[axis] if axis in axes else n for axis, n in enumerate(value.shape)]
        return np.broadcast_to(value, full)

    def reduce(self, op: Op, kind: str, value: Array) -> Array:
        axes = self.axes_of(op)
        kept = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
        rows = np.moveaxis(self.whole(value, axes), axes, range(-len(axes), 0))
        length = math.prod(self.extents[axis] for axis in axes)
        element = op.result.tensor.element
        return convert(reduce_rows(kind, rows.reshape([*kept, length]), element), element)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        (body,) = self.op.regions
        values: dict[Value, Array] = dict(zip(body.arguments, inputs, strict=True))
        types = (result.tensor for result in self.op.results)
        results = [np.zeros(type.concrete_shape(self.bound), type.element.dtype) for type in types]
        if self.op["into"] is not None:
            results[0][...] = inputs[self.op["into"]]
        unwritten = iter(results)
        for op in body.ops if any(result.size for result in results) else ():
            operands = [values[operand] for operand in op.operands]
            match op.name:
                case "kernel.let":
                    self.names[op["name"]] = operands[0]
                case "kernel.write":
                    value, *index = np.broadcast_arrays(*operands, *map(self.index, op["at"]))
                    result = next(unwritten)
                    result[self.inside(index, result)] = value if index else value.reshape(())
                case "kernel.tabulate":
                    values[op.result] = self.tabulate(op, operands[0])
                case _ if is_routine(op):
                    values.update(zip(op.results, evaluate(op, operands, self.bound), strict=True))
                case _:
                    value = self.scalar(op, operands)
                    values[op.result] = value if value.ndim else value.reshape(self.index(0).shape)
        return results

    def tabulate(self, op: Op, value: Array) -> Array:
        axes = self.axes_of(op)
        table = np.moveaxis(self.whole(value, axes), axes, range(len(axes)))
        return table.reshape(op.result.tensor.concrete_shape(self.bound))

    def scalar(self, op: Op, operands: Sequence[Array]) -> Array:
        match op.name:
            case "kernel.read" | "kernel.element":
                return self.read(op, operands[0])
            case "kernel.index":
                return self.index(op["of"])
            case "kernel.holds":
                return self.holds(op["where"])
            case "kernel.reduce":
                return self.reduce(op, op["kind"], operands[0])
            case "kernel.scan":
                return self.scan(op, operands[0])
            case "kernel.contract" if op["pairs"]:
                return self.reduce(op, "sum", by_halves(np.multiply, *operands))
            case "kernel.contract":
                a, b = map(widen, operands) if op.result.tensor.element.is_float else operands
                return self.reduce(op, "sum", np.asarray(a * b))
            case "kernel.attend":
                return self.attend(op, *operands)
            case "kernel.winograd":
                return self.winograd(op, *operands)
        return evaluate(op, operands, self.bound)[0]

    def scan(self, op: Op, value: Array) -> Array:
        (axis,) = self.axes_of(op)
        return scan_along(self.whole(value, [axis]), axis, op.attributes, op.result.tensor.element)

    def winograd(self, op: Op, image: Array, filters: Array, row: Array, column: Array) -> Array:
        axes = self.axes_of(op)

        def along(x: Array, own: Sequence[int]) -> Array:
            """`x` with these axes whole and last, and a size of 1 in their places."""
            x = self.whole(x, own)[(..., *[None] * len(own))]
            for place, axis in enumerate(own, len(self.extents)):
                x = x.swapaxes(axis, place)
            return x

        y = Transforms.of(op["tile"]).convolve(along(image, axes[1:]), along(filters, axes[:2]))
        for position, axis in (row, -2), (column, -1):
            y = np.take_along_axis(y, position[..., None, None], axis)
        return convert(y[..., 0, 0], op.result.tensor.element)

    def attend(self, op: Op, score: Array, value: Array, mask: Array | bool = True) -> Array:
        axes = tuple(self.axes_of(op))
        score = self.whole(np.where(mask, widen(score), -np.inf), axes)
        weights = np.exp(score - score.max(axes, keepdims=True, initial=-np.inf))
        total = weights.sum(axes, keepdims=True)
        counts = np.where(np.isnan(total), not op["zero_nan_rows"], mask)
        terms = np.where(counts, weights / total * widen(value), 0)
        return self.reduce(op, "sum", terms)
