"""What `constants` and `dims` fix at compile time."""

import numpy as np
import pytest
import safetensors.numpy

import tensmith
from tensmith_dialect.types import BF16
from tests.dialect.samples import function

TEXT = """
func.func @shift(%x: tensor<[T]x2xf32>) -> tensor<[T]x2xf32> {
  %b = graph.parameter {name = "bias"} : tensor<2xf32>
  %y = graph.add %x, %b
  return %y
}
func.func @main(%x: tensor<[N]x[K]xf32>, %w: tensor<[K]x2xf32>) -> tensor<[N]x2xf32> {
  %0 = graph.matmul %x, %w
  %1 = func.call @shift(%0) {prefix = "first."}
  %2 = func.call @shift(%1) {prefix = "second."}
  return %2
}"""
X, WANTED = np.array([[1, 2, 3]], np.float32), [[126, 242]]


def weights(dtype=np.float32):
    values = {"w": [[0, 1], [2, 3], [4, 5]], "first.bias": [10, 20], "second.bias": [100, 200]}
    return {name: np.array(value, dtype) for name, value in values.items()}


def build(constants, **options):
    return tensmith.compile(tensmith.parse(TEXT), constants=constants, **options)


def test_a_bound_argument_leaves_the_signature_and_fixes_its_sizes():
    program = build(weights() | {"unused": "not even an array"})
    assert [(input.name, input.shape) for input in program.inputs] == [("x", ("N", 3))]
    assert program(X).tolist() == WANTED


def test_constants_are_copied():
    constants = weights()
    program = build(constants)
    for array in constants.values():
        array[...] = 0
    assert program(X).tolist() == WANTED


SAVERS = {
    "safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
    "npz": lambda path, arrays: np.savez_compressed(path, **arrays),
}


@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [("safetensors", "float32"), ("safetensors", "bf16"), ("npz", "float16"), ("npz", ">f4")],
)
def test_files(tmp_path, suffix, dtype):
    path = tmp_path / f"weights.{suffix}"
    SAVERS[suffix](path, weights(BF16.dtype if dtype == "bf16" else dtype) | {"spare": np.ones(1)})
    program = build(path)
    overridden = build([str(path), {"second.bias": np.zeros(2, np.float32)}])
    path.write_bytes(bytes(path.stat().st_size))
    assert (program(X).tolist(), overridden(X).tolist()) == (WANTED, [[26, 42]])


@pytest.mark.parametrize("suffix", SAVERS)
def test_a_missing_or_cut_file(tmp_path, suffix):
    path = tmp_path / f"weights.{suffix}"
    with pytest.raises(tensmith.CompileError, match=r"cannot read constants.*No such file"):
        build(path)
    SAVERS[suffix](path, weights())
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(tensmith.CompileError, match="cannot read constants"):
        build(path)


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "weights.npz", **weights(object))
    with pytest.raises(tensmith.CompileError, match=r"cannot read constants.*pickled objects"):
        build(tmp_path / "weights.npz")


def test_missing_parameters_are_listed_together():
    with pytest.raises(tensmith.CompileError) as refusal:
        build({"frist.bias": np.zeros(2, np.float32)})
    assert str(refusal.value).splitlines()[:2] == [
        "the constants lack 2 parameters:",
        "  'first.bias': tensor<2xf32>; did you mean 'frist.bias'?",
    ]
    assert "'second.bias'" in str(refusal.value)


@pytest.mark.parametrize(
    ("constants", "cause"),
    [
        (weights(np.float64), r"'w': expected tensor<\[K\]x2xf32>, got an array of float64"),
        (weights(np.int16), "got an array of int16"),
        (weights() | {"first.bias": np.zeros(1, np.float32)}, r"'first.bias'.*shape \(1,\)"),
        (weights() | {"w": [[0.0, 1.0]]}, "the constant 'w': expected an array, got a list"),
        ({0: X}, "name must be a string"),
        (X, "a mapping or a path, not ndarray"),
        ("model.bin", r"must be \.safetensors, .*\.onnx"),
    ],
)
def test_wrong_constants(constants, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        build(constants)


def test_a_constant_whose_size_is_a_sum_of_open_ones():
    arguments = "%x: tensor<[A]xi64>, %y: tensor<[B]xi64>, %w: tensor<[A+B]xi64>"
    lines = "%xy = graph.concat %x, %y {axis = 0}", "%z = graph.add %xy, %w", "return %z"
    module = tensmith.parse(function(arguments, *lines, results="tensor<?xi64>"))
    program = tensmith.compile(module, constants={"w": np.array([10, 20, 30])})
    assert program(np.arange(1), np.arange(2)).tolist() == [10, 20, 31]
    with pytest.raises(tensmith.InputError, match=r"'w' has the shape \(3,\).*A = 2, B = 2"):
        program(np.arange(2), np.arange(2))


@pytest.mark.parametrize("options", [{"constants": {"n": 3}}, {"dims": {"L": 3}}])
def test_a_size_that_a_value_binds_can_be_fixed(options):
    lines = "%y = graph.iota : tensor<[L]xi64>", "return %y"
    text = function('%n: tensor<i64> {graph.size = "L"}', *lines, results="tensor<[L]xi64>")
    program = tensmith.compile(tensmith.parse(text), **options)
    assert program.outputs[0].shape == (3,)
    assert program(*[3] * len(program.inputs)).tolist() == [0, 1, 2]
    with pytest.raises(tensmith.InputError):
        program(4)


def test_dims():
    program = build(weights(), dims={"N": np.int64(1)})
    assert (program.outputs[0].shape, program(X).tolist()) == ((1, 2), WANTED)
    with pytest.raises(tensmith.InputError, match="expected tensor<1x3xf32>"):
        program(np.vstack([X, X]))


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ({"T": 1}, r"no size named T \(it has: N, K\)"),
        ({"N": -1}, "whole number"),
        ({"N": 1.5}, "whole number"),
        ({"K": 4}, r"the constant 'w' has the shape \(3, 2\)"),
    ],
)
def test_wrong_dims(dims, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        build(weights(), dims=dims)


@pytest.mark.parametrize(("wrong", "line"), [("i", 5), ("j", 6)])
def test_a_bad_index_among_the_constants_names_its_op(wrong, line):
    module = tensmith.parse("""
    func.func @main(%x: tensor<2xf32>, %w: tensor<8xf32>, %i: tensor<2xi64>, %j: tensor<2xi64>)
        -> tensor<2xf32> {
      %s = graph.softmax %w {axis = 0}
      %a = graph.gather %s, %i {axis = 0}
      %b = graph.gather %s, %j {axis = 0}
      %c = graph.add %a, %b
      %y = graph.mul %c, %x
      return %y
    }""")
    constants = {"w": np.ones(8, "f"), "i": np.arange(2), "j": np.arange(2)}
    assert tensmith.compile(module, constants=constants)(np.ones(2, "f")).tolist() == [0.25, 0.25]
    with pytest.raises(tensmith.InputError, match="out of range") as raised:
        tensmith.compile(module, constants={**constants, wrong: np.array([0, 9])})
    assert raised.value.location.line == line
