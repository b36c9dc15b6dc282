"""The products that `bf16-dots` leaves as they are, since the instruction would gain nothing."""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op

# With fewer terms in a sum, rounding the operands takes as long as the instruction saves. This also
# keeps Winograd's transform of the filters in f32.
_LEAST_DEPTH = 16
# A group with fewer filters is summed directly, or leaves most of a register tile empty.
_LEAST_FILTERS = 16


def against_bf16(op: Op) -> str | None:
    """A function of the shapes alone: it decides the result's bits."""
    if op.name not in ("graph.matmul", "graph.conv"):
        return None
    shape = op.operands[1].tensor.shape
    is_conv, groups = op.name == "graph.conv", op.attributes.get("group", 1)
    depth, columns = (sizes.product(shape[1:]), shape[0]) if is_conv else shape[-2:]
    if groups > 1 and sizes.at_most(columns, groups * _LEAST_FILTERS - 1):
        return f"its groups have fewer than {_LEAST_FILTERS} filters"
    if columns == 1:
        return "with one column, each element is rounded for a single product"
    if sizes.at_most(depth, _LEAST_DEPTH - 1):
        return f"its sums have fewer than {_LEAST_DEPTH} terms"
    return None
