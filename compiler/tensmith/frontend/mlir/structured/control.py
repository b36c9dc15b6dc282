"""The `scf` dialect, and assertions."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.frontend.branches import branch
from tensmith.frontend.loops import Outcome
from tensmith.frontend.mlir.counters import counted_from, looped, steps_between, tensors_in
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I64

from .tensors import insert_slice, mixed


@importer("scf.for")
def _for(t: Translator, n: Node, *operands: Value) -> list[Value]:
    g, element = t.g, operands[0].tensor.element
    first, limit, stride = (g.to(x, I64) for x in operands[:3])
    if n.get("unsignedCmp"):
        raise CompileError("it cannot compare its bounds as unsigned")

    def step(number: Value, carried: Sequence[Value]) -> Outcome:
        index = g.to(counted_from(t, first, stride, number), element)
        return Outcome(t.run(n.regions[0], index, *carried))

    return looped(t, operands[3:], step, steps_between(t, first, limit, stride))


@importer("scf.forall")
def _forall(t: Translator, n: Node, *operands: Value) -> list[Value]:
    """Its steps may run in any order, and do in row-major order."""
    (region,), count = n.regions, len(n.results)
    bounds = mixed(t, n, operands, "staticLowerBound", "staticUpperBound", "staticStep")
    loops = [*zip(*bounds, strict=True)]

    def inside(indices: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
        if len(indices) < len(loops):
            first, limit, stride = loops[len(indices)]

            def step(number: Value, carried: Sequence[Value]) -> Outcome:
                return Outcome(inside([*indices, counted_from(t, first, stride, number)], carried))

            return looped(t, outputs, step, steps_between(t, first, limit, stride))
        t.run(region, *indices, *outputs)
        shared = dict(zip(region.arguments[len(indices) :], outputs, strict=True))
        for node in region.nodes[-1].regions[0].nodes:
            if node.name != "tensor.parallel_insert_slice":
                raise CompileError(f"it cannot end in {node.name}")
            part, into, *given = node.operands
            shared[into] = insert_slice(t, node, t[part], shared[into], *(t[x] for x in given))
        return [*shared.values()]

    return inside([], operands[len(operands) - count :])


@importer("scf.while")
def _while(t: Translator, n: Node, *initial: Value) -> list[Value]:
    """What is carried is what the first region passes to the second."""
    before, after = n.regions

    def step(_: Value, carried: Sequence[Value]) -> Outcome:
        goes_on, *passed = t.run(before, *t.run(after, *carried))
        return Outcome(passed, (), goes_on)

    enters, *start = t.run(before, *initial)
    return looped(t, start, step, None, enters)


@importer("scf.if")
def _if(t: Translator, n: Node, flag: Value) -> list[object]:
    yes, no = n.regions
    return [*branch(t.g, flag, lambda: t.run(yes), lambda: t.run(no) if no.nodes else [])]


@importer("scf.index_switch")
def _index_switch(t: Translator, n: Node, index: Value) -> list[object]:
    default, *regions = n.regions
    cases = [*zip(n.ints("cases"), regions, strict=True)]

    def from_case(at: int) -> Sequence[Value]:
        if at == len(cases):
            return t.run(default)
        flag = t.g.compare(index, cases[at][0], kind="eq")
        results = branch(t.g, flag, lambda: t.run(cases[at][1]), lambda: from_case(at + 1))
        return tensors_in(results)

    return [*from_case(0)]


importer("scf.execute_region")(lambda t, n: t.run(n.regions[0]))


@importer("cf.assert")
def _assert(t: Translator, n: Node, flag: Value) -> list[Value]:
    t.check(flag, n["msg"])
    return []
