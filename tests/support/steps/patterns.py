"""Steps that spell what a rewrite looks for, and now and then just miss it."""

import math

import numpy as np

from tensmith_dialect.attributes import Dense
from tensmith_dialect.types import F32, I1, I8, I16, I32, I64, UI8, TensorType
from tests.support.steps.quantized import some_format, with_length


def _mostly(g, usual, *others):
    return usual if g.chance(0.88) else g.choose(*others)


def _shared(g, result, *inner):
    """Seldom, a value inside the pattern is a result too."""
    return [result, g.choose(*inner)] if g.chance(0.12) else result


def _weight(g, shape, element):
    return _mostly(g, g.parameter, g.argument)(shape, element)


def _constant(g, x):
    """A number, or a weight that broadcasts against `x`."""
    if g.chance():
        return g.choose(2, -1, 0.5, 3, 0.3, 7)
    shape = [g.choose(size, 1) for size in x.tensor.shape[g.choose(0, 1, -1, -1) :]]
    return _weight(g, shape, x.tensor.element)


def convolution(g, x):
    """3x3 in f32 for Winograd, with what the algebra folds into its filters."""
    element = _mostly(g, F32, g.floats(x).tensor.element)
    if x.tensor.rank != 4 or g.chance():
        image = [g.extent(1, 2, 3, 4, 5, 7, 8, 11, 12, 13, 14, 19) for _ in "HW"]
        x = g.operand([g.extent(1, 1, 2), g.choose(1, 3, 8, 16, 17, 32, 33), *image], element)
    x, channels = g.typed(x, [element]), x.tensor.shape[1]
    filters, group = _mostly(g, (g.choose(1, 5, 16, 17, 24, 33, 64), 1), (channels, channels))
    if not isinstance(group, int):
        filters, group = 5, 1
    if g.chance(0.15):
        x = g.op("mul", x, 0.5)
    taps = _mostly(g, [3, 3], [1, 1], [3, 1], [5, 5])
    steps = {g.choose("strides", "dilations"): _mostly(g, [1, 1], [1, 2], [2, 2])}
    pads = g.choose([1] * 4, [1] * 4, [0] * 4, [g.choose(0, 1, 2) for _ in range(4)])
    weights = [_weight(g, [filters, channels if group == 1 else 1, *taps], element)]
    weights += [_weight(g, [filters], element) for _ in range(g.chance())]
    y = z = g.op("conv", x, *weights, group=group, pads=pads, **steps)
    if g.chance(0.4):
        vectors = [g.parameter([filters], element) for _ in range(3)]
        z = g.op("batch_norm", y, *vectors, g.op("abs", _weight(g, [filters], element)))
    if g.chance(0.2):
        z = g.op("mul", z, _weight(g, _mostly(g, [filters, 1, 1], y.tensor.shape[-1:]), element))
    return _shared(g, g.op("relu", z) if g.chance() else z, y, weights[0])


def _spelled_softmax(g, x):
    axis = _mostly(g, -1, g.axis(x))
    peak = g.op("reduce", x, kind=_mostly(g, "max", "fmax", "min"), axes=[axis])
    weights = g.op("exp", g.op("sub", x, peak))
    total = g.op("reduce", weights, kind="sum", axes=[_mostly(g, axis, g.axis(x))])
    return g.op("div", weights, total)


def triangle(g, rows, columns):
    """A mask from two iotas or from a literal."""
    shift, kind = g.choose(0, 0, 0, 0, 0, 1, -1, 3), g.choose("ge", "ge", "gt", "le", "lt")
    if isinstance(rows, int) and isinstance(columns, int) and rows * columns < 500 and g.chance():
        lower = np.tri(rows, columns, shift, bool)
        return g.op("constant", value=Dense.of(g.choose(lower, ~lower)))
    element, whole = g.choose(I32, I64), g.chance()
    i = g.op("iota", type=TensorType((rows, columns if whole else 1), element), axis=0)
    j = g.op("iota", type=TensorType((rows if whole else 1, columns), element), axis=1)
    return g.op("compare", g.op("add", i, shift), j, kind=kind)


