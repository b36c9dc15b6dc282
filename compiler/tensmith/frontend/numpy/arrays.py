"""The stand-in for an array. NumPy's dispatch protocols lead from it to the rules in `RULES`."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tensmith_dialect.errors import did_you_mean
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import Array, TensorType

from .memory import Buffer, View
from .tracer import RUNNING, current, element_for, refusal, running
from .trees import leaves_of, mapped

_F = TypeVar("_F", bound=Callable[..., Any])
# What traces a function, a ufunc's method, or (by its name) a member that arrays alone have.
RULES: dict[Any, Callable[..., Any]] = {}
_signature = functools.cache(inspect.signature)

# The methods that are a function of the same name.
METHODS = """all any argmax argmin argsort clip cumprod cumsum diagonal dot max mean min
nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"""
_BRANCH = (
    "Python cannot branch on a traced value, which only the compiled code will have. Write "
    "np.where(c, a, b) to choose elements, tensmith.cond for an `if`, tensmith.while_loop for a "
    "`while`, and & | ~ for `and`, `or` and `not`"
)
_NUMBER = (
    "a traced value cannot become a Python number. Keep it an array, with .astype() and np.sqrt "
    "for float() and math.sqrt, and tensmith.fori_loop for range(). To index a plain array with "
    "it, or to store it in one, take np.array(plain) first"
)
_PLAIN = (
    "a traced array cannot become a plain one, so no other library can take it. To index a plain "
    "array with it, or to store it in one, take np.array(plain) first"
)


def rule(*functions: Any) -> Callable[[_F], _F]:
    def register(trace: _F) -> _F:
        RULES.update(dict.fromkeys(functions, trace))
        return trace

    return register


class Unsupported(Exception):
    """A rule does not take these arguments. NumPy itself may, if no data is among them."""


class Traced(NDArrayOperatorsMixin):
    """A scalar is NumPy's `generic`: it has rank 0, shares no memory and never changes."""

    __slots__ = ("buffer", "is_scalar", "type", "views")

    def __init__(self, value: Value, is_scalar: bool = True) -> None:
        self.buffer, self.type = Buffer(value), value.tensor
        self.views: tuple[View, ...] = ()
        self.is_scalar = is_scalar and not self.type.rank

    def viewed(self, view: View) -> Traced:
        result = Traced(view.read(self.value), is_scalar=False)
        if not self.is_scalar and self.buffer.is_in_scope:
            result.buffer, result.views = self.buffer, (*self.views, view)
        return result

    @property
    def value(self) -> Value:
        """What it holds now. A table that an earlier trace has left in a cache is a constant."""
        if self.buffer.tracer is not current() and self.is_settled:
            return current().constant(self.known(_PLAIN))
        return self.buffer.read(self.views)

    def store(self, value: Value) -> None:
        if self.is_scalar:
            raise refusal("a NumPy scalar cannot be written to")
        self.buffer.write(self.views, value)

    @property
    def is_settled(self) -> bool:
        """Whether it depends on no data."""
        with running(self.buffer.tracer):
            return self.buffer.tracer.is_settled(self.value)

    def known(self, why_not: str) -> Array:
        if not self.is_settled:
            raise refusal(why_not)
        with running(self.buffer.tracer):
            return self.buffer.tracer.evaluated(self.value)

    def plain(self) -> Any:
        """Read-only, since a write would not come back."""
        array = self.known(_PLAIN)
        array.flags.writeable = False
        return array[()] if self.is_scalar else array

    @property
    def is_ordered(self) -> bool:
        return self.buffer.is_ordered and all(view.keeps_order for view in self.views)

    @property
    def is_dense(self) -> bool:
        return self.buffer.is_ordered and all(view.keeps_dense for view in self.views)

    # What Python asks of it

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` takes the branch that it takes without a trace."""
        return self.dtype.type if self.is_scalar else np.ndarray

    def __repr__(self) -> str:
        return f"<traced {self.type}>"

    def __format__(self, spec: str) -> str:
        return format(self.known(_NUMBER)[()], spec) if spec else str(self)

    def __bool__(self) -> bool:
        return bool(self.known(_BRANCH))

    def __int__(self) -> int:
        return int(self.known(_NUMBER))

    def __float__(self) -> float:
        return float(self.known(_NUMBER))

    def __complex__(self) -> complex:
        return complex(self.known(_NUMBER))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError("only integer scalars can be converted to an index")
        return operator.index(self.known(_NUMBER))

    def __hash__(self) -> int:
        return hash(self.known(_NUMBER)[()])

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.buffer.tracer.number(self.extents[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def __getitem__(self, key: Any) -> Any:
        return dispatch(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        RULES[operator.setitem](self, key, value)

    def __copy__(self, memo: object = None) -> Traced:
        return Traced(self.value, self.is_scalar)

    __deepcopy__ = __copy__

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self)) if digits is None else dispatch(np.round, self, digits)

    # What NumPy asks of it

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.plain(), dtype, copy=copy or None)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **named: Any) -> Any:
        return dispatch(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **named)

    def __array_function__(self, function: Any, types: Any, given: Any, named: Any) -> Any:
        return dispatch(function, *given, **named)

    @property
    def extents(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.element.dtype

    @property
    def ndim(self) -> int:
        return self.type.rank

    real = property(np.real, lambda self, part: self.real.__setitem__(..., part))
    imag = property(np.imag, lambda self, part: self.imag.__setitem__(..., part))

    @property
    def shape(self) -> Any:
        return RULES[np.shape](self)

    @shape.setter
    def shape(self, _: Any) -> None:
        raise refusal("a traced array keeps its shape: write `x = x.reshape(...)`")

    def __getattr__(self, name: str) -> Any:
        if name in METHODS.split():
            return functools.partial(getattr(np, name), self)
        if (member := RULES.get(name)) is not None:
            is_method = callable(getattr(np.ndarray, name))
            return functools.partial(member, self) if is_method else member(self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            hint = did_you_mean(name, dir(np.ndarray))
            raise AttributeError(f"an array has no attribute '{name}'{hint}")
        if not self.is_settled:
            raise refusal(f"ndarray.{name} cannot be traced")
        return getattr(self.plain(), name)


def _in_place(name: str) -> Callable[[Traced, Any], Any]:
    """`s += 1` gives a new scalar, and leaves other names for the old one alone."""
    update, make = getattr(NDArrayOperatorsMixin, f"__i{name}__"), f"__{name}__"
    return lambda x, other: getattr(x, make)(other) if x.is_scalar else update(x, other)


_UPDATES = "add sub mul matmul truediv floordiv mod pow lshift rshift and xor or"
for _name in _UPDATES.split():
    setattr(Traced, f"__i{_name}__", _in_place(_name))


def traced_in(tree: Any) -> list[Traced]:
    return [x for x in leaves_of(tree) if isinstance(x, Traced)]


def dispatch(function: Any, /, *given: Any, **named: Any) -> Any:
    """Traces one call of NumPy's."""
    operands = traced_in((given, named))
    try:
        result = _by_rule(function, given, named)
    except Unsupported as unsupported:
        if not all(x.is_settled for x in operands) or named.get("out") is not None:
            owner = getattr(function, "__self__", None)
            name = (f"{owner.__name__}." if type(owner) is np.ufunc else "") + function.__name__
            module = getattr(function, "__module__", None) or "numpy"
            raise refusal(f"{module}.{name} cannot be traced{unsupported}") from None
        given, named = mapped(plain, (given, named))
        result = function(*given, **named)
        return mapped(functools.partial(_lifted, operands), result) if RUNNING.tracer else result
    if not all(x.is_ordered for x in operands):  # NumPy's results follow their operands' strides
        for x in traced_in(result):
            x.buffer.is_ordered &= any(x.buffer is each.buffer for each in operands)
    return result


def plain(x: Any) -> Any:
    return x.plain() if isinstance(x, Traced) else x


def _lifted(operands: Sequence[Traced], x: Any) -> Any:
    """What NumPy has computed itself. A read-only array is a view of an operand."""
    if type(x) is not np.ndarray or x.dtype.kind not in "biufc":
        return x
    result = asarray(x)
    if operands and not x.flags.writeable:
        result.buffer.join(operands[0].buffer)
    return result


def _by_rule(function: Any, given: Sequence[Any], named: dict[str, Any]) -> Any:
    if (trace := RULES.get(function)) is None or RUNNING.tracer is None:
        raise Unsupported("" if RUNNING.tracer else " after the traced function has returned")
    signature = _signature(trace)
    named = {name: x for name, x in named.items() if x is not np._NoValue}
    out = None if "out" in signature.parameters else named.pop("out", None)
    try:
        signature.bind(*given, **named)
    except TypeError as error:
        raise Unsupported(f" with these arguments: {error}") from None
    return written(out, trace(*given, **named))


def destination(out: Any) -> Traced:
    if not isinstance(out, Traced):
        raise refusal(
            "a traced value cannot be written into a plain array. Make that an argument, or write "
            "`y = y + x` for `y += x`, or take y = np.array(y) first"
        )
    return out


def written(out: Any, result: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    """`result`, through NumPy's argument `out`."""
    if (out := out[0] if type(out) is tuple else out) is None:
        return result
    RULES[np.copyto](out, result, casting, where)
    return out


# What rules are written with


def asarray(x: Any, dtype: Any = None) -> Traced:
    """An operand as a stand-in, which is `x` itself if that will do."""
    if isinstance(x, Traced):
        same = dtype is None or x.dtype == dtype
        return x if same and type(x) is Traced else RULES["astype"](x, dtype or x.dtype)
    if traced_in(x):
        stacked: Traced = RULES[np.stack]([asarray(each, dtype) for each in x])
        return stacked
    if isinstance(x, np.ndarray) and type(x) not in (np.ndarray, np.memmap):
        raise refusal(f"a {type(x).__name__} has arithmetic of its own, which cannot be traced")
    array = np.asarray(x, dtype)
    result = Traced(current().constant(array), is_scalar=type(x) is not np.ndarray)
    result.buffer.is_ordered = array.flags.c_contiguous
    return result


def op(name: str, /, *operands: Any, **attributes: Any) -> Any:
    """The result of `graph.<name>`. A Python number takes the type of the last array."""
    values = (x.value if isinstance(x, Traced) else x for x in operands)
    attributes = mapped(plain, attributes)  # an axis may be a Python number that varies
    return Traced(current().graph(name, *values, **attributes))


def iota(length: Size, dtype: Any = np.int64) -> Any:
    return op("iota", type=TensorType((length,), element_for(dtype)))
