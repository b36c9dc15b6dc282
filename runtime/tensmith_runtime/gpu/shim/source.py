"""Turns a GPU language into C++ where macros cannot: shared arrays, and a kernel's parameters."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ALIGNED = r"(?:(?:alignas\(\d+\)|__attribute__\(\(aligned\(\d+\)\)\))\s*)?"
# A comma between template arguments does not end one.
_PARAMETER = re.compile(r"(?:[^,<]|<[^>]*>)+")
_PARTS = re.compile(r"\s*(.*?)\w+\s*(?:\[\[(.*)\]\])?\s*", re.DOTALL)

ENTRY_PREFIX = "shim_enter_"


@dataclass(frozen=True)
class Parameter:
    type: str
    attribute: str  # what stands in [[ ]]


@dataclass(frozen=True)
class Dialect:
    """A language on one architecture."""

    header: Path  # its folder is searched for what the source includes
    kernel: str  # a pattern for what comes before a kernel's name
    shared: str  # the word that puts an array in shared memory
    # An expression for each parameter, from `cell(n)`, which is the launch's nth argument.
    arguments: Callable[[Sequence[Parameter]], Iterator[str]]
    subgroup: int
    shared_bytes: int
    flushes: bool = False  # subnormal numbers
    macros: tuple[str, ...] = ()


def cell(at: int) -> str:
    return f"shim::argument(cells, {at})"


def as_cpp(source: str, dialect: Dialect) -> tuple[str, list[str]]:
    """With an entry point for each kernel, and the kernels' names. Lines keep their numbers."""
    text, numbers = _COMMENT.sub(lambda x: " " + "\n" * x[0].count("\n"), source), itertools.count()
    text = re.sub(
        rf"{_ALIGNED}\b{dialect.shared}\s+{_ALIGNED}(\w+)\s+(\w+)(\[\d+\]){_ALIGNED}\s*;",
        lambda x: f'auto &{x[2]} = shim::shared<{x[1]}{x[3]}>("{x[2]}", {next(numbers)});',
        text,
    )
    entries = {}
    for name, listed in re.findall(rf"{dialect.kernel}\s*(\w+)\s*\(([^{{;]*)\)\s*\{{", text):
        parts = filter(None, map(_PARTS.fullmatch, _PARAMETER.findall(listed)))
        arguments = dialect.arguments([Parameter(x[1], x[2] or "") for x in parts])
        entries[name] = (
            f'extern "C" void {ENTRY_PREFIX}{name}(shim::Scheduler *to, shim::Address *cells) {{\n'
            f"    shim::attach(to);\n    {name}({', '.join(arguments)});\n}}"
        )
    return "\n".join(['#line 1 "source"', text, *entries.values(), ""]), list(entries)
