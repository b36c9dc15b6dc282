"""Loops, branches and sizes that only the run gives. Their regions hold steps of any kind."""

from contextlib import contextmanager
from functools import partial

import tensmith
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Value
from tensmith_dialect.ops.flow import BIND, CONDITION, COUNT, FAIL, FOR, IF, WHILE, YIELD
from tensmith_dialect.types import F32, I1, I32, I64, TensorType
from tests.support.steps import indexing, pointwise

_MOST_STEPS = 3
_POINTWISE = (pointwise.arithmetic, pointwise.arithmetic, pointwise.unary, pointwise.select)

# Parts


def _like(g, x, type):
    """Something of this type that depends on `x`."""
    x = g.typed(x, [type.element])
    if x.type == type:
        return x
    flat = g.op("reshape", x, shape=[x.tensor.count], allowzero=True)
    long = g.op("pad", flat, pads=[0, type.count])
    cut = g.op("slice", long, starts=[0], ends=[type.count])
    return g.op("reshape", cut, shape=type.shape, allowzero=True)


def _resized(x, axis, size):
    shape = x.tensor.shape
    return TensorType((*shape[:axis], size, *shape[axis + 1 :]), x.tensor.element)


def _with_axis(g, x):
    x = g.ranked(x, 1)
    axis = g.axis(x) % x.tensor.rank
    return x, axis, x.tensor.shape[axis]


def _number(g, x, least, most):
    """An integer in this range, which follows from `x`, from an argument or from a size."""
    match g.choose("data", "data", "argument", "size"):
        case "data":
            signs = g.op("compare", g.typed(x, [F32, I32]), 0, kind="gt")
            number = g.op("reduce", g.op("cast", signs, to=I64), kind="sum", keepdims=False)
        case "argument":
            number = g.op("abs", g.argument([], I64))
        case _:
            size = g.op("size", of=g.extent(new=False))
            return g.op("max", g.op("min", g.op("sub", size, g.choose(0, 1)), most), least)
    return g.op("add", g.op("rem", number, most - least + 1), least)


def _flag(g, x, odds=1):
    """It is true so many times as often as false."""
    if g.chance(0.05):
        return g.b.scalar(g.chance(), I1)
    return g.op("compare", _number(g, x, 0, odds), 0, kind="gt")


def _count(g, x):
    if g.chance(0.4):
        return g.b.scalar(g.choose(0, 1, 2, 2, 3, 3), I64)
    return _number(g, x, g.choose(-1, 0, 1, 2), _MOST_STEPS)


@contextmanager
def _region(g, values=(), names=(), has_to_run=True):
    """Meanwhile the draft builds the ops of a region, in which these are in scope too."""
    outer = g.b, g.values, g.later
    g.b, g.values = Builder(g.functions), [*g.values, *values]
    g.later = [*g.later, *map(sizes.symbol, names)]
    yield g.b.ops
    if has_to_run and not all(map(g.runs, g.b.ops)):
        raise tensmith.CompileError("the region would not run")
    g.b, g.values, g.later = outer


def _some_steps(g, kinds=(None,), least=1):
    for _ in range(g.choose(least, 1, 2, 3)):
        g.step(g.choose(*kinds))
    return g.values[-1]


def _companions(g, x):
    return [x, *(g.choose(x, g.earlier(), g.beside(x)) for _ in range(g.choose(0, 0, 1, 2)))]


def _any_like(g, values):
    """Often another's old value, since the yields are simultaneous."""
    return [g.choose(y, *(x for x in g.values if x.type == y.type)) for y in values]


