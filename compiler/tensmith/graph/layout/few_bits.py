"""A product's weights that `graph.dequantize_linear` gives, and how codes of a few bits are stored.

A file packs neighbouring codes into bytes along whichever axis is last. A product wants a word of
codes for each column, so that one mask decodes a vector of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from tensmith.analysis.blocks import code_bits
from tensmith.graph.simplify.fold import literal_of, made_by
from tensmith.passes.discardable import is_external
from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.views import permutation
from tensmith_dialect.ops.products.linear_quantization import is_per_tensor, spread
from tensmith_dialect.types import F32, F64, I8, I32, UI8, UI16, Array
from tensmith_dialect.views import cast, moved, reshaped


@dataclass(frozen=True)
class LinearWeights:
    dequantize: Op
    views: tuple[Op, ...]  # the transposes and casts between it and the product
    summed: int  # its axis that the product sums along

    @classmethod
    def of(cls, product: Op, made_by: Callable[..., Op | None] = made_by) -> LinearWeights | None:
        if product.name != "graph.matmul":
            return None
        weight, views, summed = product.operands[1], list[Op](), 0
        while (view := made_by(weight, "transpose", "cast")) and weight.tensor.element.is_float:
            weight, views = view.operands[0], [view, *views]
            if view.name == "graph.transpose":
                summed = permutation(view.attributes, weight.tensor.rank)[summed]
        dequantize = made_by(weight, "dequantize_linear")
        return cls(dequantize, tuple(views), summed) if dequantize else None

    @property
    def is_matrix(self) -> bool:
        return self.dequantize.result.tensor.rank == 2

    @property
    def block(self) -> int | None:
        """How many steps of the sum share a scale. 0 stands for all, and None for blocks that run
        across it."""
        op = self.dequantize
        if all(is_per_tensor(each.tensor) for each in op.operands[1:]):
            return 0
        block: int = op["block_size"]
        return block if (op["axis"] % 2 == self.summed) == (block > 0) else None

    @property
    def is_narrow(self) -> bool:
        """Whether its codes are bytes, and it multiplies in f32."""
        codes, scales, *_ = (x.tensor.element for x in self.dequantize.operands)
        return codes in (I8, UI8) and F64 not in (scales, self.dequantize.result.tensor.element)


def unsigned(b: Builder, codes: Value, bits: int) -> tuple[Value, int]:
    """As ui8, and by how much those are greater."""
    if codes.tensor.element is UI8:
        return codes, 0
    return b.graph("add", b.graph("bitcast", codes, to=UI8), 1 << bits - 1), 1 << bits - 1


def joined_fields(b: Builder, codes: Value, axis: int, bits: int) -> Value:
    """The unsigned codes along an axis as the fields of one integer, from its lowest bits on."""

    def field(at: int) -> Value:
        own = b.graph("slice", codes, axes=[axis], starts=[at], ends=[at + 1])
        return b.graph("left_shift", own, at * bits) if at else own

    fields = map(field, range(codes.tensor.concrete_shape()[axis]))
    return reshaped(b, functools.reduce(functools.partial(b.graph, "or"), fields), axis, axis + 1)


def suits_words(product: Op, constant: Callable[[], Collection[Value]]) -> bool:
    found = LinearWeights.of(product)
    if not (found and found.is_matrix and found.is_narrow and found.block is not None):
        return False
    op = found.dequantize
    bits, depth = code_bits(op.operands[0]), op.result.tensor.shape[found.summed]
    is_ours = op.result in constant() and not any(map(is_external, (op, *found.views)))
    return is_ours and bits < 8 and op.result.tensor.count != 0 and depth % (UI16.bits // bits) == 0


def in_words(b: Builder, product: Op, x: Value, _: Value) -> Value:
    """The same product, with codes that are decoded from words. `pack-weights` stores those."""
    found = LinearWeights.of(product)
    assert found is not None
    b.discardable = found.dequantize.discardable
    matrix = _dequantized(b, found.dequantize, found.summed)
    for view in found.views:
        b.discardable = view.discardable
        matrix = b.create(view.name, [matrix], view.meaning).result
    b.discardable = product.discardable
    return b.create(product.name, [x, matrix], product.meaning).result


def _dequantized(b: Builder, op: Op, summed: int) -> Value:
    """A field that stays in its place under the exponent of 2^(23 - its first bit) is that power
    plus the code. So a mask and a subtraction give the code less its zero point, exactly."""
    codes, scales, *zeros = (_unstored(b, x) for x in op.operands)
    bits = code_bits(op.operands[0])
    shape, each = op.result.tensor.shape, UI16.bits // bits
    depth, starts = shape[summed], bits * np.arange(each, dtype=np.int32)

    def table(entries: Array) -> Value:
        return b.graph("constant", value=Dense.of(entries))

    def for_each_code(parameter: Value) -> Value:
        return cast(b, spread(b, parameter, shape, op["axis"], op["block_size"]), F32)

    codes, offset = unsigned(b, codes, bits)
    if zeros and (zero := literal_of(zeros[0])) and zero.is_splat:
        offset, zeros = offset + zero.elements.item(), []
    fields = reshaped(b, cast(b, moved(b, codes, summed, 1), UI16), 1, 2, depth // each, each)
    words = cast(b, b.graph("unsqueeze", joined_fields(b, fields, 2, bits), axes=[2]), I32)
    powers = np.ldexp(np.float32(1), 23 - starts)
    masked = b.graph("and", words, table((1 << bits) - 1 << starts))
    raised = b.graph("bitcast", b.graph("or", masked, table(powers.view(np.int32))), to=F32)
    steps = b.graph("sub", raised, table(powers + np.float32(offset)))
    steps = moved(b, reshaped(b, steps, 1, 3, depth), 1, summed)
    for each_block in zeros:  # as bytes, since a file may pack several columns' into one
        steps = b.graph("sub", steps, for_each_code(b.graph("materialize", each_block)))
    return cast(b, b.graph("mul", steps, for_each_code(scales)), op.result.tensor.element)


def _unstored(b: Builder, x: Value) -> Value:
    """A constant as it is without the `graph.materialize` that it may have come through."""
    op = x.op
    if op is None or not op.operands or len(op.results) > 1 or is_external(op):
        return b.current(x)
    if op.name == "graph.materialize":
        return b.current(op.operands[0])
    operands = [_unstored(b, op.operands[0]), *map(b.current, op.operands[1:])]
    is_same = operands[0] is b.current(op.operands[0])
    return b.current(x) if is_same else b.keep(op, operands, True)[0]
