"""The ops between complex numbers and their parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensmith_dialect.backward import Backward, Share
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.numerics import ErrorModel, Probe, exact
from tensmith_dialect.site import Site
from tensmith_dialect.types import COMPLEX, COMPLEX_OF, FLOATS, Array, DType, TensorType

EXACT = (exact("map"),)


def pointwise_op(name: str, summary: str, operands: str, *rules: Any, **more: Any) -> Definition:
    """Unless it says otherwise, it is probed on operands that broadcast against each other."""
    shapes = ("M N", "N", "M 1")[: sum(each[-1] != "*" for each in operands.split())]
    more = {"form": "pointwise", "bound": ErrorModel.in_ulps, "probes": [Probe(shapes)], **more}
    return Definition(f"graph.{name}", summary, tuple(operands.split()), *rules, **more)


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


def _parts_of_cotangent(d: Backward, real: Value, imag: Value) -> Sequence[Share]:
    return d.b.graph("real", d.cotangent), d.b.graph("imag", d.cotangent)


def _unary(name: str, summary: str, compute: Callable[[Array], Any], *aliases: str) -> Definition:
    def infer(site: Site) -> TensorType:
        element = site.element(site.tensors, COMPLEX)
        return TensorType(site.tensors[0].shape, element if name == "conj" else element.part)

    def reference(op: Concrete, z: Array) -> Array:
        return np.array(compute(z))

    def derivative(d: Backward, z: Value) -> Value:
        if name == "conj":
            return d.b.graph("conj", d.cotangent)
        return d.b.graph("complex", *((d.cotangent, 0) if name == "real" else (0, d.cotangent)))

    facts = {"aliases": aliases, "promises": EXACT, "derivative": derivative}
    return pointwise_op(name, summary, "z", infer, reference, **facts)


# fmt: off
OPS = (
    pointwise_op("complex", "real + i * imag.", "real imag", _infer_complex, joined,
                 promises=EXACT, derivative=_parts_of_cotangent),
    _unary("real", "The real part.", np.real),
    _unary("imag", "The imaginary part.", np.imag),
    _unary("conj", "The complex conjugate.", np.conj, "graph.conjugate"),
)
# fmt: on
