"""The runtime's values as JSON and raw sections, with no pickle.

A dataclass is an object with its name under "@" and the fields that differ from their defaults. So
a field that is added with a default leaves earlier files readable, and an earlier reader refuses
only the files that use it. Only the classes that the root's annotations lead to can be built.

Sizes and long strings are written once. Later uses give their number, counted as they complete.
"""

from __future__ import annotations

import dataclasses
import json
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.errors import Location
from tensmith_dialect.sizes import Call, Expr
from tensmith_dialect.types import TENSOR_ELEMENTS, Array, DType, element_of

_T = TypeVar("_T")
_SHARED_FROM = 64  # characters
# Errors quote their source line. A text that is mostly literals is not worth keeping for that.
_LONGEST_SOURCE = 1 << 20


class UnknownPart(Exception):
    """The data names a class, field or element type that this version does not have."""


@cache
def _classes_under(root: type) -> dict[str, type]:
    found: dict[str, type] = {}
    pending: list[Any] = [root]
    while pending:
        hint = pending.pop()
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            if hint.__name__ not in found:
                found[hint.__name__] = hint
                pending += typing.get_type_hints(hint).values()
        else:
            pending += typing.get_args(hint)
    return found


class _Encoder:
    def __init__(self, root: type) -> None:
        self.classes = set(_classes_under(root).values())
        self.sections: list[Array] = []
        self.shared: dict[object, int] = {}

    def section(self, data: Array) -> int:
        self.sections.append(data)
        return len(self.sections) - 1

    def once(self, value: Expr | str) -> dict[str, Any]:
        key = (type(value), value)
        if key in self.shared:
            return {"@": "again", "of": self.shared[key]}
        if isinstance(value, Expr):
            terms = [[factor, *map(self, monomial)] for monomial, factor in value.terms]
            data: dict[str, Any] = {"@": "size", "terms": terms}
        elif isinstance(value, Call):
            data = {"@": "call", "of": [value.function, self(value.left), self(value.right)]}
        else:
            data = {"@": "text", "of": value}
        self.shared[key] = len(self.shared)
        return data

    def __call__(self, value: Any) -> Any:
        if type(value) is int or (type(value) is str and len(value) < _SHARED_FROM):
            return value  # nearly all of them
        match value:
            case Expr() | Call():
                return self.once(value)
            case str():
                return value if len(value) < _SHARED_FROM else self.once(value)
            case None | int() | float():
                return value
            case list():
                return [*map(self, value)]
            case tuple():
                return {"@": "tuple", "of": [*map(self, value)]}
            case Mapping() if all(type(key) is str and key != "@" for key in value):
                return {key: self(item) for key, item in value.items()}
            case Mapping():
                return {"@": "table", "of": [[self(k), self(item)] for k, item in value.items()]}
            case bytes():
                return {"@": "bytes", "section": self.section(np.frombuffer(value, np.uint8))}
            case np.ndarray() if element := element_of(value.dtype):
                section = self.section(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
                layout = {"element": self(element), "shape": list(value.shape)}
                return {"@": "array", **layout, "section": section}
            case DType():
                return {"@": "element", "of": value.name}
            case Location() if len(value.source) > _LONGEST_SOURCE:
                return self(dataclasses.replace(value, source=""))
            case _ if type(value) in self.classes:
                record: type = type(value)
                fields = ((name, getattr(value, name), x) for name, x in _defaults(record))
                stated = {name: self(item) for name, item, x in fields if not _is(item, x)}
                return {"@": record.__name__, **stated}
        raise TypeError(f"a {type(value).__name__} has no encoding")


@cache
def _defaults(record: Any) -> list[tuple[str, Any]]:
    given = (field for field in dataclasses.fields(record) if field.init)
    return [
        (x.name, x.default_factory() if callable(x.default_factory) else x.default) for x in given
    ]


def _is(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


def encode(value: object) -> tuple[bytes, list[Array]]:
    """A dataclass as a manifest, and the arrays of bytes that it refers to. None is copied."""
    encoder = _Encoder(type(value))
    return json.dumps(encoder(value), separators=(",", ":")).encode(), encoder.sections


def decode(root: type[_T], manifest: bytes, sections: Sequence[Array]) -> _T:
    """The value again. Its arrays are views of `sections`."""
    classes, shared = _classes_under(typing.cast(type, root)), list[Any]()

    def keep(value: Any) -> Any:
        shared.append(value)
        return value

    def build(data: dict[str, Any]) -> Any:
        match data.pop("@", None):
            case None:
                return data
            case "tuple":
                return tuple(data["of"])
            case "again":
                return shared[data["of"]]
            case "size":
                terms = {tuple(sorted(atoms)): factor for factor, *atoms in data["terms"]}
                if not all(type(x) is int for x in terms.values()) or not all(
                    isinstance(atom, str) for atoms in terms for atom in atoms
                ):
                    raise ValueError("a size is malformed")
                return keep(sizes.from_terms(terms))
            case "call":
                if data["of"][0] not in sizes.FUNCTIONS:
                    raise UnknownPart(f"the function {data['of'][0]}")
                if not sizes.names(call := Call.of(*data["of"])):
                    raise ValueError(f"the size {call} is not in normal form")
                return keep(sizes.as_atom(call))
            case "text":
                return keep(data["of"])
            case "table":
                return dict(data["of"])
            case "bytes":
                return sections[data["section"]].tobytes()
            case "array":
                return sections[data["section"]].view(data["element"].dtype).reshape(data["shape"])
            case "element":
                if data["of"] not in TENSOR_ELEMENTS:
                    raise UnknownPart(data["of"])
                return TENSOR_ELEMENTS[data["of"]]
            case name:
                if name not in classes:
                    raise UnknownPart(name)
                if unknown := data.keys() - vars(classes[name])["__dataclass_fields__"].keys():
                    raise UnknownPart(f"{name}.{min(unknown)}")
                return classes[name](**data)

    value = json.loads(manifest, object_hook=build)
    if not isinstance(value, root):
        raise ValueError(f"it holds no {root.__name__}")
    return value
