"""Writes sums and matrix products of complex numbers as those of their parts.

Taking a part is a pointwise op, so it fuses into the real kernels, and constant weights are still
packed once.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Module, Op, Value


@define_pass("split-complex")
def split_complex(module: Module, options: Options) -> Module:
    """Writes complex reductions, scans and matrix products in terms of real ones."""
    return rewrite_generated(module, _split)


def _split(b: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
    name = op.name.removeprefix("graph.")
    if name not in ("reduce", "scan", "matmul") or not op.result.tensor.element.is_complex:
        return None

    def on(*parts: str) -> Value:
        taken = (b.graph(part, x) for part, x in zip(parts, operands, strict=True))
        return b.graph(name, *taken, **op.meaning)

    if name != "matmul":
        return b.graph("complex", on("real"), on("imag"))
    real = b.graph("sub", on("real", "real"), on("imag", "imag"))
    return b.graph("complex", real, b.graph("add", on("real", "imag"), on("imag", "real")))
