"""What all rewrites share: matching in a graph, the licence, and the remarks that they leave.

A rule looks at one op of the graph as it was. It gives None where its pattern is not in sight, a
`Declined` for a near miss, or a `Match`. Nothing is built unless the profile licenses the match,
and nothing is kept unless the policy admits a capsule for every op that it made.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tensmith.analysis.constants import constant_values
from tensmith.graph.simplify.fold import folded, literal_of, made_by
from tensmith.graph.simplify.redundancy import without_dead_ops
from tensmith.options import Options
from tensmith.passes.discardable import (
    AUDIT,
    CAPSULE,
    NODES,
    REMARK,
    SCHEDULE,
    is_node,
    nodes_of,
    scheduled_nodes,
)
from tensmith.passes.manager import Pass
from tensmith.plan.numbering import number_nodes
from tensmith.plan.planner import capsule_for
from tensmith_dialect.builder import Builder, rewrite, rewrite_block
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.support.lazy import cached_property

_T = TypeVar("_T")


class Graph:
    """The entry function as a rule sees it."""

    def __init__(self, function: Function, options: Options) -> None:
        self.function, self.options = function, options
        self.replaced: set[Value] = set()  # in this walk: a pattern over them waits for the next
        self._found: dict[object, Any] = {}

    def once(self, find: Callable[[Graph], _T]) -> _T:
        """For a pattern that spans several ops: what `find` gave when a rule first asked."""
        if find not in self._found:
            self._found[find] = find(self)
        found: _T = self._found[find]
        return found

    @cached_property
    def users(self) -> Counter[Value]:
        return self.function.use_counts()

    @cached_property
    def constants(self) -> set[Value]:
        """The values that are the same in every call. What is computed from them runs once."""
        return constant_values(self.function)

    def is_scheduled(self, op: Op) -> bool:
        return not self._scheduled.isdisjoint(nodes_of(op))

    @cached_property
    def _scheduled(self) -> set[int]:
        return scheduled_nodes(self.function)

    def made_by(self, value: Value, *names: str) -> Op | None:
        """The `graph.<name>` that gives `value`. One whose capsule is stated has to stay."""
        op = None if value in self.replaced else made_by(value, *names)
        return op if op is not None and CAPSULE not in op.attributes else None

    def number_in(self, value: Value) -> float | None:
        """The number that every element of `value` is, if it is a literal."""
        while view := self.made_by(value, "broadcast", "reshape", "transpose"):
            value = view.operands[0]
        literal = literal_of(value)
        is_real = literal is not None and literal.type.element.kind != "complex"
        return literal.elements.item() if literal and is_real and literal.is_splat else None


class Rebuilder(Builder):
    """A builder whose operands may be values of the graph as it was. It folds literals."""

    def graph(self, name: str, /, *operands: Value | float, **attributes: object) -> Value:
        now = (self.current(x) if isinstance(x, Value) else x for x in operands)
        result = super().graph(name, *now, **attributes)
        if literals := folded(self.ops[-1], self.ops[-1].operands):
            self.ops.pop()
            return super().graph("constant", value=literals[0])
        return result

    def mark(self) -> tuple[int, int]:
        return len(self.ops), len(self._shared)

    def go_back(self, ops: int, shared: int) -> None:
        """Forgets what it has built since a `mark`."""
        del self.ops[ops:]
        while len(self._shared) > shared:
            self._shared.popitem()


@dataclass(frozen=True)
class Declined:
    reason: str


@dataclass(frozen=True)
class Match:
    setting: str  # that licenses it
    reason: str  # what it does, for the remark
    build: Callable[[Rebuilder], Value]  # the op's new result


Rule: TypeAlias = Callable[[Graph, Op], Match | Declined | None]
_MAX_ROUNDS = 100


def define_rewrite(name: str, summary: str, *rules: Rule, last: Sequence[Rule] = ()) -> Pass:
    """A pass that applies `rules` until none matches. The first rule to match an op wins.

    The `last` rules would hide the others' patterns, so they join in only when those are done.
    """

    def run(module: Module, options: Options) -> Module:
        if any(op.name == AUDIT for op in module.entry.ops):
            return module  # it is planned, and what was planned is what runs
        module = number_nodes.run(module, options)
        phases = [rules, (*rules, *last)] if last else [rules]
        for _ in range(_MAX_ROUNDS):
            function, changed = _round(name, phases[0], Graph(module.entry, options))
            module, phases = module.with_functions(function), phases if changed else phases[1:]
            if not phases:
                return module
        raise AssertionError(f"the rules of {name} undo each other")

    run.__doc__ = summary
    return Pass(name, run)


def _round(name: str, rules: Sequence[Rule], graph: Graph) -> tuple[Function, bool]:
    """One walk over the graph. It replaces the remarks on what earlier walks declined."""
    b, numbers, heirs = Rebuilder(), _free_numbers(graph.function), dict[int, list[int]]()

    def offer(_: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name == REMARK and op["rewrite"] == name and not op["applied"]:
            return ()
        if op.name == SCHEDULE and not heirs.keys().isdisjoint(op["nodes"]):
            nodes = tuple(n for old in op["nodes"] for n in heirs.get(old, [old]))
            return b.keep(op, (), nodes=nodes)
        if not is_node(op) or CAPSULE in op.attributes:
            return None
        if not any(outcomes := [rule(graph, op) for rule in rules]):
            return None
        b.discardable, start = {}, len(b.ops)
        reasons = [outcome.reason for outcome in outcomes if isinstance(outcome, Declined)]
        for match in (outcome for outcome in outcomes if isinstance(outcome, Match)):
            result = _attempt(match, b, graph.options)
            if isinstance(result, Value):
                for made in filter(is_node, b.ops[start:]):
                    made.attributes = {**made.attributes, NODES: (next(numbers),)}
                    heirs.setdefault(nodes_of(op)[-1], []).extend(nodes_of(made))
                result.name = result.name or op.result.name
                _remark(b, name, op, True, match.reason)
                graph.replaced.add(op.result)
                return [result]
            reasons.insert(0, result.reason)
        if not reasons:
            return None
        results = b.keep(op, operands)
        _remark(b, name, op, False, reasons[0])
        return results

    offered = {op for op in graph.function.ops if op.name in (REMARK, SCHEDULE) or is_node(op)}
    body = rewrite_block(b, graph.function.body, offer, offered)
    function, changed = _with_merged_remarks(graph.function.with_body(body)), bool(graph.replaced)
    return without_dead_ops(function) if changed else function, changed


def _free_numbers(function: Function) -> Iterator[int]:
    taken = (n for op in function.ops for n in op.attributes.get("nodes", nodes_of(op)))
    yield from itertools.count(max(taken, default=-1) + 1)


def _with_merged_remarks(function: Function) -> Function:
    """Remarks that say the same become one, which lists all their nodes and stands at the first."""
    equal: dict[tuple[str, bool, str], list[Op]] = {}
    for op in (op for op in function.ops if op.name == REMARK):
        equal.setdefault((op["rewrite"], op["applied"], op["reason"]), []).append(op)
    merged = {op: alike for alike in equal.values() if alike[1:] for op in alike}

    def merge(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op is merged[op][0]:
            b.keep(op, (), nodes=tuple(n for each in merged[op] for n in each["nodes"]))
        return ()

    return rewrite(function, merge, among=merged.get)


def _attempt(match: Match, b: Rebuilder, options: Options) -> Value | Declined:
    policy, (start, shared) = options.policy, b.mark()
    if policy.settings[match.setting] == "off":
        return Declined(f"{match.setting} is off under the profile '{policy.profile}'")
    result = match.build(b)
    for made in filter(is_node, b.ops[start:]):
        if isinstance(capsule_for(made, policy, options.registry), list):
            b.go_back(start, shared)
            return Declined(f"the policy admits no capsule for the {made.name} that it would make")
    return result


def _remark(b: Builder, name: str, op: Op, applied: bool, reason: str) -> None:
    b.create(
        REMARK, (), {"rewrite": name, "applied": applied, "nodes": nodes_of(op), "reason": reason}
    )
