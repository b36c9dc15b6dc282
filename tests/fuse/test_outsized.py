"""Sums over pairs keep their memory linear, and their bits."""

import pytest

import tensmith
from tensmith_dialect import sizes
from tensmith_dialect.text.size_syntax import parse_size
from tests.support.programs import checked_program, launches, module_of

PAIRS = """%own = graph.unsqueeze %x {axes = [1]}; %d = graph.sub %y, %own; %q = graph.mul %d, %d
  %r = graph.reduce_sum %q {axes = [2]}; %flat = graph.squeeze %r {axes = [2]};"""
PULL = "%f = graph.mul %d, %w; %a = graph.reduce_sum %f {axes = [1], keepdims = false};"
BELL = "%n = graph.neg %flat; %k = graph.exp %n;"
# The statements that give the results, their types, and the number of coordinates.
# fmt: off
SUMS = {
    "gravity": (f"%s = graph.add %r, 0.5; %w = graph.rsqrt %s; {PULL} return %a", "[N]x3xf32", 3),
    "nearest": ("%a = graph.argmin %flat {axis = 1}; return %a", "[N]x1xi64", "[D]"),
    "density": (f"{BELL} %a = graph.reduce_sum %k {{axes = [1]}}; return %a", "[N]x1xf32", 2),
    "weighted": (f"{BELL} %a = graph.matmul %k, %m; return %a", "[N]xf32", 2),
    "log-sum-exp": ("%p = graph.reduce_max %flat {axes = [0]}; %c = graph.sub %flat, %p;"
                    "%e = graph.exp %c; %s = graph.reduce_sum %e {axes = [0]}; %l = graph.log %s;"
                    "%a = graph.add %l, %p; return %a", "1x[M]xf32", 3),
    "forces and energy": ("%s = graph.add %r, 0.5; %u = graph.reciprocal %s; %v = graph.mul %u, %u;"
                          f"%w = graph.sub %v, %u; {PULL} %e = graph.reduce_sum %v; return %a, %e",
                          "[N]x3xf32, 1x1x1xf32", 3),
}
# fmt: on


def pairs(body, results, width):
    return module_of(PAIRS + body, results, x=f"[N]x{width}xf32", y=f"[M]x{width}xf32", m="[M]xf32")


def workspace(program):
    needed = parse_size(str(program.plan["workspace_bytes"]))
    return sizes.evaluate(needed, {"N": 50_000, "M": 50_000, "D": 3})


@pytest.mark.parametrize("name", SUMS)
def test_no_pair_is_stored(name, device):
    program = checked_program(pairs(*SUMS[name]), {"N": 11, "M": 37, "D": 5}, device=device)
    assert workspace(program) < 4 << 20


def test_components_of_a_force_share_their_weight():
    body = "".join(
        f"%own{c} = graph.unsqueeze %{c} {{axes = [1]}}; %d{c} = graph.sub %{c}, %own{c};"
        f"%q{c} = graph.mul %d{c}, %d{c};"
        for c in "xy"
    )
    body += "%r = graph.add %qx, %qy; %s = graph.add %r, 0.5; %w = graph.rsqrt %s;"
    for c in "xy":
        body += f"%f{c} = graph.mul %d{c}, %w; %a{c} = graph.reduce_sum %f{c} {{axes = [1]}};"
    module = module_of(f"{body} return %ax, %ay", "[N]x1xf32, [N]x1xf32", x="[N]xf32", y="[N]xf32")
    assert launches(checked_program(module, {"N": 37})) == 1
    assert str(tensmith.run_passes(module, "number-nodes,fuse,fuse-siblings")).count("rsqrt") == 1


def test_fixed_sizes_are_judged_by_the_cache():
    module = pairs(*SUMS["gravity"])
    assert launches(tensmith.compile(module, dims={"N": 50_000, "M": 50_000})) == 1
    assert launches(tensmith.compile(module, dims={"N": 20, "M": 20})) > 1


def test_what_each_of_many_columns_needs_is_stored():
    module = pairs(f"{BELL} %a = graph.matmul %k, %y; return %a", "[N]x[D]xf32", "[D]")
    program = checked_program(module, {"N": 11, "M": 37, "D": 5})
    assert "contraction" in program.plan["launches"][-1]["kernel"]


def test_pairs_that_are_a_result_are_computed_once():
    body = "%a = graph.reduce_min %flat {axes = [1]}; return %flat, %a"
    fused = tensmith.run_passes(pairs(body, "[N]x[M]xf32, [N]x1xf32", 3), "decompose,fuse")
    assert str(fused).count("graph.sub") == 1


def test_a_sum_over_all_pairs_is_still_split_among_threads():
    module = pairs("%a = graph.reduce_sum %flat; return %a", "1x1xf32", 3)
    assert launches(checked_program(module, {"N": 70, "M": 61})) == 2


def test_rows_of_a_table_leave_a_product_its_recipe():
    body = """%e = graph.gather %t, %i; %bag = graph.reduce_sum %e {axes = [1], keepdims = false}
      %a = graph.matmul %bag, %w; return %a"""
    module = module_of(body, "[N]x8xf32", t="121x64xf32", i="[N]x5xi64", w="64x8xf32")
    assert "contraction" in tensmith.compile(module).plan["launches"][-1]["kernel"]


@pytest.mark.parametrize("depth", [2, 12])
def test_moments_of_a_generated_value_compute_it_once(depth, device):
    body = "%v0 = graph.iota {axis = 0} : tensor<[N]xf32>;"
    body += "".join(f"%v{n + 1} = graph.sin %v{n};" for n in range(depth))
    body += f"%q = graph.mul %v{depth}, %v{depth}; %a = graph.reduce_sum %v{depth};"
    module = module_of(
        f"{body} %b = graph.reduce_sum %q; return %a, %b", "1xf32, 1xf32", x="[N]xf32"
    )
    count = 2 if device == "cpu" else 1  # a CPU always takes the blocks, and then their totals
    assert launches(checked_program(module, {"N": 37}, device=device)) == count
