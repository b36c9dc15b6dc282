"""Steps that move elements."""

from tensmith_dialect import sizes


def transpose(g, x):
    return g.op("transpose", x, perm=g.shuffled(range(x.tensor.rank)))


def reshape(g, x):
    factors = []
    for size in x.tensor.shape:
        part = g.choose(2, 3, 4, 8)
        divides = size != 0 and sizes.divide(size, part)[1] == 0
        factors += [size // part, part] if divides else [size]
    shape = [1] * g.chance(0.25)
    for factor in g.shuffled(factors) if g.chance(0.33) else factors:
        shape.append(shape.pop() * factor if shape and g.chance() else factor)
    return g.op("reshape", x, shape=shape, allowzero=True)


def regroup(g, x):
    if ones := [axis for axis, size in enumerate(x.tensor.shape) if size == 1]:
        return g.op("squeeze", x, axes=[g.choose(*ones)])
    if g.chance():
        return g.op("flatten", x, axis=g.axis(x))
    return g.op("unsqueeze", x, axes=[g.axis(x)])


def broadcast(g, x):
    shape = [g.extent(new=False) if size == 1 else size for size in x.tensor.shape]
    return g.op("broadcast", x, shape=[g.extent(new=False), *shape][g.choose(0, 1) :])


def slice(g, x):
    axes = g.some_axes(x)
    steps = [g.choose(1, 1, -1, 2, -2, 3) for _ in axes]
    bounds = [
        (g.choose(0, 0, 1, 2, -5), g.choose(2**62, -1, g.extent(4, 20, new=False)))
        if step > 0
        else (g.choose(-1, -1, -2, 6), g.choose(-(2**62), -(2**62), 0))
        for step in steps
    ]
    starts, ends = ([pair[side] for pair in bounds] for side in (0, 1))
    return g.op("slice", x, axes=axes, starts=starts, ends=ends, steps=steps)


def split(g, x):
    return g.results("split", x, axis=g.axis(x), num_outputs=g.choose(2, 3))


def concat(g, x):
    axis, parts = g.axis(x), [x]
    for _ in range(g.choose(*(1, 1, 2) * 6, 9)):
        shape = list(x.tensor.shape)
        if shape and g.chance():
            shape[axis] = g.extent()
        parts.append(g.operand(shape, x.tensor.element))
    return g.op("concat", *g.shuffled(parts), axis=axis)


def pad(g, x):
    axes, mode = g.some_axes(x), g.choose(*["constant"] * 4, "edge", "reflect", "wrap")
    pads = [g.choose(0, 1, 2, -1, g.extent(9, -2, new=False)) for _ in axes * 2]
    fill = [g.operand((), x.tensor.element)] if mode == "constant" and g.chance() else []
    return g.op("pad", x, *fill, axes=axes, pads=pads, mode=mode)


def frame(g, x):
    window = {"size": g.choose(1, 2, 3, 4, 8), "step": g.choose(1, 2, 5)}
    return g.op("frame", x, axis=g.axis(x), dilation=g.choose(1, 1, 2), **window)


def materialize(g, x):
    return g.op("materialize", x)


STEPS = (
    *(transpose, reshape, slice, concat, pad) * 2,
    regroup,
    broadcast,
    split,
    frame,
    materialize,
)
