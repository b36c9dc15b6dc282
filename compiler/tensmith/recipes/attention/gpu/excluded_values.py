"""An excluded key contributes nothing, even if its values are not finite.

Tensor cores cannot leave out single products, and 0 times NaN is NaN. So such values are replaced
by 0 in shared memory, and the few results that they do belong in get them back at the end.
"""

from __future__ import annotations

import math
from functools import reduce

from tensmith.kernel.gpu.vector_access import unpacked
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var
from tensmith.recipes.attention.online import Attention
from tensmith.recipes.contraction.gpu.tiles import Staging
from tensmith_dialect import sizes
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F16, F32, I32, UI16, UI32, with_lanes


class ExcludedValues:
    """The block has to pass a barrier after it is made, and another before `restore`."""

    def __init__(self, attention: Attention, values: Staging, keys: tuple[Size, Size]) -> None:
        self.attention, self.values, self.keys, self.b = attention, values, keys, values.b
        if attention.mask is not None:
            self.found = self.b.alloc(1, I32, "found", "shared")
            for _ in self.b.when(-sizes.symbol(THREAD)):
                self.b.store(self.found, 0, self.b.constant(0, I32))

    @property
    def zero(self) -> float:
        """For a row whose softmax is NaN. No other result is -0, so `restore` can tell."""
        return 0.0 if self.attention.mask is None else -0.0

    def clear(self) -> None:
        """Each thread looks at what it has itself brought, so no barrier is needed before."""
        b, values, operand = self.b, self.values, self.values.operand
        for _ in b.when(*values.takes_part) if self.attention.mask else ():
            slots = list(values.slots(operand.tile))
            vectors = [b.load(values.buffer, slot, operand.lanes) for slot in slots]
            for is_odd in b.branch(_any_beyond(vectors)):
                if is_odd:
                    b.store(self.found, 0, b.constant(1, I32))
                    for slot, x in zip(slots, vectors, strict=True):
                        b.store(values.buffer, slot, b.select(_is_finite(x.convert(F32)), x, 0))

    def restore(self, point: Point, result: Var) -> Var:
        b, attention, amended = self.b, self.attention, [result]
        if attention.mask is None:
            return result
        for found in b.branch(b.load(self.found, 0).ne(0), amended):
            for k in b.range(*self.keys[::-1], carry=amended, hint="key") if found else ():
                key = point.at(k=k)
                value = key[attention.values].widened(result.lanes)
                counts = key[attention.mask] & ~_is_finite(value)
                for needed in b.branch(b.any(counts), amended):
                    if needed:  # any weight but 0 leaves such a value as it is
                        weight = b.select(self._score(key).eq(-math.inf), 0, value.like(1))
                        amended[0] = b.select(counts, amended[0] + weight * value, amended[0])
        if not attention.outer["zero_nan_rows"]:
            return amended[0]
        return b.select(result.bitcast(I32).eq(I32.limits[0]), 0, amended[0])

    def _score(self, key: Point) -> Var:
        b, inner = self.b, self.attention.inner
        if inner is not None:
            total = [b.constant(0, inner.result.tensor.element)]
            for d in b.range(key.frame.kernel.extents["$d"], carry=total, hint="d"):
                step = key.at(d=d)
                total[0] = b.fma(step[inner.operands[0]], step[inner.operands[1]], total[0])
            key.values[inner.result] = total[0]
        return key[self.attention.weights]


def _is_finite(x: Var) -> Var:
    return x.b.apply("abs", x) < math.inf


def _any_beyond(vectors: list[Var]) -> Var:
    """Adding 1 to an exponent of all ones carries into the sign, for two 16-bit floats at once."""
    b, element, lanes = vectors[0].b, vectors[0].element, vectors[0].lanes
    if element is F32:
        exponents, ones, signs = 0x7F800000, 0x00800000, 0x80000000
    else:
        half = (0x7C00, 0x0400, 0x8000) if element is F16 else (0x7F80, 0x0080, 0x8000)
        exponents, ones, signs = (0x10001 * bits for bits in half)
    if count := lanes * element.bytes // 4:
        words = [b.pure("bitcast", [x], with_lanes(UI32, count)) for x in vectors]
    else:
        words = [x.bitcast(UI16).convert(UI32) for x in vectors]
    carried = ((word & exponents) + ones for x in words for word in unpacked(x))
    return (reduce(lambda x, y: x | y, carried) & signs).ne(0)