def attention(g, x):
    """As exporters write it, with their masks and their guards against rows that see no key."""
    x = g.floats(x, 2, 4)
    (*batch, rows, depth), element = x.tensor.shape, x.tensor.element
    keys = g.choose(rows, g.extent(), g.extent(63, 129, 300))
    shared = [g.choose(size, size, 1) for size in batch]
    turn = [*range(len(batch)), len(batch) + 1, len(batch)]
    turned = g.op("transpose", g.operand([*shared, keys, depth], element), perm=turn)
    scores = g.op(g.choose("mul", "div"), g.op("matmul", x, turned), g.choose(0.25, 3))
    for _ in range(g.choose(0, 1, 1, 2)):
        mask = triangle(g, rows, keys) if g.chance(0.6) else g.beside(scores, I1)
        if g.chance(0.3):
            zero = g.b.scalar(0, element)
            scores = g.op("add", scores, g.op("select", mask, zero, g.choose(-math.inf, -1e4)))
        else:
            scores = g.op("select", mask, *g.shuffled([scores, _mostly(g, -math.inf, -1e4)]))
    weights = _spelled_softmax(g, scores) if g.chance(0.4) else g.op("softmax", scores)
    guarded = weights
    if g.chance(0.3):
        hidden = g.choose(g.op("is_nan", weights), g.operand([rows, _mostly(g, 1, keys)], I1))
        guarded = g.op("select", hidden, 0, weights)
    if g.chance(0.15):
        guarded = g.op("unsqueeze", guarded, axes=[0])
    values = g.operand([*shared, keys, g.choose(depth, g.extent())], element)
    return _shared(g, g.op("matmul", guarded, values), weights, scores)


def masked_reduction(g, x):
    x = g.ranked(x, 1, 3)
    length, element = x.tensor.shape[-1], x.tensor.element
    mask = triangle(g, _mostly(g, length, g.extent(new=False)), length)
    how = g.choose("right", "left", "mul", "select", "select", "add")
    if how in ("right", "left"):
        ones = g.op("cast", mask, to=element)
        if how == "right":
            return g.op("matmul", x, g.op("transpose", ones))
        return g.op("matmul", ones, g.op("unsqueeze", x, axes=[-1]))
    kind = _mostly(g, {"mul": "sum", "add": "max"}.get(how), None)
    kind = kind or g.choose("sum", "prod", "max", "min")
    low, high = element.limits if element.is_integer or element is I1 else (-math.inf, math.inf)
    fill = _mostly(g, {"sum": 0, "prod": 1, "max": low, "min": high}[kind], 0, 1)
    terms = g.op("unsqueeze", x, axes=[-2])
    if how == "select":
        terms = g.op("select", mask, *g.shuffled([terms, fill]))
    elif how == "mul":
        terms = g.op("mul", terms, g.op("cast", mask, to=element))
    else:
        terms = g.op("add", terms, g.op("select", mask, g.b.scalar(0, element), fill))
    return g.op("reduce", terms, kind=kind, axes=[_mostly(g, -1, -2)], keepdims=g.chance())


def algebra(g, x):
    y = x = g.floats(x)
    for _ in range(g.choose(1, 2, 3)):
        name = g.choose("add", "sub", "mul", "mul", "div", "pow", "fma")
        if name == "pow":
            x, y = y, g.op("pow", y, _mostly(g, g.choose(2, 3, 5, -1, -2), 1, 9, 2.5))
        elif name == "fma":
            pair = g.shuffled([g.op("mul", y, g.beside(y)), g.beside(y)])
            x, y = y, g.op(g.choose("add", "sub"), *pair)
        else:
            x, y = y, g.op(name, *[y, _constant(g, y)][:: g.choose(1, 1, -1)])
    return _shared(g, y, x)


def scaled_layer(g, x):
    x = g.floats(x, 1)
    element, columns = x.tensor.element, g.choose([], [1], [5], [17], [33])
    weights = _weight(g, [x.tensor.shape[-1], *columns], element)
    y = z = g.op("matmul", g.op("mul", x, 0.3) if g.chance(0.4) else x, weights)
    if g.chance():
        z = g.op("add", z, _weight(g, columns, element))
    return _shared(g, g.op("mul", z, _constant(g, z)), y, z, weights)


def quantized_layer(g, x):
    _, format, blocks = some_format(g)
    x = with_length(g, x, length := blocks * format.block)
    rows = _mostly(g, [g.choose(1, 3, 16, 32, 33, 70)], [2, 5], [g.extent()])
    w = g.op("dequantize", _weight(g, [*rows, length], format), to=x.tensor.element)
    turn = [*range(len(rows) - 1), len(rows), len(rows) - 1]
    return _shared(g, g.op("matmul", x, g.op("transpose", w, perm=turn)), w)


