"""What tells one kernel from another."""

from __future__ import annotations

import hashlib

from tensmith.targets import Target
from tensmith_dialect.attributes import identity
from tensmith_dialect.ir import Op

# Attributes that tuning records of version 1 did not know. They count only where they are set.
_LATER = {
    ("kernel.winograd", "instruction"),
    ("kernel.attend", "partial"),
    ("kernel.contract", "in_tiles"),
    ("routine.scatter", "atomic"),
}


def _stated(op: Op) -> dict[str, object]:
    return {key: x for key, x in op.meaning.items() if x or (op.name, key) not in _LATER}


def structure_of(op: Op) -> object:
    """A key that is equal for kernels that compute the same thing in the same way."""
    inner = list(op.regions[0].walk())
    arguments = (value for x in (op, *inner) for block in x.regions for value in block.arguments)
    values = (*arguments, *(value for x in inner for value in x.results))
    numbers = {value: at for at, value in enumerate(values)}
    ops = tuple((x.name, identity(_stated(x)), *map(numbers.get, x.operands)) for x in inner)
    return ops, identity(op.meaning), *(value.type for value in (*op.operands, *op.results))


def fingerprint(op: Op, target: Target) -> str:
    """What a tuning record knows a kernel by, in any process and any program."""
    return hashlib.sha256(repr((target.name, structure_of(op))).encode()).hexdigest()[:32]
