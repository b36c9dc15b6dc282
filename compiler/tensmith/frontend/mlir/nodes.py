"""Upstream IR as the generic form spells it. Its ops are called nodes, to tell them from ours."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensmith_dialect.errors import CompileError, Location
from tensmith_dialect.types import DType


@dataclass(frozen=True)
class Type:
    """A tensor, a scalar, which has the shape (), or a tuple. Any other has only its text."""

    text: str
    element: DType | None = None
    shape: tuple[int | None, ...] = ()
    parts: tuple[Type, ...] | None = None

    @property
    def is_supported(self) -> bool:
        if self.parts is None:
            return self.element is not None
        return all(part.is_supported for part in self.parts)

    @property
    def dtype(self) -> DType:
        if self.element is None:
            raise CompileError(f"the type {self.text} is not supported here")
        return self.element


@dataclass(eq=False)
class Ssa:
    """A node's result, or a block's argument, whose `label` is the name in its location."""

    type: Type
    node: Node | None = None
    label: str | None = None


@dataclass(frozen=True, eq=False)
class Region:
    arguments: Sequence[Ssa]
    nodes: Sequence[Node]

    @property
    def results(self) -> Sequence[Ssa]:
        return self.nodes[-1].operands

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()


@dataclass(eq=False)
class Node:
    """A dialect's own attribute, such as `#stablehlo.dot<...>`, is held as its text."""

    name: str
    operands: Sequence[Ssa]
    attributes: Mapping[str, Any]
    regions: Sequence[Region]
    location: Location | None
    results: Sequence[Ssa] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise CompileError(f"it needs the attribute '{name}'")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @property
    def type(self) -> Type:
        return self.results[0].type

    def ints(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        """Older versions have a dense literal where newer ones have an array."""
        value = self[name] if default is None else self.get(name, default)
        return [*map(int, value if isinstance(value, Sequence) else value.array.flat)]

    def word(self, name: str, default: str | None = None) -> str:
        """The case of an enum: LT, of `#stablehlo<comparison_direction LT>`."""
        return last_word(self[name] if default is None else self.get(name, default))

    def fields(self, name: str) -> Fields:
        found = re.findall(r"(\w+)\s*=\s*(\[[^\]]*\]|\d+)", self[name])
        return Fields({key: [*map(int, re.findall(r"\d+", value))] for key, value in found})


class Fields(dict[str, list[int]]):
    """The lists of axes in a dialect's attribute, which leaves out the empty ones."""

    def __missing__(self, name: str) -> list[int]:
        return []


def last_word(text: str) -> str:
    word: str = re.findall(r"\w+", text)[-1]
    return word