def linear_layer(g, x):
    block, columns, summed = g.choose(8, 16, 24, 32, 128), g.choose(1, 3, 32, 33), g.choose(0, 1)
    x = with_length(g, x, length := g.choose(block, 2 * block, 2 * block + 4, 3 * block - 1))
    shape, blocks = ([n, columns][:: 1 - 2 * summed] for n in (length, -(-length // block)))
    codes = g.op("right_shift", _weight(g, shape, byte := g.choose(I8, UI8)), g.choose(0, 4, 4, 6))
    zeros = [_weight(g, blocks, byte)] if g.chance() else []
    scales = _weight(g, blocks, x.tensor.element)
    w = g.op("dequantize_linear", codes, scales, *zeros, axis=summed, block_size=block)
    product = g.op("matmul", x, g.op("transpose", w) if summed else w, may_round=g.chance())
    return _shared(g, product, w)


def between_quantizations(g, x):
    """The scales are powers of two, so that the floats round nowhere before a quantization."""

    def parameters(element, *exponents):
        zero = Dense.scalar(g.choose(0, 0, 3, 127, element.limits[0]), element)
        scale = Dense.scalar(2.0 ** g.choose(*exponents), F32)
        return g.op("constant", value=scale), g.op("constant", value=zero)

    def stored(y):
        given = parameters(g.choose(I8, UI8), 0, 2, 5)
        return g.op("dequantize_linear", g.op("quantize_linear", y, *given), *given)

    def weights(shape, axis):
        w = _weight(g, shape, element := _mostly(g, g.choose(I8, I8, UI8), I16))
        if g.chance() or element is I16:
            return g.op("dequantize_linear", w, *parameters(element, -4, -6))
        scales = 2.0 ** -(4 + np.arange(shape[axis], dtype=np.float32) % 3)
        return g.op("dequantize_linear", w, g.op("constant", value=Dense.of(scales)), axis=axis)

    channels, is_image = g.choose(1, 3, 8, 16, 18, 20, 32, 64), g.chance(0.6)
    rows, outputs = g.extent(1, 2, 5, 7, 13), g.choose(channels, channels, 5, 24, 70)
    shape = [g.extent(1, 2), channels, rows, g.extent(1, 4, 9)] if is_image else [rows, channels]
    element = g.choose(I8, UI8)
    x = g.op("dequantize_linear", g.operand(shape, element), *parameters(element, -2, 0))
    if is_image:
        group, taps = g.choose(1, 1, channels, 2 - channels % 2), g.choose(1, 3)
        w = weights([channels if group > 1 else outputs, channels // group, taps, taps], 0)
        y = g.op("conv", x, w, group=group, pads=[taps // 2] * 4, strides=[g.choose(1, 1, 2)] * 2)
    elif g.chance():
        y = g.op("matmul", x, g.op("transpose", weights([outputs, channels], 0)))
    else:
        y = g.op("matmul", x, weights([channels, outputs], 1))
    z = stored(g.op("relu", y) if g.chance(0.3) else y)
    if z.type == x.type:
        z = stored(
            g.op("concat", z, x, axis=1) if g.chance(0.3) else g.op(g.choose("add", "sub"), z, x)
        )
    if is_image and g.chance(0.4):
        pool = g.choose("max_pool", "average_pool")
        z = stored(g.op(pool, z, kernel_shape=[3, 3], pads=[1] * 4, ceil_mode=g.chance(0.2)))
    return _shared(g, z, y)


def some_rows(g, x):
    """A product of which only a slice is read, some steps later."""
    y = product = g.choose(attention, scaled_layer)(g, x)
    y = g.floats(y[0] if isinstance(y, list) else y, 1)
    for _ in range(g.choose(0, 1, 2, 3)):
        name = g.choose("add", "softmax", "layer_norm", "transpose", "unsqueeze", "reduce")
        attributes = {"softmax": {"axis": g.axis(y)}, "unsqueeze": {"axes": [g.axis(y)]}}
        attributes["reduce"] = {"kind": "sum", "axes": [g.axis(y)]}
        y = g.op(name, y, *([g.beside(y)] if name == "add" else []), **attributes.get(name, {}))
    if g.chance():
        at = g.op("constant", value=Dense.scalar(g.choose(0, -1, 1), I64))
        return _shared(g, g.op("gather", y, at, axis=g.axis(y)), y)
    start, end, step = g.choose((0, 1, 1), (-1, 99, 1), (1, 6, 2), (-1, 0, -1))
    cut = g.op("slice", y, axes=[g.axis(y)], starts=[start], ends=[end], steps=[step])
    return [cut, *product[1:]] if isinstance(product, list) else cut


STEPS = (
    *(convolution, convolution, attention, masked_reduction),
    *(algebra, scaled_layer, quantized_layer, linear_layer, between_quantizations, some_rows),
)
