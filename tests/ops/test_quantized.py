"""Quantized weights: GGUF's bits, on every device, and never a matrix of floats in memory."""

import numpy as np
import pytest

import tensmith
from tensmith_dialect.ops.products.quantized import decoded
from tensmith_dialect.types import QUANTIZED
from tests.support.bits import assert_same_bits
from tests.support.orders import matmul_in_order
from tests.support.quantized import DEPTH, ROWS, activations, blocks

formats = pytest.mark.parametrize("format", QUANTIZED)


def tied(format, depth=DEPTH):
    """One table as an embedding and as a layer's weights."""
    return tensmith.parse(f"""
    func.func @main(%x: tensor<[M]x[{depth}]xf32>, %ids: tensor<[T]xi64>,
                    %w: tensor<{ROWS}x[{depth}]x!graph.{format}>)
        -> (tensor<[M]x{ROWS}xf32>, tensor<[T]x[{depth}]xf32>) {{
      %values = graph.dequantize %w {{to = f32}}
      %wt = graph.transpose %values
      %y = graph.matmul %x, %wt
      %rows = graph.gather %values, %ids
      return %y, %rows
    }}""")


def assert_tied(program, format, rows, depth=DEPTH, **arguments):
    x, ids = activations(rows, depth), np.array([3, -1, 0])
    values = decoded(blocks(format, (ROWS, depth)), format)
    assert_same_bits(program(x, ids, **arguments), (matmul_in_order(x, values.T), values[ids]))


@formats
def test_the_reference_has_the_bits_of_the_gguf_package(format):
    gguf = pytest.importorskip("gguf")
    data = np.random.default_rng(0).integers(256, size=(64, QUANTIZED[format].bytes), dtype="u1")
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType[format.upper()])
        assert_same_bits(decoded(data, format), expected)


@formats
def test_constant_weights_stay_as_small_as_their_blocks(format):
    w = blocks(format)
    program = tensmith.compile(tied(format), constants={"w": w})
    for rows in (1, 13):
        assert_tied(program, format, rows)
    assert sum(x.nbytes for x in program.executable.constants) < 3 * w.nbytes  # twice, and padding
    assert len(program.plan["launches"]) == 3  # one checks the indices


def test_an_argument_binds_its_row_length(device):
    program = tensmith.compile(tied("q4_0", "K"), device=device)
    for rows, depth in (1, 32), (2, 0), (7, 64):
        assert_tied(program, "q4_0", rows, depth, w=blocks("q4_0", (ROWS, depth)))
    # The product, which a GPU may split, the check and the gather. The table is never stored.
    assert {(*x["nodes"],) for x in program.plan["launches"]} == {(0, 1, 2), (3,), (0, 3)}


def test_blocks_may_run_along_the_columns_or_stand_on_the_left():
    module = tensmith.parse(f"""
    func.func @main(%x: tensor<[M]x{ROWS}xf32>, %v: tensor<{DEPTH}xf32>)
        -> (tensor<[M]x{DEPTH}xf32>, tensor<{ROWS}xf32>) {{
      %w = graph.parameter {{name = "w"}} : tensor<{ROWS}x{DEPTH}x!graph.q4_0>
      %values = graph.dequantize %w
      %y = graph.matmul %x, %values
      %z = graph.matmul %values, %v
      return %y, %z
    }}""")
    w, v = blocks("q4_0"), activations(1)[0]
    program, values = tensmith.compile(module, constants={"w": w}), decoded(w, "q4_0")
    assert [x.nbytes for x in program.executable.constants] == [w.nbytes]
    for x in activations(1, ROWS), activations(9, ROWS):
        y, z = program(x, v)
        assert_same_bits(y, matmul_in_order(x, values))
        np.testing.assert_allclose(z, values @ v, atol=1e-4)


def test_text_compiles_after_fusion_and_the_interpreter_agrees():
    inputs = {"x": activations(2, 256), "ids": np.array([5]), "w": blocks("q6_k", (ROWS, 256))}
    module = tied("q6_k", 256)
    fused = tensmith.parse(str(tensmith.run_passes(module, "decompose,fuse")))
    y, rows = tensmith.compile(fused).run(inputs)
    for stage in module, fused:
        expected = tensmith.interpret(stage, inputs)
        np.testing.assert_allclose(y, expected[0], atol=1e-4)
        assert_same_bits(rows, expected[1])


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((ROWS, DEPTH), "f"), r"its bytes: tensor<70x544xui8>"),
        (np.zeros((ROWS, DEPTH), "u1"), r"shape \(70, 512\)"),
        (np.zeros(ROWS * 544, "u1"), r"shape \(38080,\)"),
    ],
)
def test_other_arrays_are_refused(array, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.compile(tied("q8_0"), constants={"w": array})
    with pytest.raises(tensmith.InputError, match=cause):
        tensmith.interpret(tied("q8_0"), {"x": activations(1), "ids": np.array([0]), "w": array})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("%y = graph.transpose %w", "only graph.dequantize reads"),
        ("%y = graph.dequantize %w {to = i32}", "it takes floats"),
        ('%y = graph.dequantize %w {format = "q4_0"}', "it takes a quantized tensor"),
        ("%y = graph.constant dense<1> : tensor<32x!graph.q8_0>", "has no literal"),
        ("", "cannot return a quantized tensor"),
    ],
)
def test_nothing_else_reads_blocks(body, cause):
    type = "tensor<32x!graph.q8_0>"
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.compile(
            tensmith.parse(f"func.func @f(%w: {type}) -> {type} {{{body}\nreturn %w}}")
        )


def test_constants_come_from_a_gguf_file(tmp_path):
    gguf, path = pytest.importorskip("gguf"), tmp_path / "model.gguf"
    kinds, x = gguf.GGMLQuantizationType, activations(2).astype("f2").astype("f")
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("w", blocks("q4_k"), raw_dtype=kinds.Q4_K)
    writer.add_tensor("x", x.astype("f2"))
    writer.add_tensor("other", np.zeros((2, 176), "u1"), raw_dtype=kinds.Q5_K)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    y, _ = tensmith.compile(tied("q4_k"), constants=path)(np.array([0]))
    assert_same_bits(y, matmul_in_order(x, decoded(blocks("q4_k"), "q4_k").T))
    with pytest.raises(tensmith.CompileError, match=r"the bytes of !graph\.q4_k"):
        tensmith.compile(tied("q4_0"), constants=path)  # which has as many bytes
    with pytest.raises(tensmith.CompileError, match="'other' is Q5_K"):
        tensmith.compile(tensmith.parse(str(tied("q4_k")).replace("%w", "%other")), constants=path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(tensmith.CompileError, match="cannot read constants from"):
        tensmith.compile(tied("q4_k"), constants=path)
