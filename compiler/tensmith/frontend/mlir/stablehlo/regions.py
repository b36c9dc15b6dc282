"""Tells what the region of a reduction, a scatter or a sort computes."""

from __future__ import annotations

from collections.abc import Mapping

from tensmith.frontend.mlir.literals import Literal
from tensmith.frontend.mlir.nodes import Region, Ssa
from tensmith.frontend.mlir.translate import ELEMENTWISE, Translator
from tensmith_dialect.limits import MAX_NESTING
from tensmith_dialect.types import I1

_JOINS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
_ON_FLAGS = {"add": "max", "or": "max", "maximum": "max", "multiply": "min", "and": "min"}
# No pattern is longer, and a spelling can double with each op.
_LONGEST = 2000


def join_of(region: Region) -> str | None:
    """The graph op that a region is, if a reduction or a scatter can take that."""
    if len(region.arguments) != 2 or len(region.nodes) != 2:
        return None
    node, element = region.nodes[0], region.arguments[0].type.dtype
    if {*node.operands} != {*region.arguments} or [*region.results] != [*node.results]:
        return None
    name = node.name.removeprefix("stablehlo.")
    if element.is_complex:
        return "add" if name == "add" else None
    return ((_JOINS | _ON_FLAGS) if element is I1 else _JOINS).get(name)


def is_elementwise(region: Region) -> bool:
    return all(
        node.name in ELEMENTWISE and all(not x.type.shape for x in node.results)
        for node in region.nodes[:-1]
    )


def spellings(
    t: Translator, region: Region, names: Mapping[Ssa, str], depth: int = MAX_NESTING
) -> dict[Ssa, str]:
    """Each value as an expression in these names for the arguments, such as `GT(a,0)`.

    Two values with one spelling are computed alike. Where that is not sure, a value has none.
    """
    found = dict(names)
    for node in region.nodes[:-1]:
        t.count_node()
        found |= {x: text for x in node.operands if (text := _number(x))}
        if not all(x in found for x in node.operands):
            continue
        name, operands = node.name.removeprefix("stablehlo."), [found[x] for x in node.operands]
        if name == "func.call" and depth:
            callee = t.function(node["callee"])
            given = dict(zip(callee.arguments, operands, strict=True))
            inner = spellings(t, callee, given, depth - 1)
            pairs = zip(node.results, callee.results, strict=True)
            found |= {x: inner[y] for x, y in pairs if y in inner}
            continue
        if name == "compare":
            order = node.word("compare_type", "NOTYPE")
            name = node.word("comparison_direction") + "!" * (order == "TOTALORDER")
        elif node.attributes or node.regions or len(node.results) != 1:
            continue
        elif "convert" in name:
            name = "" if node.type == node.operands[0].type else name + node.type.text
        if len(text := f"{name}({','.join(operands)})" if name else operands[0]) < _LONGEST:
            found[node.results[0]] = text
    return found


def _number(x: Ssa) -> str | None:
    """A constant may stand outside the region."""
    value = x.node.get("value") if x.node and x.node.name == "stablehlo.constant" else None
    return value.text() if isinstance(value, Literal) and not x.type.shape else None
