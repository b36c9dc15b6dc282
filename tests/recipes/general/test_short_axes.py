"""Sums and products whose inner axes are short, with vectors along a long one."""

import pytest

import tensmith
from tensmith.backends.registry import target_for
from tensmith.driver import lower_module
from tensmith.options import Options
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.oracle import expected_bits
from tests.support.programs import assert_computes, module_of

DISTANCES = module_of(
    "%u = graph.unsqueeze %x {axes = [1]}; %d = graph.sub %u, %y; %e = graph.mul %d, %d;"
    "%s = graph.reduce_sum %e {axes = [2], keepdims = false}; return %s",
    "[N]x[M]xf32",
    x="[N]x[D]xf32",
    y="[M]x[D]xf32",
)
ROWS = module_of(
    "%s = graph.reduce_sum %x {axes = [1], keepdims = false};"
    "%a = graph.argmin %x {axis = 1, keepdims = false}; return %s, %a",
    "[N]xf64, [N]xi64",
    x="[N]x[D]xf64",
)
PRODUCTS = module_of(
    "%c = graph.matmul %a, %b; return %c",
    "[N]x[M]x[D]xf32",
    a="[N]x[M]x[D]xf32",
    b="[N]x[D]x[D]xf32",
)
EDGES = (1, 3, 8, 9, 24, 25, 33, 128, 129)


def check(module, runs, **options):
    program = tensmith.compile(module, **options)
    for at, dims in enumerate(runs):
        assert_computes(program, Graph(module, {}, at), dims, at_end=at % 2)


def test_a_length_that_the_call_gives_has_the_same_bits_on_both_sides_of_each_edge():
    check(DISTANCES, [{"N": 3, "M": m, "D": d} for m in (2, 3, 130) for d in (0, *EDGES)])
    check(DISTANCES, [{"N": 70, "M": 600, "D": 3}])
    check(ROWS, [{"N": n, "D": d} for n in (1, 45) for d in EDGES])
    check(PRODUCTS, [{"N": n, "M": 3, "D": d} for n in (2, 37) for d in (0, 1, 3, 8, 9)])


@pytest.mark.parametrize("length", [3, 5, 20])
def test_a_fixed_length(length):
    check(DISTANCES, [{"N": 3, "M": 85, "D": length}], dims={"D": length})
    check(ROWS, [{"N": 45, "D": length}], dims={"D": length})
    check(PRODUCTS, [{"N": 37, "M": 3, "D": length}], dims={"M": 3, "D": length})


@pytest.mark.parametrize("module", [ROWS, PRODUCTS], ids=["rows", "products"])
def test_on_a_gpu_many_short_rows_take_a_thread_each(module):
    program = tensmith.compile(module, device="cuda-sim")
    for rows, length in (300, 3), (300, 8), (2, 3), (5, 9):
        inputs = Graph(module, {}, 0).inputs({"N": rows, "M": 2, "D": length})
        assert_same_bits(program.run(inputs), expected_bits(module, inputs))


def lowered(module, target="haswell", **dims):
    return str(tensmith.run_passes(module, "bind,decompose,fuse,lower", target=target, dims=dims))


def test_short_rows_are_turned_once_for_many_rows_and_long_ones_are_left_alone():
    assert "%kept" in lowered(DISTANCES) and "%chains" in lowered(DISTANCES)
    assert "%kept" in lowered(DISTANCES, D=8) and "%totals" not in lowered(DISTANCES, D=8)
    assert "%kept" not in lowered(DISTANCES, D=500)


def test_a_row_is_turned_only_for_enough_columns_and_rows():
    def is_turned(**dims):
        return "%kept" in lowered(DISTANCES, **dims)

    assert is_turned(N=100, M=100, D=64)
    assert not is_turned(N=20, M=20, D=64) and not is_turned(N=2, M=1000, D=64)


def test_small_products_take_no_tiles():
    assert "%sums" not in lowered(PRODUCTS, N=100, M=3, D=3)
    assert "%sums" in lowered(PRODUCTS, N=100, M=3, D=30)
    assert "loop.barrier" not in lowered(PRODUCTS, "sm_80", N=999, M=3, D=3)


def test_an_empty_row_with_a_long_axis_is_not_short(device):
    """What is kept along the long axis would overrun its table."""
    body = """%r = graph.sqrt %s; %u = graph.unsqueeze %r {axes = [2]}; %p = graph.mul %x, %u;
        %y = graph.reduce_sum %p {axes = [1, 2], keepdims = false}; return %y"""
    module = module_of(body, "[N]xf32", s="[N]x[B]xf32", x="[N]x[B]x[A]xf32")
    lowered = lower_module(module, Options(machine=target_for(device, None)))
    tensmith.run_passes(lowered, "verify-legality", target=target_for(device, None))
    sizes = (70, 3000, 0), (70, 0, 3000), (300, 2, 3)
    check(module, [dict(zip("NBA", each, strict=True)) for each in sizes], device=device)
