"""ONNX's floats of 8 bits and less, and its integers of 4 and 2 bits.

They are for storage, so the compiler has no element type for them. A tensor is carried as ui8, with
one code in the low bits of each byte as ml_dtypes has it, and integer ops convert it.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.frontend.graph import Graph
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F32, F64, I8, I32, I64, UI8, DType
from tensmith_dialect.views import resized

from .package import TensorProto, ValueInfoProto
from .types import ENCODING_OF_CODE, Encoding, SmallFloat, stated_encoding

# Of each float that is converted: the integer of its width, its fraction's bits and its bias.
_WIDE: dict[DType, tuple[DType, int, int]] = {F32: (I32, 23, 127), F64: (I64, 52, 1023)}
_NAN = float("nan")


@dataclass(frozen=True)
class Encoded:
    codes: Value
    encoding: Encoding


def codes_of(x: Value | Encoded) -> Value:
    return x.codes if isinstance(x, Encoded) else x


def encoding_of(x: object) -> Encoding | None:
    return x.encoding if isinstance(x, Encoded) else None


def as_stated(x: Value, info: ValueInfoProto) -> Value | Encoded:
    return Encoded(x, encoding) if (encoding := stated_encoding(info)) else x


def held_in(g: Graph, stored: Value, tensor: TensorProto) -> Value | Encoded:
    """A tensor from the array that ONNX stores it in. Codes fill each byte from its lowest bit."""
    if (encoding := ENCODING_OF_CODE.get(tensor.data_type)) is None:
        return stored
    shape = tuple(tensor.dims)
    bits, count = encoding.bits, sizes.product(shape)
    if bits == 8:
        return Encoded(stored, encoding)
    if bits == 6:  # three bytes are twelve pairs of bits, and so four codes
        pairs = resized(g, _fields(g, stored, 2), 0, 3 * count)
        rows = g.shaped(pairs, (count, 3))
        return Encoded(g.shaped(_joined(g, rows, 2), shape), encoding)
    codes = g.shaped(resized(g, _fields(g, stored, bits), 0, count), shape)
    if len(shape) < 2 or stored in g.known:
        return Encoded(codes, encoding)
    # Packed again along the first axis, a vector of codes is a vector of bytes. What follows a
    # materialize is computed where it is used, so this is all that the program holds.
    each = 8 // bits
    groups = sizes.ceildiv(shape[0], each)
    rows = g.shaped(resized(g, codes, 0, groups * each), (groups, each, *shape[1:]))
    held = g.materialize(_joined(g, rows, bits))
    return Encoded(resized(g, _fields(g, held, bits), 0, shape[0]), encoding)


def _fields(g: Graph, x: Value, bits: int) -> Value:
    """Each byte's fields of so many bits, from the lowest, as neighbours along the first axis."""
    length, *rest = x.tensor.shape
    places = g.to(g.mul(g.positions(8 // bits, 1, x.tensor.rank + 1), bits), UI8)
    fields = g.and_(g.right_shift(g.unsqueeze(x, axes=[1]), places), 2**bits - 1)
    return g.shaped(fields, (length * (8 // bits), *rest))


def _joined(g: Graph, fields: Value, bits: int) -> Value:
    """Bytes from the fields along axis 1."""
    joined = g.part(fields, 1, 0, 1)
    for at in range(1, g.number(fields.tensor.shape[1])):
        joined = g.or_(joined, g.left_shift(g.part(fields, 1, at, at + 1), at * bits))
    return g.squeeze(joined, axes=[1])


def decoded(g: Graph, x: Value | Encoded) -> Value:
    """The same numbers in i8, ui8 or f32."""
    if isinstance(x, Value):
        return x
    encoding, spare = x.encoding, 8 - x.encoding.bits
    if encoding.kind == "signed":
        return g.right_shift(g.bitcast(g.left_shift(x.codes, spare), to=I8), spare)
    if encoding.kind == "unsigned":
        return g.and_(x.codes, 2**encoding.bits - 1)
    codes, (_, fraction, bias) = g.to(x.codes, I32), _WIDE[F32]
    if not isinstance(encoding, SmallFloat):  # an f32's exponent, but 0 is 2^-127
        power = g.bitcast(g.max(g.left_shift(codes, fraction), 1 << fraction - 1), to=F32)
        return g.select(g.compare(codes, 255, kind="eq"), _NAN, power)
    magnitude = g.and_(codes, encoding.sign - 1)
    moved = g.left_shift(magnitude, fraction - encoding.fraction)
    normal = g.bitcast(g.add(moved, bias - encoding.bias << fraction), to=F32)
    tiny = g.mul(g.to(magnitude, F32), encoding.quantum)
    y = g.select(g.compare(magnitude, 1 << encoding.fraction, kind="lt"), tiny, normal)
    if encoding.specials == "fnuz":
        y = g.select(g.compare(codes, encoding.sign, kind="eq"), _NAN, y)
    elif encoding.specials != "none":
        y = g.select(g.compare(magnitude, encoding.largest, kind="gt"), _NAN, y)
    if encoding.specials == "ieee":
        y = g.select(g.compare(magnitude, encoding.largest + 1, kind="eq"), float("inf"), y)
    sign = g.left_shift(g.and_(codes, encoding.sign), 32 - encoding.bits)
    return g.bitcast(g.or_(g.bitcast(y, to=I32), sign), to=F32)


def encoded(
    g: Graph, x: Value, encoding: Encoding, saturate: bool = True, rounding: str = "up"
) -> Encoded:
    """As ONNX's Cast converts. The `rounding` is that to a power of 2."""
    element = x.tensor.element
    if encoding.kind != "float":
        whole = _nearest_whole(g, x, encoding) if element.is_float else x
        return Encoded(g.and_(g.to(whole, UI8), 2**encoding.bits - 1), encoding)
    x = g.to(x, F32 if element is F32 or element.bits < 32 else F64)  # this rounds nothing
    if isinstance(encoding, SmallFloat):
        codes = _float_codes(g, x, encoding, saturate)
    else:
        codes = _exponent_codes(g, x, saturate, rounding)
    return Encoded(g.to(codes, UI8), encoding)


def _nearest_whole(g: Graph, x: Value, encoding: Encoding) -> Value:
    """A tie goes away from 0, as in ONNX Runtime. What is out of range is undefined, and becomes 0
    as in ONNX's reference."""
    from tensmith.frontend.formulas import rounded_away  # late: most models need no formula

    whole = rounded_away(g, x)
    is_inside = g.compare(g.clamp(whole, *encoding.limits), whole, kind="eq")
    return g.to(g.select(is_inside, whole, 0), I32)


def _float_codes(g: Graph, x: Value, encoding: SmallFloat, saturate: bool) -> Value:
    integer, fraction, bias = _WIDE[x.tensor.element]
    size, lost = g.abs(x), fraction - encoding.fraction
    bits = g.bitcast(size, to=integer)
    # To the nearest, and a tie to even. A carry runs on into the exponent.
    half = g.add(g.and_(g.right_shift(bits, lost), 1), (1 << lost - 1) - 1)
    normal = g.right_shift(g.add(g.sub(bits, bias - encoding.bias << fraction), half), lost)
    tiny = g.to(g.round(g.mul(size, 1 / encoding.quantum)), integer)
    codes = g.select(g.compare(size, 2.0 ** (1 - encoding.bias), kind="lt"), tiny, normal)
    # The code after the largest number's is infinity, or else NaN.
    codes = g.min(codes, encoding.largest + (not saturate and encoding.specials != "none"))
    is_negative = g.compare(g.bitcast(x, to=integer), 0, kind="lt")
    if encoding.specials == "fnuz":
        is_negative = g.and_(is_negative, g.compare(codes, 0, kind="ne"))
    codes = g.select(g.is_nan(x), encoding.nan, codes)
    return g.select(is_negative, g.or_(codes, encoding.sign), codes)


def _exponent_codes(g: Graph, x: Value, saturate: bool, rounding: str) -> Value:
    """In f64, where 2^-127 is a normal number."""
    integer, fraction, bias = _WIDE[F64]
    carries = {"up": (1 << fraction) - 1, "nearest": 1 << fraction - 1, "down": 0}
    if rounding not in carries:
        raise CompileError(f"it has no round_mode '{rounding}'")
    size = g.abs(g.to(x, F64))
    inside = g.clamp(size, 2.0**-127, 2.0**127)
    exponent = g.right_shift(g.add(g.bitcast(inside, to=integer), carries[rounding]), fraction)
    is_lost = g.is_nan(size) if saturate else g.compare(inside, size, kind="ne")
    return g.select(is_lost, 255, g.sub(exponent, bias - 127))
