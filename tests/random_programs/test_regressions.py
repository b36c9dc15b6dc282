"""The smallest program of each kind that random ones have shown wrong."""

import numpy as np
import pytest

import tensmith
from tensmith.analysis.kernel import Kernel
from tensmith.driver import lower_module
from tensmith.lower.schedules import schedule_of
from tensmith.options import Options
from tensmith.passes.manager import run_steps
from tensmith.pipeline import PIPELINE
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.programs import module_of


def test_lowered_text_compiles_once_a_size_from_a_value_is_fixed():
    module = tensmith.parse("""
        func.func @main(%x: tensor<[M]xf32>, %n: tensor<i64> {graph.size = "N"})
            -> tensor<[N]xf32> {
          %y = graph.slice %x {starts = [0], ends = ["N"]}
          return %y
        }""")
    lowered = tensmith.parse(str(lower_module(module, Options(dims={"N": 2}))))
    assert tensmith.compile(lowered)(np.float32([1, 2, 3]), 2).tolist() == [1, 2]
    fixed = tensmith.compile(tensmith.parse(str(lower_module(module, Options()))), dims={"N": 2})
    assert fixed(np.float32([1, 2, 3]), 2).tolist() == [1, 2]


def assert_text_runs_on_a_gpu(module, after, bound=()):
    inputs = Graph(module, {}, 0).inputs({})
    constants = {name: inputs.pop(name) for name in bound}
    outcomes = run_steps(module, PIPELINE, Options(machine="sm_80", constants=constants))
    text = next(str(outcome.module) for outcome in outcomes if outcome.name == after)
    got, expected = (
        tensmith.compile(source, device="cuda-sim", constants=constants).run(inputs)
        for source in (tensmith.parse(text), module)
    )
    assert_same_bits(got, expected)


@pytest.mark.parametrize("after", ["store-narrow", "lower"])
def test_a_node_that_ran_on_the_host_may_leave_a_view_for_the_gpu(after):
    body = "%y = graph.conv %x, %w; %z = graph.add %y, %r; return %z, %y"
    types = {"x": "2x6x5xf32", "w": "2x6x3xf32", "r": "f32"}
    assert_text_runs_on_a_gpu(module_of(body, "2x2x3xf32, 2x2x3xf32", **types), after, "xw")


@pytest.mark.parametrize("after", ["store-narrow", "hoist-constants", "fuse", "lower"])
def test_a_node_with_a_hoisted_part_cannot_claim_the_hosts_capsule(after):
    """Its filters are laid out on the host, but it runs on the GPU."""
    types = {"x": "1x32x6x6xf32", "w": "32x32x3x3xf32"}
    module = module_of("%y = graph.conv %x, %w; return %y", "1x32x4x4xf32", **types)
    constants = {"w": np.ones((32, 32, 3, 3), np.float32)}
    outcomes = list(run_steps(module, PIPELINE, Options(machine="sm_80", constants=constants)))
    assert "@setup" in str(outcomes[-1].module)
    text = next(str(outcome.module) for outcome in outcomes if outcome.name == after)
    edited = tensmith.parse(text.replace("generated/cuda/conv", "generated/cpu/conv"))
    with pytest.raises(tensmith.CompileError, match="it runs on the device 'cpu', not 'cuda'"):
        tensmith.compile(edited, device="cuda-sim", constants=constants)


def test_masked_attention_on_tensor_cores_passes_the_check_for_races():
    body = "%y = graph.attend %s, %v, %mask; return %y"
    module = module_of(body, "16x8xf16", s="16x4xf16", v="4x8xf16", mask="16x4xi1")
    assert_text_runs_on_a_gpu(module, "lower")


def test_an_infinite_activation_makes_a_quantized_product_nan(device):
    body = '%y = graph.quantized_matmul %x, %c, %s {format = "q8_0", columns = 32}; return %y'
    module = module_of(body, "2x32xf32", x="2x32xf32", c="1x1x8x32x4xui8", s="1x1x2x32xui8")
    inputs = Graph(module, {}, 0).inputs({})
    inputs["s"][:] = 0x3C
    inputs["x"][:, 3] = np.inf, -np.inf
    inputs["x"][:, 4] = np.inf
    assert np.isnan(tensmith.compile(module, device=device).run(inputs)).all()


