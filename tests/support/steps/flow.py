"""Steps that hold other steps, and steps about sizes."""

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Symbol
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Function, Op, Port, Value, default_outputs
from tensmith_dialect.ops.flow import COUNT
from tensmith_dialect.types import I64
from tests.support.draft import NAMES


def _like(g, x, model):
    """Something of `model`'s type that depends on `x`."""
    if x.type == model.type:
        return x
    x, shape = g.typed(x, [model.tensor.element]), model.tensor.shape
    if x.tensor.shape == shape:
        return x
    flat = g.op("reshape", x, shape=[x.tensor.count], allowzero=True)
    long = g.op("pad", flat, pads=[0, model.tensor.count])
    cut = g.op("slice", long, starts=[0], ends=[model.tensor.count])
    return g.op("reshape", cut, shape=shape, allowzero=True)


def loop(g, x):
    if g.chance():
        count = g.b.scalar(g.choose(0, 1, 2, 2, 3, 3), I64)
    else:
        count = g.op("min", g.op("add", g.argument([], I64), 6), g.choose(2, 3))
    initial = [x, *(g.choose(x, g.earlier(), g.beside(x)) for _ in range(g.choose(0, 0, 1, 2)))]
    step, carried = Value(COUNT), [Value(value.type) for value in initial]
    outer, g.b = g.b, Builder(g.functions)
    g.values = [*g.values, *carried[::-1]]
    if g.chance(0.3):
        g.values.append(g.op("add", carried[0], g.typed(step, [x.tensor.element])))
    for _ in range(g.choose(1, 1, 2, 3)):
        g.step()
    yielded = [_like(g, g.values[-1], x)]
    for value in carried[1:]:  # often another's old value, since the yields are simultaneous
        yielded.append(g.choose(*(other for other in g.values if other.type == value.type)))
    g.b.create("graph.yield", yielded)
    if not all(map(g.runs, g.b.ops)):
        return []
    body = Block([step, *carried], g.b.ops)
    return outer.create("graph.for", [count, *initial], regions=[body]).results


def call(g, x):
    """The callee takes every argument so far, which gives it the sizes' names."""
    outer, g.b, g.values = g.b, Builder(g.functions), [own := Value(x.type, "x")]
    for _ in range(g.choose(1, 2)):
        g.step()
    g.b.create("func.return", g.values[-1:])
    inner = {value: Value(value.type, value.name) for value in g.ports}
    name, ports = f"f{len(g.functions)}", (Port("x"), *g.ports.values())
    body = Block([own, *inner.values()], _copied(g.b.ops, inner))
    g.functions[name] = Function(name, body, ports, default_outputs(1))
    return outer.create("func.call", [x, *g.ports], {"callee": Symbol(name)}).results


def _copied(ops, renamed):
    copies = []
    for op in ops:
        operands = [renamed.get(value, value) for value in op.operands]
        regions = [Block(each.arguments, _copied(each.ops, renamed)) for each in op.regions]
        copies.append(Op(op.name, operands, op.attributes, [x.type for x in op.results], regions))
        renamed.update(zip(op.results, copies[-1].results, strict=True))
    return copies


def size_from_value(g, x):
    """A name that an argument's value gives, as the length of a prefix."""
    name, x = g.choose(*NAMES), g.ranked(x, 1)
    if not g.bound([sizes.symbol(name)]):
        g.argument([], I64, size=name)
    return g.op("slice", x, axes=[g.axis(x)], starts=[0], ends=[sizes.symbol(name)])


def require(g, x):
    g.results("require", left=x.tensor.count, relation="ge", right=g.extent(1, 2, new=False))
    return []


STEPS = (loop, loop, loop, call, size_from_value, require)
