"""Gives each gather, scatter, dynamic slice and update an index that is proved to be in range.

Where the bounds of the program's own index do not show that, `graph.check_index` does, in a launch
of its own. Nothing records the proof: whoever relies on it asks again.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.analysis.bounds import Bounds
from tensmith.passes.discardable import rewrite_generated
from tensmith_dialect.builder import Builder
from tensmith_dialect.definition import Condition
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.elementwise.pointwise import out_of_range
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64
from tensmith_dialect.views import shown_below


def with_safe_indices(module: Module) -> Module:
    if all(definition_of(op.name).index_operand is None for op in module.entry.ops):
        return module
    bounds, parents = Bounds.of(module), module.entry.parents()

    def always_runs(op: Op) -> bool:
        loop = parents.get(op)
        return loop is None or (bounds.is_positive(loop.operands[0]) and always_runs(loop))

    def safe(b: Builder, index: Value, size: Size, span: Size) -> Value:
        """The op requires that its span fits in its axis, unless it has no index."""
        return b.shared(
            (index, size, span),
            lambda: (
                _unchecked(b, bounds, index, size, span, size - span)
                or b.graph("check_index", index, size=size, span=span)
            ),
        )

    def at_offset(b: Builder, op: Op, operands: Sequence[Value], span: Size) -> Value:
        (x, *update, offset), axis = operands, op["axis"]
        size, known = x.tensor.shape[axis], bounds[op.operands[-1]]
        fits = Condition(size, "ge", known.low + span, f"an offset {out_of_range(size, span)}")
        is_size = known.low == known.high and Ranges().nonnegative(known.low)
        # Such an offset is checked before anything runs, which must not fail a loop of no steps.
        if is_size and (fits.decide() or (fits.decide() is None and always_runs(op))):
            discardable, b.discardable = b.discardable, {}
            b.require(fits)
            b.discardable = discardable
            offset = b.shared(known.low, lambda: b.graph("size", of=known.low))
        else:
            offset = safe(b, offset, size, span)
        return b.graph(op.name.removeprefix("graph."), x, *update, offset, **op.meaning)

    def guard(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        match op.name, operands:
            case "graph.check_index", [index]:
                return _unchecked(b, bounds, index, op["size"], op["span"])
            case "graph.gather" | "routine.scatter", [x, index, *updates]:
                checked = safe(b, index, op["rows"] if updates else x.tensor.shape[op["axis"]], 1)
                if checked is not index:
                    return b.create(op.name, [x, checked, *updates], op.meaning).result
            case "graph.dynamic_slice", _:
                return at_offset(b, op, operands, op["size"])
            case "graph.dynamic_update", [_, update, _]:
                return at_offset(b, op, operands, update.tensor.shape[op["axis"]])
        return None

    return rewrite_generated(module, guard)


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
