"""How a row of the op table is spelled."""

from tensmith.capsules import Numerics
from tensmith_dialect.types import I64
from tests.ops.case import Case, Operand, Use


def at(names, *values):
    """at("MN", (1, 2), ...) or at("N", 1, ...)."""
    rows = values if len(names) > 1 else zip(values, strict=True)
    return tuple(dict(zip(names, row, strict=True)) for row in rows)


def use(op, *operands, domain=(-2, 2), declared=None, **attributes):
    """A function of the element type. A plain operand is given by its shape."""
    given = tuple(Operand(x) if isinstance(x, str) else x for x in operands)
    return lambda element: Use(op, given, attributes, element, domain, declared)


def row(name, elements, dims, *uses, limits=None):
    """The first use runs in every element type, and the others in the first."""
    made = (*map(uses[0], elements), *(make(elements[0]) for make in uses[1:]))
    return Case(name, made, dims, limits=limits or {})


def within(operations, order="none", ulps=0):
    """A row's `limits`: an order of summation, and the ulps of elementary functions."""
    return dict.fromkeys(operations.split(), Numerics(order, ulps=ulps))


def transposed(shape, **more):
    return Operand(shape, transposed=True, **more)


def constant(shape, **more):
    return Operand(shape, constant=True, **more)


def index(shape, size, element=I64):
    return Operand(shape, element, indexes=size)