def test_a_tree_refuses_its_threads_before_lowering():
    """Or a search over schedules would take them for legal."""
    body = "%d, %i = graph.neighbor %p, %q {k = 1}; return %d"
    module, options = (
        module_of(body, "[N]x1xf32", p="1000x1xf32", q="[N]x1xf32"),
        Options(machine="sm_80"),
    )
    fused = next(x.module for x in run_steps(module, PIPELINE, options) if x.name == "fuse")
    kernels = (Kernel.of(op) for op in fused.entry.body.ops if op.name == "kernel.compute")
    tree = next(kernel for kernel in kernels if kernel.family == "build_tree")
    with pytest.raises(tensmith.CompileError, match="power of two"):
        schedule_of(tree, options.target, {"threads": 96})


@pytest.mark.parametrize("dims", [{}, {"A": 0, "B": 2**22, "W": 0}, {"A": 2, "B": 9, "W": 0}])
def test_rows_of_empty_tensors_do_not_correspond_through_a_reshape(dims):
    """What is the same along a row is read before the row's loop, even if that has no steps."""
    body = """%b = graph.broadcast %y {shape = ["A", "W"]}
        %r = graph.reshape %b {shape = ["B", "W"], allowzero = true}
        %p = graph.mul %r, %z
        %s = graph.reduce %p {kind = "sum", axes = [1]}
        return %s"""
    module = module_of(body, "[B]x1xf32", y="[A]x1xf32", z="[B]x[W]xf32")
    fused = tensmith.run_passes(module, "bind,fuse", dims=dims)
    y, z = np.ones((dims.get("A", 0), 1), "f"), np.ones((dims.get("B", 2**22), 0), "f")
    assert not tensmith.compile(fused)(y, z).any()


@pytest.mark.parametrize("profile", ["default", "reproducible"])
@pytest.mark.parametrize("element", ["ui16", "f64"])
def test_attention_takes_scores_that_were_summed_in_another_type(element, profile, device):
    body = """%s = graph.matmul %q, %k
        %f = graph.cast %s {to = f32}
        %p = graph.softmax %f
        %y = graph.matmul %p, %v
        return %y"""
    module = module_of(body, "5x8xf32", q=f"5x3x{element}", k=f"3x7x{element}", v="7x8xf32")
    inputs = Graph(module, {}, 0).inputs({})
    got = tensmith.compile(module, profile=profile, device=device).run(inputs)
    np.testing.assert_allclose(got, tensmith.interpret(module, inputs), 1e-5, 1e-6)


def test_a_vector_whose_lanes_take_a_few_elements_in_turn(device):
    body = '%y = graph.pad %x {pads = [0, 29], mode = "wrap"}; return %y'
    program = tensmith.compile(module_of(body, "32xui8", x="3xui8"), device=device)
    assert program(np.uint8([5, 6, 7])).tolist() == [5, 6, 7] * 10 + [5, 6]


@pytest.mark.parametrize("length", [2, 3, 40])
def test_a_row_is_written_although_the_runs_that_it_is_read_in_are_empty(length):
    module = tensmith.parse("""
    func.func @main(%x: tensor<5x[A]xf64>) -> tensor<[A]xf64> {
      %inner = graph.pad %x {pads = [-1, -1], axes = [1]}
      %flat = graph.reshape %inner {shape = ["5*A-10"], allowzero = true}
      %long = graph.pad %flat {pads = [0, "A"]}
      %cut = graph.slice %long {starts = [0], ends = ["A"]}
      %y = graph.add %cut, 7.0
      return %y
    }""")
    x = np.arange(5.0 * length).reshape(5, length)
    expected = np.pad(x[:, 1:-1].ravel(), (0, length))[:length] + 7
    np.testing.assert_array_equal(tensmith.compile(module)(x), expected)


def test_a_loop_that_shuffles_its_state_ever_further_compiles():
    module = tensmith.parse("""
    func.func @main(%x: tensor<3x16x8xf32>, %n: tensor<i64>) -> tensor<3x16x8xf32> {
      %y = graph.for %i to %n iter_args(%u = %x) {
        %narrow = graph.pad %u {pads = [0, -2], axes = [2], mode = "wrap"}
        %tall = graph.pad %narrow {pads = [0, 9], axes = [1], mode = "edge"}
        %flat = graph.reshape %tall {shape = [450]}
        %cut = graph.slice %flat {starts = [0], ends = [384]}
        %next = graph.reshape %cut {shape = [3, 16, 8]}
        graph.yield %next
      }
      return %y
    }""")
    inputs = {"x": np.arange(384, dtype="f").reshape(3, 16, 8), "n": np.array(2)}
    expected = tensmith.interpret(module, inputs)
    np.testing.assert_array_equal(tensmith.compile(module)(**inputs), expected)


