"""Short spellings of the views that layouts and decompositions are made of."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from .ir import Op, Value
from .sizes import Shape, Size
from .types import I64, DType, TensorType

_T = TypeVar("_T")


class OpBuilder(Protocol):
    """What a decomposition may use of the builder, whose module imports the ops."""

    def graph(self, name: str, /, *operands: Value | float, **attributes: Any) -> Value: ...
    def create(self, name: str, operands: Sequence[Value] = (), attributes: Any = None) -> Op: ...
    def scalar(self, number: float, element: DType) -> Value: ...
    def fresh_size(self, stem: str) -> Size: ...
    def repeat(
        self, steps: Size, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]: ...
    def shared(self, key: Hashable, make: Callable[[], _T]) -> _T: ...


def with_shape(b: OpBuilder, x: Value, shape: Sequence[Size]) -> Value:
    if x.tensor.shape == tuple(shape):
        return x
    return b.graph("reshape", x, shape=shape, allowzero=0 in shape)


def reshaped(b: OpBuilder, x: Value, start: int, stop: int, *parts: Size) -> Value:
    """With `parts` in place of the axes from `start` to `stop`."""
    return with_shape(b, x, (*x.tensor.shape[:start], *parts, *x.tensor.shape[stop:]))


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes a transpose."""
    return sorted(range(len(order)), key=order.__getitem__)


def moved(b: OpBuilder, x: Value, axis: int, to: int) -> Value:
    """NumPy's moveaxis."""
    order = [other for other in range(x.tensor.rank) if other != axis % x.tensor.rank]
    order.insert(to % x.tensor.rank, axis % x.tensor.rank)
    return b.graph("transpose", x, perm=order)


def resized(b: OpBuilder, x: Value, axis: int, size: Size) -> Value:
    """Cut off at the end of an axis, or continued with zeros."""
    more = size - x.tensor.shape[axis]
    return x if more == 0 else b.graph("pad", x, axes=[axis], pads=[0, more])


def flipped(b: OpBuilder, x: Value, axis: int) -> Value:
    return b.graph("slice", x, axes=[axis], starts=[-1], ends=[I64.limits[0]], steps=[-1])


def per_channel(b: OpBuilder, vector: Value, rank: int) -> Value:
    """A vector as it broadcasts along axis 1 of a tensor of that rank."""
    return b.graph("unsqueeze", vector, axes=list(range(1, rank - 1)))


def cast(b: OpBuilder, x: Value, element: DType) -> Value:
    return x if x.tensor.element is element else b.graph("cast", x, to=element)


def bytes_of(b: OpBuilder, parameter: Op) -> Value:
    """A quantized parameter as the bytes that it is stored in."""
    return b.graph("parameter", name=parameter["name"], type=parameter.result.tensor.stored)


def padded(b: OpBuilder, x: Value, pads: Sequence[Size], fill: float = 0) -> Value:
    """Along the axes after the channels."""
    if all(pad == 0 for pad in pads):
        return x
    return b.graph("pad", x, *([fill] if fill else []), axes=[*range(2, x.tensor.rank)], pads=pads)


def shown_below(b: OpBuilder, index: Value, size: Size) -> Value:
    """An index that is known to lie in [0, size), in a form whose bounds show it."""
    return b.graph("clamp", index, 0, b.graph("size", of=size - 1))


def iota(b: OpBuilder, shape: Shape, axis: int) -> Value:
    return b.graph("iota", axis=axis, type=TensorType(shape, I64))


def row_sums(b: OpBuilder, x: Value) -> Value:
    return b.graph("reduce", x, kind="sum", axes=[-1], keepdims=False)
