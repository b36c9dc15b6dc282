"""Steps that work element by element."""

from tensmith_dialect.ops.elementwise import pointwise
from tensmith_dialect.types import F32, F64, I1
from tests.support.draft import COMPLEX, ELEMENTS, FLOATS, INTEGERS

_APART = ("compare", "select", "cast", "bitcast", "check_index")
# Whatever the dialect declares, so that a new pointwise op is drawn without a line here.
_PLAIN = [op for op in pointwise.OPS if op.name.removeprefix("graph.") not in _APART]
_ON_BITS = ("and", "or", "xor", "not", "left_shift", "right_shift")


def any_function(g, x):
    definition = g.choose(*_PLAIN)
    name = definition.name.removeprefix("graph.")
    if name in _ON_BITS:
        x = g.typed(x, (*INTEGERS, I1))
    elif g.chance():
        x = g.typed(x, FLOATS)
    count = sum(operand[-1] not in "?*" or g.chance() for operand in definition.operands)
    attributes = {
        key: g.choose(*attribute.choices or (False, True))
        for key, attribute in definition.attributes.items()
    }
    return g.op(name, *g.shuffled([x, *(g.beside(x) for _ in range(count - 1))]), **attributes)


def unary(g, x):
    return g.op(g.choose("neg", "abs", "relu", "exp", "sqrt", "sigmoid"), x)


def arithmetic(g, x):
    name = g.choose("add", "add", "sub", "mul", "mul", "div", "max", "min")
    other = g.choose(0, 1, 2, -1, 0.5, 3) if g.chance(0.25) else g.beside(x)
    if other == -1 and x.tensor.element.kind == "unsigned":
        other = x.tensor.element.limits[1]
    return g.op(name, *g.shuffled([x, other]))


def select(g, x):
    kind = g.choose("eq", "ne", "lt", "le", "gt", "ge")
    return g.op("select", g.op("compare", x, g.beside(x), kind=kind), x, g.beside(x))


def cast(g, x):
    return g.op("cast", x, to=g.choose(*ELEMENTS))


def bitcast(g, x):
    element = x.tensor.element
    if element.is_float:  # a NaN's payload is not specified
        x = g.op("select", g.op("is_nan", x), 0, x)
    return g.op("bitcast", x, to=g.choose(*(e for e in ELEMENTS if e.bits == element.bits)))


def join_parts(g, x):
    x = g.typed(x, (F32, F64))
    return g.op("complex", *g.shuffled([x, g.beside(x)]))


def on_complex(g, x):
    return g.op(g.choose("real", "imag", "conj", "abs", "exp"), g.typed(x, COMPLEX))


STEPS = (
    *(any_function, arithmetic) * 3,
    unary,
    select,
    cast,
    cast,
    bitcast,
    join_parts,
    on_complex,
)
