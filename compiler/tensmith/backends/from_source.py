"""The record of a GPU's back end whose code is source, which its driver compiles."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensmith.backends.artifacts.bundle import Code, write_bundle
from tensmith.backends.backend import Backend, Format
from tensmith.backends.legalize.kernel import Legality
from tensmith.backends.legalize.shared_memory import shared_bytes
from tensmith.backends.llvm.backlog import Backlog
from tensmith.backends.registry import source_of
from tensmith.backends.source.language import Language
from tensmith.backends.source.text import render
from tensmith.recipes.families import recipes_for
from tensmith.targets import TARGETS, Target
from tensmith_dialect.ir import Module
from tensmith_runtime import Executable


def _generate(module: Module, target: Target, backlog: Backlog) -> Callable[[], dict[str, Any]]:
    code = backlog.printed(lambda: source_of(module, target)).encode()
    return lambda: {"code": code}


def source_backend(
    name: str,
    language_for: Callable[[Any], Language],
    legality: Legality,
    default_target: Callable[[str], str],
    completed: Callable[[Code, Executable], Code] = lambda code, executable: code,
) -> Backend:
    """`name` is its own, its format's, and the suffix of its file. `completed` adds to a bundle."""

    def write(program: Executable, lower: object, gpu: Target, folder: Path, _: str) -> list[Path]:
        code = Code({"source": (f"kernels.{name}", program.code)})
        return write_bundle(program, completed(code, program), folder)

    first = next(key for key, target in TARGETS.items() if target.device == name)
    return Backend(
        recipes=recipes_for("gpu"),
        legality=legality,
        render=lambda kernels, target, module: render(language_for(target), kernels, module),
        generate=_generate,
        memory=lambda kernel: (0, shared_bytes(kernel)),
        formats={name: Format(f".{name}", source_of, write, target=first)},
        default_target=default_target,
    )
