"""The ops whose result binds a size, against NumPy and ONNX Runtime, and among other ops."""

import numpy as np
import pytest

import tensmith
from tensmith.capsules import CapsuleModule
from tensmith_dialect.ops.selection.compaction import BLOCK
from tests.support.bits import as_tuple, assert_same_bits
from tests.support.planning import capsule
from tests.support.programs import module_of


def on_both(module, device):
    """A function that runs the program, and holds it to the interpreter."""
    program = tensmith.compile(module, device=device)

    def run(*arrays):
        inputs = {input.name: x for input, x in zip(program.inputs, arrays, strict=True)}
        got = program.run(inputs)
        assert_same_bits(got, tensmith.interpret(module, inputs))
        return got

    return run


def test_compaction_at_every_density_and_across_blocks(device):
    body = """%mask = graph.less %x, %share; %y = graph.compress %x, %mask : tensor<[K]xf32>
        %at = graph.nonzero %mask : tensor<1x[L]xi64>; return %y, %at"""
    run = on_both(module_of(body, "[K]xf32, 1x[L]xi64", x="[N]xf32", share="f32"), device)
    rng = np.random.default_rng(0)
    # The last one takes a second task.
    for length in 7, 8, BLOCK, BLOCK + 1, (33 if device == "cpu" else 9) * BLOCK + 5:
        x = rng.random(length, np.float32)
        for share in np.float32([0, 0.0005, 0.5, 1]):
            assert_same_bits(run(x, share), (x[x < share], np.array(np.nonzero(x < share))))


def test_nan_and_the_two_zeros(device):
    body = """%y, %first, %inverse, %counts = graph.unique %x {binds = ["K"]}
        %at = graph.nonzero %x {binds = ["L"]}; return %y, %first, %inverse, %counts, %at"""
    module = module_of(body, "[K]xf32, [K]xi64, 7xi64, [K]xi64, 1x[L]xi64", x="7xf32")
    y, *lists = on_both(module, device)(np.float32([np.nan, -0.0, 2, 0, -np.nan, 2, -np.inf]))
    assert_same_bits(y, np.float32([-np.inf, -0.0, 2, np.nan]))
    first, inverse, counts, at = (x.tolist() for x in lists)
    assert (first, inverse, counts) == ([6, 1, 2, 0], [3, 1, 2, 1, 3, 2, 0], [1, 2, 2, 2])
    assert at == [[0, 2, 4, 5, 6]]


def test_unique_slices_are_numpys():
    body = '%y, %i, %j, %n = graph.unique %x {axis = 1, binds = ["K"]}; return %y, %i, %j, %n'
    run = on_both(module_of(body, "2x[K]x2xi8, [K]xi64, [N]xi64, [K]xi64", x="2x[N]x2xi8"), "cpu")
    x = np.random.default_rng(0).integers(-1, 2, (2, 150, 2), np.int8)
    assert_same_bits(run(x), np.unique(x, True, True, True, axis=1))


def detections(images, classes, count):
    """Boxes on a coarse grid with few scores, so that many tie, touch, or have no area."""
    rng = np.random.default_rng(count)
    boxes = rng.integers(0, 9, (images, count, 4)).astype(np.float32)
    return boxes, rng.integers(0, 16, (images, classes, count)).astype(np.float32) / 16


