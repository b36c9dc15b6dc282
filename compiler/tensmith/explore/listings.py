"""Functions as lines of text, each of which knows its op and where that comes from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensmith_dialect.ir import Function, Module, Op
from tensmith_dialect.text.printer import print_module

from .origins import Origins, Sources
from .places import lines_of, without_data


@dataclass(frozen=True, eq=False)
class Listing:
    lines: Sequence[str]
    ops: Sequence[Op | None]  # None for the function's own first and last line
    sources: Sequence[Sources]


def listing_of(function: Function, origins: Origins) -> Listing:
    text = without_data(print_module(Module.of(function)))
    lines = [line.removeprefix("  ") for line in lines_of(text)[1:-1]]
    ops, sources = [*_ops_of(lines, function)], origins.of_function(function)
    return Listing(lines, ops, [sources[op] for op in ops])


def _ops_of(lines: Sequence[str], function: Function) -> Iterator[Op | None]:
    """Each line starts the next op, unless it closes a region of the last one at its depth."""
    ops, last = iter([None, *function.body.walk()]), dict[int, Op | None]()
    for line in lines:
        depth = len(line) - len(line.lstrip(" "))
        if line[depth] != "}":
            last[depth] = next(ops)
        yield last[depth]
