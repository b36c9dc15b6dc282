"""An Executable as a `.tsm` file, and as the parts that a pickle carries."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tensmith_dialect.errors import CompileError, ResourceError
from tensmith_dialect.types import Array
from tensmith_runtime.arrays import on_cache_lines
from tensmith_runtime.executable import Executable

from . import container
from .consistency import check_consistent
from .container import FilePath
from .encoding import UnknownPart, decode, encode


def check_savable(executable: Executable) -> None:
    if executable.externals:
        raise CompileError(
            "a program that uses an external provider cannot be saved, since that code is not in "
            f"it: this one runs {', '.join(executable.externals)}"
        )


def save(executable: Executable, path: FilePath) -> None:
    if not isinstance(path, str | os.PathLike):
        raise CompileError(f"expected a path, not {type(path).__name__}")
    check_savable(executable)
    try:
        container.write_whole(path, container.pieces_of(executable))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ResourceError(f"cannot write {os.fspath(path)}: {cause}") from None


def read(path: FilePath) -> Executable:
    try:
        with open(path, "rb") as file:
            executable = container.read(Executable, file, os.fspath(path))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise CompileError(f"cannot read {os.fspath(path)}: {cause}") from None
    except MemoryError:
        raise ResourceError(f"{os.fspath(path)} does not fit in memory") from None
    try:
        check_consistent(executable)
    except CompileError as error:
        raise CompileError(f"{os.fspath(path)} is damaged: {error.message}") from None
    return executable


def to_parts(executable: Executable) -> tuple[int, bytes, list[Array]]:
    """The weights stay arrays, which pickle's protocol 5 sends without a copy."""
    check_savable(executable)
    return container.VERSION, *encode(executable)


def from_parts(version: int, manifest: bytes, sections: Sequence[Array]) -> Executable:
    try:
        if version > container.VERSION:
            raise UnknownPart(f"version {version} of the format")
        return decode(Executable, manifest, [*map(on_cache_lines, sections)])
    except UnknownPart as part:
        raise CompileError(f"the program uses {part}, from a later Tensmith") from None
