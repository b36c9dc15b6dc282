"""Backend operations: what a capsule implements.

An operation has one meaning. An op whose meaning turns on an attribute or on its operands' types
maps to several, so that no capsule is ever asked for something that only looks like its own.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.definition import Definition
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import Promise
from tensmith_dialect.ops import DEFINITIONS
from tensmith_dialect.ops.foreign import FOREIGN


@dataclass(frozen=True)
class Operation:
    name: str
    definition: Definition
    promise: Promise


OPERATIONS: dict[str, Operation] = {}
for _op in (op for name, op in DEFINITIONS.items() if name.startswith("graph.")):
    for _promise in _op.promises:  # one that names an earlier op's operation stands for that
        _name = _op.operation_for(_promise)
        OPERATIONS.setdefault(_name, Operation(_name, _op, _promise))
# They have neither generated code nor a reference, so they are not among those.
FOREIGN_NODES = {
    name: Operation(name.removeprefix("foreign."), DEFINITIONS[name], *DEFINITIONS[name].promises)
    for name in FOREIGN
}


def operation_of(op: Op) -> Operation:
    if op.name in FOREIGN:
        return FOREIGN_NODES[op.name]
    definition = DEFINITIONS[op.name]
    return OPERATIONS[definition.operation_for(definition.promise_for(op))]
