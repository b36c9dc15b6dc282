"""Block-quantized weights, with the bytes that they have in a GGUF file.

A block holds a small integer code for each element and, as little-endian f16, a scale `d` for all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tensmith_dialect.attributes import ELEMENT, POSITIVE, choice
from tensmith_dialect.backward import ZERO, Through
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.forms import Routine
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.numerics import MOVES, ErrorModel, Probe, Promise, sizes_of
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, F64, FLOATS, QUANTIZED, UI8, Array, DType, TensorType
from tensmith_dialect.views import OpBuilder, moved, reshaped, resized, with_shape

FORMAT = choice(*QUANTIZED)
# The bytes of a block that hold its codes. The others, on one side of them, hold its scales.
CODES: Mapping[str, range] = {
    "q8_0": range(2, 34),
    "q4_0": range(2, 18),
    "q4_k": range(16, 144),
    "q6_k": range(192),
    "tq2_0": range(64),
}
# For graph.quantized_matmul: a panel's columns, a word's bytes, and the activations that share a
# step. Their peak counts as at least LEAST_PEAK, so that its reciprocal is finite.
PANEL, WORD, RUN, LEAST_PEAK = 32, 4, 32, 2.0**-80
_LARGEST_SCALE = 65504 * 128


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2").astype(np.float32)


def _fields(part: Array, run: int, bits: int) -> Array:
    """For each run of bytes: the lowest field of each byte, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = part.reshape(len(part), part.shape[1] // run, 1, run)
    fields = runs >> shifts & (1 << bits) - 1
    return np.asarray(fields.reshape(len(part), part.shape[1] * 8 // bits), np.float32)


def _q4_k(blocks: Array) -> Array:
    """Each 32 elements have a 6-bit scale and a 6-bit minimum, which are packed into 12 bytes."""
    scales, minima, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([scales & 63, shared & 15 | scales >> 6 << 4]).repeat(32, 1)
    minima = np.hstack([minima & 63, shared >> 4 | minima >> 6 << 4]).repeat(32, 1)
    codes = _fields(blocks[:, 16:], 32, 4)
    return np.asarray(_half(blocks, 0) * scales * codes - _half(blocks, 2) * minima)


def _q6_k(blocks: Array) -> Array:
    codes = _fields(blocks[:, :128], 64, 4) + 16 * _fields(blocks[:, 128:192], 32, 2)
    scales = blocks[:, 192:208].view(np.int8).repeat(16, 1)
    return np.asarray(_half(blocks, 208) * scales * (codes - 32))


_DECODERS: Mapping[str, Callable[[Array], Array]] = {
    "q8_0": lambda blocks: _half(blocks, 0) * blocks[:, 2:].view(np.int8),
    "q4_0": lambda blocks: _half(blocks, 0) * (_fields(blocks[:, 2:], 16, 4) - 8),
    "q4_k": _q4_k,
    "q6_k": _q6_k,
    "tq2_0": lambda blocks: _half(blocks, 64) * (_fields(blocks[:, :64], 32, 2) - 1),
}
# Where a block's f16 numbers lie, and the most that they are multiplied by.
_HALVES = {
    "q8_0": ((0,), 128),
    "q4_0": ((0,), 8),
    "q4_k": ((0, 2), 63 * 15),
    "q6_k": ((208,), 128 * 32),
    "tq2_0": ((64,), 2),
}


def decoded(data: Array, format: str) -> Array:
    """The f32 values of whole blocks along the last axis."""
    element, blocks = QUANTIZED[format], data.shape[-1] // QUANTIZED[format].bytes
    values = _DECODERS[format](np.ascontiguousarray(data).reshape(-1, element.bytes))
    return values.reshape(*data.shape[:-1], blocks * element.block)


def format_of(element: DType) -> str:
    return element.name.removeprefix("!graph.")


def random_blocks(rng: np.random.Generator, type: TensorType) -> Array:
    """Any codes, under scales of either sign that keep the values near 1."""
    data = rng.integers(256, size=type.stored.concrete_shape(), dtype=np.uint8)
    blocks = data.reshape(-1, type.element.bytes)
    offsets, largest = _HALVES[format_of(type.element)]
    for at in offsets:
        scales = rng.uniform(-2 / largest, 2 / largest, (len(blocks), 1))
        blocks[:, at : at + 2] = scales.astype("<f2").view(np.uint8)
    return data


def _infer_dequantize(site: Site) -> TensorType:
    (x,), format = site.tensors, site["format"]
    if x.element.kind == "quantized" and format in (None, format_of(x.element)):
        site.attributes = {**site.attributes, "format": format_of(x.element)}
        length = x.shape[-1]
        site.unify(length % x.element.block, 0, f"a row of {x} has whole blocks")
    elif x.element is UI8 and x.rank and format is not None:
        element = QUANTIZED[format]
        site.unify(x.shape[-1] % element.bytes, 0, f"a row has whole blocks of {element}")
        length = x.shape[-1] // element.bytes * element.block
    else:
        raise CompileError(f"it takes a quantized tensor, or its ui8 bytes and `format`, not {x}")
    result = TensorType((*x.shape[:-1], length), site["to"])
    site.element([result], FLOATS)
    return result


def _dequantize(op: Concrete, data: Array) -> Array:
    return convert(decoded(data, op["format"]), op.element)


def _infer_product(site: Site) -> TensorType:
    (x, codes, scales), format = site.tensors, site["format"]
    if site.element([x], FLOATS) is F64 or not x.rank:
        raise CompileError(f"it takes rows of f32, f16 or bf16, not {x}")
    element, size = QUANTIZED[format], len(CODES[format])
    outer = -(-site["columns"] // PANEL), x.shape[-1] // element.block
    site.unify(x.shape[-1] % element.block, 0, f"a row of {x} has whole blocks")
    inners = (size // WORD, PANEL, WORD), (element.bytes - size, PANEL)
    for given, inner in zip((codes, scales), inners, strict=True):
        wanted = TensorType((*outer, *inner), UI8)
        if (given.rank, given.element) != (wanted.rank, UI8):
            raise CompileError(f"it needs a {wanted} in place of the {given}")
        site.unify_shapes(given.shape, wanted.shape, f"the {given} must be a {wanted}")
    return x.with_shape((*x.shape[:-1], site["columns"]))


def weights_in_panels(codes: Array, scales: Array, attributes: Attributes) -> Array:
    """The matrix that graph.quantized_matmul's operands stand for, with a row for each column."""
    format, (panels, blocks, *_) = attributes["format"], codes.shape
    words = np.moveaxis(codes, 3, 1).reshape(panels, PANEL, blocks, len(CODES[format]))
    parts = [np.moveaxis(scales, 3, 1), words]
    data = np.concatenate(parts if CODES[format].start else parts[::-1], -1)
    rows = data.reshape(panels * PANEL, blocks * QUANTIZED[format].bytes)
    return widen(decoded(rows[: attributes["columns"]], format))


def _product(op: Concrete, x: Array, codes: Array, scales: Array) -> Array:
    return convert(widen(x) @ weights_in_panels(codes, scales, op.attributes).T, op.element)


def times_rows(b: OpBuilder, op: Op, x: Value, panels: Value) -> Value:
    """x times the transpose of a matrix that is given as [panel, row, ...], with no rounding."""
    rows = with_shape(b, panels, (panels.tensor.shape[0] * PANEL, x.tensor.shape[-1]))
    return b.graph("matmul", x, b.graph("transpose", resized(b, rows, 0, op["columns"])))


def _dequantized_product(b: OpBuilder, op: Op, x: Value, codes: Value, scales: Value) -> Value:
    format = op["format"]
    parts = [moved(b, scales, 3, 1), reshaped(b, moved(b, codes, 3, 1), 3, 5, len(CODES[format]))]
    data = b.graph("concat", *(parts if CODES[format].start else parts[::-1]), axis=-1)
    panels, _, blocks, size = data.tensor.shape
    data = with_shape(b, data, (panels * PANEL, blocks * size))
    weights = b.graph("dequantize", data, format=format, to=x.tensor.element)
    return times_rows(b, op, x, reshaped(b, weights, 0, 1, panels, PANEL))


def activation_steps(x: Array, run: int) -> Array:
    """For each element, the step of its run."""
    runs = np.abs(x).reshape(*x.shape[:-1], x.shape[-1] // run, run)
    return np.asarray((runs.max(-1, initial=LEAST_PEAK) / 127).repeat(run, -1))


def rounding_error(e: ErrorModel, steps: Array, weights: Array) -> Array:
    """An activation moves by half a step, and by four roundings of 127 steps."""
    return np.asarray((0.5 + 4 * 127 * e.unit) * steps @ weights)


def _bound(e: ErrorModel) -> Array:
    """A chain adds a term or two for each 16 elements. A group's offset, which a code of 0 shows,
    cancels in its terms."""
    x, *panels = e.inputs
    codes, scales = (each.astype(np.uint8) for each in panels)
    weights, offsets = (
        np.abs(weights_in_panels(c, scales, e.attributes)).T for c in (codes, 0 * codes)
    )
    steps = activation_steps(x, RUN)
    reach = (np.abs(x) + steps) @ (weights + 2 * offsets)
    allowed = rounding_error(e, steps, weights) + (x.shape[-1] / 16 + 4) * e.unit * reach
    reach = np.maximum(reach, steps.max(-1, keepdims=True, initial=0) * _LARGEST_SCALE)
    return e.unless_overflow(allowed + e.tiny, np.where(np.isnan(reach), np.inf, reach))


def _product_probe(format: str, element: DType) -> Probe:
    size, rows = len(CODES[format]), "M" if format == "q8_0" else 1
    shapes = f"{rows} {element.block}*N", f"2 N {size // 4} 32 4", f"2 N {element.bytes - size} 32"
    runs = sizes_of("MN", (0, 1), (1, 0), (7, 2))
    return Probe(shapes, {"format": format, "columns": 37}, runs, {1: UI8, 2: UI8})


def multiply_adds(op: Op) -> Size:
    return 2 * op.result.tensor.count * op.operands[0].tensor.shape[-1]


# fmt: off
OPS = (
    Definition("graph.dequantize",
               "The values of quantized blocks, in f32 and then cast. It also takes their bytes "
               "as ui8, with a `format`.", ("blocks",), _infer_dequantize, _dequantize,
               {"to": ELEMENT.optional(F32), "format": FORMAT.optional()}, form="blocks",
               promises=[MOVES], derivative=ZERO,
               probes=[Probe([f"M {element.bytes}*N"], {"format": name},
                             sizes_of("MN", (0, 1), (3, 2)), {0: UI8})
                       for name, element in QUANTIZED.items()]),
    Definition("graph.quantized_matmul",
               "x times the transpose of a quantized matrix of `columns` rows, with each 32 "
               "elements of x rounded to 127ths of their peak. The matrix comes in panels of 32 "
               "rows: its code bytes as [panel, block, word, row, 4], and its other bytes as "
               "[panel, block, byte, row].", ("x", "codes", "scales"), _infer_product, _product,
               {"format": FORMAT, "columns": POSITIVE}, form="routine",
               promises=[Promise("integers", "groups", 0)], bound=_bound,
               probes=[_product_probe(*each) for each in QUANTIZED.items()],
               derivative=Through(_dequantized_product),
               routine=Routine(multiply_adds, prologues=(0,), epilogue=True)),
)
# fmt: on
