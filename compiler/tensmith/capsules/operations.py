"""Backend operations: what a capsule implements.

An operation has one meaning. An op whose meaning turns on an attribute or on its operands' types
maps to several, so that no capsule is ever asked for something that only looks like its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensmith_dialect.definition import Definition
from tensmith_dialect.ir import Op
from tensmith_dialect.ops import DEFINITIONS
from tensmith_dialect.ops.elementwise.complex import COMPLEX_ULPS, is_complex_formula

NO_KERNEL = (
    *("graph.constant", "graph.parameter", "graph.require", "graph.for", "graph.yield"),
    *("graph.audit", "graph.remark", "graph.schedule", "graph.pin"),
)
# The attribute that picks among an op's meanings.
_SELECTORS = {
    "graph.compare": "kind",
    "graph.gelu": "approximate",
    "graph.pad": "mode",
    "graph.reduce": "kind",
    "graph.resize": "mode",
    "graph.scan": "kind",
}
_RENAMED = {"gelu.none": "gelu.erf"}
# Ops that are one thing for floats and another for integers.
_BY_ELEMENT = {
    "graph.div": ("div.true", "div.truncating"),
    "graph.pow": ("pow.real", "pow.integer"),
}


@dataclass(frozen=True)
class Operation:
    name: str
    definition: Definition
    attributes: Mapping[str, Any] = field(default_factory=dict)  # that select it
    floats: bool | None = None  # whether it is only for floats, or only for integers
    is_complex: bool = False  # whether it is one of the formulas for complex numbers


def _operations_of(definition: Definition) -> list[Operation]:
    short = definition.name.removeprefix("graph.")
    if definition.name in _BY_ELEMENT:
        real, whole = _BY_ELEMENT[definition.name]
        return [
            Operation(real, definition, floats=True),
            Operation(whole, definition, floats=False),
        ]
    if selector := _SELECTORS.get(definition.name):
        names = {word: f"{short}.{word}" for word in definition.attributes[selector].choices}
        return [Operation(_RENAMED.get(n, n), definition, {selector: w}) for w, n in names.items()]
    if definition.name == "graph.mod":
        return [Operation("mod", definition, {"fmod": False})]
    if definition.name == "graph.matmul":
        return [Operation("matmul", definition), Operation("matvec", definition)]
    return [Operation(short, definition)]


_BY_OP = {
    name: _operations_of(definition)
    for name, definition in DEFINITIONS.items()
    if name.startswith("graph.") and name not in NO_KERNEL
}
_ON_COMPLEX = {
    name: Operation(f"{name.removeprefix('graph.')}.complex", DEFINITIONS[name], is_complex=True)
    for name in COMPLEX_ULPS
}
OPERATIONS: Mapping[str, Operation] = {
    o.name: o for group in (*_BY_OP.values(), _ON_COMPLEX.values()) for o in group
}


def operation_of(op: Op) -> Operation:
    if is_complex_formula(op):
        return _ON_COMPLEX[op.name]
    if op.name == "graph.mod" and op["fmod"]:
        return OPERATIONS["rem"]
    if op.name == "graph.matmul" and op.operands[1].tensor.rank == 1:
        return OPERATIONS["matvec"]
    return next(
        operation
        for operation in _BY_OP[op.name]
        if all(op[name] == value for name, value in operation.attributes.items())
        and operation.floats in (None, op.results[0].tensor.element.is_float)
    )
