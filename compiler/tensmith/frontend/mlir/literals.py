"""The types and the dense literals of MLIR's builtin dialect."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import ELEMENTS, I1, I64, Array, DType

from .nodes import Type

_ELEMENTS = {
    **ELEMENTS,
    **{f"si{bits}": ELEMENTS[f"i{bits}"] for bits in (8, 16, 32, 64)},
    "index": I64,
}
# After the element type may come an encoding, such as StableHLO's bounds. No result rests on it.
_TENSOR = re.compile(r"tensor<((?:(?:\d{1,18}|\?)x)*)(complex<\w+>|\w+)(?:,.*)?>", re.DOTALL)


@lru_cache(maxsize=4096)
def type_named(text: str) -> Type:
    if not (tensor := _TENSOR.fullmatch(text)) or "sparse" in text:
        return Type(text, _ELEMENTS.get(text))
    shape = tuple(None if size == "?" else int(size) for size in tensor[1].split("x")[:-1])
    return Type(text, _ELEMENTS.get(tensor[2]), shape)


@dataclass(frozen=True, eq=False)
class Literal:
    """Its text is read late, since a resource's stands at the end of the file."""

    text: Callable[[], str]
    type: Type

    @cached_property
    def elements(self) -> Array:
        """Flat, and only one for a splat."""
        text, element = self.text().strip(), self.type.dtype
        count = math.prod(self.shape)
        try:
            is_bytes = text.startswith('"')
            flat = _of_bytes(text[3:-1], element, count) if is_bytes else _of_words(text, element)
        except (ValueError, OverflowError):
            raise CompileError(f"cannot read a literal of the type {self.type.text}") from None
        if flat.size not in (1, count):
            raise CompileError(f"a literal has {flat.size} elements for a {self.type.text}")
        return flat

    @property
    def shape(self) -> tuple[int, ...]:
        if None in self.type.shape:
            raise CompileError(f"a literal needs a fixed shape, not {self.type.text}")
        return tuple(size or 0 for size in self.type.shape)

    @property
    def array(self) -> Array:
        flat = self.elements
        return np.broadcast_to(flat[0], self.shape) if flat.size == 1 else flat.reshape(self.shape)


def _of_bytes(digits: str, element: DType, count: int) -> Array:
    data = np.frombuffer(bytes.fromhex(digits), np.uint8)
    if element is not I1:
        return data.view(element.dtype)
    is_packed = data.size == -(-count // 8) != count
    return (np.unpackbits(data, count=count, bitorder="little") if is_packed else data).astype(bool)


def _of_words(text: str, element: DType) -> Array:
    words = re.findall(r"[^\s,\[\]()]+", text)
    bits = np.dtype(f"u{element.part.bytes}")
    if element.is_integer or element is I1:
        truths = {"true": 1, "false": 0}
        numbers = (truths[x] if x in truths else int(x, 16 if "x" in x else 10) for x in words)
        wrapped = np.array([number % 2**element.bits for number in numbers], bits)
        return wrapped.view(element.dtype)
    with np.errstate(over="ignore"):
        parts = np.array([0 if "x" in x else float(x) for x in words]).astype(element.part.dtype)
    for at, word in enumerate(words):
        if "x" in word:
            parts.view(bits)[at] = int(word, 16)
    return parts.view(element.dtype)
