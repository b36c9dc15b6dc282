"""Results on the disk: a module's blueprint, which spares the passes and LLVM, and the digest of a
source's module, which spares the import.

Which constants matter is known only afterwards. So the digest of the compiler and of all that it
was given leads to a list of reads, and that digest with the reads' answers leads to the result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tensmith.options import Options
from tensmith.weights.blueprint import Blueprint
from tensmith.weights.reads import Reads
from tensmith_dialect.errors import Error
from tensmith_dialect.ir import Module
from tensmith_dialect.types import Array

from .folder import Folder
from .keys import compiler_digest, digest, module_digest, options_digest

_T = TypeVar("_T")


@dataclass(frozen=True)
class Slot(Generic[_T]):
    """Where the results for one key lie, in files with this suffix."""

    root: type[_T]
    suffix: str
    key: str
    constants: Mapping[str, Array]
    folder: Folder = field(default_factory=Folder.configured)

    def _name(self, reads: Reads) -> str:
        return f"{digest(self.key, *reads.answers(self.constants))}.{self.suffix}"

    def load(self) -> _T | None:
        reads = self.folder.read(Reads, f"{self.key}.reads")
        try:
            return None if reads is None else self.folder.read(self.root, self._name(reads))
        except Error:  # a constant cannot be read, and compiling says where it is needed
            return None

    def store(self, result: _T, reads: Reads) -> None:
        if compiler_digest():
            with contextlib.suppress(OSError):
                self.folder.write(self._name(reads), result)
                self.folder.write(f"{self.key}.reads", reads)


def program_slot(module: Module | str, options: Options) -> Slot[Blueprint] | None:
    """For a module, or its digest. None if the cache is off, or with a capsule module, whose code
    no digest covers."""
    if Folder.configured().why_off or options.modules or not (compiler := compiler_digest()):
        return None
    described = module if isinstance(module, str) else module_digest(module)
    key = digest(compiler, described, options_digest(options))
    return Slot(Blueprint, "program", key, options.constants)


def import_slot(weights: Mapping[str, Array], *given: object) -> Slot[str] | None:
    """`given` is all else that the import depends on. None if the cache is off."""
    if Folder.configured().why_off or not (compiler := compiler_digest()):
        return None
    return Slot(str, "import", digest(compiler, *given), weights)
