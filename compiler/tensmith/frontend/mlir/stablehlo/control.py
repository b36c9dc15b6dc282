"""Loops, branches and tuples.

StableHLO has one loop. JAX passes everything that a `scan` or a `fori_loop` reads through it, and
counts in it. So values that no step changes are taken out, and a loop that counts up to a limit
becomes a `graph.for`, in which every counter follows from the step's number.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensmith.frontend.branches import branch
from tensmith.frontend.loops import Outcome, loop
from tensmith.frontend.mlir.counters import counted_from, looped, steps_between, tensors_in, widened
from tensmith.frontend.mlir.literals import Literal
from tensmith.frontend.mlir.nodes import Node, Region, Ssa
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect.ir import Value
from tensmith_dialect.limits import MAX_NESTING
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import flipped, moved

# A value as another plus a number, or with None as the number alone.
_Offset = tuple[Ssa | None, int]


def _offsets(
    t: Translator, region: Region, given: Sequence[_Offset], depth: int = MAX_NESTING
) -> dict[Ssa, _Offset]:
    """Of a region's values, through its calls. `given` has those of its arguments."""
    found = dict(zip(region.arguments, given, strict=True))
    for node in region.nodes[:-1]:
        t.count_node()
        operands = [found.get(x) or _outside(x) for x in node.operands]
        if node.name == "func.call" and depth:
            callee = t.function(node["callee"])
            inner = _offsets(t, callee, operands, depth - 1)
            passed = (inner.get(x) or _outside(x) for x in callee.results)
            visible = {None, *(base for base, _ in operands)}
            found |= {x: y for x, y in zip(node.results, passed, strict=True) if y[0] in visible}
        elif node.name == "stablehlo.convert" and node.operands[0].type == node.type:
            found[node.results[0]] = operands[0]
        elif node.name == "stablehlo.add" and _is_counter(node.results[0]):
            (a, first), (b, second) = operands
            if a is None or b is None:
                found[node.results[0]] = a or b, first + second
    return found


def _is_counter(x: Ssa) -> bool:
    return x.type.element is not None and x.type.element.kind == "signed" and not x.type.shape


def _outside(x: Ssa) -> _Offset:
    value = x.node.get("value") if x.node and x.node.name == "stablehlo.constant" else None
    return (None, int(value.array)) if isinstance(value, Literal) and _is_counter(x) else (x, 0)


def _strides(t: Translator, body: Region) -> dict[int, int]:
    """What each step adds to a carried value, where that is a number."""
    found = _offsets(t, body, [(x, 0) for x in body.arguments])
    pairs = enumerate(zip(body.arguments, body.results, strict=True))
    return {at: found[y][1] for at, (x, y) in pairs if y in found and found[y][0] is x}


def _step_count(
    t: Translator, test: Region, initial: Sequence[Value], strides: Mapping[int, int]
) -> Size | None:
    """If the test is `counter < limit`, with a limit that no step changes."""
    g, compare = t.g, test.results[0].node
    if not compare or compare.name != "stablehlo.compare" or compare not in test.nodes:
        return None
    (counter, limit), changing = compare.operands, {*test.arguments}
    changing -= {test.arguments[at] for at, stride in strides.items() if not stride}
    for node in test.nodes:
        if node.regions or not changing.isdisjoint(node.operands):
            changing.update(node.results)
    at = test.arguments.index(counter) if counter in test.arguments else -1
    if compare.word("comparison_direction") != "LT" or limit in changing or strides.get(at, 0) < 1:
        return None
    t.run(test, *initial)
    stride, most = strides[at], counter.type.dtype.limits[1]
    if stride > 1 and ((end := g.number_in(t[limit])) is None or end + stride > most):
        return None  # the counter might wrap instead of passing it
    count = steps_between(t, widened(t, initial[at]), widened(t, t[limit]), g.size(stride))
    if (first := g.number_in(initial[at])) is not None and not isinstance(count, int):
        t.context.facts.append(most - first - count)
    return count


