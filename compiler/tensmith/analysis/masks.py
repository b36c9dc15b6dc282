"""Where a kernel's mask can be true, as conditions on its axes.

A causal or a sliding-window mask compares iotas with offsets. Integer arithmetic is right modulo
2^bits, so such a comparison is one of index expressions provided that each side fits its type.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I1, DType

from .kernel import Kernel

# With these limits the conditions themselves can be evaluated in 64 bits.
_MAX_SIZE, _MAX_SLOPE, _MAX_OFFSET = 2**40, 2**16, 2**56
_MAX_ALTERNATIVES, _MAX_OPS = 8, 64

_Alternatives: TypeAlias = tuple[Shape, ...]
_ALWAYS: _Alternatives = ((),)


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


def support_of(kernel: Kernel, mask: Value, along: str) -> Support:
    """Each condition has a constant slope `along` one axis."""
    reader = _Reader(kernel, along)
    alternatives = reader.where(mask, True)
    return Support(alternatives, tuple(dict.fromkeys(reader.provided)), reader.exact)


class _Reader:
    def __init__(self, kernel: Kernel, along: str) -> None:
        self.kernel, self.along = kernel, along
        self.provided: list[Size] = []
        self.exact, self.fuel = True, _MAX_OPS

    def op_of(self, value: Value) -> Op | None:
        self.fuel -= 1
        return value.op if self.fuel > 0 else None

    def unknown(self) -> _Alternatives:
        self.exact = False
        return _ALWAYS

    def where(self, value: Value, wanted: bool) -> _Alternatives:
        """What is necessary for an i1 to be `wanted`."""
        if (op := self.op_of(value)) is None:
            return self.unknown()
        match op.name:
            case "graph.constant":
                return _ALWAYS if any(op["value"].data) == wanted else ()
            case "graph.not":
                return self.where(op.operands[0], not wanted)
            case "graph.and" | "graph.or":
                a, b = (self.where(operand, wanted) for operand in op.operands)
                both = (op.name == "graph.and") == wanted
                found = tuple(x + y for x in a for y in b) if both else a + b
                return found if len(found) <= _MAX_ALTERNATIVES else self.unknown()
            case "kernel.holds" if all(map(self.is_linear, self.kernel.accesses[op].where)):
                return _all_of(self.kernel.accesses[op].where, wanted)
            case "graph.compare":
                x, y = map(self.unwrapped, op.operands)
                if x is not None and y is not None:
                    kind = op["kind"]
                    gaps = {"lt": [y - x - 1], "le": [y - x], "gt": [x - y - 1], "ge": [x - y]}
                    return _all_of(tuple(gaps.get(kind, [x - y, y - x])), wanted != (kind == "ne"))
        return self.unknown()

    def is_linear(self, size: Size) -> bool:
        line = sizes.linear_in(size, self.along)
        gathered = any(n[0] == "$" and n not in self.kernel.extents for n in sizes.names(size))
        small = all(abs(c) <= (_MAX_SLOPE if m else _MAX_OFFSET) for m, c in sizes.terms(size))
        return line is not None and isinstance(line[0], int) and small and not gathered

    def unwrapped(self, value: Value) -> Size | None:
        """The expression that an integer equals, provided that it has not wrapped."""
        size = self.residue(value)
        if size is not None:
            self.provided += _fits(size, value.tensor.element)
        return size

    def residue(self, value: Value) -> Size | None:
        """An expression that an integer equals modulo 2^bits."""
        element = value.tensor.element
        if (op := self.op_of(value)) is None or not element.is_integer:
            return None
        found: Size | None = None
        match op.name:
            case "graph.constant":
                found = int(op["value"].array())
            case "kernel.index":
                found = self.kernel.accesses[op].offset
            case "graph.cast" if (source := op.operands[0].tensor.element) is not I1:
                widens = element.bits > source.bits
                found = (self.unwrapped if widens else self.residue)(op.operands[0])
            case "graph.neg" if (x := self.residue(op.operands[0])) is not None:
                found = -x
            case "graph.add" | "graph.sub" | "graph.mul":
                x, y = map(self.residue, op.operands)
                if x is None or y is None:
                    return None
                if op.name != "graph.mul":
                    found = x + y if op.name == "graph.add" else x - y
                elif isinstance(x, int) or isinstance(y, int):
                    found = x * y
        return found if found is not None and self.is_linear(found) else None


def _all_of(conditions: Shape, wanted: bool) -> _Alternatives:
    return (conditions,) if wanted else tuple((-1 - size,) for size in conditions)


def _fits(size: Size, element: DType) -> list[Size]:
    names = sorted(name for name in sizes.names(size) if name[0] != "$")
    low, high = element.limits
    ends = [size - low, high - size] if element.bits < 64 else [size] * (low == 0)
    return [*(_MAX_SIZE - sizes.symbol(name) for name in names), *ends]


def admitted_keys(
    conditions: Shape, first: Mapping[str, Size], second: Mapping[str, Size], length: Size
) -> tuple[Size, Size, list[Size]]:
    """The [start, end) of `length` keys in which one alternative holds, and its conditions that
    are the same for all keys. They are linear, so the names at the first two keys tell."""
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