def _loop(g, initial, advance, count=None, types=None, binds=()):
    """A `graph.for`, or without a count a `graph.while` that ends. `advance` takes the step's
    number and the carried tensors, and gives the first ones of the next step."""
    number, carried = Value(COUNT), [*map(Value, types or [x.type for x in initial])]
    zero, limit = (None, None) if count else (g.b.scalar(0, I64), _count(g, initial[0]))
    with _region(g, carried[::-1], binds) as ops:
        if not count:
            asked = _some_steps(g) if g.chance(0.3) else carried[0]
            again = g.op("compare", number, limit, kind="lt")
            g.b.create(CONDITION, [g.op("and", again, _flag(g, asked, 4)) if g.chance() else again])
        yielded = advance(number, *carried)
        yielded += _any_like(g, carried[len(yielded) :])
        g.b.create(YIELD, yielded if count else [*yielded, g.op("add", number, 1)])
    if count:
        body = Block([number, *carried], ops)
        return g.b.create(FOR, [count, *initial], {"binds": binds}, regions=[body]).results
    body = Block([*carried, number], ops)
    results = g.b.create(WHILE, [*initial, zero], {"binds": binds}, regions=[body]).results
    return results[: len(initial) + g.chance(0.3)]


def _branch(g, flag, sides, types=None, binds=()):
    """Each side gives what its region yields."""
    regions = []
    for side in sides:
        with _region(g) as ops:
            g.b.create(YIELD, side())
        regions.append(Block((), ops))
    return g.b.create(IF, [flag], {"binds": binds}, types, regions).results


# Loops


def loop(g, x, counts=True, kinds=(None,)):
    def advance(number, u, *others):
        if g.chance(0.3):
            g.values.append(g.op("add", u, g.typed(number, [x.tensor.element])))
        return [_like(g, _some_steps(g, kinds), x.type)]

    return _loop(g, _companions(g, x), advance, _count(g, x) if counts else None)


def while_loop(g, x):
    return loop(g, x, counts=False)


def pointwise_loop(g, x):
    return loop(g, x, g.chance(), _POINTWISE)


def escaping_loop(g, x):
    """Each element stops changing at a step of its own, and the loop ends when all have."""
    x = g.floats(x)
    zeros = g.op("broadcast", g.b.scalar(0, I32), shape=x.tensor.shape)
    u, steps = Value(x.type), Value(zeros.type)
    with _region(g, [u]) as ops:
        small = g.op("compare", g.op("abs", u), 2, kind="lt")
        active = g.op("and", small, g.op("compare", steps, g.choose(1, 3, 6), kind="lt"))
        g.b.create(CONDITION, [g.op("reduce", active, kind="max", keepdims=False)])
        moved = _like(g, _some_steps(g, _POINTWISE), x.type)
        counted = g.op("add", steps, g.op("cast", active, to=I32))
        g.b.create(YIELD, [g.op("select", active, moved, u), counted])
    return g.b.create(WHILE, [x, zeros], regions=[Block([u, steps], ops)]).results


