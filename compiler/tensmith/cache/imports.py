"""Which module a source became, so that finding its program again needs no import."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from tensmith.weights.reads import Reads
from tensmith_dialect.errors import Error
from tensmith_dialect.ir import Module
from tensmith_dialect.types import Array

from .folder import Folder
from .keys import compiler_digest, digest, module_digest


@dataclass(frozen=True)
class Imported:
    """It holds while the weights give the importer's reads the same answers."""

    reads: Reads
    answers: str
    module: str


@dataclass(frozen=True)
class ImportSlot:
    folder: Folder
    name: str
    weights: Mapping[str, Array]

    @staticmethod
    def of(weights: Mapping[str, Array], *given: object) -> ImportSlot | None:
        """`given` is all else that the import depends on. None if the cache is off."""
        folder = Folder.configured()
        if folder.why_off or not (compiler := compiler_digest()):
            return None
        return ImportSlot(folder, f"{digest(compiler, *given)}.import", weights)

    def _answers(self, reads: Reads) -> str:
        return digest(*reads.answers(self.weights))

    def load(self) -> str | None:
        """The module's digest."""
        found = self.folder.read(Imported, self.name)
        with contextlib.suppress(Error):  # importing says where the weight is needed
            if found and found.answers == self._answers(found.reads):
                return found.module
        return None

    def store(self, module: Module, reads: Reads) -> None:
        with contextlib.suppress(OSError):
            imported = Imported(reads, self._answers(reads), module_digest(module))
            self.folder.write(self.name, imported)
