"""Copies ops with their size names replaced, for inlining and for fixing sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Symbol, substitute_in
from tensmith_dialect.builder import Builder, conditions_of
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import SizeConflict
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.loop import passed_to
from tensmith_dialect.pins import Pin, explain
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import TensorType

from .resize_kernel import resized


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
        raise SizeConflict(message, builder.location, explain(pins or {}, pinned))
    builder.require(changed)


def specialize_ops(
    builder: Builder,
    ops: Sequence[Op],
    renamed: dict[Value, Value],
    copy: Callable[[Op, Sequence[Value]], Sequence[Value]],
    values: Mapping[str, Size],
    pins: Mapping[str, Pin] | None = None,
) -> None:
    """Copies control flow itself, and hands each other op, with its new operands, to `copy`."""
    for op in ops:
        if not op.is_control_flow:
            results = copy(op, [renamed[operand] for operand in op.operands])
        else:
            results = _control_flow(builder, op, renamed, copy, values, pins)
        renamed.update(zip(op.results, results, strict=True))


def _control_flow(
    builder: Builder,
    op: Op,
    renamed: dict[Value, Value],
    copy: Callable[[Op, Sequence[Value]], Sequence[Value]],
    values: Mapping[str, Size],
    pins: Mapping[str, Pin] | None,
) -> Sequence[Value]:
    attributes = _attributes_under(op, values)
    types = [result.tensor.substitute(values) for result in op.results]

    def passed(old: Sequence[Value]) -> list[Value]:
        given = [renamed[x] for x in old]
        taken = flow.sizes_taken(attributes["binds"], types, [x.tensor.shape for x in given])
        return [as_type(builder, x, t.substitute(taken)) for x, t in zip(given, types, strict=True)]

    def copied(region: Block) -> Block:
        arguments = [Value(x.tensor.substitute(values), x.name) for x in region.arguments]
        renamed.update(zip(region.arguments, arguments, strict=True))
        *ops, end = region.ops
        with builder.nested() as inner:
            specialize_ops(builder, ops, renamed, copy, values, pins)
            _require_conditions(builder, end, values, pins, op)
            builder.create(flow.YIELD, passed(end.operands))
        return Block(arguments, inner)

    def branch(region: Block) -> Block:
        """One that cannot run at these sizes is no error, unless a call takes it."""
        try:
            return copied(region)
        except SizeConflict as error:
            empty = dict.fromkeys(attributes["binds"], 0)
            with builder.nested() as inner:
                builder.create(flow.FAIL, (), {"reason": error.message})
                builder.create(flow.YIELD, [_zeros(builder, x.substitute(empty)) for x in types])
            return Block((), inner)

    _require_conditions(builder, op, values, pins)
    initial = passed(flow.initial_of(op)) if op.name in flow.LOOPS else []
    operands = [renamed[x] for x in op.operands[: len(op.operands) - len(initial)]] + initial
    regions = [*map(branch if op.name == flow.IF else copied, op.regions)]
    builder.location = op.location
    results = builder.create(op.name, operands, attributes, types, regions).results
    for old, new in zip(op.results, results, strict=True):
        new.name = old.name
    return results


def _zeros(builder: Builder, type: TensorType) -> Value:
    return builder.graph("broadcast", builder.scalar(0, type.element), shape=type.shape)


def _attributes_under(op: Op, values: Mapping[str, Size]) -> dict[str, Any]:
    """A name that the op binds can only be replaced by another."""
    attributes: dict[str, Any] = substitute_in(dict(op.attributes), values)

    def renamed(name: str) -> str:
        return str(values.get(name, name))

    if attributes.get("binds"):
        attributes["binds"] = tuple(map(renamed, op["binds"]))
    for key in ["name"] if op.name == flow.BIND else ["index"] if op.name in flow.LOOPS else []:
        attributes[key] = attributes.get(key) and renamed(op[key])
    return attributes


def _require_conditions(
    builder: Builder,
    op: Op,
    values: Mapping[str, Size],
    pins: Mapping[str, Pin] | None,
    parent: Op | None = None,
) -> None:
    """They come from the op as it was written. Once a size has become a literal 1 it would
    broadcast, and a negative slice bound would count from the end."""
    builder.location, builder.discardable = op.location, {}
    for condition in conditions_of(op, builder.functions, parent):
        require_under(builder, condition, values, pins)


def specialize(
    builder: Builder,
    op: Op,
    operands: Sequence[Value],
    values: Mapping[str, Size],
    pins: Mapping[str, Pin] | None = None,
    **changes: Any,
) -> Sequence[Value]:
    """`op` under a substitution, after its conditions. A launch may add to `builder.functions`."""
    _require_conditions(builder, op, values, pins)
    if op.name == "graph.require":
        return ()
    if op.name == "loop.launch":
        changes["kernel"] = _kernel_under(builder, op["kernel"], values)
    if not values:
        return builder.keep(op, operands, fresh=True, **changes)
    types = [result.tensor.substitute(values) for result in op.results]
    attributes = {**_attributes_under(op, values), **changes}
    regions = [_specialize_region(region, values) for region in op.regions]
    copy = builder.create(op.name, operands, attributes, types, regions)
    for result, original in zip(copy.results, op.results, strict=True):
        result.name = original.name
    # Inference may now see more: a squeeze without axes would drop a size that has become 1.
    return [
        result if result.tensor.rank == type.rank else as_type(builder, result, type)
        for result, type in zip(copy.results, types, strict=True)
    ]


def _kernel_under(builder: Builder, name: str, values: Mapping[str, Size]) -> Symbol:
    """A loop function that is passed any of these sizes is copied, into the builder's functions."""
    kernel = builder.functions[name]
    used = sorted(sizes.names_of(passed_to(kernel)) & values.keys())
    changed = {x: values[x] for x in used if values[x] != sizes.symbol(x)}

    def copy() -> Symbol:
        function = resized(kernel, changed, builder.functions)
        builder.functions = {**builder.functions, function.name: function}
        return Symbol(function.name)

    return builder.shared((kernel, *changed.items()), copy) if changed else Symbol(name)


def as_type(builder: Builder, value: Value, type: TensorType) -> Value:
    """Sizes that are required to be equal can still be spelled differently."""
    if value.type == type:
        return value
    return builder.graph("reshape", value, shape=type.shape, allowzero=True)


def _specialize_region(region: Block, values: Mapping[str, Size]) -> Block:
    renamed = {old: Value(old.tensor.substitute(values), old.name) for old in region.arguments}
    builder, arguments = Builder(), list(renamed.values())
    specialize_ops(
        builder, region.ops, renamed, partial(specialize, builder, values=values), values
    )
    return Block(arguments, builder.ops)
