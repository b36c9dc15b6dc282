"""Reads a size such as `2*S + 1`. Sizes sit inside tokens, so they are parsed apart."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import lru_cache

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.limits import MAX_NESTING
from tensmith_dialect.sizes import Size

NAME = re.compile(r"\$?[^\W\d]\w*")
_TOKEN = re.compile(rf"{NAME.pattern}|[0-9]+|\S")
_DIVISIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": sizes.floordiv,
    "ceildiv": sizes.ceildiv,
    "mod": operator.mod,
}
_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "min": sizes.minimum,
    "max": sizes.maximum,
    "*": operator.mul,
    **_DIVISIONS,
}


def is_size_name(text: str) -> bool:
    return NAME.fullmatch(text) is not None and text not in _FUNCTIONS


@lru_cache(maxsize=4096)
def parse_size(text: str) -> Size:
    reader = _Reader(text)
    size = reader.sum(0)
    reader.expect("")
    return size


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = ["", *reversed(_TOKEN.findall(text))]

    def error(self, cause: str) -> CompileError:
        shown = self.text if len(self.text) < 100 else f"{self.text[:80]}..."
        return CompileError(f"cannot read the size '{shown}': {cause}")

    def unexpected(self, wanted: str) -> CompileError:
        found = f"'{self.tokens[-1]}'" if self.tokens[-1] else "the end"
        return self.error(f"expected {wanted}, found {found}")

    def expect(self, token: str) -> None:
        if self.tokens[-1] != token:
            raise self.unexpected(f"'{token}'" if token else "an operator")
        self.tokens.pop()

    def apply(self, function: str, a: Size, b: Size) -> Size:
        if function in _DIVISIONS and isinstance(b, int) and b <= 0:
            raise self.error(f"{function} needs a positive divisor")
        return self.bounded(_FUNCTIONS[function](a, b))

    def bounded(self, size: Size) -> Size:
        if any(not -(2**63) <= coefficient < 2**63 for _, coefficient in sizes.terms(size)):
            raise self.error("it does not fit in i64")
        return size

    def sum(self, depth: int) -> Size:
        parts = [self.product(depth)]
        while self.tokens[-1] in ("+", "-"):
            sign = 1 if self.tokens.pop() == "+" else -1
            parts.append(sign * self.product(depth))
        return self.bounded(sizes.total(parts))

    def product(self, depth: int) -> Size:
        size = self.factor(depth)
        while self.tokens[-1] == "*" or self.tokens[-1] in _DIVISIONS:
            function, other = self.tokens.pop(), self.factor(depth)
            size = self.apply(function, size, other)
        return size

    def factor(self, depth: int) -> Size:
        if depth > MAX_NESTING:
            raise self.error(f"it nests deeper than {MAX_NESTING}")
        token = self.tokens[-1]
        if token not in ("-", "(") and not token.isdecimal() and not NAME.fullmatch(token):
            raise self.unexpected("a name, a number or '('")
        self.tokens.pop()
        if token == "-":
            return -self.factor(depth + 1)
        if token in _FUNCTIONS:
            self.expect("(")
            size = self.sum(depth + 1)
            self.expect(",")
            size = self.apply(token, size, self.sum(depth + 1))
        elif token == "(":
            size = self.sum(depth + 1)
        elif token.isdecimal():
            return self.bounded(int(token.lstrip("0")[:20] or "0"))  # twenty digits overflow
        else:
            return sizes.symbol(token)
        self.expect(")")
        return size
