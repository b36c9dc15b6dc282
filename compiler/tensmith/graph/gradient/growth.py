"""A checkpoint has a fixed size, so a loop whose tensors grow or shrink first gets fixed ones.

The loop runs once to measure how long each axis gets. It then carries its tensors padded to those
lengths, beside the sizes that they really have, and each step cuts the padding off.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import TensorType
from tensmith_dialect.views import resized

from .copies import Renaming, copy, keep
from .counting import bound_size, size_value


def _fitted(b: Builder, values: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
    """Each is cut off, or continued with zeros."""
    fitted = [*values]
    for at, type in enumerate(types):
        for axis, size in enumerate(type.shape):
            fitted[at] = resized(b, fitted[at], axis, size)
    return fitted


def _values_of(b: Builder, loop: Op, of: Sequence[Size], passed: Sequence[Value]) -> list[Value]:
    """What these sizes are, once the loop has been handed these tensors."""
    taken = flow.sizes_passed(loop, passed)
    return [size_value(b, sizes.substitute(size, taken)) for size in of]


def _greatest(b: Builder, loop: Op, lengths: Sequence[Size]) -> list[Size]:
    ((*ops, end),), peaks = (x.ops for x in loop.regions), [Value(flow.COUNT) for _ in lengths]
    with b.nested() as ending:
        pairs = zip(peaks, _values_of(b, loop, lengths, end.operands), strict=True)
        b.create(flow.YIELD, [*end.operands, *(b.graph("max", *pair) for pair in pairs)])
    body = Block([*loop.regions[0].arguments, *peaks], [*ops, *ending])
    with b.nested() as measuring:
        operands = [*loop.operands, *_values_of(b, loop, lengths, flow.initial_of(loop))]
        found = b.create(loop.name, operands, loop.attributes, regions=[body]).results
    copy(b, measuring, renamed := Renaming())
    return [bound_size(b, renamed[x], "room") for x in found[len(loop.results) :]]


def with_fixed_sizes(b: Builder, loop: Op) -> list[Value]:
    """Builds what gives the results of a loop that binds sizes, from one that binds none."""
    names, types, (body,) = loop["binds"], [x.tensor for x in loop.results], loop.regions
    varying = [*dict.fromkeys(n for x in types for n in x.shape if sizes.names(n) & {*names})]
    room = dict(zip(varying, _greatest(b, loop, varying), strict=True))
    padded = [x.with_shape(tuple(room.get(n, n) for n in x.shape)) for x in types]

    def packed(values: Sequence[Value]) -> list[Value]:
        held = _values_of(b, loop, [*map(sizes.symbol, names)], values)
        return [*_fitted(b, values, padded), *held]

    def unpacked(values: Sequence[Value]) -> list[Value]:
        for name, held in zip(names, values[len(types) :], strict=True):
            b.create(flow.BIND, [held], {"name": name, "clamp": True})
        return _fitted(b, values[: len(types)], types)

    initial, is_for = packed(flow.initial_of(loop)), loop.name == flow.FOR
    carried = [Value(x.type) for x in initial]
    with b.nested() as ops:
        renamed = Renaming(zip(flow.carried_by(loop), unpacked(carried), strict=True))
        for op in body.ops[:-1]:
            keep(b, op, renamed)
        b.create(flow.YIELD, packed(renamed.all(body.ops[-1].operands)))
    region = Block([*body.arguments[:is_for], *carried], ops)
    operands, stated = [*loop.operands[:is_for], *initial], {**loop.attributes, "binds": ()}
    return unpacked(b.create(loop.name, operands, stated, regions=[region]).results)
