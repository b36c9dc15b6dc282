"""Which tensors share memory, and whether they are never needed at the same time.

A result can alias an operand's memory. That of a kernel with `into` does, a carried tensor
takes its initial value's, and a loop's result the carried tensor's. Such a chain is named by its
first value, the owner. The branches of a `graph.if` have to leave a result in one owner's memory:
either each gives it memory of its own, which is then the same, or all update the same tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from tensmith.passes.discardable import is_launch
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.flow import CONDITION, IF, LOOPS, YIELD, carried_by, yields_of
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import size_names


def aliases(op: Op) -> dict[int, Value]:
    """The positions of the operands whose memory `op` reuses, and the value that aliases each."""
    if op.name in LOOPS:
        return dict(enumerate(carried_by(op), len(op.operands) - len(op.results)))
    return {into: op.results[result] for result, into in overwritten(op.attributes).items()}


def users_in(ops: Iterable[Op]) -> defaultdict[Value, list[Op]]:
    """For each value, those of the ops that have it as an operand, in their order."""
    users = defaultdict[Value, list[Op]](list)
    for op in ops:
        for value in dict.fromkeys(op.operands):
            users[value].append(op)
    return users


def donations(function: Function) -> dict[Value, int]:
    """The donated arguments, each with the position of its result."""
    ports = zip(function.arguments, function.inputs, strict=True)
    return {argument: port.donate for argument, port in ports if port.donate is not None}


class Lifetimes:
    """Times are positions among the function's ops, which stand in the order in which they run.
    A loop or a branch starts at its own op, and ends at its last yield."""

    def __init__(self, function: Function) -> None:
        self.function, ops = function, function.ops
        self.donated, self.parents = donations(function), function.parents()
        self.time = {op: at for at, op in enumerate(ops)}
        self.loops = [op for op in ops if op.name in LOOPS]
        self.reads: dict[Value, list[int]] = {}
        self._owners: dict[Value, Value] = {}
        for op in ops:
            # A loop that ends at its condition gives the tensors that the step began with.
            for operand in (
                *op.operands,
                *(carried_by(self.parents[op]) if op.name == CONDITION else ()),
            ):
                self.reads.setdefault(operand, []).append(self.until(op, operand))
            for position, alias in aliases(op).items():
                self._owners[alias] = self.owner(op.operands[position])
            if op.name in LOOPS:
                self._owners.update(zip(op.results, map(self.owner, carried_by(op)), strict=True))
            elif op.name == YIELD and (branch := self.parents[op]).name == IF:
                self._join(branch, op)
        self.last_read = {value: max(times) for value, times in self.reads.items()}
        # When an owner's memory is needed for the last time.
        self.last_use = dict.fromkeys(function.arguments, -1)
        for value in (*function.arguments, *self._owners, *(x for op in ops for x in op.results)):
            needed = self.last_read.get(value, self.birth(value))
            self.last_use[self.owner(value)] = max(self.last_use.get(self.owner(value), -1), needed)

    def _join(self, branch: Op, end: Op) -> None:
        first, last = yields_of(branch)
        for at, result in enumerate(branch.results if end is last else ()):
            a, b = self.owner(first.operands[at]), self.owner(last.operands[at])
            if a is not b and self.is_local(first, at) and self.is_local(last, at):
                self._owners[b] = a
            if a is self.owner(b):
                self._owners[result] = a

    def is_local(self, end: Op, position: int) -> bool:
        """Whether what a branch yields there lies in memory that it has taken for that alone.
        An inner branch that owns its result has not yet agreed on any."""
        owners = [*map(self.owner, end.operands)]
        return (
            (maker := owners[position].op) is not None
            and maker.name != IF
            and self.birth(owners[position]) > self.time[self.parents[end]]
            and owners[position] not in owners[position + 1 :]
        )

    def owner(self, value: Value) -> Value:
        while value in self._owners:
            value = self._owners[value]
        return value

    def birth(self, value: Value) -> int:
        if value.op is None:
            return self.time[self.parents[value]] if value in self.parents else -1
        return self.end(value.op) if value.op.is_control_flow else self.time[value.op]

    def end(self, op: Op) -> int:
        return self.time[op.regions[-1].ops[-1]]

    def around(self, op: Op, value: Value) -> Iterator[Op]:
        """The loops and branches that hold `op`, but not where `value` comes from."""
        parent, home = self.parents.get(op), self.parents.get(value.op or value)
        while parent is not None and parent is not home:
            yield parent
            parent = self.parents.get(parent)

    def until(self, op: Op, operand: Value) -> int:
        """What a loop reads of the outside is needed until that loop has ended."""
        ends = (self.end(outer) for outer in self.around(op, operand) if outer.name != IF)
        return max(ends, default=self.time[op])

    def is_read_after(self, op: Op, value: Value) -> bool:
        """The other side of a branch does not come after it."""
        if self.last_read[value] <= (now := self.time[op]):
            return False
        # The branch that has made a value is left out of `around`, and only one side sees that.
        sides = ((self.time[yields_of(x)[0]], self.end(x)) for x in self.around(op, value))
        skipped = [range(middle + 1, end + 1) for middle, end in sides if now <= middle]
        return any(at > now and all(at not in x for x in skipped) for at in self.reads[value])

    def obstacle(self, op: Op, position: int, copied: Collection[int] = ()) -> str | None:
        """Why `op` may not overwrite an operand, if there is a reason. At the `copied` positions
        it gets copies."""
        value = op.operands[position]
        if (maker := value.op) is None:
            if value not in self.donated and value not in self.parents:
                return "it is an argument that is not donated"
        elif not (is_launch(maker) or maker.name == "kernel.compute" or maker.is_control_flow):
            return "it is a constant"
        if any(outer.name != IF for outer in self.around(op, value)):
            return "it comes from outside the loop, and each step needs it"
        if self.is_read_after(op, value):
            return "its old value is read later"
        if sum(x is value for at, x in enumerate(op.operands) if at not in copied) > 1:
            return "it is needed there twice"
        return None

    def rotations(self, loop: Op) -> list[list[Value]]:
        """Owners that trade memory after each step, each taking the next one's. A carried tensor
        takes that of its yield, and a yield in memory of its own takes what is left over."""
        pairs = zip(carried_by(loop), yields_of(loop)[0].operands, strict=True)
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

    @cached_property
    def on_heap(self) -> set[Value]:
        """The owners that get memory as the call goes, and not a place in the workspace: their size
        is not known before, or a branch that is not taken would have to pay for it."""
        later, optional = set(flow.run_time_names(self.function)), flow.in_branches(self.function)
        if not later and not optional:
            return set()
        found = {
            self.owner(value)
            for op in self.time
            for value in op.results
            if (names := size_names(value.type))
            if names & later or (op in optional and self.owner(value) is value)
        }
        rotations = [set(each) for loop in self.loops for each in self.rotations(loop)]
        while joining := [each for each in rotations if each & found and each - found]:
            found.update(*joining)
        return found

    @cached_property
    def launches_before(self) -> list[int]:
        """By time."""
        return list(accumulate(map(is_launch, self.time), initial=0))

    def launches_in(self, ops: Sequence[Op]) -> range:
        """The positions of the launches in a region."""
        return range(*(self.launches_before[self.time[op]] for op in (ops[0], ops[-1])))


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
        if op.name == IF and any(lifetimes.owner(result) is result for result in op.results):
            raise CompileError(f"{IF}: its branches leave a result in two places", op.location)
    tenants: dict[Hashable, Value] = {}
    rotating = lifetimes.rotating
    for value, place in places.items():
        if (tenant := tenants.get(place)) and (
            lifetimes.last_use[tenant] >= lifetimes.birth(value) or {tenant, value} & rotating
        ):
            cause = f"{value} takes {place} while {tenant} is live there"
            raise CompileError(cause, value.op.location if value.op else None)
        tenants[place] = value
