"""The stand-in for a Python number that differs from call to call, such as a symbolic size.

It is weak, as in NumPy 2: beside an array it takes the array's type. An integer stays a polynomial
of the sizes for as long as it can, so that it may be a shape or the bound of a slice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Expr, Shape, Size
from tensmith_dialect.types import I64

from .arrays import RULES, Traced, asarray
from .tracer import current

PYTHON_NUMBERS = (bool, int, float, complex)
_BY_KIND = {"b": bool, "i": int, "f": float, "c": complex}
_MAX_EXPONENT = 4  # of a size that stays a polynomial


class Number(Traced):
    __slots__ = ("polynomial",)

    def __init__(self, value: Value, polynomial: Expr | None = None) -> None:
        super().__init__(value)
        self.polynomial = polynomial

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _BY_KIND[self.dtype.kind]

    def plain(self) -> Any:
        if self.polynomial is not None:
            return self.buffer.tracer.number(self.polynomial)
        return super().plain().item()

    def __bool__(self) -> bool:
        return super().__bool__() if self.polynomial is None else bool(self != 0)

    def __str__(self) -> str:
        return str(self.plain()) if self.is_settled else repr(self)

    def __copy__(self, memo: object = None) -> Traced:
        return self

    __deepcopy__ = __copy__

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self * 1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        if self.polynomial is None:
            return Number(RULES[np.absolute](self).value)
        return number(current().greatest(self.polynomial, -self.polynomial))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __trunc__(self) -> int:
        return int(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.plain(), digits)

    def __getattr__(self, name: str) -> Any:
        if name in RULES or not hasattr(self.__class__, name):
            return super().__getattr__(name)
        return getattr(self.plain(), name)


def is_weak(x: Any) -> bool:
    return type(x) is Number or type(x) in PYTHON_NUMBERS


def number(size: Size) -> Any:
    """A size as the user's code sees it."""
    return size if type(size) is int else Number(current().size(size), size)  # type: ignore[arg-type]


def polynomial_of(x: Any) -> Size | None:
    if type(x) is Number:
        return x.polynomial
    return int(x) if type(x) in (int, bool) else None


def size_of(x: Any) -> Size:
    """An integer of any kind as a size. One from data is read while the graph runs."""
    if isinstance(x, Expr):
        return x
    if (polynomial := polynomial_of(x)) is not None:
        return polynomial
    if isinstance(x, Traced) and not x.is_settled and x.dtype.kind in "iu" and not x.ndim:
        return current().size_in(current().to(x.value, I64))
    return operator.index(x)


def shape_of(shape: Any) -> Shape:
    is_one = isinstance(shape, Expr) or not isinstance(shape, tuple | list | np.ndarray)
    is_one = is_one or getattr(shape, "ndim", 1) == 0
    return (size_of(shape),) if is_one else tuple(map(size_of, shape))


def promoted(*operands: Any) -> np.dtype[Any]:
    """NumPy's `result_type` of arrays and numbers."""
    return np.result_type(*(x.__class__() if is_weak(x) else asarray(x).dtype for x in operands))


def _overflows(size: Size) -> bool:
    """Whether it needs Python's long integers in this call, or would but for a factor of 0."""
    if (g := current()).is_late(size):
        return False
    example = {name: max(g.example[name], 1) for name in sizes.names(size)}
    return abs(sizes.evaluate(size, example)) > I64.limits[1]


def _on_sizes(name: str, a: Size, b: Size) -> Any:
    """None where the result is no size, and no guard gives it."""
    g = current()
    is_product = name == "pow" and isinstance(b, int) and 0 <= b <= _MAX_EXPONENT
    if is_product or name in ("add", "sub", "mul"):
        size = sizes.product([a] * g.number(b)) if is_product else getattr(operator, name)(a, b)
        return g.number(size) if _overflows(size) else number(size)
    if name in ("floordiv", "mod") and not g.is_late(b) and g.at_least(b, 1):
        return number(getattr(operator, name)(a, b))
    if name == "truediv" or g.is_late(a, b):
        return None
    if name in ("eq", "ne"):
        return g.equal(a, b) == (name == "eq")
    if name in ("ge", "lt"):
        return g.at_least(a, b) == (name == "ge")
    if name in ("le", "gt"):
        return g.at_least(b, a) == (name == "le")
    return getattr(operator, f"__{name}__")(g.number(a), g.number(b))


def _arithmetic(name: str, ufunc: np.ufunc, is_reflected: bool) -> Callable[[Number, Any], Any]:
    def compute(self: Number, other: Any) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        if not is_weak(other):
            return ufunc(a, b) if isinstance(other, np.ndarray | np.generic) else NotImplemented
        left, right = polynomial_of(a), polynomial_of(b)
        if left is not None and right is not None:
            if (result := _on_sizes(name, left, right)) is not None:
                return result
        elif a.__class__ is b.__class__ is bool and name not in ("and", "or", "xor"):
            a = asarray(a, np.int64)
        return Number(ufunc(a, b).value)

    return compute


_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_OPERATORS: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_OPERATORS |= {"truediv": np.divide, "floordiv": np.floor_divide, "mod": np.mod, "pow": np.power}
_OPERATORS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_OPERATORS |= {"lshift": np.left_shift, "rshift": np.right_shift}
for _name, _ufunc in {**_COMPARISONS, **_OPERATORS}.items():
    setattr(Number, f"__{_name}__", _arithmetic(_name, _ufunc, False))
    if _name in _OPERATORS:
        setattr(Number, f"__r{_name}__", _arithmetic(_name, _ufunc, True))
