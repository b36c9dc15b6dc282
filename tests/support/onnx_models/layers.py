"""Steps that are a network's layers."""

import numpy as np

from tests.support.onnx_models.draft import F32, I32
from tests.support.onnx_models.sizes import count, dim, vector


def _image(g, ranks=(3, 4), exact=False):
    """It has a batch axis and a fixed number of channels, which is given too."""
    x = g.cast(g.pick("f", range(1, max(ranks) + 1), exact), F32)
    while x.rank < min(ranks) or not g.fixed(x, 1):
        g.need(x.rank < max(ranks))
        x = g.Unsqueeze(x, axes=[int(x.rank > 1)])
    return x, g.fixed(x, 1)


def _window(g, x, dilates=True):
    def each(*options):
        return [g.choose(*options) for _ in range(x.rank - 2)]

    kernel, automatic = each(1, 2, 3, 3), g.choose(*[None] * 5, "SAME_UPPER", "SAME_LOWER", "VALID")
    return {
        "kernel_shape": kernel,
        "strides": g.choose(None, each(1, 2, 2, 3)),
        "auto_pad": automatic,
        "pads": None if automatic else [g.random.randrange(n) for n in kernel * 2],
        "dilations": each(1, 2) if dilates and not automatic and g.chance(0.3) else None,
    }


def convolution(g):
    x, channels = _image(g)
    window, group, each = _window(g, x), g.choose(1, 1, channels), g.choose(1, 2, 4)
    bias = g.weight([group * each]) if g.chance() else None
    if g.chance(0.3):
        weights = g.weight([channels, each, *window["kernel_shape"]])
        return g.ConvTranspose(x, weights, B=bias, group=group, **window)
    weights = g.weight([group * each, channels // group, *window["kernel_shape"]])
    return g.Conv(x, weights, B=bias, group=group, **window)


def pool(g):
    x, _ = _image(g)
    ceil = g.choose(None, None, 1) if g.opset >= 10 else None
    match g.choose("max", "average", "global"):
        case "max":
            return g.MaxPool(x, ceil_mode=ceil, results=g.choose(1, 1, 2), **_window(g, x))
        case "average":
            window = _window(g, x, g.opset >= 19)
            return g.AveragePool(x, ceil_mode=ceil, count_include_pad=g.choose(0, 1), **window)
    return g.op(g.choose("GlobalAveragePool", "GlobalMaxPool"), x)


def resize(g):
    g.need(g.opset >= 11)
    x, _ = _image(g)
    how = {
        "mode": g.choose("nearest", "linear"),
        "coordinate_transformation_mode": g.choose(None, "asymmetric", "align_corners"),
    }
    unused = np.float32([]) if g.opset < 13 else None
    if g.chance():
        # Under other scales, a pixel may lie within a rounding of the middle between two.
        g.need(how["mode"] == "linear" or how["coordinate_transformation_mode"] != "align_corners")
        scales = np.float32([1, 1, *(g.choose(0.5, 1, 2, 2, 4) for _ in range(x.rank - 2))])
        return g.Resize(x, unused, scales, nearest_mode=g.choose(None, "floor", "ceil"), **how)
    sizes = [g.Add(count(g, dim(g, x, axis)), 1) for axis in range(2, x.rank)]
    shape = vector(g, [g.Slice(g.Shape(x), [0], [2]), *sizes])
    return g.Resize(x, unused, unused, shape, **how | {"mode": "linear"})


def blocks(g):
    x, _ = _image(g, [4])
    if g.chance():
        return g.SpaceToDepth(g.Tile(x, [1, 1, 2, 2]), blocksize=2)
    return g.DepthToSpace(
        g.Concat(x, g.Neg(x), x, x, axis=1), blocksize=2, mode=g.choose(None, "CRD")
    )


def normalization(g):
    # A large epsilon keeps a row of equal elements well conditioned.
    x, channels = _image(g, exact=True)
    scale, bias, epsilon = g.weight([channels]), g.weight([channels]), g.choose(0.25, 1.0)
    match g.choose("Batch", "Instance", "Layer", "RMS"):
        case "Batch":
            return g.BatchNormalization(x, scale, bias, scale, g.Abs(bias), epsilon=epsilon)
        case "Instance":
            return g.InstanceNormalization(x, scale, bias, epsilon=epsilon)
        case kind:
            rows = g.Transpose(x, perm=[0, *range(2, x.rank), 1])
            return g.op(f"{kind}Normalization", rows, scale, epsilon=epsilon)


def recurrence(g):
    x, features = _image(g, [3], exact=True)
    x = g.Transpose(x, perm=[2, 0, 1])
    (op, gates), hidden = g.choose(("RNN", 1), ("GRU", 3), ("LSTM", 4)), g.choose(1, 3)
    direction, ways = g.choose(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    # With small weights, the state forgets its roundings.
    w, r = (g.data([ways, gates * hidden, n], F32) / 16 for n in (features, hidden))
    optional = {
        "B": g.data([ways, 2 * gates * hidden], F32),
        "initial_h": g.Expand(g.weight([hidden]), vector(g, [ways, dim(g, x, 1), hidden])),
        "sequence_lens": g.cast(g.Expand(g.Div(g.Add(dim(g, x, 0), 1), 2), dim(g, x, 1)), I32),
        "linear_before_reset": 1 if op == "GRU" else None,
    }
    chosen = {name: value for name, value in optional.items() if g.chance()}
    return g.op(op, x, w, r, hidden_size=hidden, direction=direction, results=2, **chosen)


STEPS = (convolution, convolution, pool, resize, blocks, normalization, recurrence)
