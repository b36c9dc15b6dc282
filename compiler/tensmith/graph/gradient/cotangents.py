"""The sums of the shares that a value gets from its users.

The share of a slice or a gather is zeros with a few cells set. To add that as it stands would touch
the whole tensor, and a loop that reads a row in each step would take quadratic time. So only those
cells are added to, which the compiled program does in place.
"""

from __future__ import annotations

from tensmith.graph.simplify.fold import literal_of, made_by
from tensmith.graph.simplify.specialize import as_type
from tensmith_dialect import sizes
from tensmith_dialect.backward import filled
from tensmith_dialect.builder import Builder
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.dynamic import UPDATE, offsets_of
from tensmith_dialect.ops.movement.views import pad_widths
from tensmith_dialect.sizes import Size

# A pad fuses into the sum's user, and an update is a launch. That pays if it skips this much.
_SPARSE = 8


class Cotangents:
    def __init__(self, b: Builder) -> None:
        self.b, self._sums = b, dict[Value, Value]()

    def get(self, value: Value) -> Value | None:
        return self._sums.get(value)

    def __getitem__(self, value: Value) -> Value:
        return self.get(value) or filled(self.b, value.tensor)

    def __setitem__(self, value: Value, total: Value) -> None:
        self._sums[value] = as_type(self.b, total, value.tensor)

    def add(self, value: Value, share: Value) -> None:
        total = self.get(value)
        self[value] = _sum(self.b, total, as_type(self.b, share, value.tensor)) if total else share


def _sum(b: Builder, x: Value, y: Value) -> Value:
    return _in_place(b, x, y) or _in_place(b, y, x) or b.graph("add", x, y)


def _is_zero(value: Value) -> bool:
    while view := made_by(value, "broadcast"):
        value = view.operands[0]
    return (literal := literal_of(value)) is not None and not any(literal.data)


def _in_place(b: Builder, total: Value, share: Value) -> Value | None:
    """`total + share`, if the share is sparse."""
    if (op := share.op) is None or not op.operands or share.type != total.type:
        return None
    base, *rest = op.operands
    if op.name.startswith("graph.scatter") and _is_zero(base):
        adds = "add" in (op.attributes.get("kind"), op.attributes.get("reduction"))
        return b.create(op.name, [total, *rest], op.meaning).result if adds else None
    if op.name == UPDATE and _is_zero(base):
        return _added_at(
            b, total, rest[0], {x.axis: op.operands[x.position] for x in offsets_of(op)}
        )
    if op.name == "graph.pad" and (starts := _starts_of_small_part(op)):
        return _added_at(
            b, total, base, {axis: b.graph("size", of=n) for axis, n in starts.items()}
        )
    return None


def _starts_of_small_part(pad: Op) -> dict[int, Size] | None:
    (part, *fill), whole = pad.operands, pad.result.tensor
    widths = pad_widths(pad.attributes, whole.rank)
    is_small = _SPARSE * max(1, sizes.estimate(part.tensor.count)) <= sizes.estimate(whole.count)
    is_inside = all(Condition(n, "ge", 0, "").decide() for pair in widths for n in pair)
    if not (is_small and is_inside and pad["mode"] == "constant" and all(map(_is_zero, fill))):
        return None
    return {axis: pair[0] for axis, pair in enumerate(widths) if tuple(pair) != (0, 0)}


def _added_at(b: Builder, total: Value, part: Value, offsets: dict[int, Value]) -> Value:
    axes, spans = [*offsets], [part.tensor.shape[axis] for axis in offsets]
    old = b.graph("dynamic_slice", total, *offsets.values(), axes=axes, sizes=spans)
    return b.graph("dynamic_update", total, _sum(b, old, part), *offsets.values(), axes=axes)
