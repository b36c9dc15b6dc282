"""Builds a shared library with the host's C++ compiler, and loads it."""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tensmith_dialect.errors import CompileError, ResourceError

FOLDER = Path(__file__).parent
# The scheduler follows frame pointers to see where a thread waits.
_FLAGS = ("-std=c++17", "-w", "-fPIC", "-fno-omit-frame-pointer", "-ffp-contract=off")
_SHOWN_CHARACTERS = 3000


def find_compiler() -> list[str]:
    """The command in `CXX`, or else the first that is installed."""
    stated = shlex.split(os.environ.get("CXX", ""))
    for command in [stated] if stated else (["c++"], ["g++"], ["clang++"]):
        if shutil.which(command[0]):
            return command
    raise ResourceError(
        f"CXX names '{stated[0]}', which is not installed"
        if stated
        else "hip-sim and metal-sim need a C++ compiler: install g++ or clang++, or name one in CXX"
    )


def build(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    """`flags` do not reach the linker."""
    compiler = find_compiler()
    with tempfile.TemporaryDirectory(prefix="tensmith-shim-") as folder:
        code, object, library = (os.path.join(folder, f"code.{x}") for x in ("cpp", "o", "so"))
        Path(code).write_text(source, encoding="utf-8")
        compiling = [
            *_FLAGS,
            "-fno-exceptions",
            "-I",
            str(FOLDER),
            *flags,
            "-c",
            code,
            "-o",
            object,
        ]
        for arguments in compiling, ["-shared", object, "-o", library]:
            done = subprocess.run([*compiler, *arguments], capture_output=True, check=False)
            if done.returncode:
                said = done.stderr.decode(errors="replace")[:_SHOWN_CHARACTERS].strip()
                raise CompileError(f"{compiler[0]} cannot compile the kernels:\n{said}")
        try:
            return ctypes.CDLL(library)
        except OSError as error:
            raise ResourceError(f"the compiled kernels cannot be loaded: {error}") from None


def unload(library: ctypes.CDLL) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
