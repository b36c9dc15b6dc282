"""Steps that compute sizes as exporters do, and make, cut and reshape tensors by them."""

import numpy as np
from onnx import numpy_helper

from tests.support.onnx_models.draft import BOOL, DTYPES, F32, F64, I32, I64

END = 2**63 - 1


def dim(g, x, axis):
    """Like every size here, it is a vector of one element."""
    g.fixed(x, axis)
    match g.choose("gather", "scalar", "slice", "part"):
        case "scalar":
            return g.Unsqueeze(g.Gather(g.Shape(x), np.int64(axis)), axes=[0])
        case "slice":
            return g.Slice(g.Shape(x), starts=[axis], ends=[axis + 1 or END])
        case "part" if g.opset >= 15:
            return g.Shape(x, start=axis, end=axis + 1 or None)
    return g.Gather(g.Shape(x), [axis])


def scalar(g, n):
    return g.Squeeze(n, axes=[0]) if g.chance() else g.Gather(n, np.int64(0))


def vector(g, sizes):
    sizes = [[n] if isinstance(n, int) else n for n in sizes]
    if all(isinstance(n, list) for n in sizes):
        return g.constant([n for (n,) in sizes], I64)
    return g.Concat(*sizes, axis=0)


def least(g, a, b):
    return g.Min(a, b) if g.opset >= 12 else g.Where(g.Less(a, b), a, b)


def most(g, a, b):
    return g.Max(a, b) if g.opset >= 12 else g.Where(g.Less(a, b), b, a)


def mask_of(g, x):
    return x if x.dtype == BOOL else g.op(g.choose("Greater", "Less"), x, g.choose(0, 1, 2))


def total(g, x, dtype):
    """A scalar that depends on every element."""
    return g.cast(g.ReduceSum(g.cast(x, F64 if x.dtype == F64 else F32), keepdims=0), dtype)


def _from_data(g):
    if g.depth == 0 and g.chance(0.4):
        return g.input([np.int64([g.random.randint(-2, 6)]) for _ in g.calls])
    x = g.pick(exact=True)
    count = g.Unsqueeze(total(g, x if g.chance(0.3) else mask_of(g, x), I64), axes=[0])
    return g.Mod(count, g.choose(3, 5, 8))


def _through_floats(g, n):
    op, by = g.choose(("Mul", 0.5), ("Mul", 0.6), ("Mul", 1.5), ("Mul", 2), ("Div", 2), ("Div", 3))
    scaled = g.exact(g.op(op, g.cast(n, g.choose(F32, F32, F64)), by))
    return g.cast(g.op(g.choose("Floor", "Floor", "Ceil", "Round", "Identity"), scaled), I64)


def size(g, near=None, depth=None):
    """An expression of any sign, likely of the size `near`."""
    depth = g.choose(0, 1, 1, 2, 3) if depth is None else depth
    if depth == 0:
        if nonzero in g.steps and g.chance(0.35):
            return _from_data(g)
        if near and g.chance(0.7):
            return near
        x = g.pick()
        if x.rank == 0 and x.dtype == I64:
            return g.Unsqueeze(x, axes=[0])
        return dim(g, x, g.axis(x)) if g.chance(0.9) else g.Unsqueeze(g.Size(x), axes=[0])
    a = size(g, near, depth - 1)
    b = size(g, near, 0) if g.chance(0.3) else g.constant([g.choose(1, 1, 2, 2, 3, 4, 8)])
    match g.choose("Add", "Sub", "Sub", "Mul", "Div", "Mod", "rest", "floats", "bound", "?", "one"):
        case "Div" | "Mod" as op:
            n = g.op(op, a, b if b.name[0] == "c" else most(g, b, [1]))
        case "rest":  # up to a multiple
            k = g.choose(2, 3, 4)
            n = g.Mod(g.Sub(k, g.Mod(a, k)), k)
        case "floats":
            n = _through_floats(g, a)
        case "bound":
            n = g.choose(least, most)(g, a, b)
        case "?":
            n = g.Where(g.op(g.choose("Equal", "Less", "Greater"), a, b), size(g, near, 0), a)
        case "one":
            n = g.cast(g.op(g.choose("Neg", "Abs", "Identity"), g.cast(a, g.choose(I32, I64))), I64)
        case op:
            n = g.op(op, *g.choose((a, b), (a, b), (b, a)))
    return n


def count(g, near=None):
    """A size that is small, and not negative."""
    n = size(g, near)
    n = least(g, n, [g.choose(5, 12)]) if n.peak > 24 else n
    return most(g, n, [0]) if min(x.min() for x in n.arrays) < 0 else n


def shape_as_data(g):
    x = g.pick()
    match g.choose("shape", "size", "product", "scale"):
        case "shape":
            return g.Shape(
                x, start=g.choose(None, None, 1, -2, -9), end=g.choose(None, None, -1, 9)
            )
        case "size":
            return size(g)
        case "product":
            return g.ReduceProd(g.Shape(x), keepdims=g.choose(0, 1))
    return g.op(g.choose("Add", "Mul"), x, g.cast(scalar(g, count(g)), x.dtype))


