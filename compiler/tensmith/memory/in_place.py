"""Makes every write in place legal, by a copy where nothing else does.

Until here all ops are functions of values. From here on a kernel with `into` overwrites that
operand, a loop its carried tensors, and a donated result its argument. Only now is it known who
reads what, since fusion moves a read to the kernel that uses it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from tensmith.analysis.legality import may_overwrite
from tensmith.analysis.liveness import Lifetimes, aliases, donations, given_up
from tensmith.options import Options
from tensmith.passes.discardable import COPY
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Block, Function, Module, Op, Value
from tensmith_dialect.ops.flow import CONDITION, IF, LOOPS, YIELD, names_bound_by, yields_of


@define_pass("write-in-place")
def write_in_place(module: Module, options: Options) -> Module:
    """Lets updates, loops and donated results overwrite dead tensors, and copies live ones."""
    entry = module.entry
    if not donations(entry) and not any(map(given_up, entry.ops)):
        return module
    entry = entry.with_body(_readers_first(entry.body))
    entry = rewrite(entry, _reorder_regions, among=lambda op: op.is_control_flow)
    entry = _overwriting(_with_copies(entry, _still_needed))
    # Each copy gives a branch's result an owner, which the branch around it may then lack.
    while (joined := _with_copies(entry, _misplaced_yields)) is not entry:
        entry = joined
    entry = _with_copies(entry, _misplaced_arguments)
    return module.with_functions(_with_copies(entry, _misplaced_results))


def _reorder_regions(b: Builder, op: Op, operands: Sequence[Value]) -> None:
    b.regions |= {region: _readers_first(b.regions[region]) for region in op.regions}


def _readers_first(block: Block) -> Block:
    """An update or a loop waits for those who read the old value, unless they need the new one as
    well."""
    *ops, end = block.ops
    reads, readers = {op: op.reads for op in ops}, dict[Value, list[Op]]()
    for op in ops:
        for value in reads[op]:
            readers.setdefault(value, []).append(op)
    for update, at in reversed([(op, at) for op in ops for at in aliases(op)]):
        others = readers[update.operands[at]]
        if len(others) == 1:
            continue
        start, stop = ops.index(update), max(map(ops.index, others)) + 1
        new, later = set(update.results), {update: None}
        for op in ops[start + 1 : stop]:
            if not new.isdisjoint(reads[op]):
                new.update(op.results)
                later[op] = None
        is_fixed = any(op.name == CONDITION or names_bound_by(op) for op in later)
        if later.keys() & others == {update} and not is_fixed:
            ops[start:stop] = [*(op for op in ops[start:stop] if op not in later), *later]
    return Block(block.arguments, [*ops, end])


def _still_needed(lifetimes: Lifetimes, op: Op) -> dict[int, str]:
    """Of a value that is given several times, the last can be the original."""
    positions = given_up(op)
    role = (dict.fromkeys(LOOPS, "starts a loop") | {YIELD: "is yielded"}).get(
        op.name, "is updated"
    )
    return {
        at: f"{_named(op.operands[at])} {role}, but {obstacle}"
        for at in positions
        if (obstacle := lifetimes.obstacle(op, at, [other for other in positions if other < at]))
    }


def _misplaced_yields(lifetimes: Lifetimes, op: Op) -> dict[int, str]:
    """A branch copies what lies elsewhere than the other one's, unless all is one tensor."""
    if op.name != YIELD or (branch := lifetimes.parents[op]).name != IF:
        return {}
    copies = {}
    for at, (value, result) in enumerate(zip(op.operands, branch.results, strict=True)):
        is_joined = lifetimes.owner(result) is not result
        waits = any(
            (x := lifetimes.owner(end.operands[at]).op) and x.name == IF
            for end in yields_of(branch)
        )
        if not is_joined and not waits and not lifetimes.is_local(op, at):
            copies[at] = f"{_named(value)} is yielded, but the other branch gives another tensor"
    return copies


def _misplaced_arguments(lifetimes: Lifetimes, op: Op) -> dict[int, str]:
    """A donated argument's memory holds no other result, and stays out of rotations."""
    copies = {}
    for at in (at for at in given_up(op) if op.operands[at] in lifetimes.donated):
        argument = op.operands[at]
        if argument in lifetimes.rotating:
            copies[at] = f"{_named(argument)} enters a loop whose buffers rotate"
        for position, result in enumerate(lifetimes.function.results):
            if lifetimes.owner(result) is argument and position != lifetimes.donated[argument]:
                copies[at] = f"{_named(argument)} becomes result {position}, but is not its donor"
    return copies


def _misplaced_results(lifetimes: Lifetimes, op: Op) -> dict[int, str]:
    """What rotates lies in the workspace, as does a result that is made before its donor dies."""
    if op.name != "func.return":
        return {}
    owners = [*map(lifetimes.owner, op.operands)]
    early = {
        at: f"result {at} is made while its donor {_named(donor)} is still read"
        for donor, at in lifetimes.donated.items()
        if owners[at] is not donor and lifetimes.last_use[donor] >= lifetimes.birth(owners[at])
    }
    return early | {
        at: f"result {at} leaves a loop whose buffers rotate"
        for at, owner in enumerate(owners)
        if owner in lifetimes.rotating
    }


def _named(value: Value) -> str:
    return f"%{value.name}" if value.name else f"a {value.type}"


def _with_copies(
    function: Function, copied: Callable[[Lifetimes, Op], Mapping[int, str]]
) -> Function:
    """`copied` gives the reason for each operand of an op that has to be a copy."""
    lifetimes = Lifetimes(function)

    def rule(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        given = list(operands)
        for at, reason in sorted(copied(lifetimes, op).items()):
            b.discardable = {COPY: reason}
            given[at] = _copy(b, given[at])
        return b.keep(op, given)

    return rewrite(function, rule)


def _copy(b: Builder, value: Value) -> Value:
    type, body, inputs = value.tensor, Builder(), [Value(value.type)]
    axes = tuple(f"$i{axis}" for axis in range(type.rank))
    at = {"at": tuple(map(sizes.symbol, axes))}
    body.create("kernel.write", body.create("kernel.read", inputs, at).results, at)
    space = {"axes": axes, "extents": type.shape}
    return b.create("kernel.compute", [value], space, [type], [Block(inputs, body.ops)]).result


def _overwriting(function: Function) -> Function:
    """A map or a product that gives a donated result or a yield writes over the donor or a carried
    tensor, which saves the one a copy, and the other a buffer."""
    lifetimes = Lifetimes(function)
    homes: dict[Value, Collection[Value]] = {
        function.results[at]: [donor] for donor, at in lifetimes.donated.items()
    }
    for loop in lifetimes.loops:
        homes |= dict.fromkeys(
            yields_of(loop)[0].operands, tuple(map(lifetimes.owner, loop.results))
        )

    def rule(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if op.name != "kernel.compute" or aliases(op):
            return None
        for at, operand in enumerate(op.operands):
            if (
                lifetimes.owner(operand) in homes.get(op.results[0], ())
                and operand.type == op.results[0].type
                and not lifetimes.obstacle(op, at)
                and may_overwrite(op, at)
            ):
                return b.keep(op, operands, into=at)
        return None

    return rewrite(function, rule)
