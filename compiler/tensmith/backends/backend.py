"""What a back end is. Its numbers, such as the sizes of caches, are its targets'."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tensmith.kernel.recipe import Recipe
from tensmith.targets import Target
from tensmith_dialect.ir import Function, Module
from tensmith_dialect.sizes import Size
from tensmith_runtime import Executable

from .artifacts.lint import Measure
from .legalize.kernel import Legality, legalized
from .llvm.backlog import Backlog

# Gives a program's kernels as loop IR, and the program that launches those.
Lowering: TypeAlias = Callable[[], tuple[Module, Executable]]


@dataclass(frozen=True)
class Format:
    """Something that `tensmith emit` writes. Given a folder, it prefers `files` to `text`."""

    suffix: str = ""
    text: Callable[[Module, Any], str | bytes] | None = None
    # (the program, what lowers it again, target, folder, name) -> the files written
    files: Callable[[Executable, Lowering, Any, Path, str], list[Path]] | None = None
    # A table about the kernels in that folder, with its headings first.
    report: Callable[[Path], Sequence[Sequence[Any]]] | None = None
    # Whether a host that was written for an earlier version of the files cannot run a program.
    needs_new_host: Callable[[Executable], bool] = lambda executable: False
    target: str | None = None  # that it is written for where none is named, if not this machine
    assembled: Format | None = None  # what `--cubin` writes in its place


@dataclass(frozen=True)
class Backend:
    recipes: Mapping[str, Recipe[Any]]  # by family of kernels
    legality: Legality
    # Prints legal kernels of a module, each under its symbol.
    render: Callable[[Iterable[tuple[str, Function]], Any, Module], str]
    # Starts on a module's code. The result waits for it, and gives the Executable's fields.
    generate: Callable[[Module, Target, Backlog], Callable[[], dict[str, Any]]]
    # The memory that a kernel needs of its launch: the `scratch_bytes` and the `shared_bytes`.
    memory: Callable[[Function], tuple[Size, int]]
    formats: Mapping[str, Format]  # the first is the default
    default_target: Callable[[str], str | None]  # of one of its devices
    # Whether each kernel becomes an object file of its own. `generate` then skips declared ones.
    has_objects: bool = False
    measure: Measure | None = None  # for the lint

    def legalized(self, kernel: Function, target: Target) -> Function:
        return legalized(kernel, self.legality, target)
