"""Steps that reduce, scan and multiply matrices."""

import math

from tensmith_dialect.types import F32, I1
from tests.support.steps.patterns import triangle

_KINDS = ("sum", "sum", "sum", "max", "min", "fmax", "prod", "mean", "l2", "argmax", "argmin")


def reduce(g, x):
    over = {"axes": g.some_axes(x), "block": g.choose(4096, 4096, 4096, 40, 3)}
    flags = {"keepdims": g.chance(), "select_last_index": g.chance(0.2)}
    return g.op("reduce", x, kind=g.choose(*_KINDS), **over, **flags)


def scan(g, x):
    flags = {"exclusive": g.chance(0.3), "reverse": g.chance(0.3), "restart": g.chance(0.1)}
    over = {"axis": g.axis(x), "block": g.choose(4096, 4096, 40, 3)}
    return g.op("scan", x, kind=g.choose("sum", "sum", "prod", "max", "min"), **over, **flags)


def center(g, x):
    return g.op("sub", x, g.op("reduce", x, kind=g.choose("sum", "max"), axes=g.some_axes(x)))


def siblings(g, x):
    """Several values from one, and from each other: maps, and reductions over the same axes."""
    values, axes = [x], g.some_axes(x)
    for _ in range(g.choose(2, 3, 5)):
        y = g.op(g.choose("add", "mul", "max"), *(g.choose(*values) for _ in range(2)))
        if g.chance(0.4):
            y = g.op("reduce", y, kind=g.choose("sum", "max"), axes=axes)
        values.append(y)
    return values[1:]


def pairs(g, x):
    """Distances between its rows and others, which are then reduced."""
    x = g.floats(x, 2, 2)
    others = g.operand([g.extent(), x.tensor.shape[1]], x.tensor.element)
    d = g.op("sub", g.op("unsqueeze", x, axes=[1]), others)
    r = g.op("reduce", g.op("mul", d, d), kind=g.choose("sum", "max"), axes=[2])
    return reduce(g, g.choose(r, g.op("mul", d, g.op("sqrt", r)), center(g, r)))


def softmax(g, x):
    x = g.floats(x, 1)
    return g.op(g.choose("softmax", "log_softmax"), x, axis=g.axis(x))


def normalize(g, x):
    x, (name, most) = g.floats(x, 1), g.choose(("layer_norm", 2), ("rms_norm", 1))
    axis = g.choose(-1, g.axis(x))
    affine = [
        g.operand(x.tensor.shape[axis:], x.tensor.element) for _ in range(g.random.randint(0, most))
    ]
    return g.op(name, x, *affine, axis=axis)


def matmul(g, x):
    shape, on_left = x.tensor.shape or (1,), g.chance()
    batch = [g.choose(size, size, 1) for size in shape[:-2]][g.choose(0, 0, 9) :]
    depth = shape[-1] if on_left else shape[-2:][0]
    matrix = [depth, g.extent()] if on_left else [g.extent(), depth]
    other = g.choose([*batch, *matrix], [*batch, *matrix], [2, *batch, *matrix], [depth])
    y = g.operand(other, x.tensor.element)
    return g.op("matmul", *((x, y) if on_left else (y, x)))


def product(g, x):
    """Skinny, deep, turned or batched: the shapes at which a contraction changes its method."""
    few, many = (1, 1, 2, 3, 4, 5, 6, 7, 8, 13, 16), (15, 24, 31, 48, 64, 97, 130, 260)
    batch = g.choose([], [], [], [2], [g.extent(3, 17)], [2, 3])
    kinds = g.choose((few, many), (few, many), (many, few), (few, few), (many, many))
    rows, columns = (g.extent(*kind) for kind in kinds)
    depth = g.extent(1, 3, 8, 16, 31, 64, 100, 256, 257, 530)
    element = g.choose(F32, F32, x.tensor.element)

    def matrix(*shape):
        own = [g.choose(size, size, 1) for size in batch][g.choose(0, 0, 9) :]
        source = g.choose(g.argument, g.argument, g.parameter)
        order = list(range(len(own) + 2))
        if g.chance(0.4):
            order[-2:] = order[:-3:-1]
        elif g.chance(0.3):
            order = g.shuffled(order)
        stored = source([[*own, *shape][order.index(at)] for at in range(len(order))], element)
        return g.op("transpose", stored, perm=order)

    return g.op("matmul", matrix(rows, depth), matrix(depth, columns))


def einsum(g, x):
    terms, operands = ["abcdefgh"[: x.tensor.rank]], [x]
    extents = {"y": g.extent(), "z": g.extent(2, 3)}
    extents |= zip(terms[0], x.tensor.shape, strict=True)
    for _ in range(g.choose(0, 1, 1, 1, 2)):
        terms.append("".join(g.random.choices(list(extents), k=g.choose(1, 2, 2, 3))))
        operands.append(g.operand([extents[label] for label in terms[-1]], x.tensor.element))
    kept = [label for label in g.shuffled(sorted(set("".join(terms)))) if g.chance(0.6)]
    return g.op("einsum", *operands, equation=f"{','.join(terms)}->{''.join(kept)}")


def attention(g, x):
    x = g.floats(x, 2, 4)
    (*batch, rows, depth), element = x.tensor.shape, x.tensor.element
    keys, shared = g.choose(rows, g.extent(), g.extent(300)), [g.choose(n, n, 1) for n in batch]
    if g.chance(0.8):
        x = g.op("mul", g.op("matmul", x, g.operand([*shared, depth, keys], element)), 0.25)
    else:
        keys = depth
    masks = [
        triangle(g, rows, keys) if g.chance(0.6) else g.beside(x, I1) for _ in range(g.chance(0.6))
    ]
    values = g.operand([*shared, keys, g.choose(depth, g.extent())], element)
    if g.chance(0.3):
        return g.op("attend", x, values, *masks, zero_nan_rows=g.chance())
    for mask in masks:
        x = g.op("select", mask, x, -math.inf)
    return g.op("matmul", g.op("softmax", x), values)


STEPS = (
    *(reduce, matmul) * 3,
    product,
    product,
    scan,
    scan,
    center,
    siblings,
    pairs,
    softmax,
    normalize,
    einsum,
    attention,
)
