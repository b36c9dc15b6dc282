"""Builds a kernel's regions, and hoists and shares the ops that cannot fail.

It runs no shape rule, which would double the time of this stage. The pass `legalize` verifies.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tensmith_dialect.attributes import Dense
from tensmith_dialect.errors import Location
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.types import TensorType, Type, element_in


class Placed(NamedTuple):
    """A value, and how many regions deep the innermost value lies that it depends on."""

    value: Value
    depth: int = 0
    lanes: int = 1


class Scopes:
    """An op with regions joins its block when they are complete. Until then, an op that is added to
    that block comes before it, which is how index arithmetic is hoisted."""

    def __init__(self) -> None:
        self.blocks: list[list[Op]] = [[]]
        self.depth = 0
        self.location: Location | None = None
        self.known: dict[Hashable, Placed] = {}
        self._keys: list[list[Hashable]] = [[]]  # what is forgotten when each block ends
        self._floor = 0  # nothing is hoisted out of a branch
        self._constants: dict[Hashable, Value] = {}

    def add(self, name: str, operands: Sequence[Value], /, *types: Type, **attributes: Any) -> Op:
        self.blocks[-1].append(op := Op(name, operands, attributes, types, (), self.location))
        return op

    def at_entry(self, op: Op) -> Value:
        self.blocks[0].append(op)
        return op.result

    def remember(self, key: Hashable, placed: Placed) -> Placed:
        """It is `known` for as long as it is in scope."""
        self.known[key] = placed
        self._keys[max(placed.depth, self._floor)].append(key)
        return placed

    def hoisted(
        self, name: str, operands: Sequence[Placed], type: Type, lanes: int, **attributes: Any
    ) -> Placed:
        """An op on one or two values, as far out as they allow, unless it is in scope already."""
        first, last = operands[0], operands[-1]
        key = name, first.value, last.value, element_in(type), lanes, *attributes.values()
        if found := self.known.get(key):
            return found
        depth = max(first.depth, last.depth)
        op = Op(name, [x.value for x in operands], attributes, (type,), (), self.location)
        self.blocks[max(depth, self._floor)].append(op)
        return self.remember(key, Placed(op.results[0], depth, lanes))

    def constant(self, bits: int | tuple[int, ...], type: Type) -> Value:
        """The same bits in every lane, or an integer for each."""
        if (found := self._constants.get((bits, type))) is None:
            if isinstance(bits, int):
                element = element_in(type)
                data = (bits % (1 << element.bits)).to_bytes(element.bytes, "little")
                op = Op(
                    "loop.constant", (), {"value": Dense(TensorType((), element), data)}, [type]
                )
            else:
                op = Op("loop.lanes", (), {"values": bits}, [type])
            found = self._constants[bits, type] = self.at_entry(op)
        return found

    def region(
        self, arguments: Sequence[Value], build: Callable[[], Sequence[Value]], is_branch: bool
    ) -> Block:
        """`build` adds the ops, and gives what they yield."""
        floor, location = self._floor, self.location
        self.blocks.append([])
        self._keys.append([])
        self.depth += 1
        self._floor = self.depth if is_branch else floor
        self.add("loop.yield", build())
        self.depth, self._floor, self.location = self.depth - 1, floor, location
        for key in self._keys.pop():
            self.known.pop(key, None)
        return Block(arguments, self.blocks.pop())

    def branch(self, condition: Value, *arms: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        regions = [self.region((), arm, is_branch=True) for arm in arms]
        types = [value.type for value in regions[0].ops[-1].operands]
        self.blocks[-1].append(op := Op("loop.if", [condition], {}, types, regions, self.location))
        return op.results