def reshape(g):
    x = g.pick(ranks=range(1, 5))
    shape = [g.fixed(x, axis) if g.chance() else None for axis in range(x.rank)]
    shape = [n or (0 if g.chance(0.15) else dim(g, x, axis)) for axis, n in enumerate(shape)]
    at = g.random.randrange(x.rank)
    match g.choose("merge", "split", "swap", "unit", "flat", "other"):
        case "merge" if at:
            shape[at - 1 : at + 1] = [g.Mul(dim(g, x, at - 1), dim(g, x, at))]
        case "split":
            k = g.choose(2, 2, 3)
            shape[at : at + 1] = g.random.sample([k, g.Div(dim(g, x, at), k)], 2)
        case "swap":
            g.random.shuffle(shape)
        case "flat":
            shape[at:] = [-1]
        case "other":
            return g.Reshape(g.Reshape(x, [-1]), g.Shape(g.choose(x, g.pick())))
        case _:
            shape.insert(at, 1)
    if -1 not in shape and g.chance(0.4):
        shape[g.random.randrange(len(shape))] = -1
    return g.Reshape(x, vector(g, shape), allowzero=g.choose(None, 1) if g.opset >= 14 else None)


def expand(g):
    x = g.pick(ranks=range(4))
    x = g.Unsqueeze(x, axes=[g.axis(x, 1)]) if g.chance() else x
    is_torch = g.chance()  # which writes -1 for an axis that stays
    shape = [
        count(g) if g.fixed(x, axis) == 1 else g.choose(-1 if is_torch else 1, dim(g, x, axis))
        for axis in range(x.rank)
    ]
    shape = vector(g, [count(g)] * (not shape or g.chance(0.2)) + shape)
    if is_torch:
        ones = g.ConstantOfShape(g.Shape(shape), value=numpy_helper.from_array(np.int64([1])))
        shape = g.Where(g.Equal(shape, g.Mul(ones, -1)), ones, shape)
    return g.Expand(x, shape)


def filled(g):
    shape = g.Shape(g.pick()) if g.chance() else vector(g, [count(g), g.choose(2, count(g))])
    value = numpy_helper.from_array(g.data([1], g.choose(*DTYPES)))
    return g.ConstantOfShape(shape, value=g.choose(value, value, None))


def arange(g):
    dtype, step = g.choose(I64, I64, I64, I32, F32), g.choose(1, 1, 1, 2, 3, -1, -2)
    ends = [g.cast(scalar(g, count(g)), dtype) for _ in range(2)]
    ends[step < 0] = ends[step < 0] if g.chance(0.3) else g.constant(g.choose(0, 0, 1, -1), dtype)
    if g.chance(0.1):
        return g.Range(*ends, g.cast(scalar(g, g.Add(count(g), 1)), dtype))
    return g.Range(*ends, step / 2 if dtype == F32 and g.chance() else step)


def causal_mask(g):
    x = g.pick(ranks=range(2, 5))
    past = scalar(g, count(g)) if g.chance() else g.constant(0, I64)
    rows, columns = (scalar(g, dim(g, x, axis)) for axis in (-2, -1))
    rows = g.Unsqueeze(g.Range(past, g.Add(past, rows), 1), axes=[1])
    return g.Where(g.Less(rows, g.Range(0, columns, 1)), g.weight([], x.dtype), x)


