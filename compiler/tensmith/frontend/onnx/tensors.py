"""A model's tensors as arrays. Those in a file are mapped."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from tensmith.weights.named import Weights
from tensmith_dialect.errors import CompileError
from tensmith_dialect.types import Array, DType, TensorType

from .files import Contents, MappedFile, external_file
from .package import SparseTensorProto, TensorProto
from .types import ELEMENT_OF_CODE, ENCODING_OF_CODE, type_of
from .wire import OWN_FILE

_LISTS = {
    "f32": ("float_data", np.float32),
    "f64": ("double_data", np.float64),
    "i64": ("int64_data", np.int64),
    "ui32": ("uint64_data", np.uint64),
    "ui64": ("uint64_data", np.uint64),
}


class Stored(Weights):
    """The tensors that were added, by name. `file` is the model's own, if it came from one."""

    def __init__(self, file: Contents | None) -> None:
        super().__init__()
        self.files = {} if file is None else {OWN_FILE: file}
        self.tensors: dict[str, TensorProto] = {}
        self.has_sparse = False

    def add(self, tensor: TensorProto) -> None:
        self.tensors[tensor.name], self.readers[tensor.name] = tensor, partial(decode, tensor)
        self.private.add(tensor.name)
        if tensor.data_location == TensorProto.EXTERNAL and tensor.raw_data:
            tensor.data_location = TensorProto.DEFAULT  # its data has been loaded into it
        is_known = tensor.data_type in ELEMENT_OF_CODE or tensor.data_type in ENCODING_OF_CODE
        if tensor.data_location == TensorProto.EXTERNAL and is_known:
            try:
                self._locate(tensor)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                where = {e.key: e.value for e in tensor.external_data}.get("location", "")
                place = "" if where == OWN_FILE else f" from '{where}'"
                raise CompileError(f"cannot read '{tensor.name}'{place}: {cause}") from None

    def dense(self, sparse: SparseTensorProto) -> TensorProto:
        """A tensor under the name of the sparse one's values."""
        self.has_sparse = True
        name, shape, values = sparse.values.name, tuple(sparse.dims), self._read(sparse.values)
        if (encoding := ENCODING_OF_CODE.get(sparse.values.data_type)) and encoding.bits < 8:
            raise CompileError(f"the sparse tensor '{name}' cannot be of {encoding.name}")
        indices = self._read(sparse.indices) if sparse.HasField("indices") else np.zeros(0, int)
        try:
            dense = _scattered(values, indices, shape)
        except (ValueError, MemoryError) as error:
            raise CompileError(f"cannot read the sparse tensor '{name}': {error}") from None
        code = sparse.values.data_type
        return TensorProto(name=name, dims=shape, data_type=code, raw_data=dense.tobytes())

    def _read(self, tensor: TensorProto) -> Array:
        """A tensor that is not one of the weights, and may have the name of one."""
        alone = Stored(None)
        alone.files = self.files
        alone.add(tensor)
        return alone[tensor.name]

    def _locate(self, tensor: TensorProto) -> None:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if not all(isinstance(value, str) for value in entries.values()):
            raise ValueError("its place is not given in UTF-8")
        type = type_of(tensor)
        needed = math.prod(shape := type.concrete_shape()) * type.element.bytes
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        if length != needed:
            raise ValueError(f"a {type} has {needed} bytes, not {length}")
        if not needed:
            self.readers[tensor.name] = partial(np.empty, shape, type.element.dtype)
            return
        file = self._open(entries.get("location", ""))
        if not 0 <= offset <= len(file.data) - length:
            wanted = f"bytes {offset} to {offset + length}"
            raise ValueError(f"the file has {len(file.data)} bytes, and the tensor is {wanted}")
        if (stated := entries.get("checksum", "").lower()) and stated != file.checksum:
            raise ValueError(f"the file's SHA-1 is {file.checksum}, and the model says {stated}")
        self.readers[tensor.name] = partial(_mapped, file, offset, length, type)
        self.private.remove(tensor.name)
        self.mapped_sizes.append(length)

    def _open(self, location: str) -> Contents:
        if location not in self.files:
            if not isinstance(model := self.files.get(OWN_FILE), MappedFile):
                raise ValueError("external data needs the model's path, or to be loaded first")
            self.files[location] = external_file(model.path, location)
        return self.files[location]


def _mapped(file: Contents, offset: int, length: int, type: TensorType) -> Array:
    return file.view(offset, length).view(type.element.dtype).reshape(type.concrete_shape())


def _scattered(values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    """Each value has an index into the flat tensor, or a row with an index for each axis."""
    count, dense = values.size, np.zeros(shape, values.dtype)
    if values.ndim != 1 or indices.shape not in ((count,), (count, len(shape))):
        raise ValueError(f"its values have the shape {values.shape}, its indices {indices.shape}")
    if indices.dtype.kind not in "iu":
        raise ValueError(f"its indices are {indices.dtype}, not integers")
    target = dense.reshape(-1) if indices.ndim == 1 else dense
    rows = indices.reshape(count, target.ndim)
    if ((rows < 0) | (rows >= target.shape)).any():
        raise ValueError(f"an index lies outside its shape {shape}")
    target[*rows.T] = values
    return dense


def _listed(tensor: TensorProto, element: DType) -> Array:
    """Elements that are stored as numbers. One without a list of its own has its bits in one."""
    field, dtype = _LISTS.get(element.name, ("int32_data", np.int32))
    numbers = np.array(getattr(tensor, field), dtype)
    bits = numbers if numbers.itemsize == element.bytes else numbers.astype(f"u{element.bytes}")
    return bits.view(element.dtype)


def decode(tensor: TensorProto) -> Array:
    """A tensor that holds its own elements."""
    type = type_of(tensor)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            raise ValueError("only an initializer or a Constant's value can be external")
        if tensor.data_type in ENCODING_OF_CODE and not tensor.HasField("raw_data"):
            from onnx import numpy_helper  # late: see package.py

            return decode(numpy_helper.from_array(numpy_helper.to_array(tensor)))
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, type.element.dtype).reshape(type.concrete_shape())
        shape = type.concrete_shape()
        return np.broadcast_to(_listed(tensor, type.element).reshape(shape), shape)  # read-only
    except ValueError as error:
        raise CompileError(f"the tensor '{tensor.name}' is no {type}: {error}") from None
