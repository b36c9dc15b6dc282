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
