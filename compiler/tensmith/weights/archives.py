"""Files of named tensors, each read when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numpy.lib.npyio import NpzFile

from tensmith_dialect.errors import CompileError

from .gguf_file import GgufFile
from .named import Weights
from .safetensors_file import SafetensorsFile

_FORMATS = {".safetensors": SafetensorsFile, ".npz": NpzFile, ".gguf": GgufFile}
ARCHIVES = tuple(_FORMATS)


def cause_of(error: Exception) -> object:
    if "allow_pickle" in str(error):
        return "it holds pickled objects, which are never loaded: save an array of numbers"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def open_archive(path: str) -> Weights:
    def guarded(action: Callable[[str], Any], argument: str) -> Any:
        try:
            return action(argument)
        except Exception as error:  # each library has error types of its own
            raise CompileError(f"cannot read constants from {path}: {cause_of(error)}") from error

    file = guarded(_FORMATS[path[path.rindex(".") :].lower()], path)
    return Weights({name: cache(partial(guarded, file.__getitem__, name)) for name in file})
