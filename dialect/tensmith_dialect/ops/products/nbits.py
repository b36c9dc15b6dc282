"""Products with weights of a few bits, whose scales and zero points are tensors of their own."""

from __future__ import annotations

import numpy as np

from tensmith_dialect.attributes import INTEGER, POSITIVE
from tensmith_dialect.backward import Through
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.forms import Routine
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.numerics import ErrorModel, Probe, Promise, sizes_of
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import Site
from tensmith_dialect.types import F64, FLOATS, I8, I32, UI8, Array, TensorType
from tensmith_dialect.views import OpBuilder, cast, moved, reshaped

from .quantized import PANEL, WORD, activation_steps, multiply_adds, rounding_error, times_rows

BITS, GROUPS = (2, 4, 8), (16, 32, 64, 128, 256)
_OFFSETS = range(-128, 384)  # a zero point of either byte, and what makes a signed code unsigned
# The greatest integer in a sum's term: an activation, times a code less its offset and zero point.
_LARGEST_TERM = 127 * 640


def _infer(site: Site) -> TensorType:
    (x, codes, scales, *zeros), bits = site.tensors, site["bits"]
    if F64 in (site.element([x], FLOATS), site.element([scales], FLOATS)) or not x.rank:
        raise CompileError(f"it takes rows and scales of f32, f16 or bf16, not {x} and {scales}")
    if bits not in BITS or site["offset"] not in _OFFSETS:
        raise CompileError(f"it takes 2, 4 or 8 bits, and an offset from -128 to {_OFFSETS[-1]}")
    if codes.rank != 5 or (group := codes.shape[2] * WORD * (8 // bits)) not in GROUPS:
        raise CompileError(f"the {codes} must have 5 axes, and groups of 16, 32, ... or 256 codes")
    outer = -(-site["columns"] // PANEL), x.shape[-1] // group
    site.unify(x.shape[-1] % group, 0, f"a row of {x} has whole groups")
    wanted = [
        TensorType((*outer, codes.shape[2], PANEL, WORD), UI8),
        scales.with_shape((*outer, PANEL)),
        *(TensorType((*outer, PANEL), I8 if each.element is I8 else UI8) for each in zeros),
    ]
    for given, type in zip(site.tensors[1:], wanted, strict=True):
        if (given.rank, given.element) != (type.rank, type.element):
            raise CompileError(f"it needs a {type} in place of the {given}")
        site.unify_shapes(given.shape, type.shape, f"the {given} must be a {type}")
    return x.with_shape((*x.shape[:-1], site["columns"]))


def _weights(attributes: Attributes, data: Array, scales: Array, *zeros: Array) -> Array:
    """The matrix, with a row for each column of the result."""
    (panels, groups, words, *_), bits = data.shape, attributes["bits"]
    by_column = np.moveaxis(data, 3, 1).astype(np.int32)[..., None, :]
    fields = by_column >> np.arange(0, 8, bits)[:, None] & (1 << bits) - 1
    codes = fields.reshape(panels, PANEL, groups, group := words * WORD * (8 // bits))
    steps, *offsets = (np.moveaxis(widen(x), 2, 1)[..., None] for x in (scales, *zeros))
    values = (codes - attributes["offset"] - sum(offsets)) * steps
    return np.asarray(values.reshape(panels * PANEL, groups * group)[: attributes["columns"]])


def _product(op: Concrete, x: Array, *panels: Array) -> Array:
    return convert(widen(x) @ _weights(op.attributes, *panels).T, op.element)


def _dequantized_product(b: OpBuilder, op: Op, x: Value, data: Value, *groups: Value) -> Value:
    bits, words = op["bits"], data.tensor.shape[2]
    by_column = b.graph("unsqueeze", cast(b, moved(b, data, 3, 1), I32), axes=[-2])
    shifts = b.graph("mul", b.graph("iota", type=TensorType((8 // bits, 1), I32)), bits)
    fields = b.graph("and", b.graph("right_shift", by_column, shifts), (1 << bits) - 1)
    codes = b.graph("sub", reshaped(b, fields, 3, 6, words * WORD * (8 // bits)), op["offset"])
    scales, *zeros = (b.graph("unsqueeze", moved(b, each, 2, 1), axes=[-1]) for each in groups)
    codes = b.graph("sub", codes, cast(b, zeros[0], I32)) if zeros else codes
    factors = (cast(b, each, x.tensor.element) for each in (codes, scales))
    return times_rows(b, op, x, b.graph("mul", *factors))


def _bound(e: ErrorModel) -> Array:
    """A chain adds a term for each group. Its factor, a step times a scale, may underflow."""
    (x, *panels), depth = e.inputs, e.inputs[0].shape[-1]
    weights = np.abs(_weights(e.attributes, *panels)).T
    steps = activation_steps(x, group := panels[0].shape[2] * WORD * 8 // e.attributes["bits"])
    reach = (np.abs(x) + steps) @ weights
    allowed = rounding_error(e, steps, weights) + (depth / group + 4) * e.unit * reach
    scales = np.abs(panels[1]).max(1, initial=0).ravel()[: e.attributes["columns"]]
    reach = np.maximum(reach, steps.max(-1, keepdims=True, initial=0) * scales)
    allowed += e.tiny + depth * _LARGEST_TERM * 2.0**-149
    return e.unless_overflow(allowed, np.where(np.isnan(reach), np.inf, reach))


def _probe(bits: int, group: int, has_zeros: bool) -> Probe:
    codes = f"2 N {group * bits // 8 // WORD} {PANEL} {WORD}"
    shapes = f"M {group}*N", codes, *[f"2 N {PANEL}"] * (1 + has_zeros)
    attributes = {"bits": bits, "columns": 37, "offset": 0 if has_zeros else 1 << bits - 1}
    return Probe(shapes, attributes, sizes_of("MN", (0, 1), (1, 0), (7, 2)), {1: UI8, 3: UI8})


# fmt: off
OPS = (
    Definition("graph.matmul_nbits",
               "x times the transpose of a matrix of `columns` rows, whose elements are (code - "
               "`offset` - zero) * scale. A group of 16 to 256 of them shares a scale and a zero "
               "point, and the elements of x beside it are rounded to 127ths of their peak. The "
               "matrix comes in panels of 32 rows: scales and zero points as [panel, group, row], "
               "and codes as bytes of [panel, group, word, row, 4]. A word's lowest `bits` of each "
               "byte are four codes in a row, its next ones the next four, and so on.",
               ("x", "codes", "scales", "zeros?"), _infer, _product,
               {"bits": POSITIVE, "columns": POSITIVE, "offset": INTEGER.optional(0)},
               form="routine", promises=[Promise("integers", "groups", 0)], bound=_bound,
               probes=[_probe(4, 32, False), _probe(8, 16, True)], keeps_narrow=lambda op: True,
               derivative=Through(_dequantized_product),
               routine=Routine(multiply_adds, prologues=(0,), epilogue=True,
                               family=lambda op: "quantized_matmul")),
)
# fmt: on
