"""A step from the table of op cases, so that a new composite op is drawn without one of its own."""

from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in, substitute_in
from tensmith_dialect.ops import definition_of
from tests.ops.cases import CASES

USES = [
    use
    for case in CASES
    for use in case.uses
    if definition_of(f"graph.{use.op}").form in ("composite", "layer")
    if "binds" not in definition_of(f"graph.{use.op}").attributes
    if all(operand.indexes is None for operand in use.operands)
]


def composite(g, x, use=None):
    """The row's names stand for the sizes of `x`, which is the first operand if it then fits."""
    use = use or g.choose(*USES)
    types = [operand.type(use.element) for operand in use.operands]
    x = g.ranked(g.typed(x, [types[0].element]), types[0].rank, max(types[0].rank, 1))
    attributes = definition_of(f"graph.{use.op}").normalize(use.attributes)
    shaped = sizes.names_of(size for type in types for size in type.shape)
    names = shaped | sizes.names_of(sizes_in(attributes))
    given = dict(zip(map(str, types[0].shape), x.tensor.shape, strict=False))
    bound = {name: given.get(name, g.extent(1, 3, 8, new=name in shaped)) for name in sorted(names)}
    first, *rest = (type.substitute(bound) for type in types)
    x = x if x.type == first else g.operand(first.shape, first.element)
    others = [g.operand(type.shape, type.element) for type in rest]
    return g.results(use.op, x, *others, **substitute_in(attributes, bound))


STEPS = (composite,)
