"""Random quantized weights, and a layer that multiplies by them."""

import numpy as np

import tensmith
from tensmith_dialect.ops.products.quantized import random_blocks
from tensmith_dialect.types import QUANTIZED, TensorType

ROWS, DEPTH = 70, 512


def blocks(format, shape=(ROWS, DEPTH)):
    return random_blocks(np.random.default_rng(0), TensorType(shape, QUANTIZED[format]))


def activations(rows, depth=DEPTH):
    return np.random.default_rng(1).standard_normal((rows, depth), "f")


def linear_layer(
    bits, block, depth, signed=False, zeros=False, turned=False, element="f32", stated=""
):
    """A module, its constants and its matrix. A `block` of 0 is a whole column."""
    rng, byte = np.random.default_rng(0), "i8" if signed else "ui8"
    data = rng.integers(256, size=(depth, ROWS), dtype=np.uint8).view("i1" if signed else "u1")
    shape = (-(-depth // block), ROWS) if block else (ROWS,)
    scales = (rng.uniform(-1, 1, shape) / 2**bits).astype({"f32": "f4", "f16": "f2"}[element])
    offsets = rng.choice(data.ravel(), shape) >> 8 - bits
    each = np.arange(depth) // block if block else None
    matrix = ((data >> 8 - bits) - 1.0 * zeros * offsets[each]) * scales[each]
    constants = {"w": data, "s": scales, **({"z": offsets} if zeros else {})}
    constants = {name: x.T.copy() if turned else x for name, x in constants.items()}
    types = {"w": byte, "s": element, "z": byte}
    parameters = "\n".join(
        f'%{name} = graph.parameter {{name = "{name}"}} '
        f": tensor<{'x'.join(map(str, x.shape))}x{types[name]}>"
        for name, x in constants.items()
    )
    text = f"""
    func.func @main(%x: tensor<[M]x{depth}x{element}>) -> tensor<[M]x{ROWS}x{element}> {{
      {parameters}
      %codes = graph.right_shift %w, {8 - bits}
      %values = graph.dequantize_linear %codes, %s {", %z" * zeros}
          {{axis = {int(turned == bool(block))}, block_size = {block}}}
      %matrix = graph.transpose %values {{perm = {[1, 0] if turned else [0, 1]}}}
      %y = graph.matmul %x, %matrix {stated}
      return %y
    }}"""
    return tensmith.parse(text), constants, matrix


def layer(format, element="f32", perm="[1, 0]", rows=ROWS):
    return tensmith.parse(f"""
    func.func @main(%x: tensor<2x[M]x{DEPTH}x{element}>, %w: tensor<{rows}x{DEPTH}x!graph.{format}>)
        -> tensor<2x[M]x{rows}x{element}> {{
      %values = graph.dequantize %w {{to = {element}}}
      %wt = graph.transpose %values {{perm = {perm}}}
      %product = graph.matmul %x, %wt
      %y = graph.neg %product
      return %y
    }}""")