def test_a_loop_in_place_is_not_shared_by_a_cluster():
    module = tensmith.parse("""
    func.func @main(%x: tensor<1xf32> {graph.donate = 0}) -> tensor<1xf32> {
      %y = graph.for %i to 100 iter_args(%u = %x) {
        %v = graph.mul %u, %u
        graph.yield %v
      }
      return %y
    }""")
    text = str(
        tensmith.run_passes(
            module,
            "name-steps,number-nodes,select-capsules,group-kernels,fuse-loops,fuse,write-in-place,schedule",
            target="sm_80",
        )
    )
    stated = text.replace("clusters = false", "clusters = true")
    with pytest.raises(tensmith.CompileError, match="reads what it writes"):
        tensmith.compile(tensmith.parse(stated), device="cuda-sim")


def test_a_loop_whose_update_is_always_empty():
    module = tensmith.parse("""
    func.func @main(%all: tensor<[N]xf32>, %n: tensor<i64>) -> tensor<[min(1, N)]xf32> {
      %x = graph.slice %all {starts = [0], ends = [1], axes = [0]}
      %y = graph.for %i to %n iter_args(%u = %x) {
        %next = graph.add %i, 1
        graph.bind_size %next {name = "K"}
        %rest = graph.slice %x {starts = ["min(K, min(1, N))"], ends = ["min(1, N)"], axes = [0]}
        %twice = graph.add %rest, %rest
        %start = graph.size {of = "min(K, min(1, N))"}
        %v = graph.dynamic_update %u, %twice, %start
        graph.yield %v
      }
      return %y
    }""")
    assert tensmith.compile(module)(np.float32([5, 6]), np.array(3)).tolist() == [5]


def test_a_zeroed_row_on_tensor_cores_takes_no_infinite_value():
    module = tensmith.parse("""
    func.func @main(%s: tensor<5x63xf16>, %v: tensor<63x12xf16>, %m: tensor<5x63xi1>)
        -> tensor<5x12xf16> {
      %y = graph.attend %s, %v, %m {zero_nan_rows = true}
      return %y
    }""")
    s, v = np.zeros((5, 63), np.float16), np.ones((63, 12), np.float16)
    s[1], v[7, 2] = np.nan, np.inf
    inputs = {"s": s, "v": v, "m": np.ones((5, 63), bool)}
    got = tensmith.compile(module, device="cuda-sim", target="sm_80")(**inputs)
    assert got.tobytes() == tensmith.interpret(module, inputs).tobytes()


def test_attention_whose_scores_are_the_same_for_all_keys():
    module = tensmith.parse("""
    func.func @main(%q: tensor<9x4xf32>, %v: tensor<12x5xf32>, %m: tensor<9x12xi1>)
        -> tensor<9x5xf32> {
      %k = graph.iota : tensor<4x12xf32>
      %s = graph.matmul %q, %k
      %scaled = graph.div %s, 3.0
      %masked = graph.select %m, %scaled, -1.0
      %p = graph.softmax %masked
      %y = graph.matmul %p, %v
      return %y
    }""")
    rng = np.random.default_rng(0)
    inputs = {"q": rng.random((9, 4), "f"), "v": rng.random((12, 5), "f"), "m": np.tri(9, 12) > 0}
    got = tensmith.compile(module, profile="reproducible")(**inputs)
    np.testing.assert_allclose(got, tensmith.interpret(module, inputs), rtol=1e-5)


def test_rows_that_are_narrow_but_not_fixed():
    module = tensmith.parse("""
    func.func @main(%x: tensor<[N]x4xf32>, %at: tensor<i64>) -> tensor<[N]x4xf32> {
      %few = graph.iota : tensor<[N]x[min(4, N)]xf32>
      %y = graph.dynamic_update %x, %few, %at {axis = 1}
      return %y
    }""")
    y = tensmith.compile(module)(np.ones((3, 4), "f"), np.array(1))
    assert y.tolist() == [[1, row, row, row] for row in range(3)]


def test_a_convolution_whose_image_narrows_as_a_size_grows():
    module = tensmith.parse("""
    func.func @main(%x: tensor<1x32x13x8xf32>, %w: tensor<64x32x3x3xf32>, %n: tensor<[N]xi1>)
        -> tensor<1x64x11x[6-min(8, N)]xf32> {
      %rest = graph.slice %x {starts = ["min(8, N)"], ends = [8], axes = [3]}
      %y = graph.conv %rest, %w
      return %y
    }""")
    x, w = np.ones((1, 32, 13, 8), "f"), np.ones((64, 32, 3, 3), "f")
    y = tensmith.compile(module)(x, w, np.zeros(2, bool))
    np.testing.assert_array_equal(y, np.full((1, 64, 11, 4), 288))
