"""linalg, tensor, arith, math and scf: written by hand, and as our own export has them."""

import numpy as np
import pytest

import tensmith
from tensmith.mlir.export import export
from tensmith.options import Options
from tensmith_dialect.interpreter import Interpreter
from tests.ops.cases import CASES
from tests.support import kernels
from tests.support.decisions import DECISIONS
from tests.support.upstream import REFUSED, assert_row_agrees, inputs_of, skip_without_bindings

_random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def bindings():
    skip_without_bindings()


def floats(*shape):
    return _random.standard_normal(shape).astype("f")


def read_back(module, inputs, constants={}):  # noqa: B006
    """MLIR's integers have no sign."""
    exported = export(module, Options(constants=constants))
    program = tensmith.compile(tensmith.parse(exported.text))
    given = {**inputs, **constants}
    results = program(*(np.asarray(given[x.name]).view(x.dtype) for x in program.inputs))
    results = results if isinstance(results, tuple) else [results]
    return [x.view(y.dtype) for x, y in zip(results, exported.signature.outputs, strict=True)]


@pytest.mark.sampled(16, always=True)
@pytest.mark.parametrize("case", [x for x in CASES if x.name not in REFUSED], ids=str)
def test_our_export_of_an_op_reads_back(case):
    inputs = inputs_of(case)
    expected = Interpreter(case.module)(**inputs, **case.constants)
    assert_row_agrees(case, read_back(case.module, inputs, case.constants), expected)


@pytest.mark.sampled(5, always=True)
@pytest.mark.parametrize("decision", DECISIONS.values(), ids=DECISIONS)
def test_our_export_of_control_flow_reads_back(decision):
    inputs = {"x": np.float32([1, 6, 11, 5, 10, 4, 9]), "n": np.array(3)}
    expected = decision.meaning(**inputs)
    actual = read_back(decision.module(), inputs)
    np.testing.assert_equal(actual, list(expected) if isinstance(expected, tuple) else [expected])


@pytest.mark.sampled(8, always=True)
@pytest.mark.parametrize("case", kernels.CASES, ids=str)
def test_our_export_of_a_kernel_reads_back(case):
    *_, (_, inputs, expected) = (run for run in case.runs() if max(run[0].values()) < 1000)
    for got, wanted in zip(read_back(case.module, inputs), expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5 * np.abs(wanted).max(), strict=True)


def test_an_exported_index_check_still_fails_the_call():
    module = tensmith.parse("""
func.func @main(%x: tensor<[N]xf32>, %i: tensor<3xi64>) -> tensor<3xf32> {
  %y = graph.gather %x, %i
  return %y
}""")
    with pytest.raises(tensmith.InputError, match="an index"):
        read_back(module, {"x": floats(4), "i": np.array([0, 4, 1])})


NAMED = """
func.func @main(%a: tensor<?x4xf32>, %b: tensor<3x4xf32>, %bias: tensor<3xf32>)
    -> (tensor<?x3xf32>, tensor<3xf32>) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %a, %c0 : tensor<?x4xf32>
  %e = tensor.empty() : tensor<4x3xf32>
  %t = linalg.transpose ins(%b : tensor<3x4xf32>) outs(%e : tensor<4x3xf32>) permutation = [1, 0]
  %out = tensor.empty(%n) : tensor<?x3xf32>
  %rows = linalg.broadcast ins(%bias : tensor<3xf32>) outs(%out : tensor<?x3xf32>) dimensions = [0]
  %m = linalg.matmul ins(%a, %t : tensor<?x4xf32>, tensor<4x3xf32>) outs(%rows : tensor<?x3xf32>)
      -> tensor<?x3xf32>
  %y = linalg.map {math.tanh} ins(%m : tensor<?x3xf32>) outs(%out : tensor<?x3xf32>)
  %s = linalg.reduce {arith.maximumf} ins(%y : tensor<?x3xf32>) outs(%bias : tensor<3xf32>)
      dimensions = [0]
  return %y, %s : tensor<?x3xf32>, tensor<3xf32>
}"""


