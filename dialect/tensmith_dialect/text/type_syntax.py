"""Reads and writes the inside of a type token."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError, did_you_mean
from tensmith_dialect.limits import MAX_LANES, MAX_RANK
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.types import (
    BY_NUMPY_NAME,
    SPACES,
    TENSOR_ELEMENTS,
    BufferType,
    DType,
    PointerType,
    TensorType,
    Type,
    VectorType,
)

from .literals import parse_string
from .size_syntax import parse_size

_SHAPED = re.compile(r"(tensor|vector|!loop\.buffer|!loop\.pointer)<(.*)>")
_DIMENSION = re.compile(r"\s*(?:([0-9]+)|\?|\[([^\]]*)\])\s*x")
_ENTRY = re.compile(r'("[^"]*")|([0-9]+)(?:\s*:\s*i64)?')


@dataclass(frozen=True)
class OpenTensor:
    """A tensor type with a `?`, which stands as None until the parser knows what it is."""

    shape: tuple[Size | None, ...]
    element: DType


def parse_element(text: str) -> DType:
    name = text.replace(" ", "")
    if name in TENSOR_ELEMENTS:
        return TENSOR_ELEMENTS[name]
    if name.startswith("*x"):
        raise CompileError("a tensor needs a rank: write a size or '?' for each axis")
    if name in BY_NUMPY_NAME:
        raise CompileError(f"unknown type '{name}'; did you mean '{BY_NUMPY_NAME[name]}'?")
    if name.startswith("-"):
        raise CompileError("a size cannot be negative: write '?' for one that is not known")
    if not name.startswith("complex<") and (sized := re.fullmatch(r"([A-Za-z_]\w*?)x.+", name)):
        raise CompileError(f"a named size goes in brackets: write [{sized[1]}]")
    raise CompileError(f"unknown type '{name}'{did_you_mean(name, TENSOR_ELEMENTS)}")


def check_user_size(size: Size) -> None:
    for atom in sizes.atoms(size):
        if isinstance(atom, Call):
            if atom.function == "floordiv" and not isinstance(atom.right, int):
                raise CompileError(f"an argument's size can be divided only by a constant: {atom}")
            check_user_size(atom.left)
            check_user_size(atom.right)
        elif atom.startswith("$"):
            raise CompileError(f"a size's name cannot start with '$': {atom}")


def _encoded(shape: list[Size | None], encoding: str) -> list[Size | None]:
    """The sizes that ride in the generic form's encoding, as in tensor<?x4xf32, ["B", 4]>."""
    entries = _ENTRY.findall(encoding)
    punctuation = "".join(_ENTRY.sub("#", encoding).split())
    if len(entries) != len(shape) or punctuation != f"[{','.join('#' * len(shape))}]":
        raise CompileError("a tensor's encoding must list one size for each axis")
    named = [parse_size(number or parse_string(quoted)) for quoted, number in entries]
    if any(size not in (None, name) for size, name in zip(shape, named, strict=True)):
        raise CompileError("a tensor's encoding contradicts its shape")
    return list(named)


@lru_cache(maxsize=4096)
def parse_type(text: str) -> Type | OpenTensor:
    if not (shaped := _SHAPED.fullmatch(text)):
        if "<" in text and not text.startswith("complex"):
            name = text.partition("<")[0]
            raise CompileError(f"unknown type '{name}'{did_you_mean(name, ['tensor', 'vector'])}")
        return parse_element(text)
    family, inside = shaped.groups()
    shape: list[Size | None] = []
    while dimension := _DIMENSION.match(inside):
        spelled = dimension[1] or dimension[2]
        shape.append(None if spelled is None else parse_size(spelled))
        inside = inside[dimension.end() :]
        if len(shape) > MAX_RANK:
            raise CompileError(f"a tensor has at most {MAX_RANK} axes")
    name, _, extra = (part.strip() for part in inside.partition(","))
    element = parse_element(name)
    if element.kind == "quantized":
        length = shape[-1] if shape and family == "tensor" else 1
        if isinstance(length, int) and length % element.block:
            raise CompileError(
                f"{element} is for tensors whose last axis has whole blocks of {element.block}"
            )
    if family == "tensor":
        shape = _encoded(shape, extra) if extra else shape
        known = tuple(size for size in shape if size is not None)
        if any(isinstance(size, int) and size < 0 for size in known):
            raise CompileError("a size cannot be negative")
        TensorType(known, element).check_limits()
        is_open = len(known) < len(shape)
        return OpenTensor(tuple(shape), element) if is_open else TensorType(known, element)
    match family, shape:
        case "vector", [int(lanes)] if 1 < lanes <= MAX_LANES and not extra:
            return VectorType(lanes, element)
        case "!loop.buffer", [count] if count is not None and (extra or "global") in SPACES:
            return BufferType(count, element, extra or "global")
        case "!loop.pointer", [int(n)] if 0 < n <= MAX_LANES and (extra or "global") in SPACES:
            return PointerType(n, element, extra or "global")
    raise CompileError(f"{text} is not a valid {family} type")


def generic_type(type: Type) -> str:
    """The spelling that upstream MLIR accepts."""
    if not isinstance(type, TensorType) or type.is_static:
        return str(type)
    shape = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in type.shape)
    names = ", ".join(str(size) if isinstance(size, int) else f'"{size}"' for size in type.shape)
    return f"tensor<{shape}{type.element}, [{names}]>"
