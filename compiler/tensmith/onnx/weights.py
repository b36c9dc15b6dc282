"""A model's tensors as arrays. Those in a file are mapped, and leave memory again after use."""

from __future__ import annotations

import copy
import errno
import hashlib
import math
import os
import weakref
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from tensmith_dialect.errors import CompileError
from tensmith_dialect.lazy import cached_property
from tensmith_dialect.types import Array
from tensmith_runtime.mapping import map_file

from ..paging import evict_pages
from .types import ELEMENT_OF_CODE, element_coded, type_of
from .wire import OWN_FILE


class MappedFile:
    """Deleting or replacing the file does not affect a model that was loaded."""

    def __init__(self, path: Path) -> None:
        self.path, self._real_path = path, os.path.realpath(path)
        if path.is_fifo():  # opening it may wait forever
            raise OSError(errno.ESPIPE, "it is a pipe, and a model has to be a file")
        with open(path, "rb") as file:
            self._status, self.data = os.fstat(file.fileno()), map_file(file)

    def _has_changed(self) -> bool:
        try:
            then, now = self._status, os.stat(self._real_path)
        except OSError:
            return False
        stamps = {(status.st_size, status.st_mtime_ns) for status in (then, now)}
        return os.path.samestat(then, now) and len(stamps) > 1

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha1(self.view(0, len(self.data)).data).hexdigest()

    def view(self, offset: int, length: int) -> Array:
        if self._has_changed():
            raise CompileError(f"{self.path} has changed since the model was loaded")
        array = np.frombuffer(self.data, np.uint8, length, offset)
        weakref.finalize(array, evict_pages, self.data, offset, length).atexit = False
        return array


class Weights(Mapping[str, Array]):
    """The tensors that were added, by name. `file` is the model's own, if it came from one."""

    def __init__(self, file: MappedFile | None) -> None:
        self.files = {} if file is None else {OWN_FILE: file}
        self.tensors: dict[str, TensorProto] = {}
        self._places: dict[str, tuple[MappedFile, int, int]] = {}
        self._decoded: dict[str, Array] = {}

    def add(self, tensor: TensorProto) -> None:
        self.tensors[tensor.name] = tensor
        if tensor.data_location == TensorProto.EXTERNAL and tensor.data_type in ELEMENT_OF_CODE:
            try:
                self._locate(tensor)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                where = {e.key: e.value for e in tensor.external_data}.get("location", "")
                place = "" if where == OWN_FILE else f" from '{where}'"
                raise CompileError(f"cannot read '{tensor.name}'{place}: {cause}") from None

    def without(self, names: Collection[str]) -> Weights:
        fewer = copy.copy(self)
        fewer.tensors = {name: each for name, each in self.tensors.items() if name not in names}
        return fewer

    def _locate(self, tensor: TensorProto) -> None:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if not all(isinstance(value, str) for value in entries.values()):
            raise ValueError("its place is not given in UTF-8")
        type = type_of(tensor)
        needed = math.prod(tensor.dims) * type.element.bytes
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        if length != needed:
            raise ValueError(f"a {type} has {needed} bytes, not {length}")
        if not needed:
            self._decoded[tensor.name] = np.empty(tuple(tensor.dims), type.element.dtype)
            return
        file = self._open(entries.get("location", ""))
        if not 0 <= offset <= len(file.data) - length:
            wanted = f"bytes {offset} to {offset + length}"
            raise ValueError(f"the file has {len(file.data)} bytes, and the tensor is {wanted}")
        if (stated := entries.get("checksum", "").lower()) and stated != file.checksum:
            raise ValueError(f"the file's SHA-1 is {file.checksum}, and the model says {stated}")
        self._places[tensor.name] = file, offset, length

    def _open(self, location: str) -> MappedFile:
        if location not in self.files:
            if OWN_FILE not in self.files:
                raise ValueError("external data needs the model's path, or to be loaded first")
            model = self.files[OWN_FILE].path
            path = Path(os.path.realpath(model.parent / location))
            # A model hub's cache links a model and its data to files that lie side by side.
            linked = path.parent == model.resolve().parent and ".." not in Path(location).parts
            if os.path.isabs(location) or not (
                linked or path.is_relative_to(model.parent.resolve())
            ):
                raise ValueError("it lies outside the model's folder")
            if not path.is_file():
                raise ValueError("there is no such file beside the model")
            self.files[location] = MappedFile(path)
        return self.files[location]

    def __getitem__(self, name: str) -> Array:
        tensor = self.tensors[name]
        if name in self._places:
            file, offset, length = self._places[name]
            dtype = element_coded(tensor.data_type).dtype
            return file.view(offset, length).view(dtype).reshape(tuple(tensor.dims))
        if name not in self._decoded:
            self._decoded[name] = decode(tensor)
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def decode(tensor: TensorProto) -> Array:
    """A tensor that holds its own elements."""
    type = type_of(tensor)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            raise ValueError("only an initializer or a Constant's value can be external")
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, type.element.dtype).reshape(tuple(tensor.dims))
        return np.asarray(numpy_helper.to_array(tensor))
    except ValueError as error:
        raise CompileError(f"the tensor '{tensor.name}' is no {type}: {error}") from None
