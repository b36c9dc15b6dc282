"""Calls, and steps about the arguments' sizes."""

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Symbol
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Function, Op, Port, Value, default_outputs
from tensmith_dialect.ops.structure import returned_sizes
from tensmith_dialect.types import I64
from tests.support.draft import NAMES


def call(g, x):
    """The callee takes every argument so far, which gives it the sizes' names."""
    outer, g.b, g.values = g.b, Builder(g.functions), [own := Value(x.type, "x")]
    g.later = [size for size in g.later if size in x.tensor.shape]
    for _ in range(g.choose(1, 2)):
        g.step()
    g.b.create("func.return", g.values[-1:])
    inner = {value: Value(value.type, value.name) for value in g.ports}
    name, ports = f"f{len(g.functions)}", (Port("x"), *g.ports.values())
    body = Block([own, *inner.values()], _copied(g.b.ops, inner))
    g.functions[name] = Function(name, body, ports, default_outputs(1))
    # The caller takes the callee's names or new ones, and inlining has to keep them apart.
    binds = [g.choose(n, g.new_size(g.dims[n])) for n in returned_sizes(g.functions[name])]
    stated = {"callee": Symbol(name), "binds": binds}
    return outer.create("func.call", [x, *g.ports], stated).results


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


STEPS = (call, size_from_value, require)
