"""Which tensors share memory, and whether they are never needed at the same time.

A result can alias an operand's memory. That of a kernel with `into` does, a carried tensor
takes its initial value's, and a loop's result the carried tensor's. Such a chain is named by its
first value, the owner.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import accumulate

from tensmith.passes.discardable import is_launch
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.flow import FOR, YIELD
from tensmith_dialect.support.lazy import cached_property


def carried_by(loop: Op) -> Sequence[Value]:
    """The carried tensors as a step sees them."""
    return loop.regions[0].arguments[1:]


def yield_of(loop: Op) -> Op:
    return loop.regions[0].ops[-1]


def aliases(op: Op) -> dict[int, Value]:
    """The positions of the operands whose memory `op` reuses, and the value that aliases each."""
    if op.name == FOR:
        return dict(enumerate(carried_by(op), 1))
    into = op.attributes.get("into") if op.name in ("kernel.compute", "loop.launch") else None
    return {} if into is None else {into: op.results[0]}


def donations(function: Function) -> dict[Value, int]:
    """The donated arguments, each with the position of its result."""
    ports = zip(function.arguments, function.inputs, strict=True)
    return {argument: port.donate for argument, port in ports if port.donate is not None}


class Lifetimes:
    """Times are positions among the function's ops, which stand in the order in which they run.
    A loop starts at its own op, and ends at its yield."""

    def __init__(self, function: Function) -> None:
        self.function, ops = function, function.ops
        self.donated, self.parents = donations(function), function.parents()
        self.time = {op: at for at, op in enumerate(ops)}
        self.loops = [op for op in ops if op.name == FOR]
        self.last_read: dict[Value, int] = {}
        self._owners: dict[Value, Value] = {}
        for op in ops:
            for operand in op.operands:
                self.last_read[operand] = max(
                    self.last_read.get(operand, 0), self.until(op, operand)
                )
            for position, alias in aliases(op).items():
                self._owners[alias] = self.owner(op.operands[position])
            if op.name == FOR:
                self._owners.update(zip(op.results, map(self.owner, carried_by(op)), strict=True))
        # When an owner's memory is needed for the last time.
        self.last_use = dict.fromkeys(function.arguments, -1)
        for value in (*function.arguments, *self._owners, *(x for op in ops for x in op.results)):
            needed = self.last_read.get(value, self.birth(value))
            self.last_use[self.owner(value)] = max(self.last_use.get(self.owner(value), -1), needed)

    def owner(self, value: Value) -> Value:
        return self._owners.get(value, value)

    def birth(self, value: Value) -> int:
        if value.op is None:
            return self.time[self.parents[value]] if value in self.parents else -1
        return self.time[yield_of(value.op) if value.op.name == FOR else value.op]

    def loop_of(self, value: Value) -> Op | None:
        """The loop in each of whose steps it is new."""
        return self.parents.get(value.op or value)

    def until(self, op: Op, operand: Value) -> int:
        """What a loop reads of the outside is needed until that loop has ended."""
        loop, home = self.parents.get(op), self.loop_of(operand)
        while loop is not None and loop is not home:
            op, loop = yield_of(loop), self.parents.get(loop)
        return self.time[op]

    def obstacle(self, op: Op, position: int, copied: Collection[int] = ()) -> str | None:
        """Why `op` may not overwrite an operand, if there is a reason. At the `copied` positions
        it gets copies."""
        value = op.operands[position]
        if (maker := value.op) is None:
            if value not in self.donated and value not in self.parents:
                return "it is an argument that is not donated"
        elif not (is_launch(maker) or maker.name in ("kernel.compute", FOR)):
            return "it is a constant"
        if self.loop_of(value) is not self.parents.get(op):
            return "it comes from outside the loop, and each step needs it"
        if self.last_read[value] != self.time[op]:
            return "its old value is read later"
        if sum(x is value for at, x in enumerate(op.operands) if at not in copied) > 1:
            return "it is needed there twice"
        return None

    def rotations(self, loop: Op) -> list[list[Value]]:
        """Owners that trade memory after each step, each taking the next one's. A carried tensor
        takes that of its yield, and a yield in memory of its own takes what is left over."""
        pairs = zip(carried_by(loop), yield_of(loop).operands, strict=True)
        takes = {self.owner(carried): self.owner(yielded) for carried, yielded in pairs}
        firsts = [owner for owner in takes if owner not in takes.values()]
        rotations = []
        for first in (*firsts, *takes):
            rotation = [first]
            while rotation[-1] in takes and (next := takes.pop(rotation[-1])) is not first:
                rotation.append(next)
            rotations += [rotation] * (len(rotation) > 1)
        return rotations

    @cached_property
    def rotating(self) -> set[Value]:
        return {x for loop in self.loops for rotation in self.rotations(loop) for x in rotation}


def loop_extents(lifetimes: Lifetimes) -> Iterator[tuple[Op, range, int]]:
    """Each loop as it begins, with the launches that it repeats and the number of loops inside."""
    ops = lifetimes.function.ops
    launches = list(accumulate(map(is_launch, ops), initial=0))  # before each op
    loops = list(accumulate((op.name == FOR for op in ops), initial=0))
    for loop in lifetimes.loops:
        first, end = lifetimes.time[loop] + 1, lifetimes.time[yield_of(loop)]
        yield loop, range(launches[first], launches[end]), loops[end] - loops[first]


def given_up(op: Op) -> Sequence[int]:
    """The positions of the operands that `op` has to have for itself."""
    return range(len(op.operands)) if op.name == YIELD else list(aliases(op))


def check_places(lifetimes: Lifetimes, places: Mapping[Value, Hashable]) -> None:
    """`places` has the owners, in the order of their births. A launch reads its operands while it
    writes, so they are live until it has ended."""
    for op in lifetimes.time:
        for position in given_up(op):
            if obstacle := lifetimes.obstacle(op, position):
                cause = f"{op.name} cannot overwrite {op.operands[position]}: {obstacle}"
                raise CompileError(cause, op.location)
    tenants: dict[Hashable, Value] = {}
    rotating = lifetimes.rotating
    for value, place in places.items():
        if (tenant := tenants.get(place)) and (
            lifetimes.last_use[tenant] >= lifetimes.birth(value) or {tenant, value} & rotating
        ):
            cause = f"{value} takes {place} while {tenant} is live there"
            raise CompileError(cause, value.op.location if value.op else None)
        tenants[place] = value
