"""Copies ops with their size names replaced, for inlining and for fixing sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.builder import Builder, conditions_of, origin_of_conditions
from tensmith_dialect.definition import Condition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops.flow import COUNT, YIELD
from tensmith_dialect.ops.loop import passed_to
from tensmith_dialect.pins import Pin, explain
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import TensorType


def require_under(
    builder: Builder,
    condition: Condition,
    values: Mapping[str, Size],
    pins: Mapping[str, Pin] | None,
) -> None:
    """`pins` has the reasons for `values`, unless those are a call's."""
    left, right = (sizes.substitute(side, values) for side in (condition.left, condition.right))
    names = sorted(filter(values.__contains__, sizes.names_of((condition.left, condition.right))))
    pinned = () if pins is None else tuple(dict.fromkeys((*condition.pinned, *names)))
    changed = Condition(left, condition.relation, right, condition.reason, pinned)
    if changed.decide() is False:
        fixed = ", ".join(f"{name} = {values[name]}" for name in names)
        message = f"{condition.reason}: {condition} fails for {fixed}"
        raise CompileError(message, builder.location, explain(pins or {}, pinned))
    builder.require(changed)


def specialize_ops(
    builder: Builder,
    ops: Sequence[Op],
    renamed: dict[Value, Value],
    copy: Callable[[Op, Sequence[Value]], Sequence[Value]],
    values: Mapping[str, Size],
    pins: Mapping[str, Pin] | None = None,
) -> None:
    """Copies loops itself, and hands each other op, with its new operands, to `copy`."""
    for op in ops:
        operands = [renamed[operand] for operand in op.operands]
        if not op.is_control_flow:
            renamed.update(zip(op.results, copy(op, operands), strict=True))
            continue
        _require_conditions(builder, op, values, pins)
        (body,), types = op.regions, [COUNT, *(x.tensor for x in operands[1:])]
        arguments = [Value(type, old.name) for type, old in zip(types, body.arguments, strict=True)]
        renamed.update(zip(body.arguments, arguments, strict=True))
        with builder.nested() as inner:
            specialize_ops(builder, body.ops[:-1], renamed, copy, values, pins)
            builder.location, yielded = body.ops[-1].location, body.ops[-1].operands
            pairs = zip(yielded, types[1:], strict=True)
            builder.create(YIELD, [as_type(builder, renamed[x], type) for x, type in pairs])
        builder.location = op.location
        loop = builder.create(op.name, operands, op.attributes, regions=[Block(arguments, inner)])
        for old, new in zip(op.results, loop.results, strict=True):
            renamed[old], new.name = new, old.name


def _require_conditions(
    builder: Builder, op: Op, values: Mapping[str, Size], pins: Mapping[str, Pin] | None
) -> None:
    """They come from the op as it was written. Once a size has become a literal 1 it would
    broadcast, and a negative slice bound would count from the end."""
    builder.location, builder.discardable = origin_of_conditions(op), {}
    for condition in conditions_of(op, builder.functions):
        require_under(builder, condition, values, pins)


def specialize(
    builder: Builder,
    op: Op,
    operands: Sequence[Value],
    values: Mapping[str, Size],
    pins: Mapping[str, Pin] | None = None,
    **changes: Any,
) -> Sequence[Value]:
    """`op` under a substitution, after its conditions."""
    _require_conditions(builder, op, values, pins)
    if op.name == "graph.require":
        return ()
    is_lowered = op.name == "loop.launch"
    if is_lowered and not values.keys().isdisjoint(_names_in_launch(builder, op)):
        raise CompileError("sizes cannot be fixed or renamed after lowering", op.location)
    if is_lowered or not values:
        return builder.keep(op, operands, fresh=True, **changes)
    types = [result.tensor.substitute(values) for result in op.results]
    attributes = {**substitute_in(dict(op.attributes), values), **changes}
    regions = [_specialize_region(region, values) for region in op.regions]
    copy = builder.create(op.name, operands, attributes, types, regions)
    for result, original in zip(copy.results, op.results, strict=True):
        result.name = original.name
    # Inference may now see more: a squeeze without axes would drop a size that has become 1.
    return [
        result if result.tensor.rank == type.rank else as_type(builder, result, type)
        for result, type in zip(copy.results, types, strict=True)
    ]


def _names_in_launch(builder: Builder, launch: Op) -> set[str]:
    """A size that was fixed before lowering is not among them, though a condition still has it."""
    shapes = (size for value in (*launch.operands, *launch.results) for size in value.tensor.shape)
    return set(sizes.names_of((*shapes, *passed_to(builder.functions[launch["kernel"]]))))


def as_type(builder: Builder, value: Value, type: TensorType) -> Value:
    """Sizes that are required to be equal can still be spelled differently."""
    if value.type == type:
        return value
    return builder.graph("reshape", value, shape=type.shape, allowzero=True)


def _specialize_region(region: Block, values: Mapping[str, Size]) -> Block:
    renamed = {old: Value(old.tensor.substitute(values), old.name) for old in region.arguments}
    builder, arguments = Builder(), list(renamed.values())
    for op in region.ops:
        operands = [renamed[operand] for operand in op.operands]
        renamed.update(zip(op.results, specialize(builder, op, operands, values), strict=True))
    return Block(arguments, builder.ops)
