"""Discrete Fourier transforms along an axis, as numpy.fft defines them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tensmith_dialect.attributes import BOOL, INTEGER, SIZE, choice
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.forms import Routine
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.numerics import Normwise, Probe, Promise, share_of, sizes_of
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.elementwise.complex import complex_element
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import evaluate
from tensmith_dialect.types import C128, COMPLEX, F64, Array, DType, TensorType
from tensmith_dialect.views import OpBuilder, iota, moved, resized

from .derivatives import of_transform
from .fourier_factors import (
    is_inverse,
    length_of,
    operand_length,
    scale_of,
    scale_power,
    signal_length,
    transform_family,
    transform_operations,
)

TRANSFORMS = ("graph.fft", "graph.rfft", "graph.irfft")


def _errors(
    name: str, attributes: Attributes, x: Array, got: Array, expected: Array
) -> tuple[Array, Array]:
    """One element of a spectrum may lose all its digits, so the error is held against the row."""
    info, axis = np.finfo(expected.dtype), attributes["axis"]
    n = evaluate(signal_length(name, attributes, x.shape), {})

    def norm(values: Array) -> Array:
        return np.asarray(np.hypot.reduce(np.abs(values), axis, keepdims=True, initial=0))

    # Parseval's theorem gives the spectrum's norm. Half of one stands for the other half too.
    used = np.take(widen(x), range(evaluate(operand_length(name, n), {}))[: x.shape[axis]], axis)
    reach = norm(used) * math.sqrt(2 * n if name == "graph.irfft" else n)
    unit = float(info.eps) / 2 * reach * scale_of(name, attributes, n)
    unit += n * float(info.smallest_subnormal)
    units = share_of(norm(widen(got) - widen(expected)), unit, reach < float(info.max) / (8 * n))
    units = np.broadcast_to(units, got.shape)
    return units / (2 * math.log2(n) + 2), units


def _by_matrix(b: OpBuilder, op: Op, x: Value) -> Value:
    """A product with the transform's matrix, in n^2 steps."""
    length = length_of(op)
    taken, given = operand_length(op.name, length), op.result.tensor.shape[op["axis"]]
    rows = b.graph("cast", resized(b, moved(b, x, op["axis"], -1), -1, taken), to=C128)
    j, k, n = iota(b, (taken, 1), 0), iota(b, (1, given), 1), b.graph("size", of=length)
    turn = (2 if is_inverse(op.name, op.attributes) else -2) * math.pi
    points = b.graph("cast", n, to=F64)
    steps = b.graph("cast", b.graph("rem", b.graph("mul", j, k), n), to=F64)
    angle = b.graph("div", b.graph("mul", steps, turn), points)
    scale = b.graph("pow", points, -scale_power(op.name, op.attributes))
    if op.name == "graph.irfft":  # every other frequency stands for its mirror image too
        mirrored = b.graph("compare", b.graph("rem", b.graph("add", j, j), n), 0, kind="ne")
        scale = b.graph("select", mirrored, b.graph("mul", scale, 2), scale)
    parts = (b.graph("mul", b.graph(name, angle), scale) for name in ("cos", "sin"))
    y = b.graph("matmul", rows, b.graph("complex", *parts))
    y = b.graph("real", y) if op.name == "graph.irfft" else y
    return moved(b, b.graph("cast", y, to=op.result.tensor.element), -1, op["axis"])


def _transform(
    name: str, summary: str, element_of: Callable[[Site], DType], *probes: Probe
) -> Definition:
    def infer(site: Site) -> TensorType:
        element, shape = element_of(site), list(site.tensors[0].shape)
        length = signal_length(f"graph.{name}", site.attributes, tuple(shape))
        site.at_least(length, 1, "a transform needs at least one point")
        shape[site["axis"]] = length // 2 + 1 if name == "rfft" else length
        return TensorType(tuple(shape), element)

    def reference(op: Concrete, x: Array) -> Array:
        if not x.size:
            return np.zeros(op.shape, op.element.dtype)
        function = getattr(np.fft, "ifft" if op.attributes.get("inverse") else name)
        return convert(function(widen(x), op["n"], op["axis"], op["norm"]), op.element)

    attributes = {
        "axis": INTEGER.optional(-1),
        **({"inverse": BOOL.optional(False)} if name == "fft" else {}),
        "n": SIZE.optional(),
        "norm": choice("backward", "ortho", "forward").optional("backward"),
    }
    # fmt: off
    return Definition(f"graph.{name}", summary, ("x",), infer, reference, attributes,
                      form="routine", promises=[Promise("stockham", "stages", 0)], probes=probes,
                      bound=Normwise(functools.partial(_errors, f"graph.{name}")),
                      decompose=_by_matrix, derivative=of_transform,
                      routine=Routine(transform_operations, (0,), True, family=transform_family))
    # fmt: on


_BATCHES = sizes_of("M", (0,), (1,), (19,))

# fmt: off
OPS = (
    _transform("fft",
               "NumPy's fft, or its ifft under `inverse`. With `n`, the axis is first cut to that "
               "length or continued with zeros.",
               lambda site: site.element(site.tensors, COMPLEX), Probe(["M 37"], {}, _BATCHES),
               Probe(["M N"], {"inverse": True}, sizes_of("MN", (0, 3), (1, 12)))),
    _transform("rfft", "The first n floordiv 2 + 1 elements of the fft of a real signal.",
               complex_element, Probe(["50 M"], {"axis": 0, "norm": "ortho", "n": 64}, _BATCHES)),
    _transform("irfft",
               "The real signal of length `n` with this rfft. For m elements, n is 2 * (m - 1) by "
               "default.",
               lambda site: site.element(site.tensors, COMPLEX).part,
               Probe(["M 31"], {}, _BATCHES)),
)
# fmt: on
