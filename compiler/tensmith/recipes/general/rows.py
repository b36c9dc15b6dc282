"""Finds the tensors of which each point uses one whole row, and no other."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I32

from .nest import Nest


@dataclass(frozen=True)
class Rows:
    tensor: Value  # an input of the kernel's region, or a result
    ops: Sequence[Op]  # all that access it
    axes: Sequence[str]  # the parallel ones that count its rows
    width: Size
    where: Shape  # the accesses are as they seem if none of these is negative


@dataclass(frozen=True)
class _Run:
    """The cells of a row that one access goes through."""

    start: Size
    stop: Size
    extents: Mapping[str, Size]  # of the axes and loops that it moves along


def rows_in(nest: Nest) -> list[Rows]:
    """Those that neighbouring points reach a row apart. Elements below a word share their banks."""
    kernel, accesses = nest.kernel, dict[Value, list[Op]]()
    results, lost = kernel.op.results, overwritten(kernel.op.attributes)
    in_place = {kernel.inputs[operand]: results[result] for result, operand in lost.items()}
    for op in kernel.accesses if nest.parallel else ():
        if op in kernel.touched:
            accesses.setdefault(results[kernel.touched[op]], []).append(op)
        elif op.name == "kernel.read":
            accesses.setdefault(in_place.get(op.operands[0], op.operands[0]), []).append(op)
    found = (
        _rows_of(nest, x, ops, is_new=x in results and x not in in_place.values())
        for x, ops in accesses.items()
        if x.tensor.element.bytes >= I32.bytes and not x.tensor.element.is_complex
    )
    return [rows for rows in found if rows]


def _rows_of(nest: Nest, tensor: Value, ops: Sequence[Op], is_new: bool) -> Rows | None:
    kernel = nest.kernel
    width = kernel.stride(ops[0], nest.parallel[-1])
    if width is None or sizes.limit(width) < 2 or any(kernel.accesses[op].where for op in ops):
        return None
    axes = [axis for axis in nest.parallel if axis in kernel.accesses[ops[0]].names]
    if tensor.tensor.stored.count != kernel.count(axes) * width:
        return None
    row = sizes.linearize([*map(sizes.symbol, axes)], [kernel.extents[axis] for axis in axes])
    loops = {op["index"]: op for op in kernel.all_ops if op.name == flow.REPEAT}
    extents = {axis: x for axis, x in kernel.extents.items() if axis not in nest.parallel}
    extents |= {index: op["steps"] for index, op in loops.items()}
    runs = {}
    for op in ops:
        if (run := _run_of(kernel.accesses[op].offset - row * width, extents)) is None:
            return None
        runs[op] = run

    def is_certain_write(op: Op) -> bool:
        around = (x for x in kernel.all_ops if any(op in region.walk() for region in x.regions))
        return not op.results and {*around} <= {loops.get(name) for name in runs[op].extents}

    if not _cover((runs[op] for op in ops if not is_new or is_certain_write(op)), width):
        return None
    where = (x for run in runs.values() for x in _within(run, width))
    doubts = (x for x in dict.fromkeys(where) if not kernel.ranges.nonnegative(x))
    return Rows(tensor, ops, axes, width, tuple(doubts))


def _within(run: _Run, width: Size) -> Iterator[Size]:
    yield from (run.start, width - run.stop, *run.extents.values())


def _run_of(offset: Size, extents: Mapping[str, Size]) -> _Run | None:
    """If its names are the digits of one number, each of which counts up or down."""
    used = {name: x for name, x in extents.items() if name in sizes.names(offset)}
    left = [name for name in used if used[name] != 1]
    offset = sizes.substitute(offset, {name: 0 for name in used if name not in left})
    count: Size = 1
    while left:
        lines = ((name, sizes.linear_in(offset, name)) for name in left)
        found = next(((name, x) for name, x in lines if x and x[0] in (count, -count)), None)
        if found is None:
            return None
        name, (step, rest) = found
        offset = rest if step == count else rest - count * (used[name] - 1)
        count *= used[name]
        left.remove(name)
    is_same_everywhere = all(name[0] != "$" for name in sizes.names_of((offset, *used.values())))
    return _Run(offset, offset + count, used) if is_same_everywhere else None


def _cover(runs: Iterable[_Run], width: Size) -> bool:
    """Whether some of them follow each other from the row's start to its end."""
    runs = list(runs)
    reached: list[Size] = [0]
    for end in reached:  # it grows
        reached += [run.stop for run in runs if run.start == end and run.stop not in reached]
    return width in reached
