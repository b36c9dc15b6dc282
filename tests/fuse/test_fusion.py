"""What ends up in one kernel. Every program here is also checked for its bits."""

from pathlib import Path

import numpy as np
import pytest

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.programs import at_least_sizes, checked_program, launches, module_of

WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"
SUM = 'kind = "sum"'


def kernels_of(module):
    """For each kernel, the names of its ops."""
    fused = tensmith.run_passes(module, "decompose,cse,fuse")
    kernels = (op for op in fused.entry.body.ops if op.name == "kernel.compute")
    return [[inner.name.partition(".")[2] for inner in op.regions[0].ops] for op in kernels]


# fmt: off
ONE_KERNEL = {
    "chain": ("%a = graph.exp %x; %b = graph.mul %a, %y; %c = graph.add %a, %b", "[N]x6xf32"),
    "views": ("%a = graph.transpose %x; %b = graph.reshape %a {shape = [2, 3, -1]};"
              "%s = graph.slice %b {axes = [1], starts = [2], ends = [0], steps = [-1]};"
              "%c = graph.tanh %s", "2x2x[N]xf32"),
    "pieces": ("%a = graph.exp %x; %b = graph.concat %a, %y {axis = 1};"
               "%c = graph.pad %b {pads = [1, 0, 0, 2]}", "[N+1]x14xf32"),
    "reduction": (f"%a = graph.mul %x, %y; %b = graph.reduce %a {{{SUM}, axes = [1]}};"
                  "%c = graph.exp %b", "[N]x1xf32"),
    "leading-softmax": ("%a = graph.add %x, %y; %c = graph.softmax %a {axis = 0}", "[N]x6xf32"),
    "argmax": ('%c = graph.reduce %x {kind = "argmax", axes = [1]}', "[N]x1xi64"),
    "layer-norm": ("%a = graph.add %x, %y; %b = graph.layer_norm %a; %c = graph.relu %b",
                   "[N]x6xf32"),
    "matmul": ("%a = graph.relu %x; %t = graph.transpose %y; %b = graph.neg %t;"
               "%p = graph.matmul %a, %b; %g = graph.gelu %p; %c = graph.transpose %g",
               "[N]x[N]xf32"),
}
# fmt: on


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_launch(name, device):
    body, result = ONE_KERNEL[name]
    module = module_of(f"{body}; return %c", result, x="[N]x6xf32", y="[N]x6xf32")
    program = checked_program(module, {"N": 19}, device=device)
    assert (launches(program), at_least_sizes(program.plan["workspace_bytes"])) == (1, 0)


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_80"])
@pytest.mark.parametrize(
    ("workload", "count"), [("softmax", 1), ("layer_norm", 1), ("pointwise", 1), ("ffn", 2)]
)
def test_launches_of_workloads(workload, count, target):
    passes = "inline,bind,canonicalize,decompose,split-reductions,cse,fuse"
    fused = tensmith.run_passes(WORKLOADS / f"{workload}.mlir", passes, target=target)
    assert [op.name for op in fused.entry.body.ops].count("kernel.compute") == count


def test_an_activation_between_products_is_the_first_ones_epilogue():
    body = "%a = graph.matmul %x, %x; %b = graph.relu %a; %c = graph.matmul %b, %x; return %c"
    first, second = kernels_of(module_of(body, "8x8xf32", x="8x8xf32"))
    assert "relu" in first and "relu" not in second


def test_costly_work_is_not_repeated_along_a_broadcast():
    body = "%a = graph.exp %row; %b = graph.add %x, %a; return %b"
    assert kernels_of(module_of(body, "9x8xf32", x="9x8xf32", row="8xf32")) == [
        ["read", "exp", "write"],
        ["read", "read", "add", "write"],
    ]


def test_a_value_that_two_kernels_need_is_computed_once():
    body = "%a = graph.exp %x; %b = graph.neg %a; %c = graph.abs %a; return %b, %c"
    kernels = kernels_of(module_of(body, "8xf32, 8xf32", x="8xf32"))
    assert sum(kernel.count("exp") for kernel in kernels) == 1


