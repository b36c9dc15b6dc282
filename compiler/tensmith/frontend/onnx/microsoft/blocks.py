"""Weights of a few bits each, with a scale for each block.

Their values are spelled as arithmetic on the bytes. That fuses into whatever reads them, and
`pack-weights` lays out the bytes, so the floats never exist.
"""

from __future__ import annotations

import math

import numpy as np

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.encodings import Encoded, decoded
from tensmith.frontend.onnx.node import Node, Required, declares
from tensmith.frontend.onnx.ops.encoded import takes_encoded
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.products.linear_quantization import spread
from tensmith_dialect.site import normal_axis
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F32, I32, I64, UI8
from tensmith_dialect.views import reshaped, resized, shown_below

from .activations import biased

_MATRIX = dict.fromkeys(("K", "N", "block_size"), Required(int))
_INT8_LEVEL = 4  # the `accuracy_level` that allows activations of 8 bits
# The codes that share a run of bytes. Its length divides a product's blocks of the summed axis.
_LONGEST_GROUP = 64
# bitsandbytes' codes. FP4 has a sign in its highest bit, and NF4 the quantiles of a normal.
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def _per_byte(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise CompileError(f"its codes must have 2, 4 or 8 bits, not {bits}")
    return 8 // bits


def _shifts(g: Graph, bits: int) -> Value:
    return g.literal(bits * np.arange(_per_byte(bits), dtype=np.int32))


def _field(g: Graph, data: Value, shifts: Value, bits: int) -> Value:
    if data.tensor.element is not UI8:
        raise CompileError(f"its codes must be packed into bytes, unlike a {data.type}")
    return g.and_(g.right_shift(g.to(data, I32), shifts), (1 << bits) - 1)


def unpacked(g: Graph, data: Value, bits: int) -> Value:
    """The codes in the bytes along the last axis, from each byte's low bits on, as i32."""
    if bits == 8:
        return g.to(data, I32)
    codes, rank = _field(g, g.unsqueeze(data, axes=[-1]), _shifts(g, bits), bits), data.tensor.rank
    return reshaped(g, codes, rank - 1, rank + 1, data.tensor.shape[-1] * (8 // bits))


def in_runs(g: Graph, codes: Value, bits: int) -> Value:
    """Bytes of [..., groups, 1, run], in which each field is a run of the codes' last axis.

    A product then shifts many bytes in a row by the same amount. The bytes are made once.
    """
    (*outer, length), fields = codes.tensor.shape, _per_byte(bits)
    group = math.gcd(g.number(length), _LONGEST_GROUP)
    runs = g.shaped(codes, (*outer, length // group, fields, group // fields))
    shifted = g.left_shift(runs, g.along(_shifts(g, bits), 0, 2))
    return g.to(g.reduce(shifted, kind="sum", axes=[-2]), UI8)


def from_runs(g: Graph, data: Value, bits: int) -> Value:
    codes = g.to(data, I32) if bits == 8 else _field(g, data, g.along(_shifts(g, bits), 0, 2), bits)
    return g.shaped(codes, (*codes.tensor.shape[:-3], sizes.product(codes.tensor.shape[-3:])))


def dequantized(g: Graph, codes: Value, scales: Value, zeros: Value | int) -> Value:
    wide = g.widened(scales).tensor.element
    offsets = zeros if isinstance(zeros, int) else g.to(zeros, wide)
    return g.mul(g.sub(g.to(codes, wide), offsets), g.widened(scales))


def _block_size(n: Node) -> int:
    if (block := int(n["block_size"])) < 16 or block & block - 1:
        raise CompileError(f"its block_size must be a power of 2 from 16 on, not {block}")
    return block


@declares("MatMulNBits", **_MATRIX, bits=4, accuracy_level=0, weight_prepacked=0)
def _matmul_n_bits(
    g: Graph,
    n: Node,
    x: Value,
    data: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    depth, columns, block, bits = n["K"], n["N"], _block_size(n), n["bits"]
    if n["weight_prepacked"]:
        raise CompileError("its weights are laid out for one of ONNX Runtime's GPU kernels")
    if data.tensor.count == 0:  # a projection that is left out
        y = g.filled(0, x.tensor.with_shape((*x.tensor.shape[:-1], columns)))
        return biased(g, y, bias)
    blocks, per_byte = sizes.ceildiv(depth, block), _per_byte(bits)

    def in_rows(what: str, given: Value, *shape: Size) -> Value:
        if given.tensor.count != columns * sizes.product(shape):
            raise CompileError(f"its {what} must be {[columns, *shape]}, unlike a {given.type}")
        return g.shaped(given, (columns, *shape))

    def for_codes(parameter: Value) -> Value:
        if groups is None:
            return g.unsqueeze(parameter, axes=[2])
        gathered = g.gather(parameter, resized(g, groups, 0, blocks * block), axis=1)
        return reshaped(g, gathered, 1, 2, blocks, block)

    codes = unpacked(g, in_rows("weights", data, blocks, block // per_byte), bits)
    if zeros and zeros.tensor.element is UI8:
        packed = in_rows("zero points", zeros, sizes.ceildiv(blocks, per_byte))
        zeros = g.to(resized(g, unpacked(g, packed, bits), 1, blocks), UI8)
    zeros = zeros and in_rows("zero points", zeros, blocks)
    scales, middle = in_rows("scales", scales, blocks), 1 << bits - 1
    if groups is None and (zeros is None or zeros.tensor.element is UI8):
        codes = resized(g, g.shaped(g.to(codes, UI8), (columns, blocks * block)), 1, depth)
        stated = {"axis": 1, "block_size": block, "output_dtype": g.widened(x).tensor.element}
        matrix = g.dequantize_linear(codes, scales, zeros or g.scalar(middle, UI8), **stated)
    else:
        codes = from_runs(g, in_runs(g, codes, bits), bits)
        rows = dequantized(g, codes, for_codes(scales), for_codes(zeros) if zeros else middle)
        matrix = resized(g, g.shaped(rows, (columns, blocks * block)), 1, depth)
    may_round = n["accuracy_level"] == _INT8_LEVEL or None
    y = g.matmul(g.widened(x), g.transpose(matrix), may_round=may_round)
    return g.to(biased(g, y, bias), x.tensor.element)


def _looked_up(g: Graph, codes: Value, table: tuple[float, ...]) -> Value:
    """Each bit of the code selects among the entries, since a gather in each lane is slower."""
    entries = [g.scalar(number, F32) for number in table]
    for bit in range(4):
        is_set = g.compare(g.and_(codes, 1 << bit), 0, kind="ne")
        entries = [
            g.select(is_set, entries[at + 1], entries[at]) for at in range(0, len(entries), 2)
        ]
    return entries[0]


@declares("MatMulBnb4", **_MATRIX, quant_type=Required(int), transB=1, training_mode=0)
def _matmul_bnb4(g: Graph, n: Node, x: Value, data: Value, peaks: Value) -> Value:
    """Its blocks run on from row to row, and a byte's high bits come first."""
    depth, columns, block = n["K"], n["N"], _block_size(n)
    if n["quant_type"] not in (0, 1):
        raise CompileError("its quant_type must be 0 for FP4 or 1 for NF4")
    rows = columns if depth % block == 0 else 1
    blocks = sizes.ceildiv(depth * columns // rows, block)
    data = g.shaped(resized(g, data, 0, rows * blocks * block // 2), (rows, blocks, block // 2, 1))
    codes = _field(g, data, g.literal(np.array([4, 0], np.int32)), 4)
    codes = from_runs(g, in_runs(g, reshaped(g, codes, 2, 4, block), 4), 4)
    table = _NF4 if n["quant_type"] else (*_FP4, *(-number for number in _FP4))
    values = g.mul(_looked_up(g, codes, table), g.shaped(g.to(peaks, F32), (rows, blocks, 1)))
    if rows != columns:
        values = resized(g, g.shaped(values, (blocks * block,)), 0, columns * depth)
    matrix = g.shaped(values, (columns, depth))
    return g.to(
        g.matmul(g.widened(x), g.transpose(matrix) if n["transB"] else matrix), x.tensor.element
    )


@declares("GatherBlockQuantized", bits=4, block_size=128, gather_axis=0, quantize_axis=1)
@takes_encoded
def _gather_blocks(
    g: Graph,
    n: Node,
    data: Value | Encoded,
    index: Value,
    scales: Value,
    zeros: Value | Encoded | None = None,
) -> Value:
    """Bytes are packed along the last axis. An index outside the table gives zeros."""
    codes, offsets = decoded(g, data), zeros and decoded(g, zeros)
    if is_packed := isinstance(data, Value):
        codes = unpacked(g, codes, n["bits"])
        offsets = offsets and resized(
            g, unpacked(g, offsets, n["bits"]), -1, scales.tensor.shape[-1]
        )
    shape, rank = codes.tensor.shape, codes.tensor.rank
    axis, along = (normal_axis(n[name], rank) for name in ("gather_axis", "quantize_axis"))
    block = _block_size(n) if n["block_size"] else g.number(shape[along])
    if scales.tensor.rank != rank or scales.tensor.shape[along] != sizes.ceildiv(
        shape[along], block
    ):
        raise CompileError(f"a {scales.type} is no scale for each block of {list(shape)} codes")

    def for_codes(parameter: Value) -> Value:
        return spread(g, parameter, shape, along, block)

    middle = 1 << n["bits"] - 1 if is_packed else 0
    table = dequantized(g, codes, for_codes(scales), for_codes(offsets) if offsets else middle)
    index, length = g.to(index, I64), codes.tensor.shape[axis]
    index = g.select(g.compare(index, 0, kind="lt"), g.add(index, g.size(length)), index)
    inside = shown_below(g, index, length)
    is_inside = g.shaped(
        g.compare(index, inside, kind="eq"), (*index.tensor.shape, *[1] * (rank - 1 - axis))
    )
    return g.to(g.select(is_inside, g.gather(table, inside, axis=axis), 0), scales.tensor.element)
