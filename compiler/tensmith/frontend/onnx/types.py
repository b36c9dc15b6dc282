"""The types that ONNX states for elements, tensors and inputs, as the dialect's."""

from __future__ import annotations

from onnx import TensorProto, ValueInfoProto

from tensmith.frontend.source import size_name
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import ELEMENTS, DType, TensorType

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


def element_coded(code: int) -> DType:
    if code not in ELEMENT_OF_CODE:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise CompileError(f"the element type {str(name).lower()} is not supported")
    return ELEMENT_OF_CODE[code]


def type_of(tensor: TensorProto) -> TensorType:
    if min(tensor.dims, default=0) < 0:
        raise CompileError(f"the tensor '{tensor.name}' has a negative size")
    return TensorType(tuple(tensor.dims), element_coded(tensor.data_type))


def stated_type(info: ValueInfoProto, names: dict[str, str]) -> TensorType | DType:
    """`names` gives each dimension's name in the IR, and grows. An unnamed one is its own size."""
    kind = info.type.WhichOneof("value") or "untyped value"
    if kind != "tensor_type":
        raise CompileError(f"it is no tensor, but of the kind {kind.removesuffix('_type')}")
    tensor = info.type.tensor_type
    element = element_coded(tensor.elem_type)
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
