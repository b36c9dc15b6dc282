"""A lowered function's control flow as the instructions that the runtime follows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensmith.analysis.liveness import Lifetimes
from tensmith.memory.workspace import bytes_in, longest_of
from tensmith.passes.discardable import is_launch
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.structure import stated_condition
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.signature import Guard, Signature
from tensmith_dialect.sizes import Size
from tensmith_runtime import instructions as host
from tensmith_runtime.instructions import Buffer, Instruction


def guard_of(require: Op) -> Guard:
    return Guard(stated_condition(require.attributes), require.location)


def _rotations(
    lifetimes: Lifetimes, loop: Op, buffers: Mapping[Value, Buffer]
) -> tuple[tuple[Buffer, ...], ...]:
    moving = (tuple(buffers[owner] for owner in each) for each in lifetimes.rotations(loop))
    return tuple(each for each in moving if all(b.kind == "heap" or b.bytes != 0 for b in each))


def counted_loops(lifetimes: Lifetimes, buffers: Mapping[Value, Buffer]) -> Iterator[host.Loop]:
    """What is left of `graph.for` under `counts_in_tensors`, as ranges of launches."""
    for loop in (op for op in lifetimes.loops if op.name == flow.FOR):
        (body,), count = loop.regions, buffers[lifetimes.owner(loop.operands[0])]
        inner, span = sum(x.name == flow.FOR for x in body.walk()), lifetimes.launches_in(body.ops)
        yield host.Loop(count, span.start, span.stop, inner, _rotations(lifetimes, loop, buffers))


def _with_room_ahead(program: Iterable[Instruction]) -> Iterator[Instruction]:
    """While no size changes, a slot on the heap grows only once, to fit the longest of its tenants.
    Growing with each, it would leave blocks of every length behind, and take fresh pages in every
    call. The checks then come first, since a length that breaks one may be any number."""
    keeps_sizes = host.Run, host.Allocate, host.Check
    for _, group in itertools.groupby(program, lambda each: isinstance(each, keeps_sizes)):
        stretch, lengths = [*group], dict[Buffer, dict[Size, None]]()
        for each in stretch:
            if isinstance(each, host.Allocate):
                lengths.setdefault(each.buffer, {})[each.bytes] = None
        if growing := {buffer: [*own] for buffer, own in lengths.items() if len(own) > 1}:
            stretch.sort(key=lambda each: not isinstance(each, host.Check))
        for each in stretch:
            if isinstance(each, host.Allocate) and each.buffer in growing:
                yield host.Allocate(each.buffer, longest_of(growing.pop(each.buffer), Ranges()))
            yield each


def host_program(
    lifetimes: Lifetimes, buffers: Mapping[Value, Buffer], signature: Signature
) -> tuple[Instruction, ...]:
    """Empty for a straight line of launches, or for `counted_loops`. `buffers` has the owners."""
    late, bytes_of = flow.late_requirements(lifetimes.function), bytes_in(lifetimes)
    open_outputs = [Buffer("output", at) for at in signature.open_outputs]

    def buffer(value: Value) -> Buffer:
        return buffers[lifetimes.owner(value)]

    def passing(op: Op, values: Sequence[Value]) -> Iterator[Instruction]:
        if passed := flow.sizes_passed(op, values):
            yield host.Assign(tuple(passed), tuple(passed.values()))

    def region(parent: Op, number: int = 0) -> tuple[Instruction, ...]:
        *ops, end = parent.regions[number].ops
        rotations = () if parent.name == flow.IF else _rotations(lifetimes, parent, buffers)
        moves = (*map(host.Rotate, rotations), *passing(parent, end.operands))
        return (*_with_room_ahead(x for op in ops for x in of(op)), *moves)

    def of(op: Op) -> Iterator[Instruction]:
        if is_launch(op):
            read = [*map(buffer, op.operands)]
            for result in (x for x in op.results if buffer(x) not in read):
                if buffer(result).kind == "heap" or buffer(result) in open_outputs:
                    yield host.Allocate(buffer(result), bytes_of(result))
            yield host.Run(lifetimes.launches_before[lifetimes.time[op]])
        elif op in late:
            yield host.Check(guard_of(op))
        elif op.name in (flow.REPEAT, flow.WHILE):
            yield from passing(op, op.operands)
            yield host.Repeat(region(op), op["index"], op.attributes.get("steps"))
        elif op.name == flow.CONDITION:
            yield host.Continue(buffer(op.operands[0]))
        elif op.name == flow.IF:
            yield host.Branch(buffer(op.operands[0]), region(op), region(op, 1))
        elif op.name == flow.BIND:
            yield host.Read(op["name"], buffer(op.operands[0]))
            if op["clamp"]:
                yield host.Assign((op["name"],), (sizes.maximum(sizes.symbol(op["name"]), 0),))
            else:
                yield host.Check(Guard(flow.size_condition(op), op.location))
        elif op.name == flow.FAIL:
            yield host.Check(Guard(Condition(0, "ge", 1, op["reason"]), op.location))

    program = (*_with_room_ahead(x for op in lifetimes.function.body.ops for x in of(op)),)
    return () if all(isinstance(each, host.Run) for each in program) else program
