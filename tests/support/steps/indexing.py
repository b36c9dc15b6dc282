"""Steps whose positions are run-time values."""

from tensmith_dialect import sizes

_REDUCTIONS = ("add", "add", "mul", "max", "min", "mean")


def _along(g, x):
    x = g.ranked(x, 1)
    axis = g.axis(x)
    return x, axis, axis % x.tensor.rank, list(x.tensor.shape)


def _slices(g, x):
    """Operands for gather, and the shape of what it takes."""
    x, axis, at, shape = _along(g, x)
    taken = [g.extent() for _ in range(g.choose(1, 1, 1, 0, 2))]
    return x, g.index(taken, shape[at]), axis, [*shape[:at], *taken, *shape[at + 1 :]]


def _elements(g, x):
    x, axis, at, shape = _along(g, x)
    taken = [size if g.chance(0.8) else sizes.minimum(size, 2) for size in shape]
    taken[at] = g.extent()
    return x, g.index(taken, shape[at]), axis, taken


def _tuples(g, x, batch):
    shape = x.tensor.shape
    depth = g.random.randint(1, len(shape) - batch)
    taken = [*shape[:batch], *(g.extent() for _ in range(g.choose(1, 1, 0, 2)))]
    shortest = min(shape[batch : batch + depth], key=g.length)
    return g.index([*taken, depth], shortest), [*taken, *shape[batch + depth :]]


def gather(g, x):
    x, index, axis, _ = _slices(g, x)
    return g.op("gather", x, index, axis=axis)


def gather_elements(g, x):
    x, index, axis, _ = _elements(g, x)
    return g.op("gather_elements", x, index, axis=axis)


def gather_nd(g, x):
    x = g.ranked(x, 1)
    batch = g.random.randrange(x.tensor.rank) * g.chance()
    return g.op("gather_nd", x, _tuples(g, x, batch)[0], batch_dims=batch)


def check_index(g, x):
    size = g.extent(new=False)
    return g.op("check_index", g.index(x.tensor.shape, size), size=size)


def scatter(g, x):
    x, index, axis, shape = _slices(g, x)
    updates = g.operand(shape, x.tensor.element)
    return g.op("scatter", x, index, updates, axis=axis, kind=g.choose("replace", *_REDUCTIONS))


def scatter_from(g, x):
    """Here `x` is the updates, as in a segment sum."""
    x, axis, at, shape = _along(g, x)
    rows = g.extent()
    into = g.operand([*shape[:at], rows, *shape[at + 1 :]], x.tensor.element)
    index = g.index([shape[at]], rows)
    if g.chance(0.3):
        index, _ = g.results("sort", index)
    return g.op("scatter", into, index, x, axis=axis, kind=g.choose("replace", *_REDUCTIONS))


def scatter_elements(g, x):
    x, index, axis, shape = _elements(g, x)
    updates, reduction = g.operand(shape, x.tensor.element), g.choose("none", *_REDUCTIONS)
    return g.op("scatter_elements", x, index, updates, axis=axis, reduction=reduction)


def scatter_nd(g, x):
    x = g.ranked(x, 1)
    index, shape = _tuples(g, x, 0)
    updates = g.operand(shape, x.tensor.element)
    return g.op("scatter_nd", x, index, updates, reduction=g.choose("none", *_REDUCTIONS))


def _part(g, length):
    """The size of a part of an axis, and an offset at which it lies inside."""
    size = g.choose(1, 1, length, sizes.minimum(length, g.extent(new=False)))
    return size, g.op("abs", g.index([], length - size + 1))


def dynamic_slice(g, x):
    x, axis, at, shape = _along(g, x)
    size, offset = _part(g, shape[at])
    return g.op("dynamic_slice", x, offset, axis=axis, size=size)


def dynamic_update(g, x):
    x, axis, at, shape = _along(g, x)
    shape[at], offset = _part(g, shape[at])
    if g.chance(0.3):  # from the very memory that is written
        update = g.op("neg", g.op("slice", x, axes=[at], starts=[0], ends=[shape[at]]))
    else:
        update = g.operand(shape, x.tensor.element)
    return g.op("dynamic_update", x, update, offset, axis=axis)


def nested_update(g, x):
    """A box is taken, updated and put back, most often where it came from."""
    x, _, _, shape = _along(g, x)
    axes = [axis for axis in range(len(shape)) if g.chance(0.6)] or [0]
    spans, offsets = zip(*(_part(g, shape[axis]) for axis in axes), strict=True)
    box = g.op("dynamic_slice", x, *offsets, axes=axes, sizes=list(spans))
    if g.chance(0.2):
        offsets = [0] * len(axes)
    return g.op("dynamic_update", x, dynamic_update(g, box), *offsets, axes=axes)


STEPS = (
    *(gather, gather, gather_elements, gather_nd, check_index),
    *(scatter, scatter_from, scatter_elements, scatter_nd),
    *(dynamic_slice, dynamic_update, dynamic_update, nested_update),
)
