"""Writes reductions and contractions of complex numbers as those of their parts.

Taking a part is a pointwise op, so it fuses into the real kernels, and constant weights are still
packed once.
"""

from __future__ import annotations

from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops import definition_of


def reduces_complex(op: Op) -> bool:
    reduces = definition_of(op.name).form in ("reduction", "contraction")
    return reduces and op.results[0].tensor.element.is_complex


def by_parts(b: Builder, op: Op, *operands: Value) -> Value:
    def on(*parts: str) -> Value:
        taken = (b.graph(part, x) for part, x in zip(parts, operands, strict=True))
        return b.create(op.name, [*taken], op.meaning).result

    if len(operands) == 1:
        return b.graph("complex", on("real"), on("imag"))
    real = b.graph("sub", on("real", "real"), on("imag", "imag"))
    return b.graph("complex", real, b.graph("add", on("real", "imag"), on("imag", "real")))
