"""How an op states its derivative: as a vector-Jacobian product, written with graph ops.

A cotangent has the type of its value. That of a complex z = x + iy is dL/dx + i dL/dy, as in
PyTorch, so a step against it descends, and a holomorphic op multiplies by its slope's conjugate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .errors import CompileError
from .ir import Op, Value
from .sizes import Shape
from .types import TensorType
from .views import OpBuilder, with_shape


@dataclass(frozen=True)
class Backward:
    """One use of an op, as its derivative sees it. Values come from here, and not from `op`, since
    the backward pass may have computed them again."""

    b: OpBuilder
    op: Op
    results: Sequence[Value]
    # One for each result. None stands for zeros, and at least one is not None.
    cotangents: Sequence[Value | None]
    # Whether a cotangent may be 0 because a select did not take that element. The forward values
    # may be infinite or NaN there.
    masked: bool

    def __getitem__(self, attribute: str) -> Any:
        return self.op[attribute]

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def cotangent(self) -> Value:
        """That of the first result."""
        assert self.cotangents[0] is not None
        return self.cotangents[0]

    def times(self, cotangent: Value, factor: Value | float) -> Value:
        """The chain rule's product. What a select has masked stays 0, whatever the factor."""
        graph = self.b.graph
        if not self.masked or not isinstance(factor, Value):
            return graph("mul", cotangent, factor)
        if not cotangent.tensor.element.is_complex:
            return graph("mul_no_nan", cotangent, factor)
        (x, y), (u, v) = ((graph("real", z), graph("imag", z)) for z in (cotangent, factor))
        real = graph("sub", self.times(x, u), self.times(y, v))
        return graph("complex", real, graph("add", self.times(x, v), self.times(y, u)))

    def spared(self, factor: Value, reach: Callable[[Value], Value]) -> Value:
        """A factor of a sum of products with the cotangent. Where that meets only what a select has
        masked, it is 0 if it was not finite. `reach` sums what meets each element."""
        graph = self.b.graph
        if not self.masked or factor.tensor.element.is_complex:
            return factor
        is_met = graph("compare", reach(graph("abs", self.cotangent)), 0, kind="ne")
        is_finite = graph("compare", graph("abs", factor), math.inf, kind="lt")
        return graph("select", graph("or", is_met, is_finite), factor, 0)

    def refusal(self, reason: str) -> CompileError:
        """For an op that has a derivative only with other attributes or types."""
        return NoDerivative(reason).error(self.op)


# An operand's cotangent, None for zeros, or a function that builds it if the operand is active. It
# may have the shape that the op broadcast the operand to, and is then summed.
Share: TypeAlias = Value | Callable[[], Value | None] | None
# (Backward, *operands) -> a share for each operand. Those that are left out at the end are None.
Pullback: TypeAlias = Callable[..., Share | Sequence[Share]]


class Zero:
    """The op is constant wherever it is continuous, or has no float operand or result."""


@dataclass(frozen=True)
class Through:
    """The derivative of the op's parts. Unless they are given here, as a decomposition, they are
    those of its `formula` or its `decompose`."""

    parts: Callable[..., Value | Sequence[Value]] | None = None


@dataclass(frozen=True)
class NoDerivative:
    """To differentiate the op is an error, which gives this reason."""

    reason: str

    def error(self, op: Op) -> CompileError:
        return CompileError(f"{op.name} has no derivative: {self.reason}", op.location)


Derivative: TypeAlias = Pullback | Zero | Through | NoDerivative
ZERO, THROUGH_PARTS = Zero(), Through()
A_LATE_STEP = NoDerivative("it is a step of a compiled program: differentiate the original")


def has_cotangent(value: Value) -> bool:
    return value.tensor.element.kind in ("float", "complex")


def filled(b: OpBuilder, type: TensorType, number: float = 0) -> Value:
    return spread(b, b.scalar(number, type.element), type.shape)


def spread(b: OpBuilder, x: Value, shape: Shape) -> Value:
    return x if x.tensor.shape == shape else b.graph("broadcast", x, shape=shape)


def summed(b: OpBuilder, x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
    return b.graph("reduce", x, kind="sum", axes=axes, keepdims=keepdims) if axes else x


def unbroadcast(b: OpBuilder, x: Value, shape: Shape) -> Value:
    """The sum over the axes along which a tensor of this shape was broadcast to x's."""
    own = (1,) * (x.tensor.rank - len(shape)) + shape
    axes = [axis for axis, size in enumerate(x.tensor.shape) if own[axis] == 1 != size]
    return with_shape(b, summed(b, x, axes), shape)


def conjugate(b: OpBuilder, x: Value) -> Value:
    return b.graph("conj", x) if x.tensor.element.is_complex else x


def swapped(b: OpBuilder, x: Value) -> Value:
    """With its last two axes exchanged."""
    rank = x.tensor.rank
    return b.graph("transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