def assert_is_onnx_runtimes(centered, device):
    onnx, onnxruntime = map(pytest.importorskip, ("onnx.parser", "onnxruntime"))
    model = onnx.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        main (float[B,N,4] b, float[B,C,N] s, int64[1] m, float[1] i, float[1] t) => (int64[K,3] y)
        {{ y = NonMaxSuppression <center_point_box = {centered}> (b, s, m, i, t) }}""")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    body = f"""%y = graph.non_max_suppression %b, %s, %m, %i, %t
        {{center_point_box = {centered}}} : tensor<[K]x3xi64>; return %y"""
    types = {"b": "[B]x[N]x4xf32", "s": "[B]x[C]x[N]xf32", "m": "1xi64", "i": "1xf32", "t": "1xf32"}
    run = on_both(module_of(body, "[K]x3xi64", **types), device)
    for shape, most, overlap, least in (
        ((2, 3, 60), 5, 0.5, 0.25),
        ((1, 2, 300), 2**62, 0.25, -1),
        ((3, 1, 40), 40, 0, 0.5),
        ((1, 1, 40), 40, 1, 0),
        ((1, 2, 9), 0, 0.5, 0),
        ((1, 2, 9), -1, 0.5, 0),
        ((1, 2, 9), 3, 0.5, 1),
    ):
        given = [*detections(*shape), np.int64([most]), np.float32([overlap]), np.float32([least])]
        assert_same_bits(run(*given), *session.run(None, dict(zip(types, given, strict=True))))


def test_suppression_is_onnx_runtimes(device):
    assert_is_onnx_runtimes(0, device)


def test_suppression_of_centered_boxes_is_too():
    assert_is_onnx_runtimes(1, "cpu")


def test_suppression_of_a_million_boxes_needs_no_matrix_of_them():
    body = "%y = graph.non_max_suppression %b, %s, 3, 0.5 : tensor<[K]x3xi64>; return %y"
    program = tensmith.compile(module_of(body, "[K]x3xi64", b="1x[N]x4xf32", s="1x1x[N]xf32"))
    starts = np.arange(10**6, dtype=np.float32)
    boxes = np.stack([starts, 0 * starts, starts + 10, 0 * starts + 1], -1)
    assert program(boxes[None], -starts[None, None])[:, 2].tolist() == [0, 4, 8]


LATER_OPS = """
func.func @positive(%x: tensor<[N]x3xf32>) -> tensor<[K]x3xf32> {
  %sums = graph.reduce_sum %x {axes = [1], keepdims = false}
  %keep = graph.greater %sums, 0.0
  %rows = graph.compress %x, %keep {axis = 0} : tensor<[K]x3xf32>
  return %rows
}
func.func @main(%x: tensor<[N]x3xf32>)
    -> (tensor<[A]x[B]xf32>, tensor<[A+B]x3xf32>, tensor<[U]x3xf32>, tensor<[A]x[B]xf32>) {
  %minus = graph.neg %x
  %a = func.call @positive(%x) : tensor<[A]x3xf32>
  %b = func.call @positive(%minus) : tensor<[B]x3xf32>
  %t = graph.transpose %b
  %products = graph.matmul %a, %t
  %both = graph.concat %a, %b {axis = 0}
  %sorted, %order = graph.sort %both {axis = 0}
  %sums = graph.reduce_sum %both {axes = [1], keepdims = false}
  %y, %first, %inverse, %counts = graph.unique %sums {binds = ["U"]}
  %picked = graph.gather %both, %first
  %weights = graph.softmax %products
  return %products, %sorted, %picked, %weights
}"""


def test_later_ops_take_the_sizes_of_two_calls(device):
    module = tensmith.parse(LATER_OPS)
    program = tensmith.compile(module, device=device)
    x = np.random.default_rng(0).integers(-3, 4, (40, 3)).astype(np.float32)
    for given in x, np.abs(x), 0 * x, x[:0]:
        *got, weights = program(given)
        *expected, wanted = tensmith.interpret(module, {"x": given})
        assert_same_bits(tuple(x + 0 for x in got), tuple(x + 0 for x in expected))
        np.testing.assert_allclose(weights, wanted, 1e-5, strict=True)


SIEVE = """
func.func @main(%x: tensor<[N]xi64>, %last: tensor<i64>) -> tensor<[R]xi64> {
  %left = graph.for %i to %last iter_args(%numbers: tensor<[L]xi64> = %x) {
    %divisor = graph.add %i, 2
    %rest = graph.rem %numbers, %divisor
    %keep = graph.not_equal %rest, 0
    %fewer = graph.compress %numbers, %keep
    graph.yield %fewer
  }
  %many = graph.greater %last, 3
  %y = graph.if %many {
    %distinct, %first, %inverse, %counts = graph.unique %left
    graph.yield %distinct
  } else {
    graph.yield %left
  } : tensor<[R]xi64>
  return %y
}"""


def test_in_a_loop_and_in_a_branch(device):
    run, x = on_both(tensmith.parse(SIEVE), device), np.arange(60)[::-1] % 30
    assert run(x, np.int64(4)).tolist() == [1, 7, 11, 13, 17, 19, 23, 29]
    assert run(x, np.int64(1)).tolist() == x[x % 2 == 1].tolist()
    assert run(x, np.int64(0)).tolist() == x.tolist()
    assert run(2 * x, np.int64(5)).tolist() == []


@pytest.mark.parametrize("bound", [(), ("x",)])
def test_the_data_may_be_a_literal_or_a_constant(bound):
    body = """%c = graph.constant dense<[3, 0, 3, 1]> : tensor<4xi64>
        %y, %i, %j, %n = graph.unique %c {binds = ["K"]}; %at = graph.nonzero %x {binds = ["L"]}
        return %y, %at"""
    module, inputs = module_of(body, "[K]xi64, 1x[L]xi64", x="3xf32"), {"x": np.float32([0, 1, 1])}
    program = tensmith.compile(module, constants={name: inputs.pop(name) for name in bound})
    assert [x.tolist() for x in as_tuple(program.run(inputs))] == [[0, 1, 3], [[1, 2]]]


def test_a_capsule_that_fills_its_results_cannot_bind_a_size():
    modules = [CapsuleModule("m", [capsule("nonzero")])]
    module = module_of("%y = graph.nonzero %x; return %y", "1x?xi64", x="3xf32")
    with pytest.raises(tensmith.CompileError, match="the data decides this one's size"):
        tensmith.compile(module, modules=modules, provider="only:mine", assurance="trusted")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("graph.compress %x, %x", "its condition must be i1, not f32"),
        ("graph.compress %x, %mask {axis = 0}", "its condition must be a vector"),
        ("graph.compress %x, %mask", "have the shape of x"),
        ('graph.nonzero %x {binds = ["K", "L"]}', "it binds one size, not 2"),
        ("graph.non_max_suppression %mask, %x, 1, %x", "its operands are i1 and f32"),
        ("graph.non_max_suppression %x, %x, 1, 0.5", "each box of each image needs 4 numbers"),
    ],
)
def test_errors_name_their_cause(statement, message):
    with pytest.raises(tensmith.CompileError, match=message):
        module_of(f"%y = {statement}; return %x", "1x2x3xf32", x="1x2x3xf32", mask="1x3x2xi1")
