"""Rows of the op table for quantized weights. Their bytes are random, and so are their scales."""

from tensmith_dialect.ops.products.quantized import CODES
from tensmith_dialect.types import F16, F32, F64, I8, QUANTIZED, UI8
from tests.ops.case import Case, Operand, Use
from tests.ops.rows import within


def _dequantize(format, element):
    attributes = {"format": format, "to": F64 if format == "tq2_0" else F32}
    return Use("dequantize", (Operand(f"M, {element.bytes}*N", UI8),), attributes, F32)


def _product(format, element):
    """The formats share their loops, so only the first has sizes that vary."""
    size, (m, n) = len(CODES[format]), "MN" if format == "q8_0" else "11"
    codes = Operand(f"1, {n}, {size // 4}, 32, 4", UI8)
    scales = Operand(f"1, {n}, {element.bytes - size}, 32", UI8)
    operands = Operand(f"{m}, {element.block}*{n}"), codes, scales
    return Use("quantized_matmul", operands, {"format": format, "columns": 32}, F32)


def _nbits(bits, group, scales, zeros=None, offset=0):
    """Only the one without zero points has sizes that vary."""
    m, n = "MN" if not zeros else "71"
    codes = Operand(f"1, {n}, {group * bits // 32}, 32, 4", UI8)
    parameters = (Operand(f"1, {n}, 32", element) for element in (scales, zeros) if element)
    operands = Operand(f"{m}, {group}*{n}"), codes, *parameters
    return Use("matmul_nbits", operands, {"bits": bits, "columns": 29, "offset": offset}, F32)


_NBITS = _nbits(4, 32, F32, offset=8), _nbits(8, 16, F16, I8, 128), _nbits(2, 64, F32, UI8)
_SIZES = ({"M": 0, "N": 1}, {"M": 2, "N": 0}, {"M": 7, "N": 2})
_BY_FORMAT = tuple(
    Case(name, tuple(make(*format) for format in QUANTIZED.items()), _SIZES, limits=limits)
    for name, make, limits in (
        ("dequantize", _dequantize, {}),
        ("quantized_matmul", _product, within("quantized_matmul", "groups")),
    )
)
CASES = (*_BY_FORMAT, Case("matmul_nbits", _NBITS, _SIZES, limits=within("matmul_nbits", "groups")))
