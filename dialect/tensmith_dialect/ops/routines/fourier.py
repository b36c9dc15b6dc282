"""Discrete Fourier transforms along an axis, as numpy.fft defines them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tensmith_dialect.attributes import BOOL, INTEGER, SIZE, choice
from tensmith_dialect.definition import Concrete, Definition, Site, normal_axis
from tensmith_dialect.ir import Attributes
from tensmith_dialect.numerics import Normwise, Probe, Promise, share_of, sizes_of
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.elementwise.complex import COMPLEX, complex_element
from tensmith_dialect.sizes import Shape, Size, evaluate
from tensmith_dialect.types import Array, DType, TensorType

TRANSFORMS = ("graph.fft", "graph.rfft", "graph.irfft")


def signal_length(name: str, attributes: Attributes, shape: Shape) -> Size:
    """The n of a transform whose operand has this shape."""
    given = shape[normal_axis(attributes["axis"], len(shape))]
    default = 2 * given - 2 if name == "graph.irfft" else given
    return default if attributes["n"] is None else attributes["n"]


def operand_length(name: str, length: Size) -> Size:
    """How many elements of its operand a transform of this length takes."""
    return length // 2 + 1 if name == "graph.irfft" else length


def is_inverse(name: str, attributes: Attributes) -> bool:
    return name == "graph.irfft" or bool(attributes.get("inverse"))


def scale_power(name: str, attributes: Attributes) -> float:
    """The sums are divided by n to this power."""
    if attributes["norm"] == "ortho":
        return 0.5
    return int((attributes["norm"] == "backward") == is_inverse(name, attributes))


def scale_of(name: str, attributes: Attributes, length: int) -> float:
    power = scale_power(name, attributes)
    return 1 / (math.sqrt(length) if power == 0.5 else length if power else 1)


def _errors(
    name: str, attributes: Attributes, x: Array, got: Array, expected: Array
) -> tuple[Array, Array]:
    """One element of a spectrum may lose all its digits, so the error is held against the row."""
    info, axis = np.finfo(expected.dtype), attributes["axis"]
    n = evaluate(signal_length(name, attributes, x.shape), {})

    def norm(values: Array) -> Array:
        return np.asarray(np.hypot.reduce(np.abs(values), axis, keepdims=True, initial=0))

    # Parseval's theorem gives the spectrum's norm. Half of one stands for the other half too.
    used = np.take(
        widen(x), range(n // 2 + 1 if name == "graph.irfft" else n)[: x.shape[axis]], axis
    )
    reach = norm(used) * math.sqrt(2 * n if name == "graph.irfft" else n)
    unit = float(info.eps) / 2 * reach * scale_of(name, attributes, n)
    unit += n * float(info.smallest_subnormal)
    units = share_of(norm(widen(got) - widen(expected)), unit, reach < float(info.max) / (8 * n))
    units = np.broadcast_to(units, got.shape)
    return units / (2 * math.log2(n) + 2), units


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
                      bound=Normwise(functools.partial(_errors, f"graph.{name}")))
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
