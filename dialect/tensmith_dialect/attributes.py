"""Attribute values, and the kinds that check and normalize them.

A value is a bool, int, float, str, size, type, `Symbol`, `Dense`, or a tuple or dict of values.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import sizes
from .errors import CompileError, did_you_mean
from .sizes import Expr, Size
from .text.size_syntax import parse_size
from .types import Array, DType, TensorType, element_of


class Symbol(str):
    """A reference to a function, written `@name`."""


@dataclass(frozen=True, slots=True)
class Dense:
    """A literal of fixed shape, equal to another when the bits are. A splat keeps one element."""

    type: TensorType
    data: bytes

    @staticmethod
    def of(array: Array) -> Dense:
        element = element_of(array.dtype)
        assert element is not None, array.dtype
        data = array.astype(element.dtype, copy=False).tobytes()  # in this machine's byte order
        first = data[: element.bytes]
        return Dense(
            TensorType(array.shape, element), first if first * array.size == data else data
        )

    @staticmethod
    def scalar(number: float, element: DType) -> Dense:
        """As in the text, a float that is too large for its type is infinite."""
        try:
            if element.is_integer and not element.limits[0] <= number <= element.limits[1]:
                raise OverflowError
            with np.errstate(over="ignore"):
                return Dense(TensorType((), element), np.array(number, element.dtype).tobytes())
        except (OverflowError, TypeError, ValueError):
            raise CompileError(f"{number!r} does not fit in {element}") from None

    @property
    def is_splat(self) -> bool:
        return len(self.data) == self.type.element.bytes

    @property
    def elements(self) -> Array:
        """The stored elements, flat."""
        return np.frombuffer(self.data, self.type.element.dtype)

    def array(self) -> Array:
        shape = self.type.concrete_shape()
        if self.is_splat:
            return np.broadcast_to(self.elements.reshape(()), shape)
        return self.elements.reshape(shape)


REQUIRED: Any = object()


@dataclass(frozen=True)
class Attribute:
    """A kind of attribute. `convert` gives the normal form, or None for a value of another kind."""

    description: str
    convert: Callable[[Any], Any]
    default: Any = REQUIRED
    choices: tuple[str, ...] = ()
    meaning: str = ""  # where no op's summary gives it

    def means(self, meaning: str) -> Attribute:
        return replace(self, meaning=meaning)

    def optional(self, default: Any = None) -> Attribute:
        return replace(self, default=default)

    def check(self, name: str, value: Any) -> Any:
        converted = self.convert(value)
        if converted is None:
            hint = did_you_mean(value, self.choices) if isinstance(value, str) else ""
            shown = list(value) if isinstance(value, tuple) else value
            raise CompileError(f"'{name}' must be {self.description}, not {shown!r}{hint}")
        return converted


def _integer(value: Any) -> int | None:
    return value if type(value) is int else None


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Symbol)


def _size(value: Any) -> Size | None:
    if _is_text(value):
        return parse_size(value)
    return value if isinstance(value, Expr) else _integer(value)


def instance(description: str, python_type: type) -> Attribute:
    return Attribute(description, lambda value: value if isinstance(value, python_type) else None)


def list_of(kind: Attribute, description: str) -> Attribute:
    def convert(value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, tuple | list):
            return None
        items = tuple(map(kind.convert, value))
        return None if None in items else items

    return Attribute(description, convert)


def table_of(kind: Attribute, description: str) -> Attribute:
    def convert(value: Any) -> dict[str, Any] | None:
        if not isinstance(value, Mapping):
            return None
        items = {key: kind.convert(item) for key, item in value.items()}
        return None if any(item is None for item in items.values()) else items

    return Attribute(description, convert)


def choice(*choices: str) -> Attribute:
    description = "one of " + ", ".join(f'"{word}"' for word in choices)
    return Attribute(
        description, lambda v: v if _is_text(v) and v in choices else None, choices=choices
    )


INTEGER = Attribute("an integer", _integer)
POSITIVE = Attribute("a positive integer", lambda v: v if type(v) is int and v > 0 else None)
INTEGERS = list_of(INTEGER, "a list of integers")
FLOAT = Attribute("a number", lambda v: float(v) if type(v) in (int, float) else None)
BOOL = Attribute("true or false", lambda v: bool(v) if isinstance(v, int) and v in (0, 1) else None)
STRING = Attribute("a string", lambda v: v if _is_text(v) else None)
STRINGS = list_of(STRING, "a list of strings")
SIZE = Attribute("a size", _size)
SIZES = list_of(SIZE, "a list of sizes")
ELEMENT = instance("an element type", DType)
DENSE = instance("a dense literal", Dense)
SYMBOL = instance("a function's @name", Symbol)


def sizes_in(value: Any) -> list[Expr]:
    """Every symbolic size inside an attribute value."""
    found: list[Expr] = []
    pending = [value]
    for item in pending:  # it grows
        if isinstance(item, Expr):
            found.append(item)
        elif isinstance(item, tuple):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
    return found


def map_sizes(value: Any, change: Callable[[Size], Size]) -> Any:
    """An attribute value, or a dict of them, with each symbolic size changed."""
    match value:
        case Expr():
            return change(value)
        case tuple():
            return tuple(map_sizes(item, change) for item in value)
        case dict():
            return {key: map_sizes(item, change) for key, item in value.items()}
    return value


def substitute_in(value: Any, values: Mapping[str, Size]) -> Any:
    """An attribute value, or a dict of them, with names replaced in its sizes."""
    return map_sizes(value, lambda size: sizes.substitute(size, values))


def identity(value: Any) -> Any:
    """A hashable key that is equal only for values with equal bits."""
    if isinstance(value, tuple):
        return tuple(map(identity, value))
    if isinstance(value, dict):
        return tuple([(key, identity(item)) for key, item in value.items()])
    return struct.pack("d", value) if isinstance(value, float) else value
