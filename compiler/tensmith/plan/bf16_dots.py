"""The products that `bf16-dots` leaves as they are, since the instruction would gain nothing."""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.layers.filter_gradient import FILTER_GRADIENT
from tensmith_dialect.sizes import Size

# With fewer terms in a sum, rounding the operands takes as long as the instruction saves. This also
# keeps Winograd's transform of the filters in f32.
_LEAST_DEPTH = 16
# A group with fewer filters is summed directly, or leaves most of a register tile empty.
_LEAST_FILTERS = 16
_PLAIN_PRODUCTS = ("graph.matmul", "graph.conv")
_COMPOSITE_PRODUCTS = ("graph.einsum", "graph.conv_transpose")


def has_whole_pairs(channels: Size) -> bool:
    """Whether Winograd's products over so many channels take bf16."""
    return sizes.divide(channels, 2)[1] == 0 and not sizes.at_most(channels, _LEAST_DEPTH - 1)


def against_bf16(op: Op) -> str | None:
    """A function of the shapes alone: it decides the result's bits."""
    if op.name == "graph.winograd":
        if op["tile"] != 2:
            return "the transforms of its tile would magnify the rounding"
        is_fit = has_whole_pairs(op.operands[1].tensor.shape[1])
        return None if is_fit else f"its channels may be odd, or are fewer than {_LEAST_DEPTH}"
    if op.name in _COMPOSITE_PRODUCTS and (decompose := definition_of(op.name).decompose):
        decompose(b := Builder(), op, *op.operands)
        reasons = [against_bf16(x) for x in b.ops if x.name in _PLAIN_PRODUCTS]
        return None if None in reasons else next(iter(reasons), "it needs no matrix product")
    if op.name == FILTER_GRADIENT:
        batch, filters, *moves = op.operands[1].tensor.shape
        return _against_shape(batch * sizes.product(moves), filters, op["group"])
    if op.name not in _PLAIN_PRODUCTS:
        return None
    if op.attributes.get("in_tiles"):
        return "its tiles of one operand are made in f32, and are read both ways"
    shape = op.operands[1].tensor.shape
    is_conv, groups = op.name == "graph.conv", op.attributes.get("group", 1)
    depth, columns = (sizes.product(shape[1:]), shape[0]) if is_conv else shape[-2:]
    return _against_shape(depth, columns, groups)


def _against_shape(depth: Size, columns: Size, groups: int) -> str | None:
    if groups > 1 and sizes.at_most(columns, groups * _LEAST_FILTERS - 1):
        return f"its groups have fewer than {_LEAST_FILTERS} filters"
    if columns == 1:
        return "with one column, each element is rounded for a single product"
    if sizes.at_most(depth, _LEAST_DEPTH - 1):
        return f"its sums have fewer than {_LEAST_DEPTH} terms"
    return None
