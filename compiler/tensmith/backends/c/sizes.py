"""Sizes as C expressions, whose `add` and `mul` end the call where they overflow."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tensmith.backends.source.text import comment
from tensmith_dialect import sizes
from tensmith_dialect.errors import ResourceError
from tensmith_dialect.sizes import Call, Size

from .literals import identifier

_FUNCTIONS = {"floordiv": "floordiv", "min": "minimum", "max": "maximum"}
_LONGEST_REMARK = 60


class Sizes:
    """As in the native runtime, what the inputs give is computed once, before the first launch.
    The rest is computed where it is needed."""

    def __init__(
        self, given: Mapping[str, str], definitions: Mapping[str, Size], later: Sequence[str]
    ) -> None:
        self.definitions, self.later = definitions, later
        self.known: dict[Size, str] = {sizes.symbol(name): text for name, text in given.items()}
        self.lines: list[str] = []  # the declarations, in the order of their first uses
        self.names: set[str] = set()
        for name in later:
            self.known[sizes.symbol(name)] = variable = self._fresh(f"n_{name}")
            self.lines.append(f"int64_t {variable} = 0;")

    def _fresh(self, hint: str) -> str:
        self.names.add(name := identifier(hint, "n", self.names))
        return name

    def __call__(self, size: Size, may_be_skipped: bool = False) -> str:
        """What `may_be_skipped` must not overflow unless it is reached."""
        if isinstance(size, int):
            if not -(2**63) <= size < 2**63:
                raise ResourceError("the program's sizes overflow 64 bits")
            return "INT64_MIN" if size == -(2**63) else str(size)
        if size in self.known:
            return self.known[size]
        if (name := sizes.as_atom(size)) and name in self.definitions:
            value, variable, remark = self(self.definitions[name]), self._fresh(f"n_{name}"), ""
        elif may_be_skipped or not sizes.names(size).isdisjoint(self.later):
            return self._computed(size, may_be_skipped)
        else:
            value, variable = self._computed(size, False), self._fresh(f"s{len(self.known)}")
            remark = f" {comment(str(size))}" * (len(str(size)) <= _LONGEST_REMARK)
        self.known[size] = variable
        self.lines.append(f"const int64_t {variable} = {value};{remark}")
        return variable

    def _computed(self, size: Size, may_be_skipped: bool) -> str:
        def joined(function: str, parts: Sequence[str]) -> str:
            return functools.reduce(lambda a, b: f"{function}(call, {a}, {b})", parts)

        def term(monomial: Sequence[str], coefficient: int) -> str:
            factors: list[Size] = [*map(sizes.symbol, monomial)]
            factors += [coefficient] * (coefficient != 1 or not factors)
            return joined("mul", [self(factor, may_be_skipped) for factor in factors])

        if isinstance(atom := sizes.as_atom(size), Call):
            left, right = (self(side, may_be_skipped) for side in (atom.left, atom.right))
            return f"{_FUNCTIONS[atom.function]}({left}, {right})"
        assert atom is None, f"nothing gives the size {atom}"
        return joined("add", [term(*each) for each in sizes.terms(size)])
