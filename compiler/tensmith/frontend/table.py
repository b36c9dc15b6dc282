"""Finds the front end for what a user brings, and imports it only then."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

from tensmith.weights.archives import ARCHIVES, open_archive
from tensmith.weights.named import Weights, merged
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module
from tensmith_dialect.limits import MAX_TEXT_BYTES, too_long

from .source import Finished, Source

if TYPE_CHECKING:
    from onnx import ModelProto

Foreign: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"
Constants: TypeAlias = "Mapping[str, Any] | Foreign | Sequence[Mapping[str, Any] | Foreign]"


@dataclass(frozen=True)
class FrontEnd:
    module: str  # its `read(given, name)` makes a source of a path, a stream's bytes or an object
    classes: tuple[str, ...] = ()  # of its objects, by name, so that nothing has to be imported
    suffixes: tuple[str, ...] = ()
    start: bytes | None = None  # a pattern for the first bytes of its files
    has_weights: bool = True
    package: str | None = None  # that it cannot be imported without

    def read(self, given: object, name: str) -> Source:
        try:
            source: Source = import_module(self.module).read(given, name)
        except ModuleNotFoundError as error:
            if error.name != self.package:
                raise
            raise CompileError(
                f"reading {name} needs a package: pip install {error.name}"
            ) from None
        return source


MLIR_BYTECODE = b"ML\xefR"
_TORCH = "tensmith.frontend.torch.exported"
# Its files look like ours, so they come to it through the front end for text.
UPSTREAM = FrontEnd("tensmith.frontend.mlir.source", ("Lowered", "Exported"), has_weights=False)
_TEXT = FrontEnd("tensmith.frontend.text", start=b"", has_weights=False)
# The first that fits is taken.
FRONT_ENDS = [
    FrontEnd(
        "tensmith.frontend.onnx.source",
        ("ModelProto", "bytes", "bytearray", "memoryview"),
        (".onnx",),
        # A model's first field is its IR version, and the tag of another follows.
        rb"\x08[\x00-\x7f][\x12\x1a\x22\x28\x32\x3a\x42\x72]",
    ),
    UPSTREAM,
    FrontEnd(
        _TORCH, ("ExportedProgram", "torch.nn.modules.module.Module"), (".pt2",), package="torch"
    ),
    _TEXT,
]
_WEIGHT_FILES = [*ARCHIVES, *(x for each in FRONT_ENDS if each.has_weights for x in each.suffixes)]
WEIGHT_FILES = f"{', '.join(_WEIGHT_FILES[:-1])} or {_WEIGHT_FILES[-1]}"
# As source, since text of our own never needs them compiled.
_THEIRS = r"\b(?:stablehlo|chlo|mhlo|vhlo|jax|linalg|tensor|arith|math|scf|complex)\.[a-z_]"
# An op of our dialects, a named size, or a return without types.
_OURS = (
    r'(?m)(?:=|^)[ \t]*"?(?:graph|kernel|loop|flow|routine)\.\w'
    r"|%\w+: tensor<(?:\d+x)*\[|\breturn %[%\w#,\s]*(?:\}|\Z)"
)


def is_upstream(text: str) -> bool:
    """Whether it has ops of upstream MLIR, and nothing that only our own text has."""
    return not re.search(_OURS, text) and bool(re.search(_THEIRS, text))


def start_of(path: str) -> bytes:
    """A file's first bytes, or none. Looking into a pipe would take them."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(64)
    return b""


def read_stream(file: BinaryIO, name: str) -> bytes:
    """A pipe or a device may never end."""
    data = bytearray()
    while piece := file.read(1 << 24):
        data += piece
        if len(data) > MAX_TEXT_BYTES:
            raise too_long(name)
    return bytes(data)


def _by_content(data: bytes) -> FrontEnd:
    return next(x for x in FRONT_ENDS if x.start is not None and re.match(x.start, data))


def _find(given: object) -> tuple[FrontEnd | None, str]:
    """The front end, and the name that errors call `given` by."""
    if isinstance(given, str | os.PathLike):
        name = os.fsdecode(given)
        by_suffix = (each for each in FRONT_ENDS if name.lower().endswith(each.suffixes))
        return next(by_suffix, None) or _by_content(start_of(name)), name
    if isinstance(given, bytes) and given.startswith(MLIR_BYTECODE):
        return UPSTREAM, "<bytes>"
    mro = type(given).__mro__
    classes = {name for x in mro for name in (x.__name__, f"{x.__module__}.{x.__name__}")}
    return next((x for x in FRONT_ENDS if classes & {*x.classes}), None), "<bytes>"


def has_front_end(given: object) -> bool:
    return _find(given)[0] is not None


def open_source(given: object) -> Source:
    """A module that `tensmith.load` gave stands for its source, until it is changed."""
    if isinstance(given, Module):
        source, functions = given._origin or (None, None)
        is_unchanged = functions == given.functions and not given.attributes
        if isinstance(source, Source) and is_unchanged:
            return source
        from tensmith_dialect.verifier import verify  # late: a cached model needs no op

        verify(given, afresh=False)  # it may have been built by hand
        return Finished(given)
    front_end, name = _find(given)
    if front_end is None:
        raise CompileError(f"expected a module or a path, not {type(given).__name__}")
    return front_end.read(given, name)


def exported(module: object, examples: object) -> object:
    """A PyTorch module as the program that these calls trace."""
    if not hasattr(module, "named_parameters"):
        raise CompileError(f"examples go with a torch.nn.Module, not a {type(module).__name__}")
    return import_module(_TORCH).export(module, examples)


def open_text(text: str) -> Module | Source:
    found: Module | Source = import_module(_TEXT.module).parsed(text, "<string>")
    return found


def open_stream(file: BinaryIO, name: str) -> Source:
    return _by_content(data := read_stream(file, name)).read(data, name)


def _open_weights(given: object) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    front_end, name = _find(given)
    if front_end is None:
        raise CompileError(f"constants must be a mapping or a path, not {type(given).__name__}")
    if name.lower().endswith(ARCHIVES):
        return open_archive(name)
    if not front_end.has_weights:
        raise CompileError(f"cannot read constants from {name}: it must be {WEIGHT_FILES}")
    return front_end.read(given, name).weights


def open_constants(constants: Constants | None) -> Weights:
    given = constants if isinstance(constants, list | tuple) else [constants]
    return merged([] if constants is None else map(_open_weights, given))
