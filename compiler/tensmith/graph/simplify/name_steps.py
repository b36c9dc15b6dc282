"""A loop's step number is a size.

The host counts the steps and passes the number to kernels, so no launch has to. Above all, an index
that follows the step is then an expression like any other: proofs show that it is in range, and
that two steps touch different cells.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tensmith.analysis.bounds import size_held_by, sizes_by_value
from tensmith.options import Options
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, conditions_of, rewrite, rewrite_block
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Block, Function, Module, Op, Value, fresh_name
from tensmith_dialect.limits import SLICEABLE_CLAMPS
from tensmith_dialect.ops import flow
from tensmith_dialect.pins import pins_in
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64

from .specialize import require_under, specialize, specialize_ops


@define_pass("name-steps")
def name_steps(module: Module, options: Options) -> Module:
    """Makes each loop's step number a size, and inlines the bound sizes that need no data."""
    entry = module.entry
    if options.counts_in_tensors:
        return module.with_functions(_with_counters(entry))
    if any(op.name in flow.LOOPS and op.attributes.get("index") is None for op in entry.ops):
        entry = _with_indices(entry)
    if known := _known_sizes(module.with_functions(entry)):
        entry = _spelled_out(entry, known, Builder(module.functions))
    return module.with_functions(entry)


def _with_indices(function: Function) -> Function:
    """Loops that lie side by side take the same name, and so can share kernels."""
    taken = {
        *Signature.of(function).derivations,
        *pins_in(function),
        *flow.run_time_names(function),
    }
    b, held, uses = Builder(), sizes_by_value(function), function.use_counts()
    parents, around = function.parents(), dict[Op | None, list[str]]({None: []})
    numbers: dict[Op, list[Op]] = {}
    for op in (op for op in function.ops if op.is_control_flow):
        outer = around[parents.get(op)]
        around[op] = [*outer, fresh_name("step", taken, outer)] if op.name in flow.LOOPS else outer
        if op.name == flow.FOR and uses[number := op.regions[0].arguments[0]]:
            b.location = op.location
            with b.nested() as numbers[op]:
                b.renamed[number] = b.graph("size", of=sizes.symbol(around[op][-1]))
                b.renamed[number].name = number.name

    def name(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name == flow.WHILE and op["index"] is None:
            return b.keep(op, operands, index=around[op][-1])
        if op.name != flow.FOR:
            return None
        (count, *initial), (body,) = operands, b.regions_of(op.regions)
        if (steps := size_held_by(count, held)) is None:
            taken.add(bound := fresh_name("steps", taken))
            b.create(flow.BIND, [count], {"name": bound, "clamp": True})
            steps = sizes.symbol(bound)
        region = Block(body.arguments[1:], [*numbers.get(op, ()), *body.ops])
        stated = {**op.attributes, "index": around[op][-1], "steps": steps}
        return b.create(flow.REPEAT, initial, stated, regions=[region]).results

    return function.with_body(rewrite_block(b, function.body, name))


def _with_counters(function: Function) -> Function:
    """Makes the step's number one more carried tensor, in each loop that uses it."""
    uses = function.use_counts()

    def carry(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != flow.FOR or not uses[op.regions[0].arguments[0]]:
            return None
        (body,) = b.regions_of(op.regions)
        (number, *carried), (*ops, end) = body.arguments, body.ops
        with b.nested() as last:
            b.create(flow.YIELD, [*end.operands, b.graph("add", number, 1)])
        region = Block([Value(flow.COUNT), *carried, number], [*ops, *last])
        return b.create(flow.FOR, [*operands, b.scalar(0, I64)], regions=[region]).results[:-1]

    return rewrite(function, carry)


def _known_sizes(module: Module) -> dict[str, Size]:
    """The names whose `graph.bind_size` takes a number that other sizes give."""
    function = module.entry
    binds = [op for op in function.ops if op.name == flow.BIND]
    if not binds or any(op.name == "loop.launch" for op in function.ops):  # it is passed the names
        return {}
    held, times = sizes_by_value(function), Counter(flow.run_time_names(function))
    waiting, known = [*_checked_by_steps(module)], dict[str, Size]()
    for op in binds:
        if times[op["name"]] == 1 and (size := size_held_by(op.operands[0], held)) is not None:
            size = sizes.substitute(size, known)
            more = known | {op["name"]: sizes.maximum(size, 0) if op["clamp"] else size}
            mentioning = (x for x in waiting if op["name"] in sizes.names_of((x.left, x.right)))
            is_short = sizes.clamps_in(size) <= SLICEABLE_CLAMPS
            if is_short and not any(_could_fail_early(x, more, times) for x in mentioning):
                known = more
    return known


def _checked_by_steps(module: Module) -> Iterator[Condition]:
    """The conditions inside loops that may have no steps. Those in a branch always wait for it."""
    function, doubtful = module.entry, set[Op]()
    parents, optional = function.parents(), flow.in_branches(function)
    for op in (op for op in function.ops if op not in optional):
        if op in doubtful:
            yield from conditions_of(op, module.functions, parents[op])
            yield from [flow.size_condition(op)] if op.name == flow.BIND else []
        steps = op.attributes.get("steps", 0) if op.name in flow.LOOPS else 1
        if op.is_control_flow and (op in doubtful or not Ranges().nonnegative(steps - 1)):
            doubtful.update(op.regions[0].ops)


def _could_fail_early(condition: Condition, known: dict[str, Size], later: Iterable[str]) -> bool:
    """Without a size that the run gives, it would be checked before anything runs."""
    left, right = (sizes.substitute(side, known) for side in (condition.left, condition.right))
    if (verdict := replace(condition, left=left, right=right).decide()) is not None:
        return not verdict
    return sizes.names_of((left, right)).isdisjoint(later)


def _spelled_out(function: Function, known: dict[str, Size], b: Builder) -> Function:
    def copy(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        if op.name != flow.BIND or op["name"] not in known:
            return specialize(b, op, operands, known)
        b.location = op.location
        require_under(b, flow.size_condition(op), known, None)
        return ()

    specialize_ops(b, function.body.ops, {x: x for x in function.arguments}, copy, known)
    return function.with_ops(b.ops)