@importer("stablehlo.while")
def _while(t: Translator, n: Node, *initial: Value) -> list[Value]:
    g, (test, body) = t.g, n.regions
    strides = _strides(t, body)
    count = _step_count(t, test, initial, strides)
    derived = {at: stride for at, stride in strides.items() if count is not None or not stride}
    carried = [at for at in range(len(initial)) if at not in derived]

    def state(number: Value, values: Sequence[Value]) -> list[Value]:
        items = dict(enumerate(initial)) | dict(zip(carried, values, strict=True))
        for at, stride in derived.items():
            if stride:
                wide = counted_from(t, widened(t, initial[at]), g.size(stride), number)
                items[at] = g.to(wide, initial[at].tensor.element)
        return [*items.values()]

    def step(number: Value, values: Sequence[Value]) -> Outcome:
        following = _like(t, t.run(body, *state(number, values)), initial)
        goes_on = t.run(test, *following)[0] if count is None else None
        return Outcome([following[at] for at in carried], (), goes_on)

    enters = t.run(test, *initial)[0] if count is None else None
    ends = looped(t, [initial[at] for at in carried], step, count, enters)
    # As a known size, arithmetic on a counter would be taken not to wrap.
    last = g.size(count or 0) if isinstance(count, int | None) else g.graph("size", of=count)
    return state(last, ends)


def _like(t: Translator, values: Sequence[Value], models: Sequence[Value]) -> list[Value]:
    """A StableHLO loop or branch changes no shape, though it may spell one differently."""
    return [t.g.fitted(x, like.tensor.shape) for x, like in zip(values, models, strict=True)]


def _chosen(t: Translator, flag: Value, yes: Any, no: Any) -> list[Value]:
    first: list[Value] = []

    def side(build: Any) -> list[Value]:
        results: list[Value] = build()
        first.extend(() if first else results)
        return _like(t, results, first)

    return tensors_in(branch(t.g, flag, lambda: side(yes), lambda: side(no)))


@importer("stablehlo.if")
def _if(t: Translator, n: Node, flag: Value) -> list[Value]:
    yes, no = n.regions
    return _chosen(t, flag, lambda: t.run(yes), lambda: t.run(no))


@importer("stablehlo.case")
def _case(t: Translator, n: Node, given: Value) -> list[Value]:
    """A search in halves. An index out of range takes the last branch."""
    g, count = t.g, len(n.regions)
    index = g.select(g.compare(given, 0, kind="lt"), count - 1, given)

    def among(first: int, end: int) -> list[Value]:
        if end - first == 1:
            return t.run(n.regions[first])
        is_early = g.compare(index, middle := (first + end) // 2, kind="lt")
        return _chosen(t, is_early, lambda: among(first, middle), lambda: among(middle, end))

    return among(0, count)


@importer("chlo.scan")
def _scan(t: Translator, n: Node, *operands: Value) -> list[Value]:
    """Its region takes a row of each input and the carried values, and gives rows and those."""
    g, axis, count = t.g, n["dimension"], n.ints("operandSegmentSizes")[0]
    xs, initial = operands[:count], operands[count:]
    length, outputs = xs[0].tensor.shape[axis], len(n.results) - len(initial)

    def turned(x: Value) -> Value:
        return flipped(g, x, axis) if n.get("is_reverse") else x

    def step(number: Value, carried: Sequence[Any]) -> Outcome:
        rows = (g.gather(turned(x), number, axis=axis) for x in xs)
        results = t.run(n.regions[0], *rows, *carried)
        return Outcome(results[outputs:], results[:outputs])

    ends = loop(g, length, Outcome(initial), step)
    return [*(turned(moved(g, x, 0, axis)) for x in ends.rows), *tensors_in(ends.carried)]


importer("stablehlo.tuple")(lambda t, n, *parts: parts)
importer("stablehlo.get_tuple_element")(lambda t, n, parts: [parts[n["index"]]])
