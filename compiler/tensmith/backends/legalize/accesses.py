"""Loads and stores at symbolic offsets, to reads and writes through pointers.

Conditions that all lanes share become a branch, and the others a mask. Lanes that lie side by
side, in either direction, take one pointer. Any others take one each.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.legal import as_pointer, in_memory
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import PointerType, TensorType, Type, element_in, lanes_in

from .masks import Masks


class Accesses:
    def __init__(
        self, function: Function, masks: Masks, renamed: Mapping[Value, Value], aligned_bytes: int
    ) -> None:
        self.function, self.renamed, self.aligned_bytes = function, renamed, aligned_bytes
        self.masks, self.indices, self.b = masks, masks.indices, masks.indices.b

    def address(self, buffer: Value, offset: Size, lanes: int = 1) -> Var:
        """One pointer, or one for each lane if `offset` varies. A tile's addresses differ by
        constants, so what they share is remembered."""
        b, displacement = self.b, sizes.constant_term(offset)
        pointer: Var | None = b.known.get(key := (buffer, rest := offset - displacement, lanes))
        if pointer is None:
            start = self.renamed[buffer]  # buffers are all made at the entry
            pointer = b.here(start) if isinstance(start.type, PointerType) else Var(b, start, 0)
            for part in self.indices.by_depth(rest, lanes):
                pointer = self._moved(self.outside(buffer, offset, pointer), part)
            pointer = b.remember(key, self.base(buffer, offset, pointer))
        if not displacement:
            return pointer
        return self._moved(pointer, self.indices.number(displacement, self.indices.pointer_type))

    def _moved(self, pointer: Var, by: Var) -> Var:
        old, by = as_pointer(pointer.value.type), by.convert(self.indices.pointer_type)
        type = old if old.lanes >= by.lanes else PointerType(by.lanes, old.element, old.space)
        return self.b.pure("offset", (pointer, by), type)

    def outside(self, buffer: Value, offset: Size, pointer: Var) -> Var:
        """What an inner loop's part of an offset is added to, given one with the outer parts."""
        return pointer

    def base(self, buffer: Value, offset: Size, pointer: Var) -> Var:
        """What the constant in `offset` is added to, given a pointer that has all the rest."""
        return pointer

    def access(self, op: Op, stored: Var | None) -> list[Var]:
        """A load and its result, or a store of `stored` and nothing."""
        if not op["where"] and not self.aligned_bytes:
            return self._unguarded(op, stored)
        shared = [condition for condition in op["where"] if not self.indices.varies(condition)]
        by_lane = [condition for condition in op["where"] if condition not in shared]
        type = in_memory(op.result.type if stored is None else stored.value.type)
        size, results = element_in(type).bytes, list[Var]()
        for happens in self._whether(shared, results):
            if not happens:
                results[:] = (self._zeros(result.type) for result in op.results)
                continue
            unit, needs = self._wide_access(op, type, by_lane)
            for is_wide in self._whether(needs, results) if unit > 1 else [False]:
                where, align = ((), unit * size) if is_wide else (by_lane, size)
                if stored is None:
                    results[:] = [self._read(op, type, where, align)]
                else:
                    self.write(op, stored.convert(element_in(type)), where, align)
        return results

    def _unguarded(self, op: Op, stored: Var | None) -> list[Var]:
        type = in_memory(op.results[0].type if stored is None else stored.value.type)
        element = element_in(type)
        if stored is None:
            return [self._read(op, type, (), element.bytes)]
        self.write(op, stored.convert(element), (), element.bytes)
        return []

    def _whether(self, conditions: Sequence[Size], results: list[Var]) -> Iterable[bool]:
        return self.b.branch(self.masks.of(conditions), results) if conditions else [True]

    def _zeros(self, type: Type) -> Var:
        element = element_in(type)
        zero = Dense(TensorType((), element), bytes(element.bytes))
        return self.b.constant(zero, element, lanes_in(type))

    def _wide_access(self, op: Op, type: Type, where: Sequence[Size]) -> tuple[int, list[Size]]:
        """With `aligned_bytes`, a contiguous vector is one wide access if it is aligned and whole.
        Gives the elements that it is aligned to, and the conditions to test at run time."""
        lanes = lanes_in(type)
        if (unit := min(lanes & -lanes, self.aligned_bytes // element_in(type).bytes)) <= 1:
            return 1, []
        offset, *conditions = map(self.indices.line_of, (op["at"], *where))
        if offset is None or abs(offset[1]) != 1 or None in conditions:
            return 1, []

        def least(line: tuple[Size, int]) -> Size:
            return line[0] + min(line[1], 0) * (lanes - 1)

        needs = [-(least(offset) % unit), *map(least, filter(None, conditions))]
        if any(isinstance(need, int) and need < 0 for need in needs):
            return 1, []
        return unit, [need for need in needs if not isinstance(need, int)]

    def _read(self, op: Op, type: Type, where: Sequence[Size], align: int) -> Var:
        pointer, mask, backwards = self._locate(op, type, where)
        (x,) = self.b.effect("read", (pointer, *mask), type, align=align)
        return (x.reversed() if backwards else x).convert(element_in(op.result.type))

    def write(self, op: Op, x: Var, where: Sequence[Size], align: int) -> None:
        pointer, mask, backwards = self._locate(op, x.value.type, where)
        self.b.effect("write", (pointer, x.reversed() if backwards else x, *mask), align=align)

    def _locate(self, op: Op, type: Type, where: Sequence[Size]) -> tuple[Var, list[Var], bool]:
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
        if as_pointer(pointer.value.type).lanes == 1:
            pointer = self._moved(pointer, self.b.constant(0, indices.type, lanes))
        return pointer, mask or [self.masks.of((), lanes)], False
