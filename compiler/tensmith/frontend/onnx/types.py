"""The types that ONNX states for elements, tensors and inputs, as the dialect's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from tensmith.frontend.source import Unsupported, size_name
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import ELEMENTS, ENCODINGS, UI8, DType, Kind, TensorType

from .package import TensorProto, TypeProto, ValueInfoProto

_NAMES = {
    "DOUBLE": "f64",
    "FLOAT": "f32",
    "FLOAT16": "f16",
    "BFLOAT16": "bf16",
    "BOOL": "i1",
    **{f"INT{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
}
ELEMENT_OF_CODE = {TensorProto.DataType.Value(theirs): ELEMENTS[e] for theirs, e in _NAMES.items()}
CODE_OF_ELEMENT = {element: code for code, element in ELEMENT_OF_CODE.items()}


@dataclass(frozen=True)
class Encoding:
    """A type that is carried as its codes, under its name in ml_dtypes."""

    name: str
    kind: Kind = "float"

    @property
    def bits(self) -> int:
        return ENCODINGS[self.name]

    @property
    def limits(self) -> tuple[int, int]:
        """Of an integer."""
        return DType(self.name, self.kind, self.bits, self.name).limits


@dataclass(frozen=True, kw_only=True)
class SmallFloat(Encoding):
    """A sign, an exponent and a fraction. Beyond numbers, `ieee` has infinities and NaNs in its
    last exponent, `fn` has NaN as its last code, and `fnuz` has NaN in place of -0."""

    fraction: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz", "none"] = "none"

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    @property
    def quantum(self) -> float:
        """The least positive number."""
        return 2.0 ** (1 - self.bias - self.fraction)

    @property
    def largest(self) -> int:
        """The code of the largest number."""
        return self.sign - 1 - {"ieee": 1 << self.fraction, "fn": 1}.get(self.specials, 0)

    @property
    def nan(self) -> int:
        """What NaN becomes, which is -0 where there is none."""
        return {"ieee": self.sign - 2, "fn": self.sign - 1}.get(self.specials, self.sign)


# By number, since an older `onnx` lacks some names.
ENCODING_OF_CODE: dict[int, Encoding] = {
    17: SmallFloat("float8_e4m3fn", fraction=3, bias=7, specials="fn"),
    18: SmallFloat("float8_e4m3fnuz", fraction=3, bias=8, specials="fnuz"),
    19: SmallFloat("float8_e5m2", fraction=2, bias=15, specials="ieee"),
    20: SmallFloat("float8_e5m2fnuz", fraction=2, bias=16, specials="fnuz"),
    21: Encoding("uint4", "unsigned"),
    22: Encoding("int4", "signed"),
    23: SmallFloat("float4_e2m1fn", fraction=1, bias=1),
    24: Encoding("float8_e8m0fnu"),
    25: Encoding("uint2", "unsigned"),
    26: Encoding("int2", "signed"),
    27: SmallFloat("float6_e2m3fn", fraction=3, bias=1),
    28: SmallFloat("float6_e3m2fn", fraction=2, bias=3),
}


def is_structured(info: ValueInfoProto) -> bool:
    """Whether it is a sequence of tensors, or an optional."""
    return not info.type.HasField("tensor_type") and leaf_of(info.type).HasField("tensor_type")


def leaf_of(type: TypeProto) -> TypeProto:
    type = type.optional_type.elem_type if type.HasField("optional_type") else type
    return type.sequence_type.elem_type if type.HasField("sequence_type") else type


def stated_encoding(info: ValueInfoProto) -> Encoding | None:
    return ENCODING_OF_CODE.get(info.type.tensor_type.elem_type)


def element_coded(code: int) -> DType:
    if code not in ELEMENT_OF_CODE:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise Unsupported(f"the element type {str(name).lower()} is not supported")
    return ELEMENT_OF_CODE[code]


def type_of(tensor: TensorProto) -> TensorType:
    """Of the array that holds it. Codes of less than a byte lie packed in a vector."""
    if (shape := tuple(tensor.dims)) and min(shape) < 0:
        raise CompileError(f"the tensor '{tensor.name}' has a negative size")
    if encoding := ENCODING_OF_CODE.get(tensor.data_type):
        packed = (sizes.ceildiv(math.prod(shape) * encoding.bits, 8),)
        return TensorType(shape if encoding.bits == 8 else packed, UI8)
    return TensorType(shape, element_coded(tensor.data_type))


def stated_type(info: ValueInfoProto, names: dict[str, str]) -> TensorType | DType:
    """`names` gives each dimension's name in the IR, and grows. An unnamed one is its own size."""
    kind = info.type.WhichOneof("value") or "untyped value"
    if kind != "tensor_type":
        raise CompileError(f"it is no tensor, but of the kind {kind.removesuffix('_type')}")
    tensor = info.type.tensor_type
    element = UI8 if stated_encoding(info) else element_coded(tensor.elem_type)
    if not tensor.HasField("shape"):
        return element
    if len(tensor.shape.dim) > MAX_RANK:
        raise CompileError(f"it has more than {MAX_RANK} axes")
    shape: list[Size] = []
    for axis, dimension in enumerate(tensor.shape.dim):
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            shape.append(dimension.dim_value)
            continue
        text = str(dimension.dim_param).strip("?") or f"{info.name} {axis}"
        if text not in names:
            names[text] = size_name(text, names.values())
        shape.append(sizes.symbol(names[text]))
    return TensorType(tuple(shape), element)