def test_every_result_is_an_array_of_its_own():
    module = module_of("%a = graph.neg %x; return %x, %a, %a", "3xf32, 3xf32, 3xf32", x="3xf32")
    x = np.float32([1, 2, 3])
    results = tensmith.compile(module)(x)
    assert_same_bits(results, (x, -x, -x))
    assert len({array.ctypes.data for array in (x, *results)}) == 4


def test_weights_are_packed_once():
    body = "%t = graph.transpose %w; %s = graph.tanh %t; %y = graph.matmul %x, %s; return %y"
    module = module_of(body, "[M]x37xf32", x="[M]x20xf32", w="37x20xf32")
    program = checked_program(module, {"M": 9}, bound=["w"])
    (packed,) = program.executable.constants
    panels, depth, width = packed.shape
    assert (launches(program), depth, panels) == (1, 20, -(-37 // width))


def test_the_workspace_holds_only_what_is_live():
    steps = "".join(f"%v{n + 1} = graph.matmul %v{n}, %w;" for n in range(6))
    program = checked_program(
        module_of(f"{steps} return %v6", "16x4xi32", v0="16x4xi32", w="4x4xi32")
    )
    assert (launches(program), program.plan["workspace_bytes"]) == (6, 2 * 16 * 4 * 4)


@pytest.mark.parametrize("length", [0, 1, 4096, 5 * 4096 + 1])
def test_a_whole_tensors_sum_is_split_and_keeps_its_bits(length, device):
    body = f"%a = graph.mul %x, %x; %b = graph.reduce %a {{{SUM}}}; return %b"
    module = module_of(body, "1xf32", x="[N]xf32")
    program = checked_program(module, {"N": length}, device=device)
    assert len(program.plan["launches"]) == (2 if device == "cpu" else 3)  # one for short calls
    assert launches(checked_program(module, {"N": length}, device=device, dims={"N": length})) == 1


def test_a_sum_in_one_huge_block_is_not_padded_to_it():
    body = f"%y = graph.reduce %x {{{SUM}, block = 10000000}}; return %y"
    assert launches(checked_program(module_of(body, "1xf32", x="[N]xf32"), {"N": 100})) == 1


def test_views_after_a_product_keep_their_indices_short():
    shuffle = (
        "%a{0} = graph.reshape %v{0} {{shape = [6, 35]}}; %b{0} = graph.transpose %a{0};"
        "%c{0} = graph.reshape %b{0} {{shape = [10, 21]}}; %v{1} = graph.transpose %c{0};"
    )
    body = "%v0 = graph.matmul %x, %w;" + "".join(shuffle.format(n, n + 1) for n in range(4))
    module = module_of(f"{body} return %v4", "21x10xf32", x="21x3xf32", w="3x10xf32")
    assert len(str(tensmith.run_passes(module, "fuse"))) < 20_000
    checked_program(module)


def test_an_empty_product_can_take_any_empty_shape():
    body = "%p = graph.matmul %x, %w; %y = graph.reshape %p {shape = [2, 0], allowzero = true}"
    checked_program(module_of(f"{body}; return %y", "2x0xi32", x="2x2x3xi32", w="3x0xi32"))


def test_work_on_a_gathers_source_fuses_behind_the_index():
    body = "%e = graph.exp %x; %g = graph.gather %e, %i; %y = graph.gather %g, %i; return %y"
    module = module_of(body, "20xf32", x="20xf32", i="20xi32")
    assert launches(checked_program(module)) == 2  # the first checks the indices


# fmt: off
UNREAD = {
    "sliced-off": ("%y = graph.slice %g {starts = [0], ends = [1]}", "1xf32"),
    "all-sliced-off": ("%y = graph.slice %g {starts = [0], ends = [0]}", "0xf32"),
    "other-piece": ("%c = graph.concat %x, %g {axis = 0};"
                    "%y = graph.slice %c {starts = [0], ends = [2]}", "2xf32"),
    "contracted": ("%r = graph.unsqueeze %x {axes = [1]}; %y = graph.matmul %g, %r", "1xf32"),
}
# fmt: on


@pytest.mark.parametrize("name", UNREAD)
def test_a_bad_index_raises_whatever_was_fused(name, device):
    body, result = UNREAD[name]
    module = module_of(f"%g = graph.gather %x, %i; {body}; return %y", result, x="3xf32", i="3xi32")
    x, good, bad = np.float32([1, 2, 3]), np.int32([0, 1, -3]), np.int32([0, 1, 3])
    for source in module, tensmith.run_passes(module, "decompose,fuse"):
        program = tensmith.compile(source, device=device)
        with pytest.raises(tensmith.InputError, match="out of range"):
            program(x, bad)
        assert_same_bits(program(x, good), tensmith.interpret(module, {"x": x, "i": good}))


def test_a_gathered_row_in_a_matmuls_epilogue():
    body = "%r = graph.gather %x, 1; %p = graph.matmul %h, %w; %y = graph.add %r, %p; return %y"
    module = module_of(body, "[N]x5xf32", x="[T]x[N]x5xf32", h="[N]x5xf32", w="5x5xf32")
    checked_program(module, {"T": 2, "N": 7})


def test_a_reduction_may_stand_before_attentions_scores():
    body = """%s = graph.matmul %q, %k; %p = graph.softmax %s
      %peak = graph.reduce %m {kind = "max", axes = [1]}; %w = graph.mul %peak, %p
      %y = graph.matmul %w, %v; return %y"""
    module = module_of(body, "4x8xf32", q="4x8xf32", k="8x6xf32", v="6x8xf32", m="4x6xf32")
    assert launches(checked_program(module)) == 1


def test_a_product_is_not_stored_transposed_for_the_sake_of_a_scale():
    body = """%p = graph.matmul %x, %w; %t = graph.transpose %p; %k = graph.mul %t, 0.5
      %y = graph.matmul %x, %k; return %y"""
    program = checked_program(module_of(body, "9x9xf32", x="9x20xf32", w="20x20xf32"))
    assert program.plan["launches"][0]["result"] == "tensor<9x20xf32>"


@pytest.mark.parametrize(
    ("inner", "count"),
    [("graph.mul %x, %x", 1), ('graph.stencil %x {kind = "laplacian"}', 2), ("graph.exp %x", 2)],
)
def test_a_stencil_repeats_only_a_cheap_operand(inner, count, device):
    body = f'%a = {inner}; %y = graph.stencil %a {{kind = "laplacian"}}; return %y'
    module = module_of(body, "[N]x[M]xf32", x="[N]x[M]xf32")
    assert launches(checked_program(module, {"N": 5, "M": 19}, device=device)) == count


def test_the_interior_of_a_stencil_of_a_stencil_is_one_kernel(device):
    body = """%a = graph.stencil %x {kind = "laplacian"}; %b = graph.stencil %a {kind = "laplacian"}
      %y = graph.slice %b {starts = [2, 2], ends = ["N+2", "M+2"]}; return %y"""
    module = module_of(body, "[N]x[M]xf32", x="[N+4]x[M+4]xf32")
    assert launches(checked_program(module, {"N": 5, "M": 19}, device=device)) == 1


def test_a_stencils_interior_has_no_conditions():
    body = """%s = graph.stencil %x {kind = "laplacian"}
      %y = graph.slice %s {starts = [1], ends = [-1]}; return %y"""
    module = module_of(body, "[max(N-2,0)]xf32", x="[N]xf32")
    assert "where" not in str(
        tensmith.run_passes(module, "decompose,fuse,verify-legality{strict=1}")
    )
    for length in 0, 2, 3, 21:
        checked_program(module, {"N": length})


def test_zeros_that_two_ops_update_are_not_copied():
    body = """%z = graph.constant dense<0.0> : tensor<[N+3]xf32>
      %a = graph.dynamic_update %z, %x, 1; %b = graph.dynamic_update %z, %x, 3; return %a, %b"""
    program = checked_program(module_of(body, "[N+3]xf32, [N+3]xf32", x="[N]xf32"), {"N": 9})
    assert not any(launch["copy"] for launch in program.plan["launches"])
