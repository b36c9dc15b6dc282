"""Stores the images around convolutions and pools with their channels last.

A tap of a window is then a run of memory, whatever the strides, and vectors run along the channels.
As in `packing`, a layout is spelled with views around a `graph.materialize`. The views after it
fuse into the consumers as index arithmetic and those before it into the producer, so a chain of
layers converts only at its two ends.

What else is stored between two layers is fusion's choice. Every op there is marked, so that its
result has the same layout if it is stored.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tensmith.analysis.cost import op_cycles
from tensmith.graph.convolution import choose, pools_directly, runs_along_lines
from tensmith.options import Options
from tensmith.passes.discardable import ALGORITHM, CHANNELS_LAST, algorithm_of, is_external
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith.targets.register_tiles import register_tile
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.ops.movement.views import RESHAPES, VIEWS
from tensmith_dialect.views import moved, reshaped

from .packing import through_panels
from .reach import downstream, keeps_channels, moves_channels, passes_layout_on, upstream

_POOLS = ("graph.max_pool", "graph.average_pool")
_WINDOWS = ("graph.conv", *_POOLS)
_REDUCING = ("graph.reduce", "graph.layer_norm", "graph.rms_norm")
_WINOGRAD = "graph.winograd"
_PROLOGUE_OPS = 5  # as in a batch norm and an activation
_CHEAP_OPS = 3  # as in a cast, a shift and a scale


@define_pass("channels-last")
def channels_last(module: Module, options: Options) -> Module:
    """Lays out the images of convolutions and pools with the channels last, and packs filters."""
    entry, users = module.entry, defaultdict[Value, list[Op]](list)
    for op in entry.ops:
        for operand in dict.fromkeys(op.operands):
            users[operand].append(op)
    if not (ends := _kernel_ends(entry, users)):
        return module
    pools = {op for op in ends if op.name in _POOLS and pools_directly(op, options.target)}
    choices = {op: choose(op, options.target) for op in ends if op.name == "graph.conv"}
    for op in _lone_windows(entry, ends):
        choice = choices.get(op)
        can_stay = choice.channels_first if choice else runs_along_lines(op, options.target)
        if can_stay and _lies_channels_first(op, users[ends[op]]):
            del ends[op]  # it is not worth two conversions
    images = {*map(_image, ends), *ends.values(), *(op.result for op in ends)}
    after = downstream(entry, images)
    between = (value.op for value in after & upstream(entry, images))
    marked = {op for op in between if op and op.name not in VIEWS and passes_layout_on(op)} | {
        *ends
    }
    # Winograd reads and writes whatever layout it is given.
    ends = {op: end for op, end in ends.items() if op.name != _WINOGRAD}

    results = set(ends.values())

    def is_prologue(value: Value, steps: int = _PROLOGUE_OPS) -> bool:
        """Whether it is stored with the channels last, or a few ops from tensors that are."""
        if (op := value.op) is None:
            return False
        if value in results or moves_channels(op, -1, 1) or (op in marked and users[value][1:]):
            return True
        is_slice = op.name == "graph.slice" and set(op["steps"] or [1]) == {1}
        if not (steps and (is_slice or (op in marked and _is_cheap(op)))):
            return False
        whole = (x for x in op.operands if is_slice or x.tensor.shape == value.tensor.shape)
        return all(is_prologue(x, steps - 1) for x in whole)

    def needs_copy(op: Op) -> bool:
        """A CPU's product copies its operand anyway, and computes a prologue on the way."""
        is_product = op in choices and choices[op].algorithm == "contraction"
        if is_product and options.target.packs_panels and is_prologue(_image(op)):
            return False
        return not moves_channels(_image(op).op, -1, 1)

    # For each image that is stored: the window op that it is stored for.
    stored = {_image(op): op for op in ends if needs_copy(op)}
    for op, end in ends.items():
        if not all(moves_channels(user, 1, -1) for user in users[end]):
            stored[end] = op

    def converted(b: Builder, old: Value) -> Value:
        b.discardable = stored[old].discardable
        choice = choices.get(stored[old])
        groups = choice.matrices if choice and ends[stored[old]] is old else 1
        return _through_channels_last(b, b.current(old), groups)

    def lay_out(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        given = [
            b.shared(old, partial(converted, b, old)) if old in stored else new
            for old, new in zip(op.operands, operands, strict=True)
        ]
        stated: dict[str, Any] = {}
        if op in marked:
            stated[CHANNELS_LAST] = True
        if _reduces_across_channels(op, users) and op.operands[0] in after:
            b.discardable = op.discardable
            given[0] = b.graph("materialize", given[0])
        if op in pools:
            stated |= {ALGORITHM: "direct", **algorithm_of(op)}
        if op not in choices:
            return b.keep(op, given, **stated)
        if op in ends and not _is_laid_out(given[1]):
            b.discardable = op.discardable
            given[1] = _through_matrices(b, given[1], choices[op].matrices, options.target)
        algorithm = choices[op].algorithm if op in ends else choices[op].channels_first
        stated |= {ALGORITHM: algorithm, **algorithm_of(op)}
        return b.keep(op, given, **stated)

    return module.with_functions(rewrite(entry, lay_out))


def _image(op: Op) -> Value:
    return narrow_source(op.operands[0]) or op.operands[0]


def _lone_windows(function: Function, ends: Mapping[Op, Value]) -> list[Op]:
    """Those that share neither their image nor their result with another."""
    readers = Counter(map(_image, ends))
    after, before = downstream(function, ends.values()), upstream(function, readers)
    return [
        op
        for op, end in ends.items()
        if op.name != _WINOGRAD and readers[_image(op)] == 1
        if _image(op) not in after and end not in before
    ]


def _kernel_ends(function: Function, users: dict[Value, list[Op]]) -> dict[Op, Value]:
    """For each window op, the last pointwise value that fusion can compute in its kernel."""
    end_of: dict[Value, Value] = {}
    ends: dict[Op, Value] = {}
    for op in reversed(function.ops):
        is_window = op.name in (*_WINDOWS, _WINOGRAD) and op.result.tensor.count != 0
        if is_external(op) or not (is_window or definition_of(op.name).pointwise):
            continue
        value = op.result
        if narrow_source(value):  # what is stored stays narrow
            continue
        reached = {
            end_of.get(user.result)
            if definition_of(user.name).pointwise and user.result.tensor.shape == value.tensor.shape
            else None
            for user in users[value]
        }
        end_of[value] = (reached.pop() if len(reached) == 1 else None) or value
        if is_window:  # a kernel has room for one
            ends[op] = value if end_of[value] in ends.values() else end_of[value]
    return ends


def _lies_channels_first(op: Op, users: Sequence[Op]) -> bool:
    """Whether nothing around it stands against running it on its operands as they lie."""
    if op.name == "graph.conv" and set(op.operands[1].tensor.shape[2:]) == {1}:
        sources = ((narrow_source(value) or value).op for value in op.operands[:2])
        return not any(source and source.name in VIEWS for source in sources)
    return all(x.name != "graph.transpose" for x in users) and _is_cheap_to_read(op.operands[0])


def _is_cheap(op: Op) -> bool:
    return bool(definition_of(op.name).pointwise) and op_cycles(op) == 1


def _is_cheap_to_read(image: Value, depth: int = _CHEAP_OPS) -> bool:
    """Whether every tap can afford to compute it again, from arguments in the same layout."""
    if (op := image.op) is None or op.name in ("graph.constant", "graph.parameter"):
        return True
    is_cheap = op.name == "graph.pad" or _is_cheap(op)
    return is_cheap and depth > 0 and all(_is_cheap_to_read(x, depth - 1) for x in op.operands)


def _reduces_across_channels(op: Op, users: Mapping[Value, Sequence[Op]]) -> bool:
    """Whether it joins channels and pixels into rows that are then reduced, as a group norm does.
    The fixed order takes such a row channel by channel, so the channels have to come first."""
    if op.name not in RESHAPES or is_external(op) or keeps_channels(op, x := op.operands[0]):
        return False
    is_reduced = any(user.name in _REDUCING for user in users[op.result])
    is_image = x.tensor.rank > 2 and sizes.product(x.tensor.shape[2:]) != 1
    return is_reduced and is_image and not (x.op and x.op.name == "graph.materialize")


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


def _through_matrices(b: Builder, filters: Value, groups: int, target: Target) -> Value:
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
        x = through_panels(b, x, register_tile(target, type.element, count // groups).columns)
    else:
        x = b.graph("materialize", x)
    return moved(b, reshaped(b, moved(b, x, 2, 1), 0, 3, count, *taps, channels), -1, 1)
