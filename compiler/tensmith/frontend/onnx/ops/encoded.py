"""Casts, and what the other ops do with a tensor that is carried as its codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.encodings import Encoded, codes_of, decoded, encoded, encoding_of
from tensmith.frontend.onnx.node import Importer, Item, Node, Results, imports
from tensmith.frontend.onnx.types import ENCODING_OF_CODE, Encoding, element_coded
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I1, UI8, DType

# These only move elements, so they move codes. A code of 0, which Pad fills in, is the number 0.
_MOVES = """
    Concat Constant ConstantOfShape Expand Flatten Gather Identity Pad Reshape Slice Split Squeeze
    TensorScatter Tile Transpose Unsqueeze
"""
# These give the same for the decoded numbers.
_INSPECTS = ("IsInf", "IsNaN", "OptionalHasElement", "Shape", "Size")
_TAKERS: set[Importer] = set()
_Function = TypeVar("_Function", bound=Importer)


def takes_encoded(importer: _Function) -> _Function:
    """Marks an importer whose inputs may be `Encoded`."""
    _TAKERS.add(importer)
    return importer


def adapted(importer: Importer | None, n: Node, inputs: Sequence[Item]) -> Importer | None:
    """The importer for these inputs and attributes, some of which may be `Encoded`."""
    encodings = {*filter(None, map(encoding_of, (*inputs, *n.attributes.values())))}
    if not encodings or importer in _TAKERS:
        return importer
    if importer is None or len(encodings) > 1 or n.op not in (*_MOVES.split(), *_INSPECTS):
        raise CompileError(f"it takes no {min(each.name for each in encodings)}: cast that first")
    (encoding,) = encodings

    def on_numbers(g: Graph, n: Node, x: Encoded) -> Results | None:
        return importer(g, n, decoded(g, x))

    def on_codes(g: Graph, n: Node, *inputs: Value | Encoded | None) -> Results:
        bare = {key: x.codes if isinstance(x, Encoded) else x for key, x in n.attributes.items()}
        moved = importer(g, replace(n, attributes=bare), *(x and codes_of(x) for x in inputs))
        parts = moved if isinstance(moved, Sequence) else [moved]
        return [Encoded(part, encoding) for part in parts if isinstance(part, Value)]

    return on_numbers if n.op in _INSPECTS else on_codes


def _type_coded(code: int) -> Encoding | DType:
    return ENCODING_OF_CODE.get(code) or element_coded(code)


@imports("Cast", "CastLike")
@takes_encoded
def _cast(
    g: Graph, n: Node, x: Value | Encoded, like: Value | Encoded | None = None
) -> Value | Encoded:
    to = (encoding_of(like) or codes_of(like).tensor.element) if like else _type_coded(n["to"])
    if isinstance(to, DType):
        return g.to(decoded(g, x), to)
    if encoding_of(x) == to:
        return x
    return encoded(g, decoded(g, x), to, n["saturate"] != 0, n["round_mode"] or "up")


@imports("BitCast")
@takes_encoded
def _bit_cast(g: Graph, n: Node, x: Value | Encoded) -> Value | Encoded:
    """A bool is a byte that holds 0 or 1."""
    to, encoding, x = _type_coded(n["to"]), encoding_of(x), codes_of(x)
    widths = [8 if type is I1 else type.bits for type in (encoding or x.tensor.element, to)]
    if widths[0] != widths[1]:
        raise CompileError(f"it cannot make {widths[1]} bits of {widths[0]}")
    bits = g.to(x, UI8) if x.tensor.element is I1 else x
    if isinstance(to, Encoding):
        return Encoded(g.bitcast(bits, to=UI8), to)
    return g.to(g.bitcast(bits, to=UI8 if to is I1 else to), to)
