"""Reads loops and branches: the sizes that they bind, and a `graph.for`'s start and step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lark import Token

from tensmith_dialect import sizes
from tensmith_dialect.attributes import STRING
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, TensorType, Type, element_in

from .syntax import Region, Statement
from .type_syntax import OpenTensor

if TYPE_CHECKING:
    from .body_reader import BodyReader


def read_control_flow(
    reader: BodyReader,
    statement: Statement,
    name: str,
    operands: list[Value],
    attributes: dict[str, Any],
    declared: Sequence[Type | OpenTensor],
) -> Sequence[Value]:
    """It binds the sizes in its types that are not in scope."""
    if name == flow.IF:
        regions = [reader.region(region, reader.inside(region)) for region in statement.regions]
        types = _joined(reader, regions, declared)
    else:
        regions = [_body(reader, statement, x, operands, attributes) for x in statement.regions]
        types = [x.type for region in regions for x in region.arguments[name == flow.FOR :]]
    attributes.setdefault("binds", reader.unknown_in(types))
    op = reader.builder.create(name, operands, attributes, types, regions)
    reader.check_signature(statement, operands, op.results)
    return op.results


def _joined(
    reader: BodyReader, branches: Sequence[Block], declared: Sequence[Type | OpenTensor]
) -> list[Type]:
    """A result's size is the one that is written, else the branches', else a new one."""
    yielded = [[x.type for x in region.ops[-1].operands] for region in branches if region.ops]
    names: dict[tuple[Size, ...], Size] = defaultdict(lambda: sizes.symbol(next(reader.fresh)))

    def join(written: Size | None, *given: Size) -> Size:
        is_shared = len(set(given)) == 1 and sizes.names(given[0]) <= reader.known
        return written if written is not None else given[0] if is_shared else names[given]

    types: list[Type] = []
    for at, sides in enumerate(zip(*yielded, strict=False)):
        shapes = [side.shape for side in sides if isinstance(side, TensorType)]
        stated = declared[at] if at < len(declared) else None
        written = stated.shape if isinstance(stated, TensorType | OpenTensor) else ()
        if len(shapes) < len(sides) or len({*map(len, shapes)}) > 1:
            return []  # the shape rule says what is wrong
        open = written if len(written) == len(shapes[0]) else [None] * len(shapes[0])
        types.append(TensorType(tuple(map(join, open, *shapes)), element_in(sides[0])))
    return types if len({*map(len, yielded)}) == 1 else []


def _body(
    reader: BodyReader,
    loop: Statement,
    region: Region,
    operands: list[Value],
    attributes: Mapping[str, Any],
) -> Block:
    """With a start or a step, a `graph.for` counts from 0 all the same: the count among its
    `operands` and the index in its body are then computed."""
    inner, counting = reader.inside(region), loop.counting
    arguments = [*map(inner.argument, region.arguments)]
    for (_, written), operand in zip(region.inferred, operands, strict=False):
        type = operand.type if written is None else reader.text.type(written)
        arguments.append(Value(reader.closed(type) if isinstance(type, OpenTensor) else type))
    inner.known.update(
        reader.unknown_in([x.type for x in arguments]), [attributes.get("index", "")]
    )
    named = arguments[len(region.arguments) :]
    if counting is not None:
        start, step = (_counter(reader, x) if x else None for x in (counting.start, counting.step))
        operands[0] = reader.text.at(
            loop.name, _step_count, reader.builder, start, operands[0], step
        )
        named[0] = _counted_index(inner.builder, named[0], start, step)
        stated = reader.text.known_table(counting.table, {"graph.size": STRING}, "a loop's index")
        for name in stated.values():
            inner.as_size(named[0], name)
    for (token, _), value in zip(region.inferred, named, strict=True):
        inner.define(token, str(token), value)
    return reader.region(region, inner, arguments)


def _counter(reader: BodyReader, token: Token) -> Value:
    (value,) = reader.operands(Statement(token, [token], [], [], None), {0: I64}, ())
    if value.type != flow.COUNT:
        raise reader.text.error(token, f"a loop counts in {flow.COUNT}, not in {value.type}")
    return value


def _step_count(b: Builder, start: Value | None, stop: Value, step: Value | None) -> Value:
    """The length of Python's `range`, or a negative number for an empty one."""
    span = stop if start is None else b.graph("sub", stop, start)
    if step is None:
        return span
    if step.op is not None and step.op.name == "graph.constant":
        if (number := int(step.op["value"].array())) == 0:
            raise CompileError("a loop's step cannot be 0")
        sign: Value | int = 1 if number > 0 else -1
    else:
        sign = b.graph("sign", step)
    # Division truncates, and by 0 it gives no steps.
    return b.graph("div", b.graph("sub", b.graph("add", span, step), sign), step)


def _counted_index(b: Builder, number: Value, start: Value | None, step: Value | None) -> Value:
    moved = number if step is None else b.graph("mul", number, step)
    return moved if start is None else b.graph("add", moved, start)
