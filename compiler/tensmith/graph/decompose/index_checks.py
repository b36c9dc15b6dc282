"""Gives each gather, scatter, dynamic slice and update an index that is proved to be in range.

Where the bounds of the program's own index do not show that, `graph.check_index` does, in a launch
of its own. Nothing records the proof: whoever relies on it asks again.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.analysis.bounds import Bounds, size_held_by, sizes_by_value
from tensmith.passes.discardable import rewrite_generated
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops import DEFINITIONS, flow
from tensmith_dialect.ops.elementwise.pointwise import out_of_range
from tensmith_dialect.ops.movement.dynamic import Offset, offsets_of
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64
from tensmith_dialect.views import shown_below

_INDEXED = {name for name, op in DEFINITIONS.items() if op.index_operand is not None}


def _is_indexed(op: Op) -> bool:
    return op.name in _INDEXED


def with_safe_indices(module: Module) -> Module:
    if not any(map(_is_indexed, module.entry.ops)):
        return module
    everywhere, held, parents = (
        Bounds.of(module),
        sizes_by_value(module.entry),
        module.entry.parents(),
    )
    later = set(flow.run_time_names(module.entry))

    def always_runs(op: Op) -> bool:
        """Whether nothing but a branch could keep it from running."""
        if (parent := parents.get(op)) is None or parent.name == flow.IF:
            return True
        steps = parent.attributes.get("steps", 0)
        return everywhere.at(parent).given.ranges.nonnegative(steps - 1) and always_runs(parent)

    def safe(b: Builder, op: Op, index: Value, size: Size, span: Size) -> Value:
        """The op requires that its span fits in its axis, unless it has no index."""
        return b.shared(
            (index, size, span),
            lambda: (
                _unchecked(b, everywhere.at(op), index, size, span, size - span)
                or b.graph("check_index", index, size=size, span=span)
            ),
        )

    def start_of(op: Op, offset: Value, size: Size) -> Size | None:
        """The size that an offset is, counted from the start of its axis."""
        bounds = everywhere.at(op)
        known, ranges = bounds[offset], bounds.given.ranges
        start = known.low if known.low == known.high else size_held_by(offset, held)
        if start is None or ranges.nonnegative(start):
            return start if start is None else ranges.simplify(start)
        return start + size if ranges.nonnegative(-1 - start) else None

    def safe_offset(b: Builder, op: Op, offset: Offset) -> Value:
        (at, _, size, span), ranges = offset, everywhere.at(op).given.ranges
        start = start_of(op, op.operands[at], size)
        reason = f"the offset {start} {out_of_range(size, span)}"
        needs = [] if start is None else [(size, start + span), (start, 0)]
        open = [Condition(a, "ge", c, reason) for a, c in needs if not ranges.nonnegative(a - c)]
        # What is checked before anything runs must not fail a loop of no steps.
        if start is not None and all(
            each.decide() is None
            and (always_runs(op) or not later.isdisjoint(sizes.names_of((each.left, each.right))))
            for each in open
        ):
            discardable, b.discardable = b.discardable, {}
            for condition in open:
                b.require(condition)
            b.discardable = discardable
            return b.shared(start, lambda: b.graph("size", of=start))
        return safe(b, op, b.current(op.operands[at]), size, span)

    def guard(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        match op.name, operands:
            case "graph.check_index", [index]:
                return _unchecked(b, everywhere.at(op), index, op["size"], op["span"])
            case "graph.gather" | "routine.scatter", [x, index, *updates]:
                checked = safe(
                    b, op, index, op["rows"] if updates else x.tensor.shape[op["axis"]], 1
                )
                if checked is not index:
                    return b.create(op.name, [x, checked, *updates], op.meaning).result
            case "graph.dynamic_slice" | "graph.dynamic_update", _:
                offsets = [safe_offset(b, op, offset) for offset in offsets_of(op)]
                return b.create(op.name, [*operands[: -len(offsets)], *offsets], op.meaning).result
        return None

    return rewrite_generated(module, guard, _is_indexed)


def _unchecked(
    b: Builder, bounds: Bounds, index: Value, size: Size, span: Size, *facts: Size
) -> Value | None:
    """What checking `index` would give, if the check is proved to pass."""
    if not bounds.lies_in(index, -size if span == 1 else 0, size - span, *facts):
        return None
    wide = index if index.tensor.element is I64 else b.graph("cast", index, to=I64)
    if bounds.lies_in(index, 0, size - span, *facts):
        return wide
    negative = b.graph("compare", wide, 0, kind="lt")
    counted = b.graph("select", negative, b.graph("add", wide, b.graph("size", of=size)), wide)
    return shown_below(b, counted, size)
