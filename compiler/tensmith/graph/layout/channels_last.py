"""Stores the images around convolutions and pools with their channels last.

A tap of a window is then a run of memory, whatever the strides, and vectors run along the channels.
As in `packing`, a layout is spelled with views around a `graph.materialize`. The views after it
fuse into the consumers as index arithmetic and those before it into the producer, so a chain of
layers converts only at its two ends.

What else is stored between two layers is fusion's choice. Every op there is marked, so that its
result has the same layout if it is stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensmith.graph.convolution import pools_directly
from tensmith.options import Options
from tensmith.passes.discardable import ALGORITHM, CHANNELS_LAST
from tensmith.passes.manager import define_pass
from tensmith.plan.planner import stated_instructions
from tensmith.targets import Target
from tensmith.targets.dot_instructions import instruction_for, needs_register_tile
from tensmith.targets.register_tiles import register_tile
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.ops.movement.views import VIEWS
from tensmith_dialect.views import moved, reshaped

from .images import POOLS, Layouts
from .packing import through_panels
from .reach import moves_channels


@define_pass("channels-last")
def channels_last(module: Module, options: Options) -> Module:
    """Lays out the images of convolutions and pools with the channels last, and packs filters."""
    layouts = Layouts(module.entry, options.target)
    if not layouts.ends and not layouts.gradients:
        return module
    instruction_of = stated_instructions(module, options.registry)

    def converted(b: Builder, old: Value) -> Value:
        window = layouts.stored_last[old]
        b.discardable, choice = window.discardable, layouts.choices.get(window)
        groups = choice.matrices if choice and layouts.ends[window] is old else 1
        return _through_channels_last(b, b.current(old), groups)

    def lay_out(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        given = [
            b.shared(old, partial(converted, b, old)) if old in layouts.stored_last else new
            for old, new in zip(op.operands, operands, strict=True)
        ]
        if moves_channels(op, 1, -1) and op.operands[0] in layouts.stored_last and given[0].op:
            return given[0].op.operands  # what is stored, before it was turned back
        b.discardable = op.discardable
        stated: dict[str, Any] = {CHANNELS_LAST: True} if op in layouts.marked else {}
        if op in layouts.reading_copies:
            given[0] = _with_channels_first(b, given[0])
        if layouts.reduces_as_it_lies(op):
            given[0] = moved(b, given[0], 1, -1)
        if op.name in POOLS and op in layouts.ends and pools_directly(op, options.target):
            stated[ALGORITHM] = "direct"
        if choice := layouts.choices.get(op):
            stated[ALGORITHM] = choice.channels_first if op in layouts.first else choice.algorithm
            if needs_register_tile(instruction_of(op)):
                stated[ALGORITHM] = "contraction"
            if op not in layouts.first and not _is_laid_out(given[1]):
                given[1] = _through_matrices(
                    b, given[0], given[1], choice.matrices, options.target, instruction_of(op)
                )
        results = b.keep(op, given, **{x: stated[x] for x in stated if x not in op.attributes})
        is_stored = not layouts.stored_first.isdisjoint(op.results)
        return [_with_channels_first(b, *results)] if is_stored else results

    return module.with_functions(rewrite(module.entry, lay_out))


def _with_channels_first(b: Builder, x: Value) -> Value:
    return b.graph("materialize", x, **{CHANNELS_LAST: False})


def _is_laid_out(filters: Value) -> bool:
    op = (narrow_source(filters) or filters).op
    while op is not None and op.name in VIEWS:
        op = op.operands[0].op
    return op is not None and op.name in ("graph.materialize", "func.call")


def _through_channels_last(b: Builder, x: Value, groups: int) -> Value:
    """An axis for the groups gives the kernel that stores `x` one, along which it is a batch."""
    last, channels = x.tensor.rank - 1, x.tensor.shape[1]
    x = moved(b, x, 1, last)
    if groups <= 1:
        return moved(b, b.graph("materialize", x), last, 1)
    x = b.graph("materialize", reshaped(b, x, last, last + 1, groups, channels // groups))
    return moved(b, reshaped(b, x, last, last + 2, channels), last, 1)


def _through_matrices(
    b: Builder, image: Value, filters: Value, groups: int, target: Target, stated: str | None
) -> Value:
    """For each group a matrix, with a column for each filter and its rows in the sum's order."""
    type, groups_or_one = filters.tensor, max(groups, 1)
    count, channels, *taps = type.shape
    if type.count == 0:
        return filters
    x = moved(b, filters, 1, -1)
    x = reshaped(
        b, x, 0, type.rank, groups_or_one, count // groups_or_one, sizes.product(type.shape[1:])
    )
    x = moved(b, x, 1, 2)
    if groups and target.packs_panels and count != 1:
        instruction = instruction_for(target, image, filters, x.tensor.shape[1], stated)
        width = register_tile(target, instruction, count // groups).columns
        x = through_panels(b, x, width, instruction.depth)
    else:
        x = b.graph("materialize", x)
    return moved(b, reshaped(b, moved(b, x, 2, 1), 0, 3, count, *taps, channels), -1, 1)
