"""Reads programs and constants from the files that users have."""

from __future__ import annotations

import codecs
import io
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np

from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.limits import MAX_TEXT_BYTES, too_long
from tensmith_dialect.signature import as_array
from tensmith_dialect.types import Array
from tensmith_runtime.executable import MAGIC

from .gguf_file import GgufFile
from .safetensors_file import SafetensorsFile

if TYPE_CHECKING:
    from .onnx.model import Model

FilePath: TypeAlias = str | os.PathLike[str]
Bytes: TypeAlias = bytes | bytearray | memoryview  # of an ONNX model
_Weights: TypeAlias = Mapping[str, Any] | FilePath | Bytes
Constants: TypeAlias = _Weights | Sequence[_Weights]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\r\n]|\\.)*+"?)|//[^\r\n]*')
_UNDECODED = re.compile("[\udc80-\udcff]")
_READ_AT_ONCE = 1 << 24
_ARCHIVES = (".safetensors", ".npz", ".gguf")
# A model's first field is its IR version, and the tag of another follows. No text starts so.
_ONNX_START = re.compile(rb"\x08[\x00-\x7f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")


def _encoding_of(data: bytes) -> str:
    """IR text starts with ASCII, so UTF-16 shows even without a byte-order mark."""
    marked = (encoding for mark, encoding in _MARKS if data.startswith(mark))
    zeros = [byte == 0 for byte in data[:4]]
    unmarked: dict[tuple[bool, ...], str] = {
        (False, True) * 2: "utf-16-le",
        (True, False) * 2: "utf-16-be",
    }
    return next(marked, unmarked.get(tuple(zeros), "utf-8-sig"))


def decode(data: bytes, name: str) -> str:
    """IR text from its bytes: UTF-8, UTF-16 or UTF-32. Comments may be in any 8-bit encoding."""
    if data.startswith(MAGIC):
        raise CompileError(
            f"{name} is a saved program, which holds no IR: open it with tensmith_runtime.load"
        )
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")
    except UnicodeDecodeError:
        raise CompileError(f"{name} is not whole {encoding[:6].upper()} text") from None
    if "\0" in text:
        raise CompileError(f"{name} is a binary file, not IR text")
    if text.isascii() or not _UNDECODED.search(text):
        return text
    text = _STRING_OR_COMMENT.sub(lambda x: x[1] or _UNDECODED.sub("\ufffd", x[0]), text)
    if stray := _UNDECODED.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        raise CompileError(f"{name} is not UTF-8 text (line {line})")
    return text


def read_stream(file: BinaryIO, name: str) -> bytes:
    """A pipe or a device may never end."""
    data = bytearray()
    while piece := file.read(_READ_AT_ONCE):
        data += piece
        if len(data) > MAX_TEXT_BYTES:
            raise too_long(name)
    return bytes(data)


def _start_of(path: FilePath) -> bytes:
    """A file's first bytes, or none. Looking into a pipe would take them."""
    try:
        if not os.path.isfile(path):
            return b""
        with open(path, "rb") as file:
            return file.read(len(MAGIC))
    except OSError:
        return b""


def is_onnx_data(data: bytes) -> bool:
    return _ONNX_START.match(data) is not None


def _is_onnx_path(path: FilePath) -> bool:
    """By its suffix, or else by its first bytes."""
    name = os.fsdecode(path).lower()
    return name.endswith(".onnx") or (
        not name.endswith(_ARCHIVES) and is_onnx_data(_start_of(path))
    )


def is_saved_path(path: str) -> bool:
    """By its suffix, or else by its first bytes."""
    return path.lower().endswith(".tsm") or _start_of(path) == MAGIC


