"""The `affine` dialect's arithmetic on indices, which upstream's tiling and fusion leave behind."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Mapping

from tensmith.frontend.formulas import floor_quotient
from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value

from .scalars import ceil_quotient

_MAP = re.compile(r"affine_map<([^>]*)->\s*\((.*)\)\s*>", re.DOTALL)
# With these signs, an affine expression has Python's grammar.
_SIGNS = {"floordiv": "//", "ceildiv": "/", "mod": "%"}
_FORMULAS: dict[type, Callable[..., Value]] = {
    ast.Add: lambda g, a, b: g.add(a, b),
    ast.Sub: lambda g, a, b: g.sub(a, b),
    ast.Mult: lambda g, a, b: g.mul(a, b),
    ast.Mod: lambda g, a, b: g.mod(a, b),
    ast.FloorDiv: floor_quotient,
    ast.Div: ceil_quotient,
}


def _computed(g: Broadcasting, expression: ast.expr, names: Mapping[str, Value]) -> Value:
    match expression:
        case ast.Name(name):
            return names[name]
        case ast.Constant(int(number)):
            return g.size(number)
        case ast.UnaryOp(ast.USub(), x):
            return g.neg(_computed(g, x, names))
        case ast.BinOp(a, sign, b) if type(sign) in _FORMULAS:
            return _FORMULAS[type(sign)](g, _computed(g, a, names), _computed(g, b, names))
    raise SyntaxError


@importer("affine.apply", "affine.min", "affine.max")
def _apply(t: Translator, n: Node, *operands: Value) -> Value:
    try:
        if not (found := _MAP.fullmatch(n["map"])):
            raise SyntaxError
        names = dict(zip(re.findall(r"\w+", found[1]), operands, strict=True))
        text = re.sub(r"\w+", lambda word: _SIGNS.get(word[0], word[0]), found[2])
        listed = ast.parse(f"[{text}]", mode="eval").body
        if not isinstance(listed, ast.List):
            raise SyntaxError
        results = [_computed(t.g, x, names) for x in listed.elts]
    except (SyntaxError, MemoryError):  # the second is how Python's parser says "too deep"
        raise CompileError(f"cannot read the map {n['map'][:200]}") from None
    return functools.reduce(t.g.max if n.name == "affine.max" else t.g.min, results)
