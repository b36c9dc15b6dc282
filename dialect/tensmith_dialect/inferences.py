"""Remembers what shape rules have said, so that a repeated layer is checked only once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .attributes import Dense, identity
from .conditions import Condition
from .ir import Attributes
from .sizes import Expr
from .types import DType, Type

# Each layer has other node numbers, and no shape rule reads them.
_NODES = "plan.nodes"
# Values of these classes are equal only where they mean the same. True and 1.0 would equal 1.
_EXACT = frozenset((int, str, Expr, DType, Dense, type(None)))


class Inference(NamedTuple):
    """What follows from an op's name, its attributes and the types of its operands."""

    name: str
    attributes: Attributes
    types: Sequence[Type]
    conditions: Sequence[Condition]

    def attributes_for(self, given: Attributes) -> Attributes:
        """The normal form of attributes that have the same key."""
        normal = {**self.attributes}
        if _NODES in normal:
            normal[_NODES] = tuple(given[_NODES])
        return normal


Inferences: TypeAlias = dict[Hashable, Inference]


def inference_key(
    name: str, operands: Sequence[Type], given: Attributes, declared: Sequence[Type] | None
) -> Hashable:
    """For an op without regions. It differs wherever a check could, so it hides no error."""
    values = [_kinds(x) if key == _NODES else _exact(x) for key, x in given.items()]
    results = None if declared is None else tuple(declared)
    return name, tuple(operands), results, tuple(given), *values


def _kinds(value: Any) -> object:
    return frozenset(map(type, value)) if type(value) in (tuple, list) else _exact(value)


def _exact(value: Any) -> object:
    if (kind := type(value)) in _EXACT:
        return value
    if kind is tuple or kind is list:
        return tuple(value if _EXACT.issuperset(map(type, value)) else map(_exact, value))
    if kind is bool or kind is float:
        return kind, identity(value)
    return object()  # equal to nothing, so the rule is asked each time
