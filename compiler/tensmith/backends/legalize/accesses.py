"""Loads and stores at symbolic offsets, to reads and writes through pointers.

Conditions that all lanes share become a branch, and the others a mask. Lanes that lie side by
side, in either direction, take one pointer. Any others take one each.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.legal import as_pointer, in_memory
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import PointerType, Type, element_in, lanes_in

from .masks import Masks
from .scopes import Placed

# It takes the conditions that are left, and the alignment in bytes.
_Access: TypeAlias = Callable[[Sequence[Size], int], Sequence[Value]]


class Accesses:
    def __init__(
        self, function: Function, masks: Masks, renamed: Mapping[Value, Value], aligned_bytes: int
    ) -> None:
        self.function, self.renamed, self.aligned_bytes = function, renamed, aligned_bytes
        self.masks, self.indices, self.scopes = masks, masks.indices, masks.scopes

    def address(self, buffer: Value, offset: Size, lanes: int = 1) -> Value:
        """One pointer, or one for each lane if `offset` varies. A tile's addresses differ by
        constants, so what they share is remembered."""
        displacement = sizes.constant_term(offset)
        key = buffer, (rest := offset - displacement), lanes
        if (pointer := self.scopes.known.get(key)) is None:
            is_pointer = isinstance(buffer.type, PointerType)  # buffers are all made at the entry
            pointer = Placed(self.renamed.get(buffer, buffer), self.scopes.depth * is_pointer)
            for part in self.indices.by_depth(rest, lanes):
                pointer = self._moved(pointer, part)
            pointer = self.scopes.remember(key, self.base(buffer, offset, pointer))
        moved = self._moved(pointer, self.indices.number(displacement)) if displacement else pointer
        return moved.value

    def _moved(self, pointer: Placed, by: Placed) -> Placed:
        type, lanes = as_pointer(pointer.value.type), max(pointer.lanes, by.lanes)
        type = type if type.lanes == lanes else PointerType(lanes, type.element, type.space)
        return self.scopes.hoisted("loop.offset", (pointer, by), type, lanes)

    def base(self, buffer: Value, offset: Size, pointer: Placed) -> Placed:
        """What the constant in `offset` is added to, given a pointer that has all the rest."""
        return pointer

    def load(self, op: Op) -> Sequence[Value]:
        type = in_memory(wanted := op.result.type)

        def read(where: Sequence[Size], align: int) -> Sequence[Value]:
            pointer, mask, backwards = self._locate(op, type, where)
            value = self.scopes.add("loop.read", (pointer, *mask), type, align=align).result
            return [self._converted(self._reversed(value) if backwards else value, wanted)]

        return self._guarded(op, type, read)

    def store(self, op: Op, value: Value) -> None:
        type = in_memory(value.type)

        def write(where: Sequence[Size], align: int) -> Sequence[Value]:
            return self.write(op, self._converted(value, type), where, align)

        self._guarded(op, type, write)

    def write(self, op: Op, value: Value, where: Sequence[Size], align: int) -> Sequence[Value]:
        pointer, mask, backwards = self._locate(op, value.type, where)
        value = self._reversed(value) if backwards else value
        return self.scopes.add("loop.write", (pointer, value, *mask), align=align).results

    def _converted(self, value: Value, type: Type) -> Value:
        if value.type is type:
            return value
        return self.scopes.add("loop.convert", [value], type).result

    def _reversed(self, vector: Value) -> Value:
        order = tuple(range(lanes_in(vector.type)))[::-1]
        return self.scopes.add("loop.shuffle", (vector, vector), vector.type, lanes=order).result

    def _guarded(self, op: Op, type: Type, access: _Access) -> Sequence[Value]:
        shared = [condition for condition in op["where"] if not self.indices.varies(condition)]
        by_lane = [condition for condition in op["where"] if condition not in shared]
        if not shared:
            return self._at_once(op, type, by_lane, access)
        return self.scopes.branch(
            self.masks.of(shared, 1),
            lambda: self._at_once(op, type, by_lane, access),
            lambda: [self.scopes.constant(0, result.type) for result in op.results],
        )

    def _at_once(self, op: Op, type: Type, where: list[Size], access: _Access) -> Sequence[Value]:
        """With `aligned_bytes`, a contiguous vector is one wide access if it is aligned and whole.
        What the offset and the conditions leave open is decided at run time."""
        lanes, size = lanes_in(type), element_in(type).bytes
        if (unit := min(lanes & -lanes, self.aligned_bytes // size)) <= 1:
            return access(where, size)
        offset, *conditions = map(self.indices.line_of, (op["at"], *where))
        if offset is None or abs(offset[1]) != 1 or None in conditions:
            return access(where, size)

        def least(line: tuple[Size, int]) -> Size:
            return line[0] + min(line[1], 0) * (lanes - 1)

        needs = [-(least(offset) % unit), *map(least, filter(None, conditions))]
        if any(isinstance(need, int) and need < 0 for need in needs):
            return access(where, size)
        if not (undecided := [need for need in needs if not isinstance(need, int)]):
            return access((), unit * size)
        return self.scopes.branch(
            self.masks.of(undecided, 1),
            lambda: access((), unit * size),
            lambda: access(where, size),
        )

    def _locate(self, op: Op, type: Type, where: Sequence[Size]) -> tuple[Value, list[Value], bool]:
        """An access's pointer or pointers, its mask if any, and whether its lanes run backwards."""
        indices, lanes, at = self.indices, lanes_in(type), op["at"]
        if lanes == 1:
            if any(map(indices.varies, (at, *where))):
                raise CompileError("a scalar access cannot vary by lane")
            return self.address(op.operands[0], at), [], False
        first, step = indices.line_of(at) or (at, None)
        if step == -1:
            first -= lanes - 1
            where = [sizes.substitute(c, {LANE: lanes - 1 - sizes.symbol(LANE)}) for c in where]
        stored = None if op.results else element_in(type)
        mask = [self.masks.of(where, lanes, stored)] if where else []
        if step in (1, -1):
            return self.address(op.operands[0], first), mask, step == -1
        pointer = self.address(op.operands[0], at, lanes)
        if as_pointer(pointer.type).lanes == 1:
            zeros = indices.spread(indices.number(0), lanes)
            pointer = self._moved(Placed(pointer, self.scopes.depth), zeros).value
        return pointer, mask or [self.masks.of((), lanes)], False