def cut(g):
    x = g.pick(ranks=range(1, 6))
    axes, numbers = g.axes(x)[:2], (0, 0, 1, 2, 3, 7, -1, -1, -2, -3, -9, END, -END, 2**31 - 1)
    steps = [g.choose(1, 1, 1, 1, 2, 3, -1, -2) for _ in axes]

    def bound(axis, usual):
        if g.opset >= 10 and g.chance(0.4):
            return size(g, dim(g, x, axis))
        return usual if g.chance(0.45) else g.choose(*numbers)

    starts = [bound(axis, 0 if step > 0 else -1) for axis, step in zip(axes, steps, strict=True)]
    ends = [bound(axis, END * (step // abs(step))) for axis, step in zip(axes, steps, strict=True)]
    if g.opset < 10:
        return g.Slice(x, starts=starts, ends=ends, axes=axes)
    steps = None if set(steps) == {1} and g.chance() else steps
    return g.Slice(x, vector(g, starts), vector(g, ends), axes=axes, steps=steps)


def window(g):
    """Rows of a table, from a position on."""
    x = g.pick(ranks=range(1, 5)) if g.chance() else g.weight([g.choose(8, 40), 2])
    start = count(g)
    return g.Slice(x, start, g.Add(start, count(g) if g.chance() else [2]), [g.axis(x)])


def pad(g):
    x, mode = g.pick(ranks=range(1, 5)), g.choose("constant", "constant", "reflect", "edge", "wrap")
    g.need(mode != "wrap" or g.opset >= 19)
    axes = g.axes(x) if g.opset >= 18 and g.chance(0.3) else None
    widths = [g.choose(0, 0, 0, 0, 1, 1, 2, -1) for _ in range(2 * len(axes or range(x.rank)))]
    if g.opset < 11:
        return g.Pad(x, pads=widths, mode=mode, value=g.choose(None, 1.5))
    if g.chance():
        n = g.choose(count, count, size)(g, dim(g, x, g.axis(x)))
        g.need(n.peak <= 24)
        widths[g.random.randrange(len(widths))] = n
    fill = g.weight([], x.dtype) if g.chance() else None
    return g.Pad(x, vector(g, widths), constant_value=fill, axes=axes, mode=mode)


def tile(g):
    x = g.pick(ranks=range(1, 4))
    repeats = [g.choose(1, 1, 2, 3) for _ in range(x.rank)]
    repeats[g.axis(x)] = count(g) if g.chance() else g.choose(0, 2, 2)
    return g.Tile(x, vector(g, repeats))


def split(g):
    x = g.pick(ranks=range(1, 6))
    axis, parts = g.axis(x), g.choose(2, 2, 3)
    if g.chance():
        return g.Split(x, axis=axis, num_outputs=parts if g.opset >= 18 else None, results=parts)
    if (n := g.fixed(x, axis)) is not None:
        head = g.random.randint(0, n)
        return g.Split(x, axis=axis, split=[head, n - head], results=2)
    head = least(g, count(g, n := dim(g, x, axis)), n)
    return g.Split(x, axis=axis, split=vector(g, [head, g.Sub(n, head)]), results=2)


def top_k(g):
    x = g.pick("fi", range(1, 5), exact=True)
    axis = g.axis(x)
    if g.opset < 10:
        return g.TopK(x, k=g.choose(1, 2), axis=axis, results=2)
    k = least(g, count(g) if g.chance() else g.constant([g.choose(1, 2, 3)]), dim(g, x, axis))
    return g.TopK(x, k, axis=axis, largest=g.choose(None, 0), results=2)


def nonzero(g):
    x = g.pick(ranks=range(1, 5), exact=True)
    places = g.NonZero(mask_of(g, x) if g.chance(0.7) else x)
    match g.choose("places", "read", "write", "rows"):
        case "read":
            return g.GatherND(x, g.Transpose(places))
        case "write":
            tuples = g.Transpose(places)
            return g.ScatterND(x, tuples, g.Neg(g.GatherND(x, tuples)))
        case "rows":
            return g.Gather(x, g.Gather(places, np.int64(0)))
    return places


def compress(g):
    x = g.pick(ranks=range(1, 5), exact=True)
    if g.chance(0.3):
        return g.Compress(x, mask_of(g, g.Reshape(x, [-1]) if g.chance() else g.pick(ranks=[1])))
    axis = g.axis(x)
    others = [other for other in range(x.rank) if other != axis % x.rank]
    sums = g.ReduceSum(g.cast(x, F32), axes=others, keepdims=0) if others else x
    return g.Compress(x, mask_of(g, sums), axis=axis)


def unique(g):
    x = g.pick(ranks=range(1, 4), exact=True)
    x = g.Add(x, 0) if x.dtype.kind == "f" else x  # which of 0 and -0 stays is open
    axis = g.axis(x) if g.chance(0.3) else None
    return g.Unique(x, axis=axis, sorted=g.choose(0, 1, 1), results=g.choose(1, 2, 3, 4))


def suppress(g):
    x = g.cast(g.pick(ranks=range(1, 5), exact=True), F32)
    flat, classes = g.Reshape(x, [-1]), g.choose(1, 2)
    n = least(g, g.Div(dim(g, flat, 0), 4), [12])
    corners = g.Reshape(g.Slice(flat, [0], g.Mul(n, 4)), vector(g, [1, -1, 4]))
    boxes = g.Add(g.Abs(corners), np.float32([0, 0, 2, 2]))
    ranks = g.Slice(g.constant([[g.numbers.permutation(12) / 8] * classes], F32), [0], n, [2])
    limit = count(g) if g.chance(0.3) else [g.choose(0, 2, 100, END)]
    # No ratio of two small areas lies within a rounding of these.
    overlap, floor = np.float32([g.choose(0.1237, 0.4513)]), g.choose(None, np.float32([0.3]))
    kept = g.NonMaxSuppression(boxes, ranks, limit, overlap, floor, center_point_box=g.choose(0, 1))
    return kept if g.chance() else g.Gather(boxes, g.Gather(kept, np.int64(2), axis=1), axis=1)


STEPS = (
    *(shape_as_data, expand, filled, arange, causal_mask, window, tile, split, top_k),
    *(reshape, cut, pad) * 2,
)
FROM_DATA = (nonzero, nonzero, compress, unique, suppress)
