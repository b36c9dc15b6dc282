"""Codes of a few bits stay that small, and a product with them keeps the bits of the floats'."""

import re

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


def test_a_branch_keeps_them_packed():
    module, constants, matrix = linear_layer(4, 32, 320)
    branch = """%y = graph.if %flag {
        %product = graph.matmul %x, %matrix
        graph.yield %product
      } else {
        %start = graph.slice %x {axes = [1], starts = [0], ends = [70]}
        graph.yield %start
      }"""
    text = re.sub("%y = graph.matmul.*", branch, str(module))
    module = tensmith.parse(text.replace("(%x:", "(%flag: tensor<i1>, %x:"))
    program = tensmith.compile(module, constants=constants)
    assert sum(array.nbytes for array in program.executable.constants) < 2 * matrix.size


def test_zero_points_that_share_bytes_across_columns_keep_them_packed():
    onnx = pytest.importorskip("onnx")
    source = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    main (float[M, 128] x) => (float[M, 128] y) {
        matrix = DequantizeLinear<axis = 1, block_size = 32>(w, s, z)
        y = Gemm<transB = 1>(x, matrix)
    }""")
    kind, data = onnx.TensorProto.UINT4, np.random.default_rng(0).bytes
    for name, length in ("w", 128), ("z", 4):
        tensor = onnx.helper.make_tensor(name, kind, [128, length], data(64 * length), raw=True)
        source.graph.initializer.append(tensor)
    source.graph.initializer.append(onnx.numpy_helper.from_array(activations(128, 4), "s"))
    program, x = tensmith.compile(source), activations(3, 128)
    np.testing.assert_allclose(program(x), tensmith.interpret(source, {"x": x}), atol=1e-3)
    assert sum(array.nbytes for array in program.executable.constants) < 128 * 128
