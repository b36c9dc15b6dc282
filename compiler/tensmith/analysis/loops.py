"""The loads and stores of a loop function, each with the iterations in which it runs.

Every loop is counted from 0 in steps of 1. `$task` and `$thread` are taken apart into the digits
that the function computes from them, so that its divisions cancel.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import LANE, TASK, THREAD, WORKERS
from tensmith_dialect.sizes import Call, Shape, Size
from tensmith_dialect.types import I64, element_in, lanes_in

from .bounds import Bounds
from .space import Index, Reference, Space

_SOME = "$barriers."  # starts the name of a count that is not followed


@dataclass(frozen=True)
class LoopAccess:
    op: Op
    reference: Reference
    # The barriers that its thread has passed. Accesses that differ in this cannot overlap in time.
    epoch: Size


@dataclass(frozen=True)
class LoopNest:
    tasks: tuple[str, ...]  # the indices that tell tasks apart,
    threads: tuple[str, ...]  # and those that tell a task's threads apart
    accesses: Mapping[Value, list[LoopAccess]]  # by buffer

    @staticmethod
    def of(function: Function, given: Space) -> LoopNest:
        scope, digits = _Scope(given), []
        for name, key in ((TASK, "loop.tasks"), (THREAD, "loop.threads")):
            before = len(scope.space.indices)
            if key in function.attributes:
                scope = _in_digits(scope, name, function.attributes[key], function.body)
            digits.append(tuple(index.name for index in scope.space.indices[before:-1]))
        walk = _Walk()
        walk.block(function.body, scope, 0)
        return LoopNest(digits[0], digits[1], walk.accesses)


@dataclass(frozen=True)
class _Scope:
    space: Space
    time: Shape = ()

    def resolve(self, size: Size) -> Size:
        """Digits are what the divisions of `$task` and `$thread` come to."""
        if sizes.names(size).isdisjoint((TASK, THREAD)):
            return size
        digits = {i.name: i.low for i in self.space.indices if i.name in (TASK, THREAD)}
        return self.space.ranges.simplify(sizes.substitute(size, digits))

    def naming(self, name: str, value: Size) -> _Scope:
        return self.within(self.space.over(Index(name, value, value)))

    def within(self, space: Space) -> _Scope:
        return replace(self, space=space)


def _divisors(size: Size, name: str) -> Iterator[Size]:
    for atom in sizes.atoms(size):
        if isinstance(atom, Call) and name in atom.names:
            if atom.function == "floordiv" and atom.left == sizes.symbol(name):
                yield atom.right
            else:
                yield from (*_divisors(atom.left, name), *_divisors(atom.right, name))


def _in_digits(scope: _Scope, name: str, count: Size, body: Block) -> _Scope:
    used = (size for op in body.walk() for size in sizes_in(dict(op.attributes)))
    divisors = {d for size in used for d in _divisors(size, name)}
    outer = scope.space.ranges
    counts: list[Size] = []
    stride: Size = 1
    for divisor in sorted(divisors, key=lambda d: (sizes.complexity(d), sizes.limit(d), str(d))):
        digit, uneven = sizes.divide(divisor, stride)
        fixed = all(n[0] != "$" or n == WORKERS for n in sizes.names(divisor))
        divides = isinstance(divisor, int) or sizes.divide(count, divisor)[1] == 0
        if uneven == 0 and fixed and divides and outer.nonnegative(digit):
            counts, stride = [digit, *counts], divisor
    top, uneven = sizes.divide(count, stride)
    counts = [top if uneven == 0 else sizes.ceildiv(count, stride), *counts]
    indices = [Index(f"{name}.{at}", 0, n - 1) for at, n in enumerate(counts)]
    value = sizes.linearize([sizes.symbol(index.name) for index in indices], counts)
    space = scope.space.over(*indices).where(*([] if uneven == 0 else [count - 1 - value]))
    return scope.within(space).naming(name, value)


@dataclass(frozen=True)
class _Touch:
    buffer: Value
    at: Size
    lanes: int
    where: Shape = ()
    writes: bool = False


def _touches(op: Op) -> list[_Touch]:
    """A copy counts where it starts. That it ends before anything reads it is not followed."""
    buffer, lane = op.operands[0], sizes.symbol(LANE)
    vector = VECTOR_BYTES // element_in(buffer.type).bytes
    match op.name:
        case "loop.load":
            return [_Touch(buffer, op["at"], lanes_in(op.result.type), op["where"])]
        case "loop.store":
            return [_Touch(buffer, op["at"], lanes_in(op.operands[1].type), op["where"], True)]
        case "loop.atomic":  # like a load, it needs a value there, and races with a store
            return [_Touch(buffer, op["at"], 1)]
        case "loop.load_matrices":
            return [_Touch(buffer, op["at"] + lane, vector)]
    return [
        _Touch(buffer, op["origin"] + lane, vector, (*op["where"], op["count"] - 1 - lane)),
        _Touch(op.operands[1], op["at"] + lane, vector, writes=True),
    ]


class _Walk:
    def __init__(self) -> None:
        self.accesses: dict[Value, list[LoopAccess]] = {}
        self.numbers = itertools.count()

    def block(self, block: Block, scope: _Scope, epoch: Size) -> Size:
        """Gives the epoch at its end."""
        for place, op in enumerate(block.ops):
            match op.name:
                case (
                    "loop.load" | "loop.store" | "loop.load_matrices" | "loop.copy" | "loop.atomic"
                ):
                    for touch in _touches(op):
                        self.access(op, touch, scope, place, epoch)
                case "loop.let":
                    scope = self.let(op, scope)
                case "loop.barrier":
                    epoch += 1
                case "loop.for" | "loop.repeat" | "loop.if":
                    epoch = self.nested(op, replace(scope, time=(*scope.time, place)), epoch)
        return epoch

    def access(self, op: Op, touch: _Touch, scope: _Scope, place: int, epoch: Size) -> None:
        if touch.lanes > 1:
            scope = scope.within(scope.space.below(LANE, touch.lanes))
        space = scope.space.where(*map(scope.resolve, touch.where))
        reference = Reference(space, (scope.resolve(touch.at),), touch.writes, (*scope.time, place))
        self.accesses.setdefault(touch.buffer, []).append(LoopAccess(op, reference, epoch))

    def let(self, op: Op, scope: _Scope) -> _Scope:
        found = Bounds(scope.space)[op.operands[0]]
        low, high = scope.resolve(found.low), scope.resolve(found.high)
        if LANE in sizes.names_of((low, high)):  # an access adds its own lanes, after this index
            low, high = I64.limits
        return scope.within(scope.space.over(Index(op["name"], low, high, opaque=low != high)))

    def nested(self, op: Op, scope: _Scope, epoch: Size) -> Size:
        # A body with barriers of its own starts a multiple of their number later in each step.
        barriers = [inner for r in op.regions for inner in r.walk() if inner.name == "loop.barrier"]
        each, direct = _barriers_divisor(op), all(x in op.regions[0].ops for x in barriers)
        if op.name == "loop.if":
            for region, space in zip(op.regions, self.branches(op, scope), strict=True):
                self.block(region, scope.within(space), epoch)
            return epoch + each * self.some_number()
        if op.name == "loop.repeat":  # the steps after the first touch nothing new
            self.block(op.regions[0], scope, epoch + each * self.some_number())
            return epoch + each * self.some_number()
        start = scope.resolve(op["start"])
        steps = sizes.ceildiv(scope.resolve(op["stop"]) - start, op["step"])
        name = f"{op['index']}.{next(self.numbers)}"
        step = sizes.symbol(name)
        inner = _Scope(scope.space.below(name, steps), (*scope.time, step))
        inner = inner.naming(op["index"], start + op["step"] * step)
        self.block(op.regions[0], inner, epoch + each * (step if direct else self.some_number()))
        return epoch + each * (sizes.maximum(steps, 0) if direct else self.some_number())

    def some_number(self) -> Size:
        return sizes.symbol(f"{_SOME}{next(self.numbers)}")

    def branches(self, op: Op, scope: _Scope) -> tuple[Space, Space]:
        unknown = replace(scope.space, partial=True)
        if (conditions := self.conditions(op.operands[0], scope)) is None:
            return unknown, unknown
        facts = tuple(map(scope.resolve, conditions))
        otherwise = scope.space.where(-1 - facts[0]) if len(facts) == 1 else unknown
        return scope.space.where(*facts), otherwise

    def conditions(self, value: Value, scope: _Scope) -> Shape | None:
        """The sizes of which none is negative exactly where an i1 is true."""
        if (op := value.op) is not None and op.name == "loop.holds":
            return tuple(op["where"])
        if (
            op is None
            or op.name != "loop.compare"
            or not element_in(op.operands[0].type).is_integer
        ):
            return None
        a, b = (Bounds(scope.space)[operand] for operand in op.operands)
        gap = a.low - b.low
        forms = {
            "lt": (-1 - gap,),
            "le": (-gap,),
            "gt": (gap - 1,),
            "ge": (gap,),
            "eq": (gap, -gap),
        }
        return forms.get(op["kind"]) if a.low == a.high and b.low == b.high else None


def _barriers_divisor(op: Op) -> int:
    """A number that divides the count of barriers in any one run of any of its regions."""
    own = (sum(inner.name == "loop.barrier" for inner in region.ops) for region in op.regions)
    nested = (_barriers_divisor(inner) for r in op.regions for inner in r.ops if inner.regions)
    return math.gcd(*own, *nested)


def in_epoch(access: LoopAccess, *owner: str) -> Reference:
    """The access with its epoch and these indices as further coordinates of its cell."""
    reference = access.reference
    counts = sorted(name for name in sizes.names(access.epoch) if name.startswith(_SOME))
    space = reference.space.over(*(Index(name, 0, I64.limits[1], opaque=True) for name in counts))
    cell = (*reference.cell, access.epoch, *map(sizes.symbol, owner))
    return replace(reference, space=space, cell=cell).pruned()
