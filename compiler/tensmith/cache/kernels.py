"""Compiled kernels under the digest of what their recipe is given, in the process and on the disk.

A hit needs no schedule, no loops and no LLVM, whatever program the kernel was first compiled for.
"""

from __future__ import annotations

import contextlib
import pickle
from dataclasses import dataclass
from functools import lru_cache

from tensmith.backends.declaration import Declaration
from tensmith.backends.llvm.code_cache import KERNELS
from tensmith.targets import Target
from tensmith_dialect.support.lazy import cached_property

from .folder import Folder
from .keys import compiler_digest, digest


@dataclass(frozen=True)
class CompiledKernel:
    declaration: Declaration
    names: tuple[str, ...]  # that its sizes had in the program for which it was compiled
    code: bytes  # an object file


@dataclass(frozen=True)
class _Filed:
    """It says whose it is, since a whole entry under another's name has good checksums too."""

    name: str
    kernel: CompiledKernel


def key_of(structure: object, target: Target) -> str:
    return digest(structure, _target_digest(target))


@lru_cache(maxsize=16)
def _target_digest(target: Target) -> str:
    return digest(target)


class KernelStore:
    """One compilation's view of both caches."""

    def __init__(self) -> None:
        self._folder = Folder.configured()

    @cached_property
    def _compiler(self) -> str | None:
        """None if the disk is not used."""
        return None if self._folder.why_off else compiler_digest()

    def _name(self, key: str) -> str:
        return f"{digest(self._compiler, key)}.kernel"

    def load(self, key: str) -> CompiledKernel | None:
        kernel: CompiledKernel | None = None
        if (kept := KERNELS.get(key.encode())) is not None:
            kernel = pickle.loads(kept)
        elif self._compiler:
            filed = self._folder.read(_Filed, name := self._name(key))
            if filed and filed.name == name:
                KERNELS.put(key.encode(), pickle.dumps(kernel := filed.kernel))
        return kernel

    def store(self, kernels: dict[str, CompiledKernel]) -> None:
        for key, kernel in kernels.items():
            KERNELS.put(key.encode(), pickle.dumps(kernel))
        # A recipe is imported when it is first used, perhaps from a file that has been edited.
        if kernels and self._compiler and compiler_digest():
            entries = (_Filed(self._name(key), kernel) for key, kernel in kernels.items())
            with contextlib.suppress(OSError):
                self._folder.write_all({entry.name: entry for entry in entries})
