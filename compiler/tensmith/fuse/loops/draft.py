"""One kernel that gives some of a loop's results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from tensmith.analysis.cost import op_cycles
from tensmith.passes.discardable import NODES, nodes_of
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops.kernel import LOAD, STORE, WRITE
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, TensorType

from .exits import early_exit, facts_of, is_final
from .nest import Nest
from .region import Region, reached
from .rows import is_small
from .states import States
from .terms import STATE, NeedsAll, Term


class Draft:
    """Each result goes by its carried tensor. With `counts`, `count` is one more: the number of
    steps that each point took. The other arguments are those of `States`."""

    def __init__(
        self,
        nest: Nest,
        ranges: Ranges,
        carried: Sequence[Value],
        extents: Shape,
        steps: Value | None = None,
        counts: bool = False,
    ) -> None:
        self.nest, self.carried = nest, carried
        self.lanes = {f"$i{n}": extent for n, extent in enumerate(extents)}
        for name, extent in self.lanes.items():
            ranges = ranges.below(name, extent)
        self.states = s = States(nest, self.lanes, ranges, steps=steps)
        self.cells: dict[Value, list[tuple[Shape, Term]]] = {}  # of the results in registers
        self.count = Value(TensorType(extents, I64)) if counts else None
        self._ask_for_results()
        self._add_exits()
        written = (term for cells in self.cells.values() for _, term in cells)
        self.terms = reached(s.t, [*written, *self.loop.stores, *s.t.root.stores])

    def _ask_for_results(self) -> None:
        s, nest = self.states, self.nest
        steps, left = nest.loop.attributes.get("steps"), dict[Value, list[Size]]()
        for x in (x for x in self.carried if x in nest.rows):
            walk, s.stored[x] = nest.rows[x].walk, True
            if walk and steps is not None:
                rows = walk.rows_left(steps, x.tensor.shape[walk.axis], s.ranges)
                left[x], s.stored[x] = rows or [], rows is None
        self.loop = s.scope(nest.loop)
        for x in (x for x in self.carried if x not in nest.rows):
            result = nest.loop.results[nest.carried[x][1]]
            self.cells[x] = [(at, s.element(result, at)) for at in s.cells(x, x.tensor.shape)]
        done = set[Value]()
        s.close()
        while waiting := [x for x in s.stored if x not in done]:  # a load adds to them
            s.store_updates(waiting[0])
            s.close()
            done.add(waiting[0])
        for x, rows in left.items():
            if not s.stored[x]:
                s.store_rows(x, rows)
        if {*s.stored} - {
            x.source for scope in (s.t.root, *s.scopes.values()) for x in scope.stores
        }:
            raise NeedsAll("it updates no element of a tensor that it carries")

    def _add_exits(self) -> None:
        s, t = self.states, self.states.t
        for scope, live in s.live.items():
            if scope.stores or not is_final(t, scope, live):
                raise NeedsAll("it runs while any element is live, and finished ones may change")
        if self.count is not None:
            state = t.fresh(STATE, I64, self.loop, frozenset(self.lanes))
            self.loop.initial[state] = t.index(0)
            self.loop.next[state] = t.graph("add", state, t.index(1))
            self.cells[self.count] = [((*map(sizes.symbol, self.lanes),), t.result(state))]
        for scope in (x for x in s.scopes.values() if x.step):
            if scope.steps is not None and not scope.stores and (mask := early_exit(t, scope)):
                has_step = t.holds([scope.steps - 1 - sizes.symbol(scope.step)])
                scope.condition = t.graph("and", has_step, mask)
            if scope.condition:  # it holds in every step that is taken
                after = t.assuming([*scope.next.values()], scope, facts_of(scope.condition, True))
                scope.next.update(zip(scope.next, after, strict=True))

    @property
    def leaves_early(self) -> bool:
        return any(
            x.step and x.condition and x.steps is not None for x in self.states.scopes.values()
        )

    @property
    def repeats_work(self) -> bool:
        """Whether the points along a short axis compute each other's elements."""
        short = {name for name, extent in self.lanes.items() if is_small(extent)}
        places = Counter(x.source for x in self.terms if x.name == STATE and x.source)
        is_chosen = any(x.name == "kernel.holds" and x.mentions & short for x in self.terms)
        return is_chosen or any(n > 1 and x not in self.nest.rows for x, n in places.items())

    @property
    def cycles(self) -> int:
        """For one step of one point."""
        inside = (x for x in self.terms if x.name.startswith("graph.") and x.scope.parent)
        return sum(op_cycles(Op(x.name, (), {}, ())) for x in inside)

    @property
    def is_flat(self) -> bool:
        """Whether no step needs another, so that the step is one more axis."""
        written = {(x.source, x.attributes["at"]) for x in self.loop.stores}
        return (
            not (self.loop.condition or self.states.t.root.stores)
            and self.nest.loop.attributes.get("steps") is not None
            and all(self.nest.rows[x].walk for x in self.states.stored)
            and not any(x.name == STATE and x.scope is self.loop for x in self.terms)
            and all((x.source, x.attributes["at"]) in written for x in self.terms if x.name == LOAD)
        )

    def build(self, b: Builder, hosted: Collection[int]) -> dict[Value, Value]:
        """Appends the kernel, and gives its results. It answers for no node that is `hosted`."""
        s, root, extents = self.states, self.states.t.root, dict(self.lanes)
        results = [*s.stored, *self.cells]
        region = Region(s.t, self.terms, {x: at for at, x in enumerate(results)})
        body, ends = region.builders[root], dict(self.cells)
        if self.is_flat:
            steps = s.ranges.simplify(sizes.maximum(self.nest.loop["steps"], 0))
            extents = {self.loop.step: steps, **extents}
            region.builders[self.loop] = body
            if not (ends := self._as_writes()):
                region.store(self.loop)
        else:
            region.store(root)
            region.control_flow(self.loop)
        values = {x: [(at, region.value(term)) for at, term in cells] for x, cells in ends.items()}
        for x, cells in sorted(values.items(), key=lambda item: len(item[1]) == 1):
            for at, value in cells:
                name, more = (STORE, {"result": results.index(x)}) if cells[1:] else (WRITE, {})
                body.create(name, [value], {"at": at, **more})
        inputs, into = list(region.inputs.items()), []
        for x, is_in_place in s.stored.items():
            into.append(len(inputs) if is_in_place else -1)
            initial = self.nest.loop.operands[self.nest.carried[x][1]]
            inputs += [(initial, Value(initial.type))] * is_in_place
        nodes = sorted({node for op in s.used for node in nodes_of(op) if node not in hosted})
        b.location, b.discardable = self.nest.loop.location, {NODES: (*nodes,)} if nodes else {}
        kernel = b.create(
            "kernel.compute",
            [b.current(value) for value, _ in inputs],
            {
                "axes": [*extents],
                "extents": [*extents.values()],
                "into": into if any(s.stored.values()) else None,
            },
            [x.type for x in results],
            [Block([argument for _, argument in inputs], body.ops)],
        )
        return dict(zip(results, kernel.results, strict=True))

    def _as_writes(self) -> dict[Value, list[tuple[Shape, Term]]]:
        """A flat loop's stores, if each fills a result of its own."""
        stores, stored = self.loop.stores, self.states.stored
        if len(stores) > len(stored) or any(stored.values()):
            return {}
        return {
            x: [(y.attributes["at"], y.operands[0])] for x, y in zip(stored, stores, strict=True)
        }
