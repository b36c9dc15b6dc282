"""Codes of a few bits stay that small, and a product with them keeps the bits of the floats'."""

import numpy as np
import pytest

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.quantized import ROWS, activations, linear_layer


@pytest.mark.parametrize(
    "form",
    [
        {"bits": 4, "block": 32, "signed": True},
        {"bits": 2, "block": 48, "zeros": True, "turned": True},
    ],
    ids=str,
)
def test_a_product_decodes_words(form):
    module, constants, matrix = linear_layer(depth=320, **form)
    program, x = tensmith.compile(module, constants=constants), activations(9, 320)
    plain = tensmith.parse(f"""
    func.func @main(%x: tensor<9x320xf32>, %w: tensor<320x{ROWS}xf32>) -> tensor<9x{ROWS}xf32> {{
      %y = graph.matmul %x, %w
      return %y
    }}""")
    expected = tensmith.compile(plain)(x, matrix.astype(np.float32))
    assert_same_bits(program(x), expected)
    assert_same_bits(program(x[:1]), expected[:1])
    assert sum(array.nbytes for array in program.executable.constants) < matrix.size
