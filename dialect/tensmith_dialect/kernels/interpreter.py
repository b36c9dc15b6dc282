"""Runs one kernel with NumPy, at all points of its index space at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.errors import InputError
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.kernel import is_routine, overwritten, results_touched
from tensmith_dialect.ops.layers.winograd import Transforms
from tensmith_dialect.ops.products.contraction import STATISTICS, by_halves, row_statistics
from tensmith_dialect.ops.reductions.reduction import reduce_rows
from tensmith_dialect.ops.reductions.scan import scan_along
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.types import Array

Evaluate = Callable[[Op, Sequence[Array], Mapping[str, int]], list[Array]]


class KernelInterpreter:
    """Each value is an array with one axis per kernel axis, of size 1 where it does not vary."""

    def __init__(self, op: Op, bound: Mapping[str, int], evaluate: Evaluate) -> None:
        self.op, self.bound, self.evaluate = op, dict(bound), evaluate
        self.extents = [sizes.evaluate(extent, bound) for extent in op["extents"]]
        grids = np.ix_(*(np.arange(extent) for extent in self.extents))
        self.names: dict[str, Any] = {**bound, **dict(zip(op["axes"], grids, strict=True))}
        self.values: dict[Value, Array] = {}
        self.results: dict[Op, Array] = {}  # for each load, store and write
        self.live = self.holds(())  # the points that have come into the present region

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
        exists = self.live & self.holds(op.attributes.get("where", ()))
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
        self.values.update(zip(body.arguments, inputs, strict=True))
        types = (result.tensor for result in self.op.results)
        results = [np.zeros(type.concrete_shape(self.bound), type.element.dtype) for type in types]
        for result, operand in overwritten(self.op.attributes).items():
            results[result][...] = inputs[operand]
        self.results = {op: results[at] for op, at in results_touched(body, len(results)).items()}
        for op in body.ops if any(result.size for result in results) else ():
            self.step(op)
        return results

    def step(self, op: Op) -> None:
        operands = [self.values[operand] for operand in op.operands]
        results: Sequence[Array] = ()
        match op.name:
            case "kernel.let":
                self.names[op["name"]] = operands[0]
            case "kernel.write" | "kernel.store":
                self.store(op, operands[0])
            case "kernel.tabulate":
                results = [self.tabulate(op, operands[0])]
            case flow.CONDITION:
                self.live = self.live & operands[0]
            case flow.IF:
                sides = map(self.region, op.regions, (operands[0], ~operands[0]))
                (taken, then), (_, otherwise) = sides
                results = _merged(taken, then, otherwise)
            case flow.FOR | flow.REPEAT | flow.WHILE:
                results = self.loop(op, operands)
            case _ if is_routine(op):
                results = self.evaluate(op, operands, self.bound)
            case _:
                value = self.scalar(op, operands)
                results = [value if value.ndim else value.reshape(self.index(0).shape)]
        self.values.update(zip(op.results, results, strict=True))

    def region(self, region: Block, entering: Array) -> tuple[Array, Sequence[Array]]:
        """The points that reach its end, and what it yields there."""
        outer, self.live = self.live, self.live & entering
        *ops, end = region.ops
        for op in takewhile(lambda _: self.live.any(), ops):
            self.step(op)
        reached, self.live = self.live, outer
        if reached.any():
            return reached, [self.values[x] for x in end.operands]
        return reached, [np.zeros(reached.shape, x.tensor.element.dtype) for x in end.operands]

    def loop(self, op: Op, operands: Sequence[Array]) -> Sequence[Array]:
        (body,), carried, going = op.regions, operands[op.name == flow.FOR :], self.live
        for number in count():
            self.values.update(zip(flow.carried_by(op), carried, strict=True))
            if op.name == flow.FOR:
                self.values[body.arguments[0]] = self.index(number)
                going = going & (number < operands[0])
            elif op["index"] is not None:
                self.names[op["index"]] = self.bound[op["index"]] = number
            if op.name == flow.REPEAT:
                going = going & (number < self.index(op["steps"]))
            going, following = self.region(body, going)
            if not going.any():
                break
            carried = _merged(going, following, carried)
        return carried

    def store(self, op: Op, value: Array) -> None:
        result, exists = self.results[op], self.live & self.holds(op.attributes.get("where", ()))
        mask, value, *index = np.broadcast_arrays(exists, value, *map(self.index, op["at"]))
        if mask.any():
            cells = self.inside([at[mask] for at in index], result)
            result[cells] = value[mask] if index else value[mask][0]

    def tabulate(self, op: Op, value: Array) -> Array:
        axes = self.axes_of(op)
        table = np.moveaxis(self.whole(value, axes), axes, range(len(axes)))
        return table.reshape(op.result.tensor.concrete_shape(self.bound))

    def scalar(self, op: Op, operands: Sequence[Array]) -> Array:
        match op.name:
            case "kernel.read" | "kernel.element":
                return self.read(op, operands[0])
            case "kernel.load":
                return self.read(op, self.results[op])
            case "graph.check_index":
                operands = _merged(self.live, operands, [np.zeros_like(operands[0])])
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
            case "kernel.statistic":
                return self.statistic(op, *operands)
            case "kernel.winograd":
                return self.winograd(op, *operands)
        return self.evaluate(op, operands, self.bound)[0]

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

    def statistic(self, op: Op, score: Array, mask: Array | bool = True) -> Array:
        axes = tuple(self.axes_of(op))
        both = row_statistics(self.whole(score, axes), mask, axes)
        return convert(both[STATISTICS.index(op["kind"])], op.result.tensor.element)

    def attend(self, op: Op, score: Array, value: Array, mask: Array | bool = True) -> Array:
        axes = tuple(self.axes_of(op))
        score = self.whole(np.where(mask, widen(score), -np.inf), axes)
        peak = score.max(axes, keepdims=True, initial=-np.inf)
        if op["partial"]:
            weights = np.exp(score - np.where(peak == -np.inf, 0, peak))
            return self.reduce(op, "sum", np.where(mask, weights * widen(value), 0))
        weights = np.exp(score - peak)
        total = weights.sum(axes, keepdims=True)
        counts = np.where(np.isnan(total), not op["zero_nan_rows"], mask)
        terms = np.where(counts, weights / total * widen(value), 0)
        return self.reduce(op, "sum", terms)


def _merged(mask: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    return [np.where(mask, x, y) for x, y in zip(new, old, strict=True)]