def open_model(source: object, name: str = "<bytes>") -> Model | None:
    """The ONNX model that a path, bytes or a `ModelProto` stands for. `name` is for bytes."""
    is_path = isinstance(source, str | os.PathLike) and _is_onnx_path(source)
    if not (is_path or isinstance(source, Bytes) or type(source).__name__ == "ModelProto"):
        return None
    from .onnx.files import Contents  # late: it imports onnx
    from .onnx.model import Model

    if isinstance(source, Bytes):
        return Model.parse(Contents(bytes(source)), name)
    return Model.read(source) if is_path else Model.of(source)  # type: ignore[arg-type]


def read_text(path: FilePath) -> str:
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
                raise too_long(name)
            return decode(read_stream(file, name), name)
    except (OSError, ValueError) as error:
        if "func.func" in name:
            raise CompileError(
                "this is IR text, not a path: pass it to tensmith.parse first"
            ) from None
        raise CompileError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def read_array(name: str, path: str) -> Array:
    """An argument, from a .npy file or by its name from a .npz file."""
    try:
        with open(path, "rb") as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            if file.read(6) != b"\x93NUMPY" and not zipfile.is_zipfile(file):
                raise ValueError("it is not a .npy or .npz file")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            if name not in loaded:
                raise ValueError(f"it has no array of that name, only {', '.join(loaded)}")
            return np.asarray(loaded[name])
    except Exception as error:  # NumPy, zipfile and zlib have error types of their own
        raise InputError(f"cannot read argument '{name}' from {path}: {_cause(error)}") from None


def _cause(error: Exception) -> object:
    if "allow_pickle" in str(error):
        return "it holds pickled objects, which are never loaded: save an array of numbers"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class _Archive(Mapping[str, Array]):
    """A file of named tensors, each read when it is first asked for."""

    def __init__(self, path: FilePath) -> None:
        self.name = os.fspath(path)
        self.loaded: dict[str, Array] = {}
        suffix = Path(self.name).suffix.lower()
        if suffix not in _ARCHIVES:
            raise CompileError(
                f"cannot read constants from {self.name}: "
                "it must be .safetensors, .npz, .gguf or .onnx"
            )
        self.file: Any = self.guarded(self.open, suffix)
        self.names = dict.fromkeys(self.file.keys())

    def open(self, suffix: str) -> Any:
        if suffix == ".safetensors":
            return SafetensorsFile(self.name)
        if suffix == ".gguf":
            return GgufFile(self.name)
        with open(self.name, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a zip archive of arrays")
        return np.load(self.name, allow_pickle=False)

    def guarded(self, action: Any, argument: str) -> Any:
        try:
            return action(argument)
        except Exception as error:  # each library has error types of its own
            raise CompileError(
                f"cannot read constants from {self.name}: {_cause(error)}"
            ) from error

    def __getitem__(self, name: str) -> Array:
        if name not in self.loaded:
            self.loaded[name] = self.guarded(self.file.__getitem__, name)
        return self.loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class _Constants(Mapping[str, Array]):
    """Several sources as one mapping. A later source overrides an earlier one."""

    def __init__(self, sources: Sequence[Mapping[str, Any]]) -> None:
        self.sources = {name: source for source in sources for name in source}
        for name in self.sources:
            if not isinstance(name, str):
                raise CompileError(f"a constant's name must be a string, not {name!r}")

    def __getitem__(self, name: str) -> Array:
        value = self.sources[name][name]
        try:
            return (
                np.asarray(value)
                if isinstance(value, int | float)
                else as_array(value, f"the constant '{name}'")
            )
        except InputError as error:
            raise CompileError(error.message) from None

    def __contains__(self, name: object) -> bool:
        return name in self.sources

    def __iter__(self) -> Iterator[str]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)


def _open_weights(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if model := open_model(source):
        return model.weights
    if not isinstance(source, str | os.PathLike):
        raise CompileError(f"constants must be a mapping or a path, not {type(source).__name__}")
    return _Archive(source)


def open_constants(constants: Constants | None) -> Mapping[str, Array]:
    if constants is None:
        return {}
    given: Sequence[Any] = constants if isinstance(constants, list | tuple) else [constants]
    return _Constants([_open_weights(source) for source in given])
