"""The ops between complex numbers and their parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensmith_dialect.definition import FLOATS, Concrete, Definition, Site
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op
from tensmith_dialect.types import COMPLEX_OF, Array, DType, Kind, TensorType

COMPLEX: tuple[Kind, ...] = ("complex",)
# The pointwise ops that round more than once on complex numbers, and their error bounds in units
# in the last place of the result's magnitude.
COMPLEX_ULPS: Mapping[str, float] = {
    "graph.mul": 3,
    "graph.div": 6,
    "graph.reciprocal": 4,
    "graph.abs": 2,
    "graph.sqrt": 4,
    "graph.exp": 8,
}


def is_complex_formula(op: Op) -> bool:
    """Whether it is one of those, on complex numbers."""
    return op.name in COMPLEX_ULPS and op.operands[0].tensor.element.is_complex


def complex_element(site: Site) -> DType:
    """The complex type whose parts have the operands' type."""
    part = site.element(site.tensors, FLOATS)
    if part not in COMPLEX_OF:
        raise CompileError(f"it takes f32 or f64, not {part}: convert with graph.cast")
    return COMPLEX_OF[part]


def _infer_complex(site: Site) -> TensorType:
    return TensorType(site.broadcast(*(x.shape for x in site.tensors)), complex_element(site))


def joined(op: Concrete, real: Array, imag: Array) -> Array:
    result = np.empty(op.shape, op.element.dtype)
    result.real, result.imag = real, imag
    return result


def by_parts(reference: Callable[[Concrete, Array], Array], op: Concrete, z: Array) -> Array:
    """A linear op's reference for complex numbers, from the one for real numbers."""
    real = Concrete(op.attributes, [TensorType(op.shape, op.element.part)])
    return joined(op, reference(real, z.real), reference(real, z.imag))


def _unary(name: str, summary: str, compute: Callable[[Array], Any], *aliases: str) -> Definition:
    def infer(site: Site) -> TensorType:
        element = site.element(site.tensors, COMPLEX)
        return TensorType(site.tensors[0].shape, element if name == "conj" else element.part)

    def reference(op: Concrete, z: Array) -> Array:
        return np.array(compute(z))

    return Definition(
        f"graph.{name}", summary, ("z",), infer, reference, aliases=aliases, pointwise=True
    )


# fmt: off
OPS = (
    Definition("graph.complex", "real + i * imag.", ("real", "imag"), _infer_complex, joined,
               pointwise=True),
    _unary("real", "The real part.", np.real),
    _unary("imag", "The imaginary part.", np.imag),
    _unary("conj", "The complex conjugate.", np.conj, "graph.conjugate"),
)
# fmt: on