def test_named_ops_are_kernels_or_views():
    module = tensmith.parse(NAMED)
    assert [str(module).count(f"kernel.{x} ") for x in ("compute", "contract", "reduce")] == [
        3,
        1,
        1,
    ]
    program, b, bias = tensmith.compile(module), floats(3, 4), floats(3)
    for a in floats(5, 4), floats(0, 4):
        y, peaks = program(a, b, bias)
        np.testing.assert_allclose(y, np.tanh(a @ b.T + bias), 1e-5, 1e-6)
        np.testing.assert_array_equal(peaks, np.vstack([y, bias]).max(0))


def test_a_narrow_product_sums_in_f32():
    module = tensmith.parse("""
func.func @main(%a: tensor<4096xf16>, %out: tensor<f16>) -> tensor<f16> {
  %y = linalg.dot ins(%a, %a : tensor<4096xf16>, tensor<4096xf16>) outs(%out : tensor<f16>)
      -> tensor<f16>
  return %y : tensor<f16>
}""")
    assert tensmith.compile(module)(np.ones(4096, "f2"), np.float16(4)) == 4100


def test_windows_and_a_reduction_of_any_region():
    program = tensmith.compile(tensmith.parse("""
!image = tensor<1x?x2xf32>
func.func @main(%x: !image, %w: tensor<3x2x4xf32>, %out: tensor<1x?x4xf32>)
    -> (tensor<1x?x4xf32>, tensor<i32>) {
  %y = linalg.conv_1d_nwc_wcf {strides = dense<2> : tensor<1xi64>}
      ins(%x, %w : !image, tensor<3x2x4xf32>) outs(%out : tensor<1x?x4xf32>) -> tensor<1x?x4xf32>
  %low = arith.constant dense<0xFF800000> : tensor<f32>
  %none = arith.constant dense<-1> : tensor<i32>
  %r:2 = linalg.generic {iterator_types = ["reduction", "reduction"], indexing_maps = [
      affine_map<(i, j) -> (0, i, j)>, affine_map<(i, j) -> ()>, affine_map<(i, j) -> ()>]}
      ins(%x : !image) outs(%low, %none : tensor<f32>, tensor<i32>) {
  ^bb0(%v: f32, %best: f32, %at: i32):
    %i = linalg.index 0 : index
    %here = arith.index_cast %i : index to i32
    %wins = arith.cmpf ugt, %v, %best : f32
    %a = arith.select %wins, %v, %best : f32
    %b = arith.select %wins, %here, %at : i32
    linalg.yield %a, %b : f32, i32
  } -> (tensor<f32>, tensor<i32>)
  return %y, %r#1 : tensor<1x?x4xf32>, tensor<i32>
}"""))  # fmt: skip
    x, w, out = floats(1, 9, 2), floats(3, 2, 4), floats(1, 4, 4)
    y, row = program(x, w, out)
    np.testing.assert_allclose(y, out + sum(x[:, k : k + 7 : 2] @ w[k] for k in range(3)), 0, 1e-5)
    assert row == x.argmax() // 2
    with pytest.raises(tensmith.InputError, match="a linalg op reads that far"):
        program(x[:, :8], w, out)


