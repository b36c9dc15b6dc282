"""A legal kernel's vectors as scalars, for a language whose threads are the lanes.

A vector is left only where an aligned access moves it at once. `loop.shuffle` then takes each lane
out of what was read, and `loop.pack` makes what is written.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from tensmith.loop.builder import LoopBuilder, Var
from tensmith.targets import Target
from tensmith_dialect.attributes import Dense
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.types import (
    I1,
    DType,
    PointerType,
    TensorType,
    Type,
    VectorType,
    element_in,
    lanes_in,
    with_lanes,
)

from .translate import translate

Lanes: TypeAlias = Sequence[Var]


def _scalars(type: Type) -> list[Type]:
    if isinstance(type, PointerType):
        return [PointerType(1, type.element, type.space)] * type.lanes
    return [type.element] * type.lanes if isinstance(type, VectorType) else [type]


def _flat(vectors: Sequence[Lanes]) -> list[Var]:
    return [x for lanes in vectors for x in lanes]


def _grouped(scalars: Sequence[Var], like: Sequence[Value]) -> list[Lanes]:
    rest = iter(scalars)
    return [[next(rest) for _ in _scalars(value.type)] for value in like]


def regrouped(lanes: Lanes, new: DType) -> Lanes:
    """The same bits as wider or narrower lanes, of which the first is the lowest."""
    old, word = lanes[0].element, new.unsigned
    lanes = [x.bitcast(old.unsigned) for x in lanes]
    if new.bits < old.bits:
        parts = [x >> at if at else x for x in lanes for at in range(0, old.bits, new.bits)]
        return [(x & 1).ne(0) if new is I1 else x.convert(word).bitcast(new) for x in parts]
    count = new.bits // old.bits
    parts = [x.convert(word) << at % count * old.bits for at, x in enumerate(lanes)]
    groups = (parts[at : at + count] for at in range(0, len(parts), count))
    return [reduce(operator.or_, group).bitcast(new) for group in groups]


def as_scalars(kernel: Function, index: DType, target: Target) -> Function:
    walk = _Scalars(LoopBuilder(target), index)
    walk.values |= {x: [walk.b.here(x)] for x in kernel.arguments}
    translate(kernel.body, walk.values, walk.op)
    return kernel.with_ops([*walk.b.ops, kernel.body.ops[-1]])


class _Scalars:
    def __init__(self, b: LoopBuilder, index: DType) -> None:
        self.b, self.index = b, index
        self.values: dict[Value, Lanes] = {}

    def region(self, block: Block) -> Block:
        arguments = [Value(type, x.name) for x in block.arguments for type in _scalars(x.type)]

        def build() -> list[Var]:
            given = _grouped([*map(self.b.here, arguments)], block.arguments)
            self.values.update(zip(block.arguments, given, strict=True))
            return _flat(translate(block, self.values, self.op))

        return self.b.body(arguments, build)

    def op(self, op: Op, operands: list[Lanes]) -> Sequence[Lanes]:
        b, name = self.b, op.name.removeprefix("loop.")
        b.location = op.location
        types = [type for x in op.results for type in _scalars(x.type)]
        values = (*op.operands, *op.results)
        if op.regions or all(len(_scalars(x.type)) == 1 for x in values):
            given, regions = [x.value for x in _flat(operands)], [*map(self.region, op.regions)]
            results = b.add(Op(op.name, given, op.attributes, types, regions, op.location))
            for new, old in zip(results, op.results, strict=False):
                new.name = None if op.regions else old.name
            return _grouped([*map(b.here, results)], op.results)
        match name:
            case "read":
                return [self.read(op, *operands)]
            case "write":
                self.write(op, *operands)
                return []
            case "lanes":
                return [[b.constant(x, element_in(types[0])) for x in op["values"]]]
            case "pack":
                return [_flat(operands)]
            case "shuffle":
                return [[_flat(operands)[at] for at in op["lanes"]]]
            case "splat":
                return [[operands[0][0]] * len(types)]
            case "any":
                return [[reduce(operator.or_, operands[0])]]
            case "bitcast" if len(types) != len(operands[0]):
                return [regrouped(operands[0], element_in(types[0]))]
        here = len(types) * [b.here(Value(I1)).depth]  # legalization has placed each op already
        lanes = ([x[at % len(x)] for x in operands] for at in range(len(types)))
        return [[b.pure(name, *x, **op.attributes) for x in zip(lanes, types, here, strict=True)]]

    def pieces(self, op: Op, pointers: Lanes, type: Type, is_masked: bool) -> list[tuple[Var, int]]:
        """The pointer and the number of lanes of each access."""
        if len(pointers) > 1:
            return [(pointer, 1) for pointer in pointers]
        b, lanes, pointer = self.b, lanes_in(type), as_pointer(pointers[0].value.type)
        width = 1 if is_masked else min(op["align"] // element_in(type).bytes, lanes & -lanes)
        steps = (b.constant(at, self.index) for at in range(width, lanes, width))
        later = (b.effect("offset", (pointers[0], step), pointer)[0] for step in steps)
        return [(x, width) for x in (pointers[0], *later)]

    def read(self, op: Op, pointers: Lanes, mask: Lanes = ()) -> Lanes:
        b, element, lanes = self.b, element_in(op.result.type), list[Var]()
        zero = Dense(TensorType((), element), bytes(element.bytes))
        for at, (pointer, width) in enumerate(
            self.pieces(op, pointers, op.result.type, bool(mask))
        ):
            got = [b.constant(zero, element)] if mask else []
            for happens in b.branch(mask[at], got) if mask else [True]:
                type, align = with_lanes(element, width), width * element.bytes
                got[:] = b.effect("read", [pointer], type, align=align) if happens else got
            lanes += got if width == 1 else (b.shuffle(got[0], got[0], [n]) for n in range(width))
        return lanes

    def write(self, op: Op, pointers: Lanes, lanes: Lanes, mask: Lanes = ()) -> None:
        b, type = self.b, op.operands[1].type
        for at, (pointer, width) in enumerate(self.pieces(op, pointers, type, bool(mask))):
            own, element = lanes[at * width : (at + 1) * width], element_in(type)
            x = b.pure("pack", own, with_lanes(element, width)) if width > 1 else own[0]
            for happens in b.branch(mask[at]) if mask else [True]:
                if happens:
                    b.effect("write", (pointer, x), align=width * element.bytes)
