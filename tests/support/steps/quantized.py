"""Steps on block-quantized weights, and ONNX's linear quantization."""

from tensmith_dialect import sizes
from tensmith_dialect.ops.products.quantized import CODES, PANEL, WORD
from tensmith_dialect.types import F16, F32, I8, I16, I32, QUANTIZED, UI8, UI16
from tests.support.draft import FLOATS
from tests.support.steps.images import groups, images, window

_BYTES = (UI8, I8)


def some_format(g):
    name = g.choose("q8_0", "q4_0", *QUANTIZED)
    return name, QUANTIZED[name], g.choose(1, 1, 2, 9) if QUANTIZED[name].block == 32 else 1


def with_length(g, x, length):
    """`x` with its last axis cut or repeated to this length."""
    x = g.floats(x, 1)
    more = length - x.tensor.shape[-1]
    if isinstance(more, int) and more < 0:
        return g.op("slice", x, axes=[-1], starts=[0], ends=[length])
    x = g.op("pad", x, axes=[-1], pads=[0, length], mode=g.choose("constant", "wrap"))
    return g.op("slice", x, axes=[-1], starts=[0], ends=[length])


def weights(g, x):
    """Read by a product, by a gather, or by whatever comes next."""
    (_, format, blocks), use = some_format(g), g.choose("matmul", "matmul", "gather", "any")
    rows, length = g.extent(1, 3, 16, 33, 70), blocks * format.block
    x = with_length(g, x, length) if use == "matmul" else x
    source = g.choose(g.parameter, g.parameter, g.argument)([rows, length], format)
    w = g.op("dequantize", source, to=x.tensor.element if use == "matmul" else g.choose(*FLOATS))
    if use == "matmul":
        return g.op("matmul", x, g.op("transpose", w))
    return g.op("gather", w, g.index([g.extent()], rows)) if use == "gather" else w


def quantized_matmul(g, x):
    (name, format, blocks), columns = some_format(g), g.choose(1, 32, 33)
    size, outer = len(CODES[name]), [sizes.ceildiv(columns, PANEL), blocks]
    codes = g.argument([*outer, size // WORD, PANEL, WORD], UI8)
    scales = g.op("and", g.argument([*outer, format.bytes - size, PANEL], UI8), 0x33)
    x = with_length(g, x, blocks * format.block)
    return g.op("quantized_matmul", x, codes, scales, format=name, columns=columns)


def matmul_nbits(g, x):
    bits, group, groups = g.choose(2, 4, 8), g.choose(16, 32, 128), g.choose(1, 2, 6)
    outer = [sizes.ceildiv(columns := g.choose(1, 32, 33), PANEL), groups]
    codes = g.argument([*outer, group * bits // 8 // WORD, PANEL, WORD], UI8)
    types = [g.choose(F32, F16), g.choose(*_BYTES)][: g.choose(1, 2)]
    operands = codes, *(g.argument([*outer, PANEL], element) for element in types)
    attributes = {"bits": bits, "columns": columns, "offset": g.choose(0, 1 << bits - 1)}
    return g.op("matmul_nbits", with_length(g, x, groups * group), *operands, **attributes)


def _scales(g, x):
    """The shape of the scales, and the attributes that say so."""
    axis, shape = g.axis(x), list(x.tensor.shape)
    if not shape or g.chance(0.4):
        return [], {}
    if g.chance():
        return [shape[axis]], {"axis": axis}
    shape[axis] = sizes.ceildiv(shape[axis], block := g.choose(2, 4, 32))
    return shape, {"axis": axis, "block_size": block}


def quantize(g, x):
    x = g.floats(x)
    if g.chance(0.3):
        return g.results("dynamic_quantize_linear", g.typed(x, [F32]))
    shape, attributes = _scales(g, x)
    zero = [g.operand(shape, g.choose(*_BYTES, I16, UI16))] if g.chance() else []
    return g.op("quantize_linear", x, g.operand(shape, x.tensor.element), *zero, **attributes)


def ranged_product(g, x):
    """Its columns are whole runs, whose extremes the product's kernel finds."""
    x = g.ranked(g.typed(g.floats(x), [F32]), 2)
    y = g.op("matmul", x, g.operand([x.tensor.shape[-1], g.choose(64, 128, 320, 384)], F32))
    return g.results("dynamic_quantize_linear", g.op("relu", y) if g.chance() else y)


def dequantize(g, x):
    x = g.typed(x, (*_BYTES, I16, UI16, I32))
    shape, attributes = _scales(g, x)
    zero = [g.operand(shape, x.tensor.element)] if g.chance() else []
    return g.op("dequantize_linear", x, g.operand(shape, g.choose(*FLOATS)), *zero, **attributes)


def between_bytes(g, x):
    """A function that may get a table."""
    x, scale = g.typed(x, _BYTES), g.operand([], F32)
    y = g.op("dequantize_linear", x, scale, *[g.operand([], x.tensor.element)] * g.chance())
    y = g.op("mul", y, g.op(g.choose("sigmoid", "tanh", "gelu"), y))
    return g.op("quantize_linear", y, scale, g.operand([], g.choose(*_BYTES)))


def matmul_integer(g, x):
    x, element, columns = g.ranked(g.typed(x, _BYTES), 1), g.choose(*_BYTES), g.extent()
    w = g.operand([x.tensor.shape[-1], columns], element)
    zeros = [([], x.tensor.element), (g.choose([], [columns]), element)][: g.choose(0, 1, 2)]
    return g.op("matmul_integer", x, w, *(g.operand(*zero) for zero in zeros))


def conv_integer(g, x):
    x, element = images(g, g.typed(x, _BYTES)), g.choose(*_BYTES)
    (count, inputs, outputs), attributes = groups(g, x), window(g, x)
    filters = g.operand([count * outputs, inputs, *attributes["kernel_shape"]], element)
    zeros = [([], x.tensor.element), (g.choose([], [count * outputs]), element)]
    zeros = [g.operand(*zero) for zero in zeros[: g.choose(0, 1, 2)]]
    return g.op("conv_integer", x, filters, *zeros, group=count, **attributes)


STEPS = (
    weights,
    weights,
    quantized_matmul,
    matmul_nbits,
    quantize,
    ranged_product,
    dequantize,
    between_bytes,
    matmul_integer,
    conv_integer,
)
