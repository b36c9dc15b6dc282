"""Where each element of a quantized block finds its bits, as index arithmetic.

So dequantizing is an index function and a few pointwise ops. It fuses into whatever reads the
elements, and a layout of the bytes, such as panels, composes with it like any other view.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensmith_dialect.ir import Value
from tensmith_dialect.ops.movement.views import VIEWS
from tensmith_dialect.ops.products.nbits import BITS
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F16, F32, I8, I32, QUANTIZED, UI16

_COPIES = (*VIEWS, "graph.pad", "graph.materialize", "graph.cast")


@dataclass(frozen=True)
class Reader:
    """A block in terms of some kind of value, such as a kernel's scalars or a recipe's vectors."""

    op: Callable[..., Any]  # (a pointwise op's name, *operands, **attributes)
    byte: Callable[[Size], Any]  # the ui8 at an offset in the block
    index: Callable[[Size], Any]  # the value of a size, as i32

    def unsigned(self, offset: Size) -> Any:
        return self.op("cast", self.byte(offset), to=I32)

    def signed(self, offset: Size) -> Any:
        return self.op("cast", self.op("cast", self.byte(offset), to=I8), to=I32)

    def half(self, offset: Size) -> Any:
        low, high = (self.op("cast", self.byte(offset + at), to=UI16) for at in (0, 1))
        bits = self.op("or", low, self.op("left_shift", high, 8))
        return self.op("cast", self.op("bitcast", bits, to=F16), to=F32)

    def times(self, scale: Any, integer: Any) -> Any:
        return self.op("mul", scale, self.op("cast", integer, to=F32))


@dataclass(frozen=True)
class Field:
    """`bits` bits of an element's code, from bit `shift` of the byte at `offset`."""

    offset: Size
    shift: Size
    bits: int


@dataclass(frozen=True)
class Layout:
    """Element k of a block is scale * (code - zero) - minimum, and `group` elements share both.

    Four neighbours have the same fields of four neighbouring bytes.
    """

    group: int
    zero: int | None  # None where a code is a signed byte
    fields: Callable[[Size], list[Field]]  # the lowest bits first
    scales: Callable[[Reader, Size], tuple[Any, ...]]  # the scale, and the minimum if there is one
    has_minimum: bool = False

    def code(self, m: Reader, k: Size, load: Callable[[Size], Any], ones: int = 1) -> Any:
        """An unsigned code. With `ones` in each byte, four of them from the words of `load`."""
        code, used = None, 0
        for field in self.fields(k):
            part = load(field.offset)
            if field.shift != 0:
                part = m.op("right_shift", part, m.index(field.shift))
            part = m.op("and", part, ones * ((1 << field.bits) - 1))
            code = part if code is None else m.op("or", code, m.op("left_shift", part, used))
            used += field.bits
        return code

    def element(self, m: Reader, k: Size) -> Any:
        """Every product is exact in f32, so only subtracting a minimum rounds."""
        if self.zero is None:
            code = m.signed(self.fields(k)[0].offset)
        else:
            code = self.code(m, k, m.unsigned)
        scale, *minimum = self.scales(m, k)
        value = m.times(scale, m.op("sub", code, self.zero) if self.zero else code)
        return m.op("sub", value, *minimum) if minimum else value

    def offsets(self, k: Size) -> list[Size]:
        """The bytes that element k needs."""
        found: list[Size] = []
        self.element(Reader(lambda *_, **__: 0, found.append, lambda size: 0), k)
        return list(dict.fromkeys(found))


def _field(k: Size, start: int, run: int, bits: int) -> Field:
    """Each run of bytes holds the next elements in its lowest fields, then in the next ones."""
    per_run = run * 8 // bits
    return Field(start + k // per_run * run + k % run, k // run % (8 // bits) * bits, bits)


def _q4_k_scales(m: Reader, k: Size) -> tuple[Any, ...]:
    """The first four groups have 6 bits of a byte. The others have a nibble, and its other 2."""
    at, is_late = k // 32 % 4, m.op("compare", m.index(k // 128), 0, kind="ne")
    shared = m.unsigned(12 + at)

    def six_bits(own: Any, nibble: Any) -> Any:
        late = m.op("or", nibble, m.op("and", m.op("right_shift", own, 2), 48))
        return m.op("select", is_late, late, m.op("and", own, 63))

    return (
        m.times(m.half(0), six_bits(m.unsigned(4 + at), m.op("and", shared, 15))),
        m.times(m.half(2), six_bits(m.unsigned(8 + at), m.op("right_shift", shared, 4))),
    )


# fmt: off
LAYOUTS: Mapping[str, Layout] = {
    "q8_0": Layout(32, None, lambda k: [Field(2 + k, 0, 8)], lambda m, k: (m.half(0),)),
    "q4_0": Layout(32, 8, lambda k: [_field(k, 2, 16, 4)], lambda m, k: (m.half(0),)),
    "q4_k": Layout(32, 0, lambda k: [_field(k, 16, 32, 4)], _q4_k_scales, True),
    "q6_k": Layout(16, 32, lambda k: [_field(k, 0, 64, 4), _field(k, 128, 32, 2)],
                   lambda m, k: (m.times(m.half(208), m.signed(192 + k // 16)),)),
    "tq2_0": Layout(256, 1, lambda k: [_field(k, 0, 32, 2)], lambda m, k: (m.half(64),)),
}
# fmt: on


def code_bits(codes: Value) -> int:
    """The fewest of 2, 4 or 8 bits that hold these bytes, as the masks or shifts before them show.
    Signed bytes need a sign bit."""
    (low, high), is_signed = _extremes(codes), codes.tensor.element.kind == "signed"
    span = 2 * max(-low, high + 1) if is_signed else high + 1
    return next(bits for bits in BITS if span <= 1 << bits)


def _extremes(x: Value) -> tuple[int, int]:
    """Bounds on an integer tensor's elements and 0."""
    op, (least, most) = x.op, x.tensor.element.limits
    if op is None or not op.operands or not op.operands[0].tensor.element.is_integer:
        return least, most
    if op.name in _COPIES and len(op.operands) == 1:
        low, high = _extremes(op.operands[0])
        return (low, high) if least <= low and high <= most else (least, most)
    literal = op.operands[-1].op
    if literal and literal.name == "graph.constant" and literal["value"].is_splat:
        number = literal["value"].elements.item()
        if op.name == "graph.and" and number >= 0:
            return 0, number
        if op.name == "graph.right_shift" and number >= 0:
            return least >> number, most >> number
    return least, most


def bytes_at(format: str, position: Size) -> list[Size]:
    """Where in a row's bytes its element at `position` lies, in the order of `Layout.offsets`."""
    element = QUANTIZED[format]
    start = position // element.block * element.bytes
    return [start + offset for offset in LAYOUTS[format].offsets(position % element.block)]
