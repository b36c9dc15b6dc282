"""Maps keep their bits, and gather nothing, where rows are narrow or an index divides an axis."""

import re

import numpy as np
import pytest

import tensmith
from tests.support.graphs import Graph
from tests.support.machine_code import llvm_of
from tests.support.programs import assert_computes, module_of

STACK = "%a = graph.neg %x; %b = graph.exp %x; %y = graph.concat %a, %x, %b {axis = 1}"
SHUFFLE = (
    '%a = graph.transpose %x {perm = [2, 0, 3, 1]};%y = graph.reshape %a {shape = ["3*M", "3*N"]}'
)
NARROW = [
    (STACK, "[N]x1xf32", "[N]x3xf32"),
    (STACK, "[N]x2xf64", "[N]x6xf64"),
    (SHUFFLE, "3x3x[M]x[N]xf32", "[3*M]x[3*N]xf32"),
    ("%y = graph.transpose %x", "5x[N]xf32", "[N]x5xf32"),
    ("%y = graph.transpose %x", "3x[N]xcomplex<f32>", "[N]x3xcomplex<f32>"),
    ("%y = graph.transpose %x {perm = [0, 2, 1]}", "[M]x4x[N]xui8", "[M]x[N]x4xui8"),
    ("%y = graph.pad %x {pads = [2, 0, 1, 0]}", "[N]x3xf32", "[N+3]x3xf32"),
    ("%y = graph.transpose %x", "3x[N]xi1", "[N]x3xi1"),
]


def checked(body, argument, result, runs=({"M": 3, "N": 1}, {"M": 2, "N": 3001})):
    module = module_of(f"{body}; return %y", result, x=argument)
    program = tensmith.compile(module)
    for at, dims in enumerate(runs):
        assert_computes(program, Graph(module, {}, at), dims, at_end=at % 2)
    return llvm_of(module)


@pytest.mark.parametrize(("body", "argument", "result"), NARROW)
def test_narrow_rows_are_stored_as_whole_vectors(body, argument, result):
    code = checked(body, argument, result)
    assert re.search(r"store <\d+ x", code) and "shufflevector" in code
    assert "masked.scatter" not in code and not re.search("store (float|i8)", code)
    assert "f64" in argument or "complex" in argument or "masked.gather" not in code


def test_narrow_rows_are_folded_only_at_the_edges():
    body = '%y = graph.pad %x {pads = [0, 2, 0, 0, 2, 0], mode = "reflect"}'
    code = checked(body, "[M]x[N]x3xf32", "[M]x[N+4]x3xf32", [{"M": 3, "N": 3}, {"M": 2, "N": 99}])
    assert "= load <8 x float>" in code and "store <8 x float>" in code


def test_a_tiled_matrix_is_copied_as_one_run():
    body = '%a = graph.broadcast %x {shape = [3, "N", "M"]};'
    body += '%y = graph.reshape %a {shape = ["3*N", "M"]}'
    module = module_of(f"{body}; return %y", "[3*N]x[M]xf32", x="[N]x[M]xf32")
    checked(body, "[N]x[M]xf32", "[3*N]x[M]xf32")
    assert "M*N-8192*$column_block" in str(tensmith.run_passes(module, "decompose,fuse,lower"))


def test_a_row_computes_only_its_own_part_of_a_concat():
    body = "%a = graph.sqrt %x; %b = graph.neg %x; %y = graph.concat %a, %x, %b {axis = 1}"
    code = checked(body, "2x[M]x[N]xf32", "2x[3*M]x[N]xf32")
    assert "llvm.sqrt" in code and not re.search(r"select .* x float>", code)


@pytest.mark.parametrize("columns", [5, 7])
def test_a_few_columns_are_picked_by_shuffles(columns):
    module = module_of(
        "%y = graph.transpose %x; return %y", f"{columns}x[N]xf32", x=f"[N]x{columns}xf32"
    )
    assert_computes(tensmith.compile(module), Graph(module, {}, 0), {"N": 45})
    assert "masked.gather" not in llvm_of(module, "x86-64-v4")


def test_a_scale_for_every_few_columns_leaves_a_transpose_in_tiles():
    body = """%s = graph.slice %x {axes = [1], starts = [0], ends = [1]}
        %g = graph.slice %s {starts = [0], ends = [32], steps = [4]}
        %e = graph.broadcast %g {shape = [8, 4]}; %r = graph.reshape %e {shape = [32, 1]}
        %m = graph.mul %x, %r; %y = graph.transpose %m"""
    code = checked(body, "32x43xf32", "43x32xf32", [{}])
    assert "shufflevector <8 x float>" in code and "store <8 x float>" in code


def test_an_extent_that_shrinks_with_a_size_is_read_inside_its_bounds(device):
    """The estimate of such an extent is negative, and no quotient can be guessed from it."""
    body = """%t = graph.transpose %x {perm = [2, 0, 1]}
    %r = graph.reshape %t {shape = ["2*((W+1) floordiv 2)+6-2*K", 6]}
    %y = graph.add %r, %row; return %y"""
    n = "((W+1) floordiv 2)+3-K"
    module = module_of(body, f"[2*({n})]x6xf64", x=f"2x6x[{n}]xf64", row="6xf64", z="[K]x[W]xf64")
    x = np.arange(72.0).reshape(2, 6, 6)
    y = tensmith.compile(module, device=device)(x, np.zeros(6), np.zeros((1, 7)))
    assert np.array_equal(y, x.transpose(2, 0, 1).reshape(12, 6))
