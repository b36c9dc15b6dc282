"""Reads the first release's loops, which had no region, into `graph.for`.

There a loop repeats the ops that depend on its `flow.begin`, short of its `flow.end`. An op that
stands between the two and needs nothing of the step runs once, before the loop.
"""

from __future__ import annotations

from collections.abc import Sequence

from .attributes import Dense
from .builder import Builder, rewrite_block
from .errors import CompileError
from .ir import Block, Function, Op, Value
from .ops.flow import BEGIN, COUNT, END, FOR, STEP, YIELD


def with_regions(function: Function) -> Function:
    ops = function.body.ops
    if all(op.name not in (BEGIN, END) for op in ops):
        return function
    enclosing, bodies = _enclosing_loops(ops), dict[Op | None, list[Op]]()
    for op in (op for op in ops if op.name != BEGIN):  # a loop stands where it ends
        bodies.setdefault(enclosing.get(op), []).append(op)
    b, used = Builder(), function.use_counts()

    def copy(op: Op) -> Sequence[Value]:
        if op.name != END:
            if op.is_control_flow:  # a graph.for may stand among flat loops, and read their results
                b.regions |= {x: rewrite_block(b, x, lambda *_: None) for x in op.regions}
            return b.keep(op, [*map(b.current, op.operands)])
        begin = _begin_of(op)
        b.location, (step, *carried) = begin.location, begin.results
        if used[step] > 1:  # a kernel took it, only to stay in the loop
            b.renamed[step] = b.graph("constant", value=Dense(STEP, b""))
        arguments = [Value(x.type, x.name) for x in carried]
        b.renamed.update(zip(carried, arguments, strict=True))
        with b.nested() as body:
            copy_body(begin)
            b.location = begin.location
            b.create(YIELD, [*map(b.current, op.operands[1:])])
        region = Block([Value(COUNT), *arguments], body)
        results = b.create(FOR, [*map(b.current, begin.operands)], regions=[region]).results
        for new, old in zip(results, op.results, strict=True):
            new.name = old.name
        return results

    def copy_body(loop: Op | None) -> None:
        for op in bodies.get(loop, ()):
            b.renamed.update(zip(op.results, copy(op), strict=True))

    copy_body(None)
    return function.with_ops(b.ops)


def _begin_of(end: Op) -> Op:
    begin = end.operands[0].op
    if begin is None or begin.name != BEGIN or begin.results[0] is not end.operands[0]:
        raise CompileError(f"{END}: its first operand must be the step of a {BEGIN}", end.location)
    return begin


def _enclosing_loops(ops: Sequence[Op]) -> dict[Op, Op]:
    """For each op that is repeated, the `flow.begin` of its innermost loop. A loop's own two ops
    lie outside it."""
    ends = {_begin_of(op): at for at, op in enumerate(ops) if op.name == END}
    begins = [op for op in ops if op.name == BEGIN]
    if len(begins) != len(ends) or len(ends) != sum(op.name == END for op in ops):
        raise CompileError(f"each {BEGIN} needs one {END}", begins[0].location)
    enclosing: dict[Op, Op] = {}
    inside: dict[Value, frozenset[Op]] = {}
    around = {begin: set[Op]() for begin in begins}
    for at, op in enumerate(ops):
        loops = frozenset[Op]().union(*(inside.get(operand, ()) for operand in op.reads))
        if any(ends[loop] < at for loop in loops):
            raise CompileError(f"{op.name} uses a value of a loop that has ended", op.location)
        if op.name == BEGIN:
            loops |= {op}
        elif op.name == END:
            begin = _begin_of(op)
            if [x.type for x in op.operands] != [x.type for x in begin.results]:
                raise CompileError(f"{END}: the carried types cannot change", op.location)
            loops = loops.union(around[begin]) - {begin}
        if loops:
            enclosing[op] = innermost = min(loops, key=ends.__getitem__)
            around[innermost] |= loops
            inside |= dict.fromkeys(op.results, loops)
    for begin, at in ends.items():
        del enclosing[begin]
        if ops[at] in enclosing:
            enclosing[begin] = enclosing[ops[at]]
    return enclosing
