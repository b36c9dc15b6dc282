"""One spelling for each thing, so that later passes match fewer patterns.

Every rule here keeps every bit. So x * 1 goes, and x + 0 stays for floats: -0 + 0 is +0.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE, NODES
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder, rewrite_graphs, site_of
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops.movement.slices import slice_strides
from tensmith_dialect.ops.movement.views import RESHAPES, pad_widths, permutation

from .fold import literal_of, made_by

# For each op: the operand positions where this number changes nothing.
_NEUTRAL = {
    "graph.add": (-0.0, (0, 1)),
    "graph.sub": (0.0, (1,)),
    "graph.mul": (1.0, (0, 1)),
    "graph.div": (1.0, (1,)),
}


@define_pass("canonicalize")
def canonicalize(module: Module, options: Options) -> Module:
    """Removes ops that change nothing, and merges reshapes, transposes, and pads into convs."""
    return rewrite_graphs(module, _simplify)


def _is_splat_of(value: Value, number: float) -> bool:
    if (literal := literal_of(value)) is None:
        return False
    return literal.data == np.array(number).astype(literal.elements.dtype).tobytes()


def _simplify(builder: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
    if len(op.results) != 1 or not operands or CAPSULE in op.attributes:
        return None
    x, type = operands[0], op.result.tensor
    if op.name in RESHAPES:
        source = inner.operands[0] if (inner := made_by(x, *RESHAPES)) else x
        if source.type == type:
            return source
        if source is x and op.name == "graph.reshape":
            return None
        return builder.graph("reshape", source, shape=type.shape, allowzero=0 in type.shape)
    if op.name == "graph.transpose":
        order = permutation(op.attributes, type.rank)
        if inner := made_by(x, "graph.transpose"):
            first = permutation(inner.attributes, type.rank)
            x, order = inner.operands[0], tuple(first[axis] for axis in order)
        if order == tuple(range(type.rank)):
            return x
        return builder.graph("transpose", x, perm=order) if inner else None
    if op.name == "graph.conv" and (inner := made_by(x, "graph.pad")):
        return _with_padding(builder, op, inner, operands[1:])
    same = _equal_operand(op, operands)
    return same if same is not None and same.type == type else None


def _with_padding(builder: Builder, conv: Op, pad: Op, others: Sequence[Value]) -> Value | None:
    """Zeros around the image are the convolution's own padding, which it need not store."""
    (x, *fill), rank = pad.operands, conv.result.tensor.rank
    before, after = zip(*pad_widths(pad.attributes, rank), strict=True)
    added = [*before[2:], *after[2:]]
    if (
        pad["mode"] != "constant"
        or not all(_is_splat_of(value, 0) for value in fill)
        or conv["auto_pad"] not in ("NOTSET", "VALID")
        or {*before[:2], *after[:2]} != {0}
        or not all(isinstance(width, int) and width >= 0 for width in added)
    ):
        return None
    pads = [a + b for a, b in zip(added, conv["pads"] or [0] * len(added), strict=True)]
    return builder.graph(
        "conv", x, *others, **{**conv.attributes} | {"pads": pads, "auto_pad": None}
    )


def _equal_operand(op: Op, operands: Sequence[Value]) -> Value | None:
    """The value that `op` gives back, provided that it has the result's type."""
    x = operands[0]
    match op.name:
        case "graph.cast" | "graph.broadcast":
            return x
        case "graph.stop_gradient" if NODES in op.attributes:  # it is too late for a gradient
            return x
        case "graph.concat" if len(operands) == 1:
            return x
        case "graph.pad" if all(width == 0 for width in op["pads"]):
            return x
        case "graph.slice" if all((s.start, s.step) == (0, 1) for s in slice_strides(site_of(op))):
            return x
        case "graph.neg" | "graph.not" if inner := made_by(x, op.name):
            return inner.operands[0]
        case "graph.select" if _is_splat_of(x, 1) or _is_splat_of(x, 0):
            return operands[1] if _is_splat_of(x, 1) else operands[2]
        case name if name in _NEUTRAL and not x.tensor.element.is_complex:
            number, positions = _NEUTRAL[name]
            others = (operands[1 - at] for at in positions if _is_splat_of(operands[at], number))
            return next(others, None)
    return None
