"""Steps that draw random numbers, and mix them into an earlier value."""

from tensmith_dialect.types import I1, I32, I64, UI8, UI64
from tests.support.draft import FLOATS, INTEGERS


def sample(g, x):
    shape, element = x.tensor.shape, x.tensor.element
    keyed = g.choose(0, 0, g.random.randint(0, len(shape)))
    key = g.operand(shape[:keyed], UI64)
    if g.chance(0.4):
        key = g.op("random_fold_in", key, g.beside(key, g.choose(*INTEGERS)))
    if g.chance(0.3):
        key = g.choose(*g.results("random_split", key, count=g.choose(1, 2, 3)))
    name, types = g.choose(
        ("bits", (*INTEGERS, I1)), ("uniform", FLOATS), ("normal", FLOATS), ("integer", INTEGERS)
    )
    bounds = [g.beside(x, g.choose(I64, I32, UI8, UI64)) for _ in range(2 * (name == "integer"))]
    to = element if element in types else g.choose(*types)
    drawn = g.op(f"random_{name}", key, *bounds, shape=shape[keyed:], to=to)
    return g.op("max", g.typed(x, [to]), drawn) if g.chance() else drawn


STEPS = (sample,)
