"""A kernel's scalars before they are ops. Equal terms are one object, so a proof can compare them,
and each stands in the outermost loop that it can."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense, identity, sizes_in
from tensmith_dialect.errors import Location
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I64, DType

STATE, RESULT, LET = "state", "result", "kernel.let"


class Declined(Exception):
    """Why a loop stays on the host."""


class NeedsAll(Declined):
    """A point cannot tell by itself when the loop ends."""


@dataclass(eq=False)
class Scope:
    """The kernel's own region, a loop in it, or a branch.

    A loop ends after `steps`, or when its `condition` is false, whichever it has and comes first.
    A branch runs on its `condition`, and its results are its states' `next`, or `otherwise`'s.
    """

    parent: Scope | None = None
    step: str = ""
    steps: Size | None = None
    condition: Term | None = None
    otherwise: Scope | None = None
    location: Location | None = None
    initial: dict[Term, Term] = field(default_factory=dict)  # by state
    next: dict[Term, Term] = field(default_factory=dict)
    results: dict[Term, Term] = field(default_factory=dict)  # for the states that are read later
    stores: list[Term] = field(default_factory=list)  # at the end of a step, or the root's start

    @property
    def chain(self) -> list[Scope]:
        """Itself, and the scopes around it."""
        return [self, *self.parent.chain] if self.parent else [self]


@dataclass(frozen=True, eq=False)
class Term:
    name: str
    operands: tuple[Term, ...]
    attributes: Attributes
    element: DType
    scope: Scope
    names: frozenset[str]  # of the indices and sizes that it changes with
    number: int  # operands have lower ones
    location: Location | None = None
    source: Value | None = None  # the tensor that it reads, loads, stores or is a state of

    @property
    def constant(self) -> Any:
        return self.attributes["value"].elements[0] if self.name == "graph.constant" else None

    @property
    def mentions(self) -> frozenset[str]:
        """The names in its own indices."""
        return sizes.names_of(sizes_in(self.attributes))


class Terms:
    def __init__(self, root: Scope) -> None:
        self.root, self.count = root, 0
        self.location: Location | None = None
        self.floor = root  # no new term stands outside it
        self.scopes: dict[str, Scope] = {}  # where each step and each named value is bound
        self.lets: dict[str, Term] = {}
        self._known: dict[Hashable, Term] = {}

    def scope_of(self, names: Iterable[str], *others: Scope) -> Scope:
        bound = (self.scopes[name] for name in names if name in self.scopes)
        return max((self.floor, *others, *bound), key=lambda scope: len(scope.chain))

    def fresh(
        self,
        name: str,
        element: DType,
        scope: Scope,
        names: frozenset[str] = frozenset(),
        operands: Sequence[Term] = (),
        attributes: Attributes | None = None,
        source: Value | None = None,
    ) -> Term:
        self.count += 1
        how = (name, tuple(operands), attributes or {}, element, scope, names)
        return Term(*how, self.count, self.location, source)

    def make(
        self,
        name: str,
        element: DType,
        /,
        *operands: Term,
        source: Value | None = None,
        **attributes: Any,
    ) -> Term:
        if (simpler := self._folded(name, element, operands)) is not None:
            return simpler
        own = sizes.names_of(sizes_in(attributes))
        scope = self.scope_of(own, *(x.scope for x in operands))
        key = (name, element, operands, identity(attributes), source, scope)
        if key not in self._known:
            inputs = (*operands, *(self.lets[x] for x in own & self.lets.keys()))
            names = own.union(*(x.names for x in inputs))
            self._known[key] = self.fresh(name, element, scope, names, operands, attributes, source)
        return self._known[key]

    def graph(self, name: str, /, *operands: Term, **attributes: Any) -> Term:
        """Of an op whose result has the type of its last operand."""
        return self.make(f"graph.{name}", operands[-1].element, *operands, **attributes)

    def number(self, number: float, element: DType) -> Term:
        return self.make("graph.constant", element, value=Dense.scalar(number, element))

    def index(self, size: Size) -> Term:
        if isinstance(size, int):
            return self.number(size, I64)
        return self.make("kernel.index", I64, of=size)

    def holds(self, where: Sequence[Size]) -> Term:
        return self.make("kernel.holds", I1, where=tuple(where)) if where else self.number(1, I1)

    def named(self, value: Term) -> Size:
        """A name by which indices can use an i64."""
        scope = self.scope_of((), value.scope)
        for name, let in self.lets.items():
            if (let.operands[0], let.scope) == (value, scope):
                return sizes.symbol(name)
        name = f"$g{len(self.lets)}"
        self.lets[name] = self.fresh(LET, I64, scope, value.names, [value], {"name": name})
        self.scopes[name] = scope
        return sizes.symbol(name)

    def result(self, state: Term) -> Term:
        """What a state is after its loop."""
        loop = state.scope
        if state not in loop.results:
            assert loop.parent is not None
            loop.results[state] = self.fresh(
                RESULT, state.element, loop.parent, state.names, [state]
            )
        return loop.results[state]

    def replaced(
        self, roots: Sequence[Term], loop: Scope, new: Callable[[Term], Term | None]
    ) -> list[Term]:
        """`roots`, with each term of `loop` itself that `new` has another for replaced."""
        cone, waiting = set[Term](), list(roots)
        while waiting:
            if (term := waiting.pop()).scope is loop and term not in cone:
                cone.add(term)
                waiting += term.operands
        found: dict[Term, Term] = {}
        for term in sorted(cone, key=lambda term: term.number):
            operands = tuple(found.get(x, x) for x in term.operands)
            if (other := new(term)) is None and operands != term.operands:
                self.location = term.location
                other = self.make(term.name, term.element, *operands, **term.attributes)
            found[term] = other or term
        return [found.get(root, root) for root in roots]

    def assuming(
        self, roots: Sequence[Term], loop: Scope, facts: Mapping[Term, bool]
    ) -> list[Term]:
        known = {term: self.number(truth, I1) for term, truth in facts.items()}
        return self.replaced(roots, loop, known.get)

    def _folded(self, name: str, element: DType, operands: Sequence[Term]) -> Term | None:
        """What a constant mask leaves of the ops that apply it. No rule changes a bit."""
        constants = [x.constant for x in operands]
        match name.removeprefix("graph."), operands:
            case "select", [mask, a, b] if mask.constant is not None or a is b:
                return a if mask.constant else b
            case "not", [x] if element is I1 and x.constant is not None:
                return self.number(not x.constant, I1)
            case "not", [x] if x.name == "graph.not":
                return x.operands[0]
            case "cast", [x] if x.element is I1 and x.constant is not None:
                return self.number(int(x.constant), element)
            case "cast", [x] if x.element is element:
                return x
        if len(operands) != 2 or all(x is None for x in constants) or element.is_complex:
            return None
        at = int(constants[1] is not None)
        known, constant, other = operands[at], constants[at], operands[1 - at]
        match name.removeprefix("graph."):
            case "and" if element is I1:
                return other if constant else known
            case "or" if element is I1:
                return known if constant else other
            case "mul" if element.is_integer and constant == 0:
                return known
            case "sub" if at and constant == 0 and not np.signbit(constant):
                return other
            case "add" if constant == 0 and (element.is_integer or _lacks_negative_zero(other)):
                return other
        return None


def _lacks_negative_zero(term: Term) -> bool:
    """Whether it is a running sum that starts at another number. Only -0 + -0 gives -0."""
    if (following := term.scope.next.get(term)) is None:
        return False
    start = term.scope.initial[term].constant
    is_sum = following.name == "graph.add" and term in following.operands
    return is_sum and start is not None and not (start == 0 and np.signbit(start))


def described(op: Op) -> str:
    return f"{op.name} on line {op.location.line}" if op.location else op.name
