"""Graph values with Python's operators, on which formulas and slopes are traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .ir import Value
from .views import OpBuilder


def _operator(name: str, is_reflected: bool = False, **attributes: Any) -> Callable[..., Term]:
    def apply(self: Term, *others: Term | Value | float) -> Term:
        operands = (*others, self) if is_reflected else (self, *others)
        return self.m.apply(name, *operands, **attributes)

    return apply


@dataclass(frozen=True)
class Terms:
    """The `m` of a formula: it offers every op by name."""

    b: OpBuilder

    def __call__(self, value: Value) -> Term:
        return Term(self, value)

    def __getattr__(self, name: str) -> Callable[..., Term]:
        return partial(self.apply, name)

    def apply(self, name: str, /, *operands: Term | Value | float, **attributes: Any) -> Term:
        values = (x.value if isinstance(x, Term) else x for x in operands)
        return self(self.b.graph(name, *values, **attributes))


@dataclass(frozen=True, eq=False)
class Term:
    m: Terms
    value: Value

    def like(self, number: float) -> Term:
        return self.m(self.m.b.scalar(number, self.value.tensor.element))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = map(_operator, ("and", "or", "xor"))
    __neg__, __invert__ = _operator("neg"), _operator("not")
    __lt__, __le__ = _operator("compare", kind="lt"), _operator("compare", kind="le")
    __gt__, __ge__ = _operator("compare", kind="gt"), _operator("compare", kind="ge")
    eq, ne = _operator("compare", kind="eq"), _operator("compare", kind="ne")
