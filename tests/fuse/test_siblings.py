"""Which kernels join into one with several results. Every program is also checked for its bits."""

import numpy as np
import pytest

import tensmith
from tensmith.fuse.merging import Merge
from tests.support import state
from tests.support.programs import at_least_sizes, checked_program, launches, module_of
from tests.support.state import assert_like_interpreter, ramp

FULL, ROWS = "[N]x[M]xf32", "[N]x1xf32"
SUM, ALL = 'graph.reduce {} {{kind = "sum", axes = [1]}}', 'graph.reduce {} {{kind = "sum"}}'
# The statements that give %a and %b, their types, and the number of launches.
# fmt: off
CASES = {
    "one input": ("%a = graph.exp %x; %b = graph.neg %x", FULL, FULL, 1),
    "one producer": ("%e = graph.exp %x; %a = graph.abs %e; %b = graph.mul %e, %y", FULL, FULL, 1),
    "a result that is used": ("%a = graph.exp %x; %b = graph.compare %a, %y {kind = \"lt\"}",
                              FULL, "[N]x[M]xi1", 1),
    "a reshaped result": ("%a = graph.exp %x; %n = graph.neg %a;"
                          "%b = graph.reshape %n {shape = [-1]}", FULL, "[M*N]xf32", 1),
    "two stencils": ('%a = graph.stencil %x {kind = "laplacian", axes = [0]};'
                     '%b = graph.stencil %x {kind = "laplacian", axes = [1]}', FULL, FULL, 1),
    "centred and centre": (f"%b = {SUM.format('%x')}; %a = graph.sub %x, %b", FULL, ROWS, 1),
    "two moments": (f"%q = graph.mul %x, %x; %a = {SUM.format('%x')}; %b = {SUM.format('%q')}",
                    ROWS, ROWS, 1),
    "two whole sums": (f"%q = graph.mul %x, %x; %a = {ALL.format('%x')}; %b = {ALL.format('%q')}",
                       "1x1xf32", "1x1xf32", 2),
    "terms and their sum": (f"%a = graph.exp %x; %b = {SUM.format('%a')}", FULL, ROWS, 1),
    "a sum and its root": (f"%a = {SUM.format('%x')}; %b = graph.sqrt %a", ROWS, ROWS, 1),
    "residual and norm": ("%a = graph.add %x, %y; %b = graph.layer_norm %a", FULL, FULL, 1),
    "nothing in common": ("%a = graph.exp %x; %b = graph.neg %y", FULL, FULL, 2),
    "rows and columns": (f'%a = {SUM.format("%x")}; %b = graph.reduce_max %x {{axes = [0]}}',
                         ROWS, "1x[M]xf32", 2),
    "a transposed result": ("%a = graph.exp %x; %b = graph.transpose %a", FULL, "[M]x[N]xf32", 2),
    "another cell": ('%a = graph.exp %x; %b = graph.stencil %a {kind = "laplacian"}',
                     FULL, FULL, 2),
    "a kernel between": ('%a = graph.exp %x; %s = graph.cumsum %a {axis = 0}; %t = graph.cumsum %s;'
                         "%m = graph.materialize %t; %b = graph.add %a, %m", FULL, FULL, 4),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_launches(name, device):
    body, a, b, count = CASES[name]
    module = module_of(f"{body}; return %a, %b", f"{a}, {b}", x=FULL, y=FULL)
    program = checked_program(module, {"N": 5, "M": 37}, device=device)
    if name == "two whole sums" and device != "cpu":  # only a long call takes them in blocks
        count = 1
    assert launches(program) == count
    assert count > 1 or at_least_sizes(program.plan["workspace_bytes"]) == 0


def test_rows_without_elements_still_get_their_sums(device):
    body, a, b, _ = CASES["centred and centre"]
    module = module_of(f"{body}; return %a, %b", f"{a}, {b}", x=FULL)
    checked_program(module, {"N": 3, "M": 0}, device=device)


def test_gathers_share_their_position():
    body = (
        "%a = graph.gather %x, %i; %g = graph.gather %y, %i; %b = graph.add %a, %g; return %a, %b"
    )
    module = module_of(body, "[E]xf32, [E]xf32", x="[E]xf32", y="[E]xf32", i="[E]xi32")
    assert launches(checked_program(module, {"E": 121})) == 2  # the first checks the indices


def test_a_product_keeps_its_recipe():
    body = "%a = graph.matmul %x, %x; %b = graph.neg %a; return %a, %b"
    program = checked_program(module_of(body, "9x9xf32, 9x9xf32", x="9x9xf32"))
    assert "contraction" in program.plan["launches"][0]["kernel"]


def test_many_siblings_are_joined_a_few_at_a_time():
    body = "".join(f"%v{n} = graph.add %x, {n + 1}.0;" for n in range(20))
    returned = ", ".join(f"%v{n}" for n in range(20))
    module = module_of(f"{body} return {returned}", ", ".join(["9xf32"] * 20), x="9xf32")
    assert launches(checked_program(module)) == 3


# The statements that give the next %u and %v, and for each launch whether it writes in place.
STEPS = {
    "each from both": ("%p = graph.add %u, %v; %q = graph.sub %v, %u", [True]),
    "one from the other": ("%p = graph.add %u, %v; %q = graph.sub %v, %p", [True]),
    "each from itself": ("%p = graph.add %u, 1.0; %q = graph.neg %v", [True]),
    "from neighbours": (
        '%s = graph.stencil %v {kind = "laplacian"}; %p = graph.add %u, %s; %q = graph.neg %v',
        [True, True],
    ),
}


@pytest.mark.parametrize("name", ["one from the other", "each from itself", "from neighbours"])
def test_donated_state_stays_in_place(name, device):
    body, _ = STEPS[name]
    arguments = "%u: <[N]xf32> {graph.donate = 0}, %v: <[N]xf32> {graph.donate = 1}"
    module = state.module_of(arguments, "<[N]xf32>, <[N]xf32>", f"{body}; return %p, %q")
    program = tensmith.compile(module, device=device)
    assert_like_interpreter(module, program, ramp(37), -2 * ramp(37))
    assert all(launch["in_place"] and not launch["copy"] for launch in program.plan["launches"])


@pytest.mark.parametrize("name", STEPS)
def test_the_yields_of_a_step(name, device):
    body, expected = STEPS[name]
    loop = f"""%y:3 = graph.for %i to 3 iter_args(%u = %a, %v = %b, %w = %c) {{
      %r = graph.cumsum %w; {body}; graph.yield %p, %q, %r }}; return %y#0, %y#1, %y#2"""
    types = "<[N]xf32>, <[N]xf32>, <5xf32>"
    module = state.module_of("%a: <[N]xf32>, %b: <[N]xf32>, %c: <5xf32>", types, loop)
    program = tensmith.compile(state.with_host_loops(module), device=device)
    assert_like_interpreter(module, program, ramp(37), -2 * ramp(37), ramp(5))
    step = (program.plan["launches"][at] for at in program.plan["loops"][0]["launches"])
    assert [launch["in_place"] for launch in step if "map" in launch["kernel"]] == expected


@pytest.mark.parametrize(
    ("rows", "width", "other", "count"),
    [("[N]", 3, "%x", 2), ("[N]", 16, "%x", 1), ("100", 3, "%x", 1), ("[N]", 3, "%b", 1)],
)
def test_a_large_flat_map_does_not_follow_short_rows(rows, width, other, count):
    body, full = f"%b = {SUM.format('%x')}; %a = graph.mul %x, {other}", f"{rows}x{width}xf32"
    module = module_of(f"{body}; return %a, %b", f"{full}, {rows}x1xf32", x=full)
    assert launches(checked_program(module, {"N": 37})) == count


def test_no_kernel_is_built_that_has_too_many_results(monkeypatch):
    """Building one takes long, and an unrolled loop would offer the same full kernel again."""
    counts, build = [], Merge.build

    def counted(*arguments):
        counts.append(len((sibling := build(*arguments)).results))
        return sibling

    monkeypatch.setattr(Merge, "build", counted)
    module = tensmith.trace(lambda x: [x * n for n in range(2, 13)], np.ones(64))
    assert len(tensmith.compile(module).plan["launches"]) == 2
    assert max(counts) == 8
