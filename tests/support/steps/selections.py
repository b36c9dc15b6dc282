"""Steps whose results have a size that the data decides."""

from tensmith_dialect.types import I1, I32, I64, UI8, UI64
from tests.support.draft import FLOATS, INTEGERS


def _selected(g, name, *operands, **attributes):
    size = g.new_size(min(g.length(operands[0].tensor.count), 300))
    return g.results(name, *operands, binds=[size], **attributes)


def nonzero(g, x):
    return _selected(g, "nonzero", x)


def compress(g, x):
    axis = g.axis(x) if x.tensor.rank and g.chance(0.6) else None
    shape = x.tensor.shape if axis is None else [x.tensor.shape[axis]]
    condition = g.operand(g.choose(shape, shape, [g.extent()]), I1)
    return _selected(g, "compress", x, condition, axis=axis)


def unique(g, x):
    x = g.typed(x, (*FLOATS, *INTEGERS, I1))
    axis = g.axis(x) if x.tensor.rank and g.count(x.tensor.shape) < 200 and g.chance() else None
    return _selected(g, "unique", x, axis=axis, sorted=g.chance())


def non_max_suppression(g, x):
    scores = g.floats(x, 3, 3)
    (images, _, count), real = scores.tensor.shape, scores.tensor.element
    if g.count(scores.tensor.shape) > 600:
        return []
    limit = g.choose(g.operand([], g.choose(I64, I32, UI8, UI64)), g.b.scalar(1000, I64))
    overlap = g.b.scalar(g.choose(0.0, 0.1, 0.5), g.choose(*FLOATS))
    least = [g.operand(g.choose([], [1]), real)] if g.chance() else []
    operands = g.operand([images, count, 4], real), scores, limit, overlap, *least
    return _selected(g, "non_max_suppression", *operands, center_point_box=g.chance())


STEPS = (nonzero, compress, unique, non_max_suppression)
