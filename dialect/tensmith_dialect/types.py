"""Dtypes, and tensor, vector and buffer types."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from . import sizes
from .errors import CompileError
from .limits import MAX_RANK, MAX_TENSOR_BYTES
from .sizes import Shape, Size
from .support.lazy import cached_property

_LONG_NUMBER = re.compile(r"\b[0-9]{19,}")

Array: TypeAlias = npt.NDArray[Any]
Kind: TypeAlias = Literal["float", "signed", "unsigned", "bool", "complex", "quantized"]

FLOATS: tuple[Kind, ...] = ("float",)
INTEGRAL: tuple[Kind, ...] = ("signed", "unsigned")
NUMBERS = FLOATS + INTEGRAL
BITS: tuple[Kind, ...] = (*INTEGRAL, "bool")
ORDERED: tuple[Kind, ...] = (*NUMBERS, "bool")
COMPLEX: tuple[Kind, ...] = ("complex",)


def describe_kinds(kinds: Collection[Kind]) -> str:
    words = {"float": "floats", "signed": "integers", "bool": "i1", "complex": "complex numbers"}
    return " or ".join(words[kind] for kind in kinds if kind in words)


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of one element, and of a scalar in the loop dialect. Compare with `is`."""

    name: str
    kind: Kind
    bits: int
    numpy_name: str
    block: int = 1  # the elements that share those bits, if it is quantized

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return _element_named, (self.name,)

    @property
    def bytes(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def part(self) -> DType:
        """The type of a complex number's real and imaginary parts. Any other is its own."""
        return ELEMENTS[f"f{self.bits // 2}"] if self.is_complex else self

    @property
    def signed(self) -> DType:
        """The signed integer of the same width."""
        return ELEMENTS[f"i{self.bits}"]

    @property
    def unsigned(self) -> DType:
        """The unsigned integer of the same width, which for i1 is itself."""
        return self if self.kind == "bool" else ELEMENTS[f"ui{self.bits}"]

    @property
    def fraction_bits(self) -> int:
        """Of a float: those that it stores, without the leading 1."""
        return {"f64": 52, "f32": 23, "f16": 10, "bf16": 7}[self.name]

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or i1."""
        low = -(1 << self.bits - 1) if self.kind == "signed" else 0
        return low, low + (1 << self.bits) - 1

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return ml_dtype(self.numpy_name) if self.name == "bf16" else np.dtype(self.numpy_name)


def ml_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # late: importing it takes a second

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return found


F64 = DType("f64", "float", 64, "float64")
F32 = DType("f32", "float", 32, "float32")
F16 = DType("f16", "float", 16, "float16")
BF16 = DType("bf16", "float", 16, "bfloat16")
I64, I32, I16, I8 = (DType(f"i{n}", "signed", n, f"int{n}") for n in (64, 32, 16, 8))
UI64, UI32, UI16, UI8 = (DType(f"ui{n}", "unsigned", n, f"uint{n}") for n in (64, 32, 16, 8))
I1 = DType("i1", "bool", 1, "bool")
C64 = DType("complex<f32>", "complex", 64, "complex64")
C128 = DType("complex<f64>", "complex", 128, "complex128")
COMPLEX_OF: Mapping[DType, DType] = {F32: C64, F64: C128}
# Floats for storage: an op on them computes in f32.
NARROW = (F16, BF16)
# GGUF's block formats. Blocks run along the last axis, and an array holds their bytes.
QUANTIZED: Mapping[str, DType] = {
    name: DType(f"!graph.{name}", "quantized", 8 * size, "uint8", block)
    for name, block, size in (
        ("q8_0", 32, 34),
        ("q4_0", 32, 18),
        ("q4_k", 256, 144),
        ("q6_k", 256, 210),
        ("tq2_0", 256, 66),
    )
}

ELEMENTS: Mapping[str, DType] = {
    e.name: e
    for e in (F64, F32, F16, BF16, I64, I32, I16, I8, UI64, UI32, UI16, UI8, I1, C64, C128)
}
# The types of ml_dtypes that a ui8 argument or result may hold the codes of, and their bits.
ENCODINGS: Mapping[str, int] = {
    **{f"float8_{name}": 8 for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float4_e2m1fn": 4,
    "int4": 4,
    "uint4": 4,
    "int2": 2,
    "uint2": 2,
}
BY_NUMPY_NAME = {e.numpy_name: e for e in ELEMENTS.values()}
TENSOR_ELEMENTS: Mapping[str, DType] = {**ELEMENTS, **{e.name: e for e in QUANTIZED.values()}}


Element = DType  # its name in the first release


def float_for(*elements: DType) -> DType:
    """The float that a formula on these types computes in: f64 if one of them is, and else f32."""
    return F64 if F64 in elements else F32


def _element_named(name: str) -> DType:
    return TENSOR_ELEMENTS[name]


@lru_cache(maxsize=64)  # NumPy spells a name anew each time
def element_of(dtype: np.dtype[Any]) -> DType | None:
    return BY_NUMPY_NAME.get(dtype.name)


def labelled_bytes(element: DType) -> np.dtype[Any]:
    """uint8, marked with the format of its blocks. Lengths alone do not tell q4_0 from q4_k."""
    return np.dtype(np.uint8, metadata={"blocks": element.name})


def label_of(dtype: np.dtype[Any]) -> DType | None:
    return TENSOR_ELEMENTS.get(dtype.metadata.get("blocks", "")) if dtype.metadata else None


@lru_cache(maxsize=1024)
def _has_long_numbers(size: str) -> bool:
    return any(int(number) >= 2**63 for number in _LONG_NUMBER.findall(size))


@lru_cache(maxsize=1024, typed=True)  # a model has few shapes, and every pass asks
def _count(*shape: Size) -> Size:
    """`typed`, or a shape of NumPy's integers would answer for the equal one of Python's."""
    return sizes.product(shape)


def _spell(shape: Shape, element: DType) -> str:
    return "".join(f"{s}x" if isinstance(s, int) else f"[{s}]x" for s in shape) + element.name


@dataclass(frozen=True, slots=True, repr=False)
class TensorType:
    shape: Shape
    element: DType

    def __repr__(self) -> str:
        return f"tensor<{_spell(self.shape, self.element)}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return _count(*self.shape)

    @property
    def bytes(self) -> Size:
        return self.stored.count * self.stored.element.bytes

    @property
    def stored(self) -> TensorType:
        """The type of the array that holds it, which for a quantized tensor has its bytes."""
        if self.element.block == 1:
            return self
        *rows, length = self.shape
        return TensorType((*rows, length // self.element.block * self.element.bytes), UI8)

    def held_by(self, shape: tuple[int, ...]) -> TensorType:
        """With the sizes that an array of that shape holds."""
        if self.element.block > 1:
            shape = (*shape[:-1], shape[-1] // self.element.bytes * self.element.block)
        return self.with_shape(shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def check_limits(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise CompileError(f"a tensor has at most {MAX_RANK} axes, not {len(self.shape)}")
        size = self.element.bytes
        for extent in self.shape:
            if isinstance(extent, int):
                size *= extent or 1
            elif _has_long_numbers(repr(extent)):
                raise CompileError(f"the size {extent} has numbers that overflow 64 bits")
        if size // self.element.block > MAX_TENSOR_BYTES:
            raise CompileError(f"the bytes of a {self} overflow 64 bits")

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(shape, self.element)

    def substitute(self, values: Mapping[str, Size]) -> TensorType:
        return self.with_shape(tuple(sizes.substitute(size, values) for size in self.shape))

    def concrete_shape(self, values: Mapping[str, int] | None = None) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, values or {}) for size in self.shape)


@dataclass(frozen=True, slots=True, repr=False)
class VectorType:
    lanes: int
    element: DType

    def __repr__(self) -> str:
        return f"vector<{self.lanes}x{self.element}>"


# Where a buffer lives: the caller's tensors, a task's own working memory (per thread on a GPU),
# memory that a GPU block's threads share, or a table in the code.
SPACES = ("global", "private", "shared", "table")


@dataclass(frozen=True, slots=True, repr=False)
class BufferType:
    """Flat memory of `count` elements."""

    count: Size
    element: DType
    space: str = "global"

    @staticmethod
    def of(tensor: TensorType) -> BufferType:
        return BufferType(tensor.stored.count, tensor.stored.element)

    def __repr__(self) -> str:
        space = "" if self.space == "global" else f", {self.space}"
        return f"!loop.buffer<{_spell((self.count,), self.element)}{space}>"

    def of_parts(self) -> BufferType:
        """The same memory as the loop dialect sees it, where a complex number is two floats."""
        parts = 2 if self.element.is_complex else 1
        return BufferType(parts * self.count, self.element.part, self.space)


@dataclass(frozen=True, slots=True, repr=False)
class PointerType:
    """A place in a buffer, or one for each lane."""

    lanes: int
    element: DType
    space: str = "global"

    def __repr__(self) -> str:
        space = "" if self.space == "global" else f", {self.space}"
        return f"!loop.pointer<{self.lanes}x{self.element}{space}>"


Type: TypeAlias = DType | TensorType | VectorType | BufferType | PointerType


def element_in(type: Type) -> DType:
    return type if isinstance(type, DType) else type.element


def lanes_in(type: Type) -> int:
    return type.lanes if isinstance(type, VectorType) else 1


@cache
def with_lanes(element: DType, lanes: int) -> DType | VectorType:
    return element if lanes == 1 else VectorType(lanes, element)


def size_names(type: Type) -> frozenset[str]:
    if isinstance(type, TensorType):
        return sizes.names_of(type.shape)
    return sizes.names(type.count) if isinstance(type, BufferType) else frozenset()
