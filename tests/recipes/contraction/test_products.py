"""Each way through a CPU's product has the fixed order's bits, and stays inside its buffers."""

import numpy as np
import pytest

import tensmith
from tensmith.driver import lower_module
from tensmith.options import Options
from tensmith_dialect.types import lanes_in
from tests.support.graphs import Graph
from tests.support.programs import assert_computes, module_of

PLAIN = "%p = graph.matmul %a, %b"
FLIPPED_A = "%t = graph.transpose %a; %p = graph.matmul %t, %b"
FLIPPED_B = "%t = graph.transpose %b; %p = graph.matmul %a, %t"
PARTS = " {schedule = {block_rows = 40, part_rows = 12}}"


@pytest.mark.parametrize(
    ("product", "a", "b", "epilogue", "expected"),
    [
        (PLAIN, "[M]x259", "259x35", "relu", {"write_tiles": True, "pack_a": False}),
        (PLAIN, "[M]x259", "259x35", "tanh", {"write_tiles": False}),
        (PLAIN, "[M]x67", "67x3", "relu", {"tile_vectors": 1, "tile_rows": 8}),
        (PLAIN + PARTS, "[M]x259", "259x[N]", "relu", {"part_rows": 12}),
        (FLIPPED_A + PARTS, "259x[M]", "259x35", "relu", {"pack_a": True}),
        (FLIPPED_B, "[M]x1024", "19x1024", "relu", {"write_tiles": True}),
    ],
)
def test_a_product_at_awkward_sizes(product, a, b, epilogue, expected):
    body = f"{product}; %y = graph.{epilogue} %p; return %y"
    module = module_of(body, "?x?xf32", a=f"{a}xf32", b=f"{b}xf32")
    program = tensmith.compile(module)
    (launch,) = program.plan["launches"]
    assert expected.items() <= launch["schedule"].items()
    for rows in 1, 5, 43:
        assert_computes(program, Graph(module, {}, 0), {"M": rows, "N": 21})


@pytest.mark.parametrize("columns", ["80", "145", "[N]"])
def test_the_last_panel_takes_a_narrow_tile(columns):
    product = PLAIN + " {schedule = {tile_rows = 6, tile_vectors = 4, lanes = 16}}"
    body = f"{product}; %y = graph.add %p, %r; return %y"
    module = module_of(
        body, "?x?xf32", a="[M]x64xf32", b=f"64x{columns}xf32", r=f"[M]x{columns}xf32"
    )
    program = tensmith.compile(module)
    for rows, wide in (5, 3), (43, 16), (7, 17), (31, 80):
        assert_computes(program, Graph(module, {}, 0), {"M": rows, "N": wide})
    lowered = lower_module(module, Options()).functions.values()
    loops = (op for function in lowered for op in function.body.walk() if op.name == "loop.for")
    vectors = {sum(lanes_in(x.type) for x in op.results) // 16 for op in loops}
    assert {24, 6 if columns != "145" else 12} <= vectors


def test_a_gathered_matrix_of_long_rows_is_packed():
    body = "%at = graph.constant dense<[1]> : tensor<1xi64>; %b = graph.gather %all, %at"
    module = module_of(f"{body}; {PLAIN}; return %p", "?x?x?xf32", a="7x3xf32", all="2x3x[N]xf32")
    assert_computes(tensmith.compile(module), Graph(module, {}, 0), {"N": 21})


def test_narrow_weights_are_packed_for_the_narrow_tile():
    module = module_of(f"{PLAIN}; return %p", "?x?xf32", a="[M]x64xf32", b="64x3xf32")
    weights = Graph(module, {}, 0).inputs({"M": 1})["b"]
    program = tensmith.compile(module, constants={"b": weights})
    (packed,), (launch,) = program.executable.constants, program.plan["launches"]
    assert packed.nbytes == 64 * launch["schedule"]["lanes"] * 4


@pytest.mark.parametrize(("rows", "like"), [("M", "512"), ("min(M, 12)", "12")])
def test_open_rows_on_a_gpu_count_as_enough_to_fill_it_unless_they_are_bounded(rows, like):
    def schedule(a, end):
        body = f"""%s = graph.slice %a {{axes = [0], starts = [0], ends = ["{end}"]}}
            %p = graph.matmul %s, %b; return %p"""
        module = module_of(body, "?x?xf32", a=f"{a}x64xf32", b="64x512xf32")
        (launch,) = tensmith.compile(module, device="cuda-sim").plan["launches"]
        return launch["schedule"]

    assert schedule("[M]", rows) == schedule(like, like)


@pytest.mark.parametrize("rows", [1, 12])
def test_a_depth_of_whole_blocks_may_have_none(rows):
    text = f"""
    func.func @main(%a: tensor<{rows}x[K]x256xf32>, %b: tensor<[K]x256x64xf32>)
        -> tensor<{rows}x64xf32> {{
      %x = graph.reshape %a {{shape = [{rows}, -1]}}
      %w = graph.reshape %b {{shape = [-1, 64]}}
      %y = graph.matmul %x, %w
      return %y
    }}"""
    program, ones = tensmith.compile(tensmith.parse(text)), np.ones(2 * 256 * 64, "f")
    for blocks in 2, 0:
        a, b = (np.ndarray(x, "f", ones) for x in ((rows, blocks, 256), (blocks, 256, 64)))
        assert np.array_equal(program(a, b), np.full((rows, 64), 256 * blocks))