def test_slices_pads_and_loops():
    program = tensmith.compile(tensmith.parse("""
!grid = tensor<4x6xi32>
func.func @main(%x: !grid, %n: index) -> (!grid, tensor<?xi32>, !grid, tensor<2x?xi32>) {
  %c1 = arith.constant 1 : index
  %nine = arith.constant 9 : i32
  %sums = scf.for %i = %c1 to %n step %c1 iter_args(%y = %x) -> !grid {
    %h = arith.subi %i, %c1 : index
    %a = tensor.extract_slice %y[%h, 0] [1, 6] [1, 1] : !grid to tensor<6xi32>
    %b = tensor.extract_slice %y[%i, 0] [1, 6] [1, 1] : !grid to tensor<6xi32>
    %s = arith.addi %a, %b : tensor<6xi32>
    %z = tensor.insert_slice %s into %y[%i, 0] [1, 6] [1, 1] : tensor<6xi32> into !grid
    scf.yield %z : !grid
  }
  %odd = tensor.extract_slice %x[0, 1] [2, 3] [2, 2] : !grid to tensor<2x3xi32>
  %flat = tensor.collapse_shape %odd [[0, 1]] : tensor<2x3xi32> into tensor<6xi32>
  %padded = tensor.pad %flat low[1] high[%n] {
  ^bb0(%i: index):
    tensor.yield %nine : i32
  } : tensor<6xi32> to tensor<?xi32>
  %moved = tensor.insert_slice %odd into %x[1, 0] [2, 3] [2, 2] : tensor<2x3xi32> into !grid
  %table = tensor.generate %n {
  ^bb0(%i: index, %j: index):
    %v = tensor.extract %x[%j, %i] : !grid
    %q = arith.divui %v, %nine : i32
    tensor.yield %q : i32
  } : tensor<2x?xi32>
  return %sums, %padded, %moved, %table : !grid, tensor<?xi32>, !grid, tensor<2x?xi32>
}"""))  # fmt: skip
    x = _random.integers(-99, 99, (4, 6), "i")
    sums, padded, moved, table = program(x, np.array(3))
    np.testing.assert_array_equal(sums, np.vstack([x[:3].cumsum(0), x[3:]]))
    np.testing.assert_array_equal(padded, np.pad(x[::2, 1::2].ravel(), (1, 3), constant_values=9))
    np.testing.assert_array_equal(table, x[:3, :2].T.view("u4") // 9)
    x[1::2, ::2] = x[::2, 1::2]
    np.testing.assert_array_equal(moved, x)


def assert_ops_give(expected, a, b, taken, given):
    names, types = [f"%r{at}" for at in range(len(expected))], ", ".join([given] * len(expected))
    lines = [f"{name} = {op} : {taken}" for name, op in zip(names, expected, strict=True)]
    head = f"func.func @main(%a: {taken}, %b: {taken}) -> ({types}) {{"
    module = tensmith.parse("\n".join([head, *lines, f"return {', '.join(names)} : {types} }}"]))
    results = tensmith.interpret(module, {"arg0": a, "arg1": b})
    for got, (op, wanted) in zip(results, expected.items(), strict=True):
        np.testing.assert_array_equal(got, np.array(wanted).astype(got.dtype), op)


def test_integers_are_read_as_each_op_says():
    a, b = np.int8([-128, -7, 7, 100, -1, 0]), np.int8([3, 2, -2, 3, 5, 1])
    (u, v), (wa, wb) = (a.view("u1"), b.view("u1")), (a.astype(int), b.astype(int))
    expected = {
        "arith.floordivsi %a, %b": wa // wb,
        "arith.ceildivsi %a, %b": -(-wa // wb),
        "arith.ceildivui %a, %b": -(-u.astype(int) // v),
        "arith.remui %a, %b": u % v,
        "arith.remsi %a, %b": np.fmod(a, b),
        "arith.maxui %a, %b": np.maximum(u, v),
        "math.ctlz %a": [8 - int(x).bit_length() for x in u],
        "math.cttz %a": [7, 0, 0, 2, 0, 8],
    }
    assert_ops_give(expected, a, b, "tensor<6xi8>", "tensor<6xi8>")


def test_each_comparison_of_floats():
    a, b = np.float32([1, 2, 3, np.nan]), np.float32([2, 2, 2, 2])
    ordered = {"eq": a == b, "gt": a > b, "ge": a >= b, "lt": a < b, "le": a <= b}
    ordered["ne"] = (a < b) | (a > b)
    expected = {f"o{name}": x for name, x in ordered.items()} | {"ord": a == a, "false": b != b}
    expected |= {f"u{name}": x | (a != a) for name, x in ordered.items()}
    expected |= {"uno": a != a, "true": b == b}
    ops = {f"arith.cmpf {name}, %a, %b": x for name, x in expected.items()}
    assert_ops_give(ops, a, b, "tensor<4xf32>", "tensor<4xi1>")


def test_an_error_of_upstreams_parser_points_into_the_text():
    with pytest.raises(tensmith.CompileError, match=r"<string>:12:35: use of undeclared"):
        tensmith.parse(NAMED.replace("ins(%m :", "ins(%q :"))


def negated_at(index):
    return f"""
!v = tensor<?xf32>
func.func @main(%x: !v, %out: !v) -> !v {{
  %y = linalg.generic {{iterator_types = ["parallel"], indexing_maps = [
      affine_map<(i) -> ({index})>, affine_map<(i) -> (i)>]}} ins(%x : !v) outs(%out : !v) {{
  ^bb0(%a: f32, %b: f32):
    %r = arith.negf %a : f32
    linalg.yield %r : f32
  }} -> !v
  return %y : !v
}}"""


def test_an_index_that_falls_is_checked_at_both_ends():
    program, x = tensmith.compile(tensmith.parse(negated_at("3 - i"))), floats(4)
    np.testing.assert_array_equal(program(x, x[:3]), -x[:0:-1])
    for given, out in (x[:3], x[:3]), (x, floats(5)):
        with pytest.raises(tensmith.InputError, match="a linalg op reads that"):
            program(given, out)


def test_an_index_may_wrap_around():
    program, x = tensmith.compile(tensmith.parse(negated_at("i mod 4"))), floats(4)
    np.testing.assert_array_equal(program(x, floats(9)), -np.resize(x, 9))


def test_what_was_lowered_from_jax_keeps_its_attributes():
    text = NAMED.replace("%b: tensor<3x4xf32>", '%b: tensor<3x4xf32> {mhlo.sharding = ""}')
    assert "kernel.contract" in str(tensmith.parse(text))


def test_logarithms_are_exact_at_the_powers_of_their_base():
    a, b = np.float32([2**13, 2**15, 2**-30, 1, 0]), np.float32([10, 1e3, 1e7, 1e10, np.inf])
    expected = {"math.log2 %a": [13, 15, -30, 0, -np.inf], "math.log10 %b": [1, 3, 7, 10, np.inf]}
    assert_ops_give(expected, a, b, "tensor<5xf32>", "tensor<5xf32>")


def test_the_tiles_of_a_forall():
    program = tensmith.compile(tensmith.parse("""
!grid = tensor<?x6xf32>
!tile = tensor<1x2xf32>
func.func @main(%x: !grid, %n: index) -> (!grid, !grid) {
  %r:2 = scf.forall (%i, %j) = (1, 0) to (%n, 6) step (1, 3) shared_outs(%y = %x, %z = %x)
      -> (!grid, !grid) {
    %a = tensor.extract_slice %y[%i, %j] [1, 2] [1, 1] : !grid to !tile
    %b = arith.negf %a : !tile
    %c = arith.mulf %a, %a : !tile
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %c into %z[%i, %j] [1, 2] [1, 1] : !tile into !grid
      tensor.parallel_insert_slice %b into %y[%i, %j] [1, 2] [1, 1] : !tile into !grid
    }
  }
  return %r#0, %r#1 : !grid, !grid
}"""))  # fmt: skip
    x, (rows, columns) = floats(4, 6), np.ogrid[:4, :6]
    for n in 3, 0:
        changes = (rows >= 1) & (rows < n) & (columns % 3 < 2)
        np.testing.assert_array_equal(program(x, np.array(n)), np.where(changes, [-x, x * x], x))


def test_affine_arithmetic_in_tiles_and_in_a_kernel():
    program = tensmith.compile(tensmith.parse("""
!v = tensor<?xindex>
func.func @main(%x: !v, %n: index) -> !v {
  %tiles = affine.apply affine_map<()[n] -> (n ceildiv 3)>()[%n]
  %r = scf.forall (%i) in (%tiles) shared_outs(%y = %x) -> !v {
    %at = affine.apply affine_map<(i) -> (i * 3)>(%i)
    %size = affine.min affine_map<(i)[n] -> (-i + n, 3)>(%at)[%n]
    %a = tensor.extract_slice %x[%at] [%size] [1] : !v to !v
    %b = linalg.map ins(%a : !v) outs(%a : !v) (%v: index) {
      %w = affine.max affine_map<(v, i) -> (-v floordiv 2 + v mod 3, i - 9)>(%v, %at)
      linalg.yield %w : index
    }
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %b into %y[%at] [%size] [1] : !v into !v
    }
  }
  return %r : !v
}"""))  # fmt: skip
    x = np.array([-7, 3, 30, 5, -1, 40, 1, 99])
    expected = np.maximum(-x // 2 + x % 3, np.arange(8) // 3 * 3 - 9)
    np.testing.assert_array_equal(program(x, np.array(8)), expected)
