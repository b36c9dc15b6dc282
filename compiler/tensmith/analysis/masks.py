"""Where a mask holds each of its values, as affine conditions on its axes.

A comparison of iotas or a literal starts a mask, a view changes the index at which it is asked for,
and an exact pointwise op combines the cases of its operands. So every spelling comes down to the
same conditions, for a tensor of the graph and for a scalar of a kernel alike.

Integer arithmetic is right modulo 2^bits, and floats are exact on small integers. So a comparison
is one of index expressions provided that each side fits its type.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensmith.passes.discardable import CAPSULE
from tensmith_dialect import sizes
from tensmith_dialect.definition import Concrete
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import VIEWS, broadcast_index
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I1, Array, DType

from .index_maps import view_source
from .kernel import Kernel

# With these limits the conditions themselves can be evaluated in 64 bits.
_MAX_SIZE, _MAX_SLOPE, _MAX_OFFSET = 2**40, 2**16, 2**56
# The side of a square of 2**58 elements, which is more than a tensor can have.
MAX_SIDE = 2**29
_MAX_OPS, _MAX_CASES = 128, 4096
_MAX_IN_KERNEL = 8  # alternatives, each of which is code that runs for every row

# It holds where no size in one of the alternatives is negative.
_Alternatives: TypeAlias = tuple[Shape, ...]
# Each value's bytes, what is necessary for the mask to hold it, and whether that is enough too.
_Cases: TypeAlias = dict[bytes, tuple[_Alternatives, bool]]
_TRUE, _FALSE = b"\1", b"\0"
_ANYWHERE: tuple[_Alternatives, bool] = ((),), False


@dataclass(frozen=True)
class Support:
    """Where no size in `provided` is negative, the mask is true only if no size in one of the
    `alternatives` is. If it is `exact`, that is enough too."""

    alternatives: _Alternatives
    provided: Shape
    exact: bool

    @property
    def says_nothing(self) -> bool:
        return () in self.alternatives


def support_of(kernel: Kernel, mask: Value, *along: str) -> Support:
    """Each condition has a constant slope `along` these axes."""
    reader = _Reader(kernel.ranges, along, kernel)
    alternatives, exact = reader.cases(mask, ()).get(_TRUE, ((), True))
    return Support(alternatives, tuple(dict.fromkeys(reader.provided)), exact)


@dataclass(frozen=True)
class Diagonals:
    """A tensor that depends only on the difference of two indices, as a triangular mask does."""

    axes: tuple[int, ...]  # from the end, where broadcasting leaves them be
    cases: Sequence[tuple[float, Shape]]  # a value, and conditions under which it is held

    def runs(self, first: int, reach: int) -> list[tuple[int, float]]:
        """In order, where each run of one value starts as the index along the axis `first`, less
        the other one, goes from -`reach` to `reach`."""
        ends = [{f"${x}": d * (x == first) for x in self.axes} for d in (-reach, 1 - reach)]
        found = []
        for value, conditions in self.cases:
            start, end, steady = admitted_range(conditions, ends[0], ends[1], 2 * reach + 1)
            if all(sizes.evaluate(x, {}) >= 0 for x in (end - 1 - start, *steady)):
                found.append((sizes.evaluate(start, {}) - reach, value))
        return sorted(found, key=lambda run: run[0])


def _may_be_mask(value: Value) -> bool:
    """Most operands of a product are weights or other products, which need no ranges to tell."""
    while (op := value.op) and op.name in VIEWS:
        value = op.operands[0]
    return op is not None and (op.name == "graph.constant" or definition_of(op.name).pointwise)


def diagonals_of(mask: Value) -> Diagonals | None:
    if not _may_be_mask(mask):
        return None
    shape, ranges = mask.tensor.shape, Ranges()
    axes = {f"${axis}": axis for axis in range(-len(shape), 0)}
    for name, side in zip(axes, shape, strict=True):
        ranges = ranges.below(name, sizes.minimum(side, MAX_SIDE))
    reader = _Reader(ranges, [*axes])
    cases = reader.cases(mask, broadcast_index([*map(sizes.symbol, axes)], shape))
    names = sizes.names_of(reader.tests)
    step = {name: sizes.symbol(name) + 1 for name in names}
    if (
        not (cases and len(names) == 2 and names <= axes.keys())
        or any(sizes.substitute(test, step) != test for test in reader.tests)
        or not all(exact for _, exact in cases.values())
        or not all(map(reader.ranges.nonnegative, reader.provided))
    ):
        return None
    values = zip(_values(cases, mask), cases.values(), strict=True)
    found = [(value, x) for value, (alternatives, _) in values for x in alternatives]
    return Diagonals(tuple(sorted(axes[name] for name in names)), found)


def admitted_range(
    conditions: Shape, first: Mapping[str, Size], second: Mapping[str, Size], length: Size
) -> tuple[Size, Size, list[Size]]:
    """The [start, end) of `length` points on a line in which one alternative holds, and its
    conditions that are the same for all. They are linear, so the names at the first two tell."""
    start: Size = 0
    end, steady = length, []
    for condition in conditions:
        value = sizes.substitute(condition, first)
        if (slope := sizes.evaluate(sizes.substitute(condition, second) - value, {})) < 0:
            end = sizes.minimum(end, value // -slope + 1)
        elif slope > 0:
            start = sizes.maximum(start, -(value // slope))
        else:
            steady.append(value)
    return start, end, steady


class _Reader:
    """Reads a value at an index. The scalars of a kernel have none: their ops state their own."""

    def __init__(self, ranges: Ranges, along: Sequence[str], kernel: Kernel | None = None) -> None:
        self.ranges, self.along, self.kernel = ranges, along, kernel
        self.most, self.fuel = _MAX_IN_KERNEL if kernel else _MAX_CASES, _MAX_OPS
        self.provided: list[Size] = []
        self.tests: list[Size] = []  # every condition, even if no case needs it in the end

    def source(self, value: Value, index: Shape) -> tuple[Op | None, Shape]:
        """The op that computes it, behind any views. One whose capsule is stated has to stay."""
        self.fuel -= 1
        op, index = value.op, broadcast_index(index, value.tensor.shape)
        if not op or self.fuel < 0 or CAPSULE in op.attributes or value.tensor.element.is_complex:
            return None, index
        if op.name in VIEWS and not (seen := view_source(op, index)).where:
            return self.source(seen.value, tuple(map(self.ranges.simplify, seen.index)))
        return op, index

    def is_linear(self, size: Size) -> bool:
        lines = (sizes.linear_in(size, axis) for axis in self.along)
        axes = self.kernel.extents if self.kernel else self.along
        gathered = any(name[0] == "$" and name not in axes for name in sizes.names(size))
        small = all(abs(c) <= (_MAX_SLOPE if m else _MAX_OFFSET) for m, c in sizes.terms(size))
        return small and not gathered and all(line and isinstance(line[0], int) for line in lines)

    def cases(self, value: Value, index: Shape) -> _Cases:
        """None at all for a number of which nothing is known."""
        op, index = self.source(value, index)
        unknown = {_TRUE: _ANYWHERE, _FALSE: _ANYWHERE} if value.tensor.element is I1 else {}
        return (op and self._cases(op, index)) or unknown

    def _cases(self, op: Op, index: Shape) -> _Cases:
        if op.name == "graph.constant":
            literal = op["value"]
            return {literal.data: (((),), True)} if literal.is_splat else self._bands(op, index)
        if op.name == "kernel.holds" and self.kernel:
            return self._all_of(self.kernel.accesses[op].where, _TRUE, _FALSE)
        if op.name == "graph.compare":
            provided: list[Size] = []
            x, y = (self.number(operand, index, provided) for operand in op.operands)
            if x is not None and y is not None:
                self.provided += provided
                gaps = {"lt": [y - x - 1], "le": [y - x], "gt": [x - y - 1], "ge": [x - y]}
                outcomes = (_FALSE, _TRUE) if op["kind"] == "ne" else (_TRUE, _FALSE)
                return self._all_of(tuple(gaps.get(op["kind"], [x - y, y - x])), *outcomes)
        definition = definition_of(op.name)
        if not (definition.pointwise and definition.exact) or op.name == "graph.check_index":
            return {}
        operands = list(itertools.takewhile(bool, (self.cases(x, index) for x in op.operands)))
        is_known = len(operands) == len(op.operands) and math.prod(map(len, operands)) <= _MAX_CASES
        return self._combined(op, operands) if is_known else {}

    def _all_of(self, conditions: Shape, inside: bytes, outside: bytes) -> _Cases:
        if not all(map(self.is_linear, conditions)):
            return {}
        self.tests += conditions
        return {
            inside: ((conditions,), True),
            outside: (tuple((-1 - x,) for x in conditions), True),
        }

    def _bands(self, literal: Op, index: Shape) -> _Cases:
        """Of a matrix that is constant along its diagonals."""
        x, at = _squeezed(literal, index)
        if x.ndim != 2 or not x.size or not self.is_linear(d := at[0] - at[1]):
            return {}
        x = x.view(f"u{x.itemsize}")  # cases go by bytes, and a division tells the zeros apart
        if (x[1, 1:] != x[0, :-1]).any() or (x[1:, 1:] != x[:-1, :-1]).any():
            return {}
        self.tests.append(d)
        cases, start = _Cases(), 1 - x.shape[1]
        for value, run in itertools.groupby(each.tobytes() for each in (*x[0, ::-1], *x[1:, 0])):
            first, start = start, start + len(list(run))
            cases[value] = (*cases.get(value, [()])[0], (d - first, start - 1 - d)), True
        return cases

    def _combined(self, op: Op, operands: Sequence[_Cases]) -> _Cases:
        """The op's reference fills a table, with an axis for the values of each operand. A cell
        asks nothing of an operand that does not matter there, as one side of an `or` may not."""
        reference = definition_of(op.name).reference
        assert reference is not None
        grid = np.meshgrid(*map(_values, operands, op.operands), indexing="ij")
        concrete = Concrete(op.meaning, [op.result.tensor.with_shape(grid[0].shape)])
        with np.errstate(all="ignore"):
            table = np.asarray(reference(concrete, *grid))
        bits, regions = table.view(f"u{table.itemsize}"), [[*x.values()] for x in operands]
        cases = _Cases()
        for cell in np.ndindex(table.shape):
            block: list[int | slice] = [*cell]
            for axis in reversed(range(len(cell))):
                if (bits[(*block[:axis], slice(None), *block[axis + 1 :])] == bits[cell]).all():
                    block[axis] = slice(None)
            asked = [x[at] for x, at in zip(regions, block, strict=True) if isinstance(at, int)]
            joined = (sum(parts, ()) for parts in itertools.product(*(x for x, _ in asked)))
            known, exact = cases.get(value := table[cell].tobytes(), ((), True))
            found = tuple(dict.fromkeys((*known, *itertools.islice(joined, self.most + 1))))
            exact = exact and all(is_enough for _, is_enough in asked)
            is_short = max(len(found), math.prod(len(x) for x, _ in asked)) <= self.most
            cases[value] = (found, exact) if is_short else _ANYWHERE
        return cases

    def number(
        self, value: Value, index: Shape, provided: list[Size], wraps: bool = False
    ) -> Size | None:
        """The expression that a number equals, or an integer that `wraps` equals modulo 2^bits.
        What that depends on is added to `provided`."""
        (op, index), element = self.source(value, index), value.tensor.element
        if op is None or not (element.is_integer or element.is_float):
            return None
        found: Size | None = None
        if not op.operands:  # a slice of unknown length is no longer than what it is taken from
            sides = zip(op.result.tensor.shape, index, strict=True)
            self.ranges = self.ranges.assuming(*(side - 1 - at for side, at in sides))
        match op.name:
            case "graph.constant":
                found = _ramp(op, index)
            case "graph.iota":
                found = index[op["axis"]]
            case "kernel.index" if self.kernel:
                found = self.kernel.accesses[op].offset
            case "graph.cast":
                source = op.operands[0].tensor.element
                narrows = element.is_integer and element.bits <= source.bits
                found = self.number(op.operands[0], index, provided, narrows)
                wraps = wraps and source.is_integer
            case "graph.neg" | "graph.add" | "graph.sub" | "graph.mul":
                x = self.number(op.operands[0], index, provided, True)
                is_binary = x is not None and op.name != "graph.neg"
                y = self.number(op.operands[1], index, provided, True) if is_binary else -1
                if x is None or y is None:
                    return None
                product = x * y if isinstance(x, int) or isinstance(y, int) else None
                found = {"graph.add": x + y, "graph.sub": x - y}.get(op.name, product)
        if found is None or not self.is_linear(found):
            return None
        provided += [] if wraps and element.is_integer else _fits(found, element)
        return found


def _values(cases: _Cases, of: Value) -> Array:
    return np.frombuffer(b"".join(cases), of.tensor.element.dtype)


def _squeezed(literal: Op, index: Shape) -> tuple[Array, list[Size]]:
    array = literal["value"].array()
    return array.squeeze(), [at for at, side in zip(index, array.shape, strict=True) if side != 1]


def _ramp(literal: Op, index: Shape) -> Size | None:
    """A literal that is one integer, or counts up from one along its one axis."""
    numbers = literal["value"].elements
    _, at = (None, [0]) if literal["value"].is_splat else _squeezed(literal, index)
    if len(at) != 1 or not numbers.size or not float(numbers[0]).is_integer():
        return None
    first = int(numbers[0])
    return first + at[0] if numbers.tolist() == [*range(first, first + numbers.size)] else None


def _fits(size: Size, element: DType) -> list[Size]:
    names = sorted(name for name in sizes.names(size) if name[0] != "$")
    low, high = element.limits
    ends = [size - low, high - size] if element.bits < 64 else [size] * (low == 0)
    if element.is_float:
        exact = 2 ** (element.fraction_bits + 1)
        ends = [size + exact, exact - size]
    return [*(_MAX_SIZE - sizes.symbol(name) for name in names), *ends]
