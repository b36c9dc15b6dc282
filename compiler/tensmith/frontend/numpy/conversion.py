"""Casts and broadcasts, and the assignment that is made of the two."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensmith.frontend.broadcasting import aligned
from tensmith.frontend.formulas import converted
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import I1, I64, TensorType

from .arrays import Traced, asarray, destination, rule
from .numbers import Number, is_weak, promoted
from .tracer import current, element_for, refusal


def _check_range(x: Number, dtype: np.dtype[Any]) -> None:
    """NumPy refuses a Python integer that its type cannot hold."""
    g, size = current(), x.polynomial
    if size is None or dtype.kind not in "iu" or dtype == np.int64:
        return
    reason = f"a Python integer is out of bounds for {dtype}"
    low, high = element_for(dtype).limits
    g.require(Condition(size, "ge", low, reason))
    if dtype != np.uint64:
        g.require(Condition(high, "ge", size, reason))


@rule("astype", np.astype)
def astype(
    x: Any,
    dtype: Any,
    order: str = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Traced:
    g, element = current(), element_for(dtype)
    if not np.can_cast(x.dtype, dtype, casting):
        raise refusal(f"{x.dtype} cannot be cast to {element.dtype} by the rule '{casting}'")
    if type(x) is Number:
        _check_range(x, element.dtype)
    elif x.dtype == element.dtype and not copy:
        return asarray(x)
    value = x.value
    if x.dtype.kind in "fc" and element.is_integer and element.bits < 64:
        value = converted(g, value, I64)  # so that -1.0 wraps, where a direct cast would saturate
    result = Traced(converted(g, value, element), x.is_scalar)
    result.buffer.is_ordered = order == "C" or (order != "F" and x.is_ordered)
    return result


def unified(*operands: Any) -> list[Traced]:
    dtype = promoted(*operands)
    return [asarray(x, dtype) for x in operands]


def spelled(shape: Shape) -> str:
    return str(tuple(sizes.substitute(size, current().example) for size in shape))


def _outline(shape: Shape) -> Value:
    """A tensor that only lends its shape."""
    return current().filled(0, TensorType(shape, I1))


def broadcast(value: Value, shape: Shape) -> Value:
    """To exactly this shape. Leading axes of 1 may go, as in an assignment."""
    g, own = current(), list(value.tensor.shape)
    while len(own) > len(shape) and g.is_one(own[0]):
        del own[0]
    fits = len(own) <= len(shape)
    for axis, (size, wanted) in enumerate(zip(own[::-1], shape[::-1], strict=False), 1):
        if size != wanted and not g.is_late(size - wanted):
            is_equal = size != 1 and g.equal(size, wanted)
            own[-axis] = wanted if is_equal else 1
            fits &= is_equal or g.is_one(size)
    if not fits:
        raise refusal(f"shape {spelled(value.tensor.shape)} does not broadcast to {spelled(shape)}")
    value = g.shaped(value, own)
    if g.is_late(*own) and tuple(own) != shape:
        value = aligned(g, [value, _outline(shape)])[0]
    if value.tensor.shape != shape:
        value = g.shaped(g.broadcast(value, shape=shape), shape)
    return value


def common_shape(*shapes: Shape) -> Shape:
    g, rank = current(), max(map(len, shapes), default=0)
    result = []
    for along in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        lengths = [*dict.fromkeys(size for size in along if size != 1)]
        first, *others = [size for size in lengths if not (lengths[1:] and g.is_one(size))] or [1]
        for size in others:
            if g.is_late(size - first):  # either may turn out to be 1
                (first,) = g.or_(_outline((first,)), _outline((size,))).tensor.shape
            elif not g.equal(size, first):
                raise refusal(f"shapes {' and '.join(map(spelled, shapes))} do not broadcast")
        result.append(first)
    return tuple(result)


def check_broadcast(*operands: Traced) -> None:
    """Sizes from data are left to the op, for which one may turn out to be 1."""
    if not current().is_late(*(size for x in operands for size in x.extents)):
        common_shape(*(x.extents for x in operands))


def assigned(value: Any, dtype: np.dtype[Any], shape: Shape) -> Value:
    return broadcast(asarray(value, dtype).value, shape)


@rule(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dst = destination(dst)
    source = promoted(dst, src) if is_weak(src) else asarray(src).dtype
    if not np.can_cast(source, dst.dtype, casting):
        raise refusal(f"{source} cannot be written to {dst.dtype} by the rule '{casting}'")
    value = assigned(src, dst.dtype, dst.extents)
    if where is not True:
        value = current().select(assigned(where, np.dtype(bool), dst.extents), value, dst.value)
    dst.store(value)


def as_index(x: Any) -> Traced:
    index = asarray(x)
    if index.dtype.kind not in "iu" and index.type.count != 0:
        raise refusal(f"an index has to be an integer or a mask, not {index.dtype}")
    return asarray(index, np.int64)
