"""Steps that sort, search, transform and rotate."""

from tensmith_dialect import sizes
from tensmith_dialect.types import F32, F64, I32, I64, UI8
from tests.support.draft import COMPLEX


def sort(g, x):
    return g.results("sort", x, axis=g.axis(x), descending=g.chance())


def top_k(g, x):
    x = g.ranked(x, 1)
    axis = g.axis(x)
    k = sizes.minimum(x.tensor.shape[axis], g.extent(0, 1, 1, 2, 5, 40, new=False))
    return g.results("top_k", x, k=k, axis=axis, largest=g.chance())


def neighbor(g, x):
    x = g.floats(x, 2, 2)
    if g.length(x.tensor.shape[1]) > 17:
        x = g.op("slice", x, axes=[1], starts=[0], ends=[g.choose(2, 3, 17)])
    other = g.operand([g.extent(), x.tensor.shape[1]], x.tensor.element)
    within = {"kind": "radius", "radius": g.choose(0.0, 1.0, 3.0)} if g.chance(0.4) else {}
    return g.results("neighbor", *g.shuffled([x, other]), k=g.extent(1, 3, 9, new=False), **within)


def fourier(g, x):
    name = g.choose("fft", "fft", "rfft", "irfft")
    x = g.ranked(g.typed(x, (F32, F32, F64) if name == "rfft" else COMPLEX), 1)
    attributes = {"axis": g.axis(x), "norm": g.choose("backward", "ortho", "forward")}
    if g.chance(0.3):
        attributes["n"] = g.extent(1, 2, 5, 8, 12, 17, new=False)
    if name == "fft":
        attributes["inverse"] = g.chance()
    return g.op(name, x, **attributes)


def rope(g, x):
    x = g.floats(x, 2)
    shape, axis = x.tensor.shape, g.choose(-2, g.random.randrange(x.tensor.rank - 1))
    attributes = {"pairs": g.choose("half", "interleaved"), "base": g.choose(10000.0, 50.0)}
    if g.length(shape[-1]) % 2 or not isinstance(shape[-1], int) or g.chance(0.2):
        attributes["width"] = g.choose(2, 4, 6)
    position = g.operand(g.choose([], [], [shape[axis]]), g.choose(I64, I32, UI8))
    return g.op("rope", x, position, axis=axis, scale=g.choose(1.0, 0.25), **attributes)


STEPS = (sort, top_k, neighbor, fourier, rope)
