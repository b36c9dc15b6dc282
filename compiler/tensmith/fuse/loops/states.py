"""What the kernel's loops carry, load and store.

An element of a carried tensor becomes a state: a scalar that the kernel's loop carries. Its next
value asks for more elements, and so perhaps for more states, until the set is closed. It closes if
a point of the kernel needs only its own place on the long axes, and any place on the short ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensmith.analysis.cost import op_cycles
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.kernel import LOAD, STORE
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I1

from .elements import Element, Elements, Rule, just, same
from .exits import clauses_of, facts_of
from .rows import is_small
from .sums import reduced
from .terms import STATE, Declined, NeedsAll, Scope, Term

_MAX_STATES = 64  # twice a register file


@dataclass
class States(Elements):
    """With `steps`, the outermost loop takes as many as that tensor says, and asks no condition."""

    steps: Value | None = None
    scopes: dict[Op, Scope] = field(default_factory=dict)  # of loops and branches
    live: dict[Scope, Term] = field(default_factory=dict)  # of a loop that any element keeps going
    # The carried tensors that it stores by rows, and whether in place, or else in every cell.
    stored: dict[Value, bool] = field(default_factory=dict)
    _states: dict[Element, Term] = field(default_factory=dict)
    _open: list[tuple[Term, Element]] = field(default_factory=list)

    def close(self) -> None:
        while self._open:
            state, following = self._open.pop(0)
            state.scope.next[state] = self.element(*following)

    def indices(self, shape: Shape, unrolled: frozenset[int] = frozenset()) -> list[Shape] | None:
        """The elements of a shape that one point has, if its other axes are the kernel's."""
        lanes, choices = list(self.lanes.items()), list[Sequence[Size]]()
        for axis, extent in enumerate(shape):
            if axis not in unrolled and lanes and lanes[0][1] == extent:
                choices.append([sizes.symbol(lanes.pop(0)[0])])
            elif isinstance(extent, int) and is_small(extent):
                choices.append(range(extent))
            else:
                return None
        return None if lanes else [*itertools.product(*choices)]

    def _rule(self, value: Value, index: Shape) -> Rule:
        if value in self.nest.carried:
            return self._carried(value, index)
        if (op := value.op) is None or op not in self.nest.ops or not op.is_control_flow:
            return super()._rule(value, index)
        if op.name == flow.IF:
            return self._chosen(op, value, index)
        carried = flow.carried_by(op)[op.results.index(value)]
        return self._unrolled(op, value, index) or just(self.t.result(self._state(carried, index)))

    # Loops and branches

    def scope(self, op: Op) -> Scope:
        if op in self.scopes:
            return self.scopes[op]
        t, parent = self.t, self._scope_around(op)
        scope = self.scopes[op] = Scope(parent, location=op.location)
        outer, t.floor = t.floor, self._branch_around(op)
        if op.name == flow.IF:
            scope.condition, scope.otherwise = self.element(op.operands[0]), Scope(parent)
        else:
            scope.step = f"$t{len(self.scopes) - 1}"
            t.scopes[scope.step] = scope
            if op.name == flow.REPEAT:
                scope.steps = self._size(op, op["steps"])
            elif op is self.nest.loop and self.steps is not None:
                scope.steps = self._position(self.steps, (), None)
            last = None if scope.steps is None else flow.last_step(scope.steps)
            self.ranges = self.ranges.between(scope.step, 0, last)
            if scope.steps is None:
                scope.condition = self._condition(op, scope)
        t.floor = outer
        return scope

    def _scope_around(self, op: Op, branches_only: bool = False) -> Scope:
        while op is not self.nest.loop and op in self.nest.ops:
            (op, side) = self.nest.parents[op]
            if op.name == flow.IF and _is_costly(op):
                return (self.scope(op).otherwise if side else None) or self.scope(op)
            if op.name != flow.IF and not branches_only:
                return self.scope(op)
        return self.t.root

    def _branch_around(self, op: Op | None) -> Scope:
        return self._scope_around(op, branches_only=True) if op else self.t.root

    def _condition(self, loop: Op, scope: Scope) -> Term:
        """The point's own. What is asked of any element is asked of the point's elements alone."""
        t, conjuncts = self.t, list[Term]()
        for clause in clauses_of(condition_of(loop)):
            shape = clause.tensor.tensor.shape
            own = self.indices(shape) if self.lanes else None
            if own is None and not all(map(is_small, shape)):
                raise NeedsAll("its condition depends on all elements")
            some = t.number(0, I1)
            for index in own or self._along(loop, shape):
                x = self.element(clause.tensor, index)
                if clause.bound is not None:
                    bound = self.element(clause.bound, (0,) * clause.bound.tensor.rank)
                    x = t.make("graph.compare", I1, x, bound, kind=clause.kind)
                some = t.graph("or", some, x if clause.truth else t.graph("not", x))
            if own is not None:
                if scope in self.live:
                    raise Declined("its condition asks two things of all elements")
                self.live[scope] = self._varying_part(some)
            conjuncts.append(some)
        return reduced(t, "min", I1, len(conjuncts), conjuncts)

    def _varying_part(self, mask: Term) -> Term:
        """any(a & s) is any(a) & s, where s is the same at every point."""
        parts = facts_of(mask, True)
        if all(x.names & self.lanes.keys() for x in parts):
            return mask
        own = [
            x if truth else self.t.graph("not", x)
            for x, truth in parts.items()
            if len(facts_of(x, truth)) == 1 and x.names & self.lanes.keys()
        ]
        return reduced(self.t, "min", I1, len(parts), own)

    def _chosen(self, op: Op, value: Value, index: Shape) -> Rule:
        t, at = self.t, op.results.index(value)
        sides = [(end.operands[at], index) for end in flow.yields_of(op)]
        if not _is_costly(op):
            return [(op.operands[0], ()), *sides], lambda terms: t.graph("select", *terms)

        def result(terms: Sequence[Term]) -> Term:
            scope = self.scope(op)
            assert scope.otherwise and scope.condition
            names = terms[0].names | terms[1].names | scope.condition.names
            state = t.fresh(STATE, value.tensor.element, scope, names)
            scope.next[state], scope.otherwise.next[state] = terms
            return t.result(state)

        return self._unrolled(op, value, index) or (sides, result)

    def _unrolled(self, op: Op, value: Value, index: Shape) -> Rule | None:
        """A choice among all places on an axis, if the index there is not known as `op` starts."""
        t, known = self.t, {*self.lanes, *(x.step for x in self._scope_around(op).chain)}
        for axis, (at, size) in enumerate(zip(index, value.tensor.shape, strict=True)):
            if sizes.names(at) & t.scopes.keys() - known:
                if not (isinstance(size, int) and is_small(size)):
                    raise Declined(
                        f"{_named(value)} is too long for registers, and a step indexes it"
                    )
                places = [(value, (*index[:axis], n, *index[axis + 1 :])) for n in range(size or 1)]

                def choose(terms: Sequence[Term], at: Size = at) -> Term:
                    chosen = terms[0]
                    for n, term in enumerate(terms[1:], 1):
                        chosen = t.graph("select", t.holds([at - n]), term, chosen)
                    return chosen

                return places, choose
        return None

    def _state(self, carried: Value, index: Shape, moves: bool = False) -> Term:
        """If it `moves`, its index follows the step: it then holds that step's element."""
        if (carried, index) in self._states:
            return self._states[carried, index]
        for at, size in zip(index, carried.tensor.shape, strict=True):
            is_own = sizes.as_atom(at) in self.lanes or not sizes.names(at) & self.lanes.keys()
            if not (is_own or is_small(size)):
                raise Declined(f"an element of {_named(carried)} depends on others on a long axis")
        op, position = self.nest.carried[carried]
        t, scope = self.t, self.scope(op)
        if (carried, index) in self._states:  # the loop's condition has asked for it
            return self._states[carried, index]
        if len(self._states) == _MAX_STATES:
            raise Declined("its state is too large for registers")
        names = sizes.names_of(index)
        state = self._states[carried, index] = t.fresh(
            STATE, carried.tensor.element, scope, names, source=carried
        )
        first, following = (
            tuple(sizes.substitute(at, {scope.step: step}) for at in index)
            for step in (0, sizes.symbol(scope.step) + 1)
        )
        if moves and self.stored.get(carried):
            scope.initial[state] = self._load(carried, first, t.root)
        else:
            scope.initial[state] = self.element(flow.initial_of(op)[position], first)
        self._open.append((state, (flow.yields_of(op)[0].operands[position], following)))
        return state

    def _carried(self, value: Value, index: Shape) -> Rule:
        op, position = self.nest.carried[value]
        if flow.yields_of(op)[0].operands[position] is value:
            return same(flow.initial_of(op)[position], index)
        if (rows := self.nest.rows.get(value)) is None:
            return self._unrolled(op, value, index) or just(self._state(value, index))
        scope, walk = self.scope(op), rows.walk
        step, is_in_place = sizes.symbol(scope.step), self.stored.get(value)
        if walk and walk.is_untouched(index[walk.axis], step, self.ranges) and not is_in_place:
            return same(flow.initial_of(op)[position], index)
        others = (at for axis, at in enumerate(index) if axis not in rows.stepped)
        if (
            walk
            and walk.is_recent(index[walk.axis], step)
            and not walk.is_untouched(index[walk.axis], step, self.ranges)
            and sizes.names_of(others).isdisjoint(self.t.scopes)
        ):
            return just(self._state(value, index, moves=True))
        if all(is_small(value.tensor.shape[axis]) for axis in rows.stepped) and not is_in_place:
            return self._unrolled(op, value, index) or just(self._state(value, index))
        return just(self._load(value, index, scope))

    # Rows in memory

    def cells(self, carried: Value, shape: Shape) -> list[Shape]:
        """Those of a carried tensor, or of its update, that one point has."""
        rows = self.nest.rows.get(carried)
        if (cells := self.indices(shape, rows.stepped if rows else frozenset())) is None:
            raise Declined(f"the rows of {_named(carried)} do not have the other results' shape")
        return cells

    def _load(self, carried: Value, index: Shape, scope: Scope) -> Term:
        rows, shape = self.nest.rows[carried], carried.tensor.shape
        row = tuple(1 if axis in rows.stepped else size for axis, size in enumerate(shape))
        for at, own in zip(index, self.cells(carried, row)[0], strict=True):
            if at != own and sizes.names_of((at, own)) & self.lanes.keys():
                raise Declined(f"an element of {_named(carried)} depends on others on a long axis")
        self.stored[carried] = True
        t, where = self.t, self.guards(index, shape)
        outer, t.floor = t.floor, scope
        load = t.make(LOAD, carried.tensor.element, source=carried, at=index, where=where)
        t.floor = outer
        return load

    def _store(self, scope: Scope, carried: Value, index: Shape, x: Term) -> None:
        how = {"at": index, "where": self.guards(index, carried.tensor.shape)}
        scope.stores.append(self.t.fresh(STORE, x.element, scope, x.names, [x], how, carried))

    def store_updates(self, carried: Value) -> None:
        scope = self.scope(self.nest.loop)
        for op in self.nest.rows[carried].updates:
            self.used.add(op)
            for index in self.cells(carried, op.operands[1].tensor.shape):
                self._store(
                    scope, carried, self.placed(op, index), self.element(op.operands[1], index)
                )

    def store_rows(self, carried: Value, rows: Sequence[Size]) -> None:
        """Those that no step writes, as they were at the start."""
        loop, position = self.nest.carried[carried]
        (axis,) = self.nest.rows[carried].stepped
        shape = (*carried.tensor.shape[:axis], 1, *carried.tensor.shape[axis + 1 :])
        for row, cell in itertools.product(rows, self.cells(carried, shape)):
            index = (*cell[:axis], row, *cell[axis + 1 :])
            self._store(self.t.root, carried, index, self.element(loop.operands[position], index))


def condition_of(loop: Op) -> Value:
    return next(op for op in loop.regions[0].ops if op.name == flow.CONDITION).operands[0]


def _named(value: Value) -> str:
    return f"%{value.name}" if value.name else f"a {value.type}"


def _is_costly(branch: Op) -> bool:
    """Whether running both sides would cost more than a mispredicted jump."""
    ops = [op for region in branch.regions for op in region.ops]
    return any(op.regions for op in ops) or sum(map(op_cycles, ops)) > 24
