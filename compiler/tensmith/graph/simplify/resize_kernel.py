"""Copies a loop function for a launch at other sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tensmith_dialect import sizes
from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.ir import Block, Function, Op, Value, fresh_name
from tensmith_dialect.ops.loop import passed_to
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import BufferType, Type

# These are in the names of the function that launches it.
_OUTSIDE = ("loop.operations", "loop.bytes")


def resized(kernel: Function, values: Mapping[str, Size], taken: Iterable[str]) -> Function:
    """`values` replace names of the launching function. The copy gets a name of its own."""
    stated, passed = kernel.attributes, kernel.attributes.get("loop.sizes", ())
    outer = [sizes.substitute(size, values) for size in passed_to(kernel)]
    inner, derived = dict(zip(passed, outer, strict=True)), dict[str, Size]()
    for name in (name for name in passed if name in stated.get("loop.derived", {})):
        own = fresh_name(name, sizes.names_of(outer), derived)
        inner[name], derived[own] = sizes.symbol(own), inner[name]
    attributes = {
        key: substitute_in(value, values if key in _OUTSIDE else inner)
        for key, value in stated.items()
    }
    attributes["loop.sizes"] = tuple(sorted(sizes.names_of(inner.values())))
    attributes |= {"loop.derived": derived} if "loop.derived" in stated else {}
    body = _block(kernel.body, inner, {})
    return replace(kernel, name=fresh_name(kernel.name, taken), body=body, attributes=attributes)


def _type(type: Type, values: Mapping[str, Size]) -> Type:
    if not isinstance(type, BufferType):
        return type
    return replace(type, count=sizes.substitute(type.count, values))


def _block(block: Block, values: Mapping[str, Size], renamed: dict[Value, Value]) -> Block:
    renamed.update({x: Value(_type(x.type, values), x.name) for x in block.arguments})
    ops = []
    for op in block.ops:
        name, attributes = op.name, substitute_in(dict(op.attributes), values)
        if name == "loop.size" and op["name"] in values:  # `legalize` spells it out again
            name, attributes = "loop.index", {"of": values[op["name"]]}
        regions = [_block(region, values, renamed) for region in op.regions]
        types = [_type(result.type, values) for result in op.results]
        ops.append(
            Op(name, map(renamed.__getitem__, op.operands), attributes, types, regions, op.location)
        )
        for old, new in zip(op.results, ops[-1].results, strict=True):
            renamed[old], new.name = new, old.name
    return Block([renamed[argument] for argument in block.arguments], ops)
