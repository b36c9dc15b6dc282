"""The elements of a loop's tensors as terms, by composing index functions from the results back.

A piece of a pad or a concat is computed even where it does not exist, and then not selected. So
every read and store is guarded by those of its tensor's bounds that are not proved.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from tensmith.analysis.index_maps import (
    PIECEWISE,
    IndexedValue,
    contraction_sources,
    pieces,
    view_source,
)
from tensmith.passes.discardable import is_external
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of, flow
from tensmith_dialect.ops.movement.dynamic import SLICE, UPDATE, offsets_of
from tensmith_dialect.ops.movement.views import VIEWS, broadcast_index
from tensmith_dialect.ops.reductions.reduction import reduced_axes
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, TensorType

from .nest import Nest
from .rows import is_small
from .sums import contracted, reduced, scanned
from .terms import Declined, Scope, Term, Terms, described

# Beyond these a step is long enough to pay for its launches, and slow to compile.
_MAX_SUMMED, _MAX_TERMS, _MAX_POSITIONS = 64, 4000, 64
# A step that moves its own state around can multiply the length of an index at each round.
_MAX_INDEX_COMPLEXITY = 256

Element: TypeAlias = tuple[Value, Shape]
# The elements that one is computed from, and how.
Rule: TypeAlias = tuple[Sequence[Element], Callable[[Sequence[Term]], Term]]


@dataclass
class Elements(ABC):
    """`lanes` are the kernel's axes, with their extents. Any other short axis is unrolled."""

    nest: Nest
    lanes: Mapping[str, Size]
    ranges: Ranges
    t: Terms = field(default_factory=lambda: Terms(Scope()))
    used: set[Op] = field(default_factory=set)
    _known: dict[Element, Term] = field(default_factory=dict)
    _positions: int = 0

    def element(self, value: Value, index: Shape = ()) -> Term:
        wanted = self._simplified((value, index))
        stack, rules = [wanted], dict[Element, Rule]()
        outer = self.t.floor, self.t.location
        while stack:  # a step can be deeper than Python's stack
            if (top := stack.pop()) in self._known:
                continue
            op = top[0].op
            self.t.floor = self._branch_around(op)
            self.t.location = op.location if op else None
            if top in rules:
                sources, combine = rules.pop(top)
                self._known[top] = combine([self._known[source] for source in sources])
            elif any(sizes.complexity(at) > _MAX_INDEX_COMPLEXITY for at in top[1]):
                raise Declined("the positions that its step reads grow too intricate")
            else:
                sources, combine = self._rule(*top)
                rules[top] = [*map(self._simplified, sources)], combine
                stack += [top, *reversed(rules[top][0])]
            if self.t.count + len(stack) > _MAX_TERMS:
                raise Declined("its step is too long to be unrolled")
        self.t.floor, self.t.location = outer
        return self._known[wanted]

    def guards(self, index: Shape, shape: Shape) -> Shape:
        bounds = (x for at, size in zip(index, shape, strict=True) for x in (at, size - 1 - at))
        return self._undecided([*bounds])

    def _undecided(self, where: Sequence[Size]) -> Shape:
        simplified = dict.fromkeys(map(self.ranges.simplify, where))
        return tuple(x for x in simplified if not self.ranges.nonnegative(x))

    def _simplified(self, element: Element) -> Element:
        return element[0], tuple(map(self.ranges.simplify, element[1]))

    def _rule(self, value: Value, index: Shape) -> Rule:
        op, t, element = value.op, self.t, value.tensor.element
        if op is None or is_external(op) or not (op in self.nest.ops or _is_free(op, index)):
            if op in self.nest.ops:
                raise Declined(f"another provider runs its {described(op)}")
            where = self.guards(index, value.tensor.shape)
            return just(t.make("kernel.read", element, source=value, at=index, where=where))
        self.used.add(op)
        operands = op.operands
        match op.name.removeprefix("graph."):
            case "constant" if _is_free(op, index):
                at = 0 if op["value"].is_splat else sizes.linearize(index, value.tensor.shape)
                data = op["value"].elements.take([at], mode="clip").tobytes()
                return just(t.make(op.name, element, value=Dense(TensorType((), element), data)))
            case "size":
                return just(t.index(self._size(op, op["of"])))
            case "iota":
                return just(t.make("graph.cast", element, t.index(index[op["axis"]]), to=element))
            case "materialize" | "check_index":  # the host has checked it
                cast = partial(t.make, "graph.cast", element, to=element)
                return [(operands[0], index)], lambda x: cast(*x)
            case _ if op.name in VIEWS:
                return self._first_of(op, [view_source(op, index)])
            case _ if op.name in PIECEWISE:
                return self._first_of(op, pieces(op, index))
            case "gather":
                x, first = operands[0], op["axis"] % operands[0].tensor.rank
                end = first + operands[1].tensor.rank
                last = self._size(op, x.tensor.shape[first] - 1)
                at = self._position(operands[1], index[first:end], last)
                return same(x, (*index[:first], at, *index[end:]))
            case _ if op.name == SLICE:
                return same(operands[0], self.placed(op, index))
            case _ if op.name == UPDATE:
                return self._updated(op, index)
            case "reduce":
                return self._reduction(op, index)
            case "scan":
                return self._scan(op, index)
            case "matmul":
                return self._product(op, index)
            case _ if definition_of(op.name).pointwise:
                sources = [(x, broadcast_index(index, x.tensor.shape)) for x in operands]
                return sources, lambda x: t.make(op.name, element, *x, **op.meaning)
        raise Declined(f"its {described(op)} needs a launch of its own")

    def _size(self, op: Op, size: Size) -> Size:
        """A size at `op`, with the kernel's names for those that the loop binds."""
        binders, values = self.nest.binders.get(op, {}), dict[str, Size]()
        for name in sorted(sizes.names(size) & binders.keys()):
            if (binder := binders[name]).name == flow.BIND:
                values[name] = self._position(binder.operands[0], (), None)
            else:
                values[name] = sizes.symbol(self.scope(binder).step)
        return sizes.substitute(size, values)

    def _position(self, value: Value, index: Shape, most: Size | None) -> Size:
        """An integer as an index. One from data is clamped, since it may belong to no element."""
        if (
            value.op
            and value.op in self.nest.ops
            and (held := self.nest.size_of(value)) is not None
        ):
            self.used.add(value.op)
            return self._size(value.op, held if most is not None else sizes.maximum(held, 0))
        if (depth := self._positions) > _MAX_POSITIONS:
            raise Declined("too many of its indices come from each other")
        self._positions += 1
        term, t, self._positions = self.element(value, index), self.t, depth
        if term.name == "kernel.index" or term.constant is not None:
            size: Size = term.attributes["of"] if term.constant is None else int(term.constant)
            return sizes.maximum(size, 0) if most is None else size
        term = t.make("graph.cast", I64, term, to=I64)
        if most is not None:
            most = self.ranges.simplify(sizes.maximum(most, 0))
            term = t.graph("min", term, t.index(most))
        name = t.named(t.graph("max", term, t.number(0, I64)))
        self.ranges = self.ranges.between(str(name), 0, most)
        return name

    def placed(self, op: Op, index: Shape) -> Shape:
        """Where an element of a dynamic slice's or update's part lies in the whole."""
        moved = list(index)
        for x in (x for x in offsets_of(op) if x.span != x.size):
            most = self._size(op, x.size - x.span)
            moved[x.axis] += self._position(op.operands[x.position], (), most)
        return tuple(map(self.ranges.simplify, moved))

    def _first_of(self, op: Op, parts: Sequence[IndexedValue]) -> Rule:
        """The first part that exists, or else 0."""
        sources, conditions, t = list[Element](), list[Shape](), self.t
        for part in parts:
            where = self._undecided([self._size(op, x) for x in part.where])
            if not any(self.ranges.nonnegative(-1 - x) for x in where) and () not in conditions:
                sources.append((part.value, tuple(self._size(op, at) for at in part.index)))
                conditions.append(where)

        def first(terms: Sequence[Term]) -> Term:
            chosen = t.number(0, op.result.tensor.element)
            for where, term in reversed([*zip(conditions, terms, strict=True)]):
                chosen = t.graph("select", t.holds(where), term, chosen)
            return chosen

        return sources, first

    def _updated(self, op: Op, index: Shape) -> Rule:
        (x, update, *_), start = op.operands, self.placed(op, (0,) * len(index))
        inside, where = (
            tuple(at - first for at, first in zip(index, start, strict=True)),
            list[Size](),
        )
        for offset in (x for x in offsets_of(op) if x.span != x.size):
            at = inside[offset.axis]
            own = self._undecided([at, self._size(op, offset.span) - 1 - at])
            names, where = sizes.names_of(own), [*where, *own]
            if names & self.lanes.keys() and names & self.t.scopes.keys():
                raise Declined(f"every element would take part in its {described(op)}")
        return self._first_of(op, [IndexedValue(update, inside, (*where,)), IndexedValue(x, index)])

    def _along(self, op: Op, extents: Sequence[Size]) -> Iterator[tuple[int, ...]]:
        lengths = [n for n in extents if isinstance(n, int)]
        if len(lengths) < len(extents) or not sizes.at_most(sizes.product(lengths), _MAX_SUMMED):
            raise Declined(f"its {described(op)} sums over an axis that may be long")
        return itertools.product(*map(range, lengths))

    def _reduction(self, op: Op, index: Shape) -> Rule:
        (x,), element = op.operands, op.result.tensor.element
        axes, sources = reduced_axes(op.attributes, x.tensor.rank), list[Element]()
        kept = [at for axis, at in enumerate(index) if not op["keepdims"] or axis not in axes]
        for inner in self._along(op, [x.tensor.shape[axis] for axis in axes]):
            at = list(kept)
            for axis, position in zip(axes, inner, strict=True):
                at.insert(axis, position)
            sources.append((x, tuple(at)))
        return sources, lambda terms: reduced(self.t, op["kind"], element, op["block"], terms)

    def _scan(self, op: Op, index: Shape) -> Rule:
        (x,), axis = op.operands, op["axis"] % len(index)
        length, at = x.tensor.shape[axis], index[axis]
        if not (isinstance(length, int) and isinstance(at, int) and is_small(length)):
            raise Declined(f"its {described(op)} runs along an axis that may be long")
        if length > op["block"]:
            raise Declined(f"its {described(op)} has several blocks")
        places = range(length)[:: -1 if op["reverse"] else 1]
        count = places.index(at) + (not op["exclusive"]) if at in places else 0
        sources = [(x, (*index[:axis], n, *index[axis + 1 :])) for n in places[:count]]
        return sources, lambda terms: scanned(self.t, op["kind"], x.tensor.element, terms)[-1]

    def _product(self, op: Op, index: Shape) -> Rule:
        if op in self.nest.on_tensor_cores:
            raise Declined(f"tensor cores run its {described(op)}")
        depths = self._along(op, op.operands[0].tensor.shape[-1:])
        sources = [(x.value, x.index) for k in depths for x in contraction_sources(op, index, k)]
        return sources, lambda terms: contracted(self.t, op.result.tensor.element, terms)

    @abstractmethod
    def scope(self, op: Op) -> Scope:
        """Of a loop, or of a branch's first region."""

    @abstractmethod
    def _branch_around(self, op: Op | None) -> Scope:
        """The innermost branch that has to be taken for `op` to run."""


def just(term: Term) -> Rule:
    return (), lambda _: term


def same(value: Value, index: Shape) -> Rule:
    return [(value, index)], lambda terms: terms[0]


def _is_free(op: Op, index: Shape) -> bool:
    """Whether an op before the loop has no need to be stored."""
    if op.name == "graph.constant":
        return bool(op["value"].is_splat) or not sizes.names_of(index)
    return op.name in ("graph.iota", "graph.size", *VIEWS)
