"""Steps that compute on tensors, index them and move their axes."""

import numpy as np

from tests.support.onnx_models.draft import BOOL, DTYPES, F32, I32, I64
from tests.support.onnx_models.sizes import count, dim, mask_of, most, scalar


def partner(g, x, dtype=None):
    """A tensor that broadcasts with `x`, in some calls only because a size is 1 there."""
    dtype = dtype or x.dtype
    match g.choose("pool", "pool", "input", "weight", "reduced"):
        case "input" if g.depth == 0:
            skipped, units = g.random.randint(0, x.rank), [g.chance(0.2) for _ in range(9)]
            shapes = [
                [1 if unit or g.chance(0.05) else n for n, unit in zip(shape, units, strict=False)]
                for shape in g.shapes(x)
            ]
            return g.input([g.data(shape[skipped // 2 :], dtype) for shape in shapes])
        case "weight":
            shape = [g.fixed(x, axis) or 1 for axis in range(g.random.randint(0, x.rank), x.rank)]
            return g.weight(shape, dtype)
        case "reduced" if x.rank:
            return g.cast(g.ReduceSum(g.cast(x, F32), axes=g.axes(x)), dtype)

    def broadcasts(y):
        pairs = zip(g.shapes(x), g.shapes(y), strict=True)
        sizes = (pair for a, b in pairs for pair in zip(a[::-1], b[::-1], strict=False))
        return all(m == n or 1 in (m, n) for m, n in sizes)

    return g.cast(g.pick(where=broadcasts), dtype)


def unary(g):
    op = g.word("Abs Neg Relu Floor Ceil Round Sign Identity IsNaN IsInf BitwiseNot")
    return g.op(op, g.pick("fiu"))


def function(g):
    x = g.pick("f")
    if g.chance(0.2):
        return g.op(g.choose("Log", "Sqrt", "Reciprocal", "Acosh"), g.Add(g.Abs(x), 1))
    return g.op(g.word("Exp Tanh Sigmoid Erf Sin Cos Atan Asinh Softplus Softsign"), x)


def activation(g):
    op, attributes = g.choose(
        *((op, {"alpha": g.choose(None, 0.5, 2.0)}) for op in ("LeakyRelu", "Elu", "Celu", "Selu")),
        ("ThresholdedRelu", {"alpha": g.choose(None, 0.5)}),
        ("HardSigmoid", {"alpha": 0.25, "beta": g.choose(None, 0.25)}),
        ("Shrink", {"bias": g.choose(None, 0.5), "lambd": g.choose(None, 1.0)}),
        ("Gelu", {"approximate": g.choose(None, "tanh")}),
        *((op, {}) for op in ("HardSwish", "Mish", "Dropout")),
    )
    return g.op(op, g.pick("f"), **attributes)


def binary(g):
    x = g.pick("fiu")
    op = g.word("Add Add Sub Mul Mul Min Max Sum Mean PRelu BitwiseAnd BitwiseXor")
    more = op in ("Min", "Max", "Sum", "Mean") and g.chance(0.3)
    return g.op(op, *g.random.sample([x, *(partner(g, x) for _ in range(1 + more))], 2 + more))


def divide(g):
    x = g.pick("fiu", exact=True)
    y = g.Add(g.Abs(g.Mod(partner(g, x), 4, fmod=1)), 1)
    y = g.Neg(y) if x.dtype.kind != "u" and g.chance(0.3) else y
    match g.choose("Div", "Mod", "Pow", "BitShift"):
        case "Mod":
            return g.Mod(x, y, fmod=int(x.dtype.kind == "f" or g.chance()))
        case "Pow":
            return g.Pow(y, g.constant(g.choose(0, 1, 2, 3), g.choose(x.dtype, I64, F32)))
        case "BitShift":
            return g.BitShift(x, y, direction=g.choose("LEFT", "RIGHT"))
    return g.Div(x, y)


def compare(g):
    x = g.pick(exact=True)
    if x.dtype == BOOL:
        return g.Not(x) if g.chance(0.3) else g.op(g.choose("And", "Or", "Xor"), x, partner(g, x))
    op = g.choose("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
    return g.op(op, x, partner(g, x))


def where(g):
    x = g.pick()
    return g.Where(partner(g, x, BOOL), *g.random.sample([x, partner(g, x)], 2))


def cast(g):
    x = g.pick()
    if x.dtype.kind != "f" and g.chance(0.3):
        return g.CastLike(x, g.pick())
    return g.Identity(g.cast(x, g.choose(*DTYPES)))


def clip(g):
    x, bounds = g.pick("fi"), (g.choose(None, -1.0, 0.0, 2.0), g.choose(None, 1.0, 3.0))
    return g.Clip(x, min=bounds[0], max=bounds[1])


def quantize(g):
    x, dtype = g.cast(g.pick(exact=True), F32), g.choose(np.dtype("i1"), np.dtype("u1"))
    axis = g.axis(x) if g.opset >= 13 and g.chance() else None
    shape = [] if axis is None else [g.fixed(x, axis) or 1]
    scale, zero = g.constant(2.0 ** g.numbers.integers(-5, 2, shape), F32), g.weight(shape, dtype)
    q = g.QuantizeLinear(x, scale, zero, axis=axis)
    return q if g.chance(0.3) else g.DequantizeLinear(q, scale, zero, axis=axis)


def reduce(g):
    kind = g.word("Sum Sum Max Min Mean Prod L1 L2 SumSquare LogSumExp")
    x = g.pick("f" if kind in ("LogSumExp", "Prod") else "fiub")
    x = g.Clip(x, min=-1.0, max=1.0) if kind == "Prod" else x  # so that no order overflows
    axes = g.axes(x) if g.chance(0.8) else None
    noop = 1 if g.opset >= 18 and kind in ("Sum", "Max", "Mean") and g.chance(0.2) else None
    keepdims = g.choose(None, 0, 0)
    return g.op(f"Reduce{kind}", x, axes=axes, keepdims=keepdims, noop_with_empty_axes=noop)


def along_an_axis(g):
    x = g.pick("fi", range(1, 6))
    match g.choose("ArgMax", "ArgMin", "CumSum", "Softmax", "Softmax", "LogSoftmax", "Hardmax"):
        case "ArgMax" | "ArgMin" as op:
            last = g.choose(None, 1) if g.opset >= 12 else None
            return g.op(op, x, axis=g.axis(x), keepdims=g.choose(0, 1), select_last_index=last)
        case "CumSum":
            flags = {"exclusive": g.choose(0, 1), "reverse": g.choose(0, 1)}
            return g.CumSum(x, g.constant(g.axis(x), g.choose(I32, I64)), **flags)
        case op:
            return g.op(op, x, axis=g.choose(None, g.axis(x)))


def product(g):
    x = g.pick("fi", range(1, 5))
    if (n := g.fixed(x, -1)) is not None and g.chance(0.7):
        y = g.weight([n, g.choose(1, 3, 8)][: g.choose(1, 2, 2)], x.dtype)
    else:
        y = g.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]) if x.rank > 1 else x
    if x.rank == y.rank == 2 and g.chance():
        flip, scales = g.chance(), {"alpha": g.choose(None, 0.5), "beta": g.choose(None, 2.0)}
        bias = g.weight(g.choose([], [1], [g.fixed(y, 1) or 1]), x.dtype)
        return g.Gemm(x, g.Transpose(y) if flip else y, bias, transB=int(flip), **scales)
    if g.chance(0.2):
        equation = g.choose("...ij,...jk->...ik", "...ij,...jk->...ki", "...ij,...ji->...i")
        return g.Einsum(x, y, equation=equation)
    return g.MatMul(x, y)


def move_axes(g):
    x = g.pick()
    match g.choose("Transpose", "Transpose", "Unsqueeze", "Squeeze", "Flatten"):
        case "Transpose":
            return g.Transpose(x, perm=g.choose(None, g.random.sample(range(x.rank), x.rank)))
        case "Unsqueeze":
            return g.Unsqueeze(x, axes=[g.axis(x, 1)])
        case "Squeeze":
            units = [axis for axis in range(x.rank) if g.fixed(x, axis) == 1]
            return g.Squeeze(x, axes=units if g.chance(0.7) else None)
    return g.Flatten(x, axis=g.choose(g.axis(x), x.rank))


def concat(g):
    x = g.pick(ranks=range(1, 5))
    axis = g.axis(x)

    def others(y):
        return [np.delete(shape, axis % x.rank).tolist() for shape in g.shapes(y)]

    g.fixed(x, axis)
    if g.depth == 0 and g.chance(0.4):  # a past
        shapes = [np.insert(rest, axis % x.rank, g.choose(0, 1, 3)) for rest in others(x)]
        y = g.input([g.data(shape.astype(int), x.dtype) for shape in shapes])
    else:
        ranks = [*map(len, g.shapes(x))]
        y = g.pick(where=lambda y: [*map(len, g.shapes(y))] == ranks and others(y) == others(x))
    return g.Concat(*g.random.sample([x, g.cast(y, x.dtype), x], g.choose(2, 2, 3)), axis=axis)


def _inside(g, numbers, x, axis):
    """Indices along an axis of `x`, some from its end."""
    n = scalar(g, most(g, dim(g, x, axis), [1]))
    index = g.Mod(g.cast(numbers, I64), n)
    return g.Sub(index, n) if g.opset >= 11 and g.chance(0.3) else index


def gather(g):
    x = g.pick(ranks=range(1, 4))
    axis = g.axis(x)
    match g.choose("constant", "computed", "table", "elements", "tuples"):
        case "constant":
            return g.Gather(x, np.int64(g.choose(0, -1, 1, [0], [-1, 0], [[0], [0]])), axis=axis)
        case "table":
            x, axis = g.weight([7, 3]), 0
        case "elements":
            return g.GatherElements(x, _inside(g, x, x, axis), axis=axis)
        case "tuples":
            batch = g.choose(None, 1) if g.opset >= 12 and x.rank > 1 else None
            index = _inside(g, x if batch else g.pick(ranks=range(3)), x, batch or 0)
            return g.GatherND(x, g.Unsqueeze(index, axes=[-1]), batch_dims=batch)
    index = _inside(g, g.pick(ranks=range(3), exact=True), x, axis)
    return g.Gather(x, g.cast(index, g.choose(I64, I64, I32)), axis=axis)


def scatter(g):
    x = g.pick("fi", range(1, 4), exact=True)
    if g.opset >= 16 and g.chance():
        axis, reduction = g.axis(x), g.choose("add", *["max", "min"] * (g.opset >= 18))
        return g.ScatterElements(x, _inside(g, x, x, axis), x, axis=axis, reduction=reduction)
    # An assignment to a slice, as PyTorch writes it. No index comes twice.
    rows = g.Range(g.choose(0, 1), scalar(g, dim(g, x, 0)), g.choose(1, 2))
    return g.ScatterND(x, g.Unsqueeze(rows, axes=[-1]), g.Neg(g.Gather(x, rows)))


def pattern(g):
    x = g.pick(ranks=range(1, 4))
    match g.choose("Trilu", "EyeLike", "OneHot", "ReverseSequence"):
        case "Trilu":
            k = g.choose(None, np.int64(-1), scalar(g, count(g)))
            return g.Trilu(x, k=k, upper=g.choose(0, 1))
        case "EyeLike":
            return g.EyeLike(x, k=g.choose(None, 1, -1))
        case "OneHot":
            depth = g.Add(count(g), 1) if g.chance() else np.int64(4)
            return g.OneHot(g.Abs(g.cast(x, I64)), depth, np.float32([-1, 2]), axis=g.axis(x, 1))
    g.need(x.rank > 1)
    sums = g.cast(
        g.ReduceSum(g.cast(mask_of(g, x), F32), axes=[*range(1, x.rank)], keepdims=0), I64
    )
    lengths = g.Mod(sums, g.Add(dim(g, x, 1), 1))
    return g.ReverseSequence(x, lengths, batch_axis=0, time_axis=1)


STEPS = (
    *(unary, function, activation, divide, compare, where, cast, clip, quantize, along_an_axis),
    *(scatter, pattern),
    *(binary, reduce, product, move_axes, concat, gather) * 2,
)
