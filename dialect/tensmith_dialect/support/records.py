"""`dataclass`, with each method compiled when it is first used.

The standard one compiles six methods for a frozen class as it is defined, which was 43% of the time
to import the compiler. Most are never called. These classes are dataclasses in every other way.
"""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, FrozenInstanceError, fields
from functools import partial
from typing import TYPE_CHECKING, Any

__all__ = ["dataclass"]

_SET = object.__setattr__
_NEW = object()  # the default of a field that has a factory


class _Deferred:
    """Stands in a class for a method, and puts that in its place at the first look."""

    def __init__(self, owner: Any, name: str, write: Callable[[Any], str]) -> None:
        self.owner, self.name, self.write = owner, name, write

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        scope = {"_fields": self.owner.__dataclass_fields__, "_set": _SET, "_new": _NEW}
        exec(f"def {self.name}{self.write(self.owner)}", scope)
        method = scope[self.name]
        method.__qualname__ = f"{self.owner.__qualname__}.{self.name}"
        setattr(self.owner, self.name, method)
        return method.__get__(instance, owner)


def _init(cls: Any) -> str:
    def parameter(x: Field[Any]) -> str:
        if x.default_factory is not MISSING:
            return f"{x.name}=_new"
        return x.name if x.default is MISSING else f"{x.name}=_fields['{x.name}'].default"

    def statements() -> Iterator[str]:
        for x in fields(cls):
            made = f"_fields['{x.name}'].default_factory()"
            if x.default_factory is not MISSING:
                value = f"{made} if {x.name} is _new else {x.name}" if x.init else made
            elif x.init or x.default is not MISSING:
                value = x.name if x.init else f"_fields['{x.name}'].default"
            else:
                continue
            is_frozen = cls.__dataclass_params__.frozen
            yield f"_set(self, '{x.name}', {value})" if is_frozen else f"self.{x.name} = {value}"
        yield "self.__post_init__()" if hasattr(cls, "__post_init__") else "pass"

    by_place = [parameter(x) for x in fields(cls) if x.init and not x.kw_only]
    by_name = [parameter(x) for x in fields(cls) if x.init and x.kw_only]
    parameters = ["self", *by_place, *["*"] * bool(by_name), *by_name]
    return f"({', '.join(parameters)}): {'; '.join(statements())}"


def _compared(cls: Any, instance: str) -> str:
    return f"({''.join(f'{instance}.{x.name}, ' for x in fields(cls) if x.compare)})"


def _eq(cls: Any) -> str:
    equal = f"{_compared(cls, 'self')} == {_compared(cls, 'other')}"
    return f"(self, other): return {equal} if other.__class__ is self.__class__ else NotImplemented"


def _hash(cls: Any) -> str:
    return f"(self): return hash({_compared(cls, 'self')})"


def _add_repr(cls: Any) -> None:
    def __repr__(self: object) -> str:
        shown = (f"{x.name}={getattr(self, x.name)!r}" for x in fields(cls) if x.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    cls.__repr__ = reprlib.recursive_repr()(__repr__)


def _freeze(cls: Any) -> None:
    """A plain subclass may have attributes of its own."""

    def change(method: str, self: object, name: str, *value: object) -> None:
        if type(self) is cls or name in cls.__dataclass_fields__:
            raise FrozenInstanceError(f"cannot {'assign to' if value else 'delete'} field {name!r}")
        getattr(super(cls, self), method)(name, *value)

    cls.__setattr__ = lambda self, name, value: change("__setattr__", self, name, value)
    cls.__delattr__ = lambda self, name: change("__delattr__", self, name)
    cls.__dataclass_params__.frozen = True


def _record(
    cls: Any, frozen: bool = False, eq: bool = True, repr: bool = True, **layout: bool
) -> Any:
    own, doc = dict(vars(cls)), cls.__doc__
    # The standard one compares `frozen` with the bases', and makes a class with slots anew.
    is_left = frozen and (layout.get("slots", False) or dataclasses.is_dataclass(cls))
    cls.__doc__ = cls.__name__  # or else it would write one from the signature
    cls = dataclasses.dataclass(init=False, repr=False, eq=False, frozen=is_left, **layout)(cls)
    cls.__doc__ = doc
    if frozen and not is_left:
        _freeze(cls)
    if repr and "__repr__" not in own:
        _add_repr(cls)
    if "__init__" not in own:
        cls.__init__ = _Deferred(cls, "__init__", _init)
    if eq and "__eq__" not in own:
        cls.__eq__ = _Deferred(cls, "__eq__", _eq)
    if eq and own.get("__hash__") is None:
        cls.__hash__ = _Deferred(cls, "__hash__", _hash) if frozen else None
    return cls


if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls=None, /, **options):
        return partial(_record, **options) if cls is None else _record(cls, **options)