def recurrence(g, x, strides=(1,)):
    """It walks along an axis, with a state of one row, and may write each row as it goes."""
    x, axis, length = _with_axis(g, x)
    if g.length(length) > 40:
        x = g.op("slice", x, axes=[axis], starts=[0], ends=[length := sizes.minimum(length, 9)])
    stride, skipped = g.choose(*strides), g.choose(0, 0, 1)
    first = g.op("size", of=skipped if stride > 0 else length - 1 - skipped)
    count = g.op("size", of=(length - skipped + abs(stride) - 1) // abs(stride))
    if g.chance(0.2):
        count = g.op("min", count, _count(g, x))
    state = g.operand(_resized(x, axis, 1).shape, x.tensor.element)

    def advance(number, state, rows):
        index = g.op("add", g.op("mul", number, stride), first)
        behind = g.op("sub", index, g.choose(0, skipped) * (1 if stride > 0 else -1))
        row = g.op("dynamic_slice", g.choose(x, rows), behind, axis=axis, size=1)
        g.values += [state, row, g.op(g.choose("add", "sub", "max"), state, row)]
        kinds = (None,) if g.length(length) < 8 and g.chance(0.3) else _POINTWISE
        state = _like(g, _some_steps(g, kinds, least=0), state.type)
        return [state, g.op("dynamic_update", rows, state, index, axis=axis) if writes else rows]

    writes = g.chance(0.8)
    return _loop(
        g, [state, g.choose(x, g.operand(x.tensor.shape, x.tensor.element))], advance, count
    )


def strided_loop(g, x):
    return recurrence(g, x, (-1, -1, 2, -2, 3))


def moving_slice(g, x):
    """The step's number, moved and scaled, is a size and bounds a slice."""
    x, axis, length = _with_axis(g, x)

    def advance(number, u, *others):
        start, stride = g.choose((0, 1), (1, 1), (1, 2), (_MOST_STEPS, -1))
        name = g.new_size(max(start, start + (_MOST_STEPS - 1) * stride))
        g.b.create(BIND, [g.op("add", g.op("mul", number, stride), start)], {"name": name})
        g.later = [*g.later, index := sizes.symbol(name)]
        inside = sizes.minimum(index, length) if g.chance(0.7) else index
        low, high = g.choose((0, inside), (inside, length))
        g.values.append(g.op("slice", g.choose(x, u), axes=[axis], starts=[low], ends=[high]))
        part = _like(g, _some_steps(g, least=0), _resized(x, axis, high - low))
        return [g.op("dynamic_update", u, part, g.op("size", of=low), axis=axis)]

    return _loop(g, _companions(g, x), advance, _count(g, x) if g.chance(0.7) else None)


def resizing_loop(g, x):
    """One carried tensor grows or shrinks, or two do, and trade places."""
    x, axis, _ = _with_axis(g, x)
    other = _resized(x, axis, g.extent(0, 1, 5))
    initial = [x, g.operand(other.shape, other.element)] if g.chance(0.3) else [x]
    most = max(g.length(y.tensor.shape[axis]) for y in initial)
    grows = g.chance(0.6)
    binds = [g.new_size(most + 2 * _MOST_STEPS * grows) for _ in initial]
    types = [_resized(y, axis, sizes.symbol(n)) for y, n in zip(initial, binds, strict=True)]

    def advance(number, u, *others):
        y, size = _some_steps(g, least=0), u.tensor.shape[axis]
        if grows:
            part = _like(g, y, _resized(u, axis, g.choose(1, 1, 2)))
            changed = g.op("concat", *g.shuffled([u, part]), axis=axis)
        else:
            shorter = g.choose((size + 1) // 2, size // 2, sizes.maximum(size - 1, 0))
            changed = _like(g, y, _resized(u, axis, shorter))
        return g.shuffled([changed, *others])

    return _loop(g, initial, advance, _count(g, x) if g.chance() else None, types, binds)


# Branches


def branch(g, x):
    models = _companions(g, x)

    def side():
        if g.chance(0.25):
            return _any_like(g, models)
        return [_like(g, _some_steps(g), x.type), *_any_like(g, models[1:])]

    return _branch(g, _flag(g, x), [side, side])


def uneven_branch(g, x):
    x, axis, length = _with_axis(g, x)
    lengths = [g.choose(length, length + 1, length // 2, g.extent(new=False)) for _ in range(2)]
    name = g.new_size(max(map(g.length, lengths)))

    def side():
        g.values.append(x)
        return [_like(g, _some_steps(g, least=0), _resized(x, axis, lengths.pop()))]

    return _branch(g, _flag(g, x), [side, side], [_resized(x, axis, sizes.symbol(name))], [name])


def guarding_branch(g, x):
    """One side would often fail, but is taken only where it does not."""
    x, axis, length = _with_axis(g, x)
    how, wanted = g.choose("index", "index", "size", "size", "fail"), g.extent(2, 5, 70, new=False)
    index = (
        _number(g, x, 0, 2 * g.length(length) + 1) if how == "index" else g.op("size", of=wanted)
    )
    inside = g.op("compare", index, g.op("size", of=length), kind="lt")

    def guarded():
        if how == "index":
            part = g.op("gather", x, index, axis=axis)
        elif how == "size":
            part = g.op("slice", x, axes=[axis], starts=[wanted], ends=[wanted + 1])
        else:
            g.b.create(FAIL, (), {"reason": "this side was taken"})
            part = x
        return [_like(g, part, x.type)]

    if how == "fail":
        inside = g.op("not", _flag(g, x, 30))
    with _region(g, has_to_run=False) as risky:
        g.b.create(YIELD, guarded())
    with _region(g) as ops:
        g.b.create(YIELD, [_like(g, _some_steps(g, least=0), x.type)])
    return g.b.create(IF, [inside], regions=[Block((), risky), Block((), ops)]).results


def updating_branch(g, x):
    """Its sides update one tensor, or leave it alone. Often a loop carries that tensor."""
    x = g.ranked(x, 1)

    def updated(u):
        def side():
            update = g.choose(indexing.dynamic_update, indexing.dynamic_update, indexing.scatter)
            return [update(g, u) if g.chance(0.6) else u]

        return [*_branch(g, _flag(g, u), [side, side])]

    if g.chance():
        return updated(x)
    return _loop(g, [x], lambda number, u: updated(u), _count(g, x) if g.chance() else None)


def _handed_on(g, pool, depth):
    """The pool, with some more tensors of its type."""
    pool = list(pool)

    def some(count, *inside):
        values = _handed_on(g, [*pool, *inside], depth - 1)
        return [
            g.choose(*values[-3:], *values[len(pool) :], g.choose(*values)) for _ in range(count)
        ]

    for _ in range(g.choose(0, 1, 1, 2, depth)):
        x, count = g.choose(*pool, *pool[-2:] * 2), g.choose(1, 1, 2, 3)
        match g.choose("new", "update", *["branch", "branch", "loop"] * (depth > 0)):
            case "new":
                other = g.op("slice", g.choose(*pool), starts=[-1], ends=[-(2**62)], steps=[-1])
                pool.append(g.op("sub", x, g.choose(other, pool[0])))
            case "update":
                last = g.op("slice", pool[-1], starts=[-1], ends=[2**62])
                pool.append(g.op("dynamic_update", x, g.op("neg", last), 0))
            case "branch":
                pool += _branch(g, g.argument([], I1), [partial(some, count)] * 2)
            case _:
                initial = [x, *(g.choose(*pool) for _ in range(count - 1))]
                steps = g.op("rem", g.op("abs", g.argument([], I64)), 4) if g.chance(0.7) else None
                pool += _loop(g, initial, lambda _, *xs: some(len(xs), *xs), steps)[:count]
    return pool


def handing_on(g, x):
    """Nested branches and loops pass a few tensors around, so who may share memory is at stake."""
    x = g.ranked(g.typed(x, [F32, I32]), 1)
    pool = _handed_on(g, [x, g.operand(x.tensor.shape, x.tensor.element)], 3)
    return list(dict.fromkeys(pool[-3:]))


# Sizes


def size_from_data(g, x):
    x, axis, length = _with_axis(g, x)
    most, clamp = g.choose(1, 3, 9, 40, g.length(length)), g.chance(0.2)
    number = _number(g, x, -2 if clamp else g.choose(0, 1, most // 2) * (most > 0), most)
    g.b.create(BIND, [number], {"name": (name := g.new_size(most)), "clamp": clamp})
    size = sizes.symbol(name)
    if g.chance(0.3):
        return _like(g, x, _resized(x, axis, size))
    end = size if most <= g.length(length) else sizes.minimum(size, length)
    return g.op("slice", x, axes=[axis], starts=[0], ends=[end])


STEPS = (
    *(loop, loop, while_loop, pointwise_loop, escaping_loop),
    *(recurrence, strided_loop, moving_slice, resizing_loop),
    *(branch, uneven_branch, guarding_branch, updating_branch, handing_on, size_from_data),
)
