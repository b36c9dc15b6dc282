"""Steps that slide a window or resample."""

from tests.support.draft import FLOATS

_TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners")


def images(g, x):
    """[N, C, ...], with room for a window more often than any value has."""
    if g.chance(0.3):
        shape = [g.extent(1, 1, 2), g.choose(1, 3, 4, 8, 17), *(g.extent(5, 8, 11) for _ in "HW")]
        return g.operand(shape, x.tensor.element)
    return g.ranked(x, g.choose(3, 4, 4), 5)


def window(g, x):
    axes = range(x.tensor.rank - 2)
    attributes = {
        "kernel_shape": [g.choose(1, 2, 3, 3) for _ in axes],
        "strides": [g.choose(1, 1, 2, 3) for _ in axes],
        "dilations": [g.choose(1, 1, 1, 2) for _ in axes],
    }
    if g.chance(0.25):
        return attributes | {"auto_pad": g.choose("SAME_UPPER", "SAME_LOWER", "VALID")}
    return attributes | {"pads": [g.choose(0, 1, 1, 2) for _ in (*axes, *axes)]}


def groups(g, x):
    """Their number, and the input and output channels of each."""
    channels = x.tensor.shape[1]
    divisors = [n for n in (2, 3, channels) if isinstance(channels, int) and n and not channels % n]
    count = g.choose(1, g.choose(1, *divisors))
    return count, channels // count, g.choose(1, 2, 5, 16, 17) if count == 1 else g.choose(1, 1, 2)


def conv(g, x):
    x = images(g, x)
    (count, inputs, outputs), element, attributes = groups(g, x), x.tensor.element, window(g, x)
    if x.tensor.rank == 4 and g.chance(0.3):  # as Winograd takes it
        attributes = {"kernel_shape": [3, 3], "pads": [g.choose(0, 1)] * 4}
    source = g.choose(g.operand, g.parameter)
    filters = source([count * outputs, inputs, *attributes["kernel_shape"]], element)
    bias = [source([count * outputs], element)] if g.chance() else []
    return g.op("conv", x, filters, *bias, group=count, **attributes)


def conv_filter_gradient(g, x):
    x = g.floats(images(g, x), 3, 5)
    (count, inputs, outputs), element, attributes = groups(g, x), x.tensor.element, window(g, x)
    filters = g.operand([count * outputs, inputs, *attributes["kernel_shape"]], element)
    dy = g.op("conv", x, filters, group=count, **attributes)
    return g.op("conv_filter_gradient", x, dy, group=count, **attributes)


def conv_transpose(g, x):
    x = images(g, x)
    (count, _, outputs), element, attributes = groups(g, x), x.tensor.element, window(g, x)
    filters = g.operand([x.tensor.shape[1], outputs, *attributes["kernel_shape"]], element)
    bias = [g.operand([count * outputs], element)] if g.chance() else []
    more = [g.random.randrange(stride) for stride in attributes["strides"]]
    return g.op("conv_transpose", x, filters, *bias, group=count, output_padding=more, **attributes)


def winograd(g, x):
    x, tile = g.floats(images(g, x), 4, 4), g.choose(2, 4)
    shape = [(tile + 2) ** 2, x.tensor.shape[1], g.choose(1, 3, 17)]
    return g.op("winograd", x, g.operand(shape, x.tensor.element), tile=tile)


def pool(g, x):
    x, name = images(g, x), g.choose("max_pool", "average_pool")
    if g.chance(0.25):
        return g.op(f"global_{name}", x)
    flags = {"count_include_pad": g.chance()} if name == "average_pool" else {}
    return g.op(name, x, ceil_mode=g.chance(0.3), **window(g, x), **flags)


def batch_norm(g, x):
    x, source = g.floats(x, 2), g.choose(g.operand, g.parameter)
    *vectors, variance = (source(x.tensor.shape[1:2], x.tensor.element) for _ in range(4))
    return g.op("batch_norm", x, *vectors, g.op("abs", variance))


def resize(g, x):
    x = g.ranked(x, 1)
    axes, mode = g.some_axes(x)[:2], g.choose("nearest", "nearest", "linear", "linear", "cubic")
    transform = g.choose(*_TRANSFORMS, "asymmetric", "tf_crop_and_resize")
    attributes = {"coordinate_transformation_mode": transform}
    if g.chance():
        attributes["scales"] = [g.choose(0.5, 0.6, 1.0, 1.7, 2.0) for _ in axes]
    else:
        attributes["sizes"] = [g.extent(1, 2, 5, 17, new=False) for _ in axes]
    if transform == "tf_crop_and_resize":
        attributes["roi"] = [
            g.choose(*ends) for ends in ((0.0, 0.3, -0.2), (1.0, 1.3)) for _ in axes
        ]
    if mode == "nearest":
        attributes["nearest_mode"] = g.choose(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    else:
        attributes |= {"antialias": g.chance(0.2), "exclude_outside": g.chance(0.2)}
    return g.op("resize", x, axes=axes, mode=mode, **attributes)


def stencil(g, x):
    x = g.ranked(g.typed(x, FLOATS), 1)
    kind = g.choose("laplacian", "laplacian", "gradient", "divergence", "advection", "custom")
    axes, operands = g.some_axes(x)[:3], [x]
    attributes = {"boundary": g.choose("zero", "clamp", "reflect", "periodic")}
    if kind == "custom":
        weights = attributes["weights"] = [g.choose(1.0, -0.3, 2.0) for _ in range(g.choose(1, 3))]
        attributes["offsets"] = [[g.choose(0, 1, -1, -2, 5) for _ in axes] for _ in weights]
    elif g.chance():
        attributes["spacing"] = [g.choose(1.0, 0.5, 0.3) for _ in axes]
    if kind == "advection":
        operands.append(g.operand([len(axes), *x.tensor.shape], x.tensor.element))
    if kind == "divergence":
        operands = [g.op("stencil", x, kind="gradient", axes=axes)]
        axes = [axis - x.tensor.rank for axis in axes]
    return g.op("stencil", *operands, kind=kind, axes=axes, **attributes)


STEPS = (
    conv,
    conv,
    conv_filter_gradient,
    conv_transpose,
    winograd,
    pool,
    pool,
    batch_norm,
    resize,
    stencil,
    stencil,
)
