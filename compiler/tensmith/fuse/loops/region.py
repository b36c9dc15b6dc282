"""Terms as the ops of a `kernel.compute`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.kernel import LOAD, STORE
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import TensorType

from .terms import RESULT, STATE, Scope, Term, Terms


def reached(t: Terms, roots: Iterable[Term]) -> dict[Term, None]:
    """The terms that these need, in any step."""
    found, waiting = dict[Term, None](), list(roots)
    while waiting:
        if (term := waiting.pop()) not in found:
            found[term] = None
            waiting += _needs(t, term)
            if term.name == STATE:
                waiting += _around(t, term.scope, [term])
            elif term.name == STORE:
                waiting += _around(t, term.scope, [])
    return found


def _needs(t: Terms, term: Term) -> list[Term]:
    return [*term.operands, *(t.lets[name] for name in sorted(term.mentions & t.lets.keys()))]


def _around(t: Terms, scope: Scope, states: Sequence[Term]) -> Iterator[Term]:
    """What a loop or a branch needs to give these states."""
    for table in (scope.initial, scope.next, scope.otherwise.next if scope.otherwise else {}):
        yield from (table[state] for state in states if state in table)
    yield from filter(None, [scope.condition, *scope.stores])
    yield from (t.lets[x] for x in sorted(sizes.names(scope.steps or 0) & t.lets.keys()))


class Region:
    """`results` has the position of each stored tensor."""

    def __init__(self, t: Terms, needed: Iterable[Term], results: Mapping[Value, int]) -> None:
        self.t, self.results = t, results
        self.states = sorted((x for x in needed if x.name == STATE), key=lambda x: x.number)
        self.builders = {t.root: Builder()}
        self.inputs: dict[Value, Value] = {}
        self.values: dict[Term, Value | None] = {}

    def value(self, wanted: Term) -> Value:
        self.emit(wanted)
        found = self.values[wanted]
        assert found is not None
        return found

    def emit(self, wanted: Term) -> None:
        """Each op goes to the end of its own scope, which is still open."""
        stack = [wanted]
        while stack:
            if (term := stack.pop()) in self.values:
                continue
            if term.name == RESULT:
                self.control_flow(term.operands[0].scope)
            elif missing := [x for x in _needs(self.t, term) if x not in self.values]:
                stack += [term, *reversed(missing)]
            else:
                self.values[term] = self._create(term)

    def _create(self, term: Term) -> Value | None:
        b, attributes = self.builders[term.scope], dict(term.attributes)
        operands = [*map(self.value, term.operands)]
        if term.source is not None and term.name in (LOAD, STORE):
            attributes["result"] = self.results[term.source]
        elif term.source is not None:
            operands = [self.inputs.setdefault(term.source, Value(term.source.type))]
        if "where" in attributes and term.source is not None:
            attributes["where"] += self._unstated_bounds(term)
        b.location, types = term.location, [_scalar(term)] if term.name == LOAD else None
        return next(iter(b.create(term.name, operands, attributes, types).results), None)

    def _unstated_bounds(self, access: Term) -> Shape:
        """A counted loop that ends early becomes a graph.while, whose step has no bound."""
        loops = (x for x in access.scope.chain if x.condition and x.step in access.mentions)
        return tuple(x.steps - 1 - sizes.symbol(x.step) for x in loops if x.steps is not None)

    def control_flow(self, scope: Scope) -> None:
        assert scope.parent is not None
        t, states = self.t, [x for x in self.states if x.scope is scope]
        for name in sorted(sizes.names(scope.steps or 0) & t.lets.keys()):
            self.emit(t.lets[name])
        attributes: dict[str, Size | str | None]
        if scope.otherwise and scope.condition:
            name, operands, attributes = flow.IF, [self.value(scope.condition)], {}
            regions = [self._block(side, states, []) for side in (scope, scope.otherwise)]
        else:
            operands, attributes = (
                [self.value(scope.initial[x]) for x in states],
                {"index": scope.step},
            )
            name = flow.WHILE if scope.condition else flow.REPEAT
            attributes |= {} if scope.condition else {"steps": scope.steps}
            regions = [self._block(scope, states, [Value(_scalar(x)) for x in states])]
        b = self.builders[scope.parent]
        b.location = scope.location
        op = b.create(name, operands, attributes, None, regions)
        for state, result in zip(states, op.results, strict=True):
            self.values[t.result(state)] = result

    def _block(self, scope: Scope, states: Sequence[Term], carried: Sequence[Value]) -> Block:
        b = self.builders[scope] = Builder()
        self.values.update(zip(states, carried, strict=False))
        if scope.step and scope.condition:
            b.create(flow.CONDITION, [self.value(scope.condition)])
        following = [self.value(scope.next[state]) for state in states]
        self.store(scope)
        b.create(flow.YIELD, following)
        return Block(carried, b.ops)

    def store(self, scope: Scope) -> None:
        """A load gives what a cell held as the step began, so all of them come first."""
        for term in (x for store in scope.stores for x in _needs(self.t, store)):
            self.emit(term)
        for store in scope.stores:
            self.emit(store)


def _scalar(term: Term) -> TensorType:
    return TensorType((), term.element)
