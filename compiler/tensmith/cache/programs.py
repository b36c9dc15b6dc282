"""Blueprints on the disk. A hit skips the passes and LLVM.

Which constants matter is known only after a compilation. So the digest of the compiler, module and
options leads to a list of reads, and that digest with the reads' answers leads to the blueprint.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from tensmith.options import Options
from tensmith.weights.blueprint import Blueprint
from tensmith.weights.reads import Reads
from tensmith_dialect.errors import Error
from tensmith_dialect.ir import Module
from tensmith_dialect.types import Array

from .folder import Folder
from .keys import compiler_digest, digest, module_digest, options_digest


@dataclass(frozen=True)
class Slot:
    """Where one module's blueprints lie, under one set of options."""

    folder: Folder
    key: str
    constants: Mapping[str, Array]

    @staticmethod
    def of(module: Module | str, options: Options) -> Slot | None:
        """For a module, or its digest. None if the cache is off, or with a capsule module, whose
        code no digest covers."""
        folder = Folder.configured()
        if folder.why_off or options.modules or not (compiler := compiler_digest()):
            return None
        described = module if isinstance(module, str) else module_digest(module)
        key = digest(compiler, described, options_digest(options))
        return Slot(folder, key, options.constants)

    def _name(self, reads: Reads) -> str:
        return f"{digest(self.key, *reads.answers(self.constants))}.program"

    def load(self) -> Blueprint | None:
        reads = self.folder.read(Reads, f"{self.key}.reads")
        try:
            return None if reads is None else self.folder.read(Blueprint, self._name(reads))
        except Error:  # a constant cannot be read, and compiling says where it is needed
            return None

    def store(self, blueprint: Blueprint, reads: Reads) -> None:
        if compiler_digest() and not any(each.executable.externals for each in blueprint.walk()):
            with contextlib.suppress(OSError):
                self.folder.write(self._name(reads), blueprint)
                self.folder.write(f"{self.key}.reads", reads)
