"""Slices and updates over several axes, and when an update is one kernel."""

import numpy as np
import pytest

import tensmith
from tests.support.state import assert_like_interpreter, module_of, ramp

CUBE = "<[N]x[M]x7xf32>"
ARGUMENTS = f"%t: {CUBE} {{graph.donate = 0}}, %u: <1x2x3xf32>, %i: <i64>, %j: <i64>"
PUT = "%new = graph.dynamic_update %t, %b, %i"
# Each has the cells of the table that become %u, for i = 1 and j = 2.
NESTED = {
    "several axes": (
        "%new = graph.dynamic_update %t, %u, 4, %i, %j {axes = [-1, 0, 1]}",
        np.s_[1:2, 2:4, 4:7],
    ),
    "dynamic slices": (
        "%a = graph.dynamic_slice %t, %i {size = 1};"
        "%c = graph.dynamic_slice %a, %j {axis = 1, size = 2};"
        "%d = graph.dynamic_update %c, %u, -3 {axis = 2};"
        f"%b = graph.dynamic_update %a, %d, %j {{axis = 1}}; {PUT}",
        np.s_[1:2, 2:4, 4:7],
    ),
    "fixed slices": (
        "%a = graph.slice %t {axes = [2], starts = [2], ends = [6]};"
        "%b = graph.dynamic_update %a, %u, %i, %j, 1 {axes = [0, 1, 2]};"
        "%new = graph.dynamic_update %t, %b, 2 {axis = 2}",
        np.s_[1:2, 2:4, 3:6],
    ),
    "two offsets along one axis": (
        "%a = graph.dynamic_slice %t, %i {size = 3};"
        f"%b = graph.dynamic_update %a, %u, %j, 0, 0 {{axes = [0, 1, 2]}}; {PUT}",
        np.s_[3:4, 0:2, 0:3],
    ),
    "a dropped axis": (
        "%a = graph.dynamic_slice %t, %i {size = 1}; %s = graph.squeeze %a {axes = [0]};"
        "%v = graph.squeeze %u {axes = [0]};"
        "%w = graph.dynamic_update %s, %v, %j, 1 {axes = [0, 1]};"
        f"%b = graph.unsqueeze %w {{axes = [0]}}; {PUT}",
        np.s_[1:2, 2:4, 1:4],
    ),
}


def writers(program):
    """For each launch that is no check of an offset, whether it writes in place."""
    return [x["in_place"] for x in program.plan["launches"] if x["element"] != "i64"]


@pytest.mark.parametrize("name", NESTED)
def test_nested_updates_are_one_kernel(name, device):
    body, cells = NESTED[name]
    module = module_of(ARGUMENTS, CUBE, f"{body}; return %new")
    program, expected = tensmith.compile(module, device=device), ramp(5, 6, 7)
    expected[cells] = -ramp(1, 2, 3)
    np.testing.assert_array_equal(program(ramp(5, 6, 7), -ramp(1, 2, 3), 1, 2), expected)
    assert_like_interpreter(module, program, ramp(5, 6, 7), -ramp(1, 2, 3), 0, 1)
    assert writers(program) == [True]


def test_an_inner_offset_is_held_to_its_slice():
    module = module_of(ARGUMENTS, CUBE, NESTED["two offsets along one axis"][0] + "; return %new")
    program = tensmith.compile(module)
    assert_like_interpreter(module, program, ramp(9, 6, 7), -ramp(1, 2, 3), 1, -1)
    with pytest.raises(tensmith.InputError, match="out of range"):
        program(ramp(9, 6, 7), ramp(1, 2, 3), 1, 3)


@pytest.mark.parametrize(
    "taken",
    [
        "graph.dynamic_slice %t, %j {size = 1}",
        "graph.slice %t {starts = [0], ends = [1]}",
        "graph.dynamic_slice %r, %i {size = 1}",
    ],
)
def test_a_slice_that_is_put_elsewhere_moves_whole(taken):
    reverse = "%r = graph.slice %t {axes = [2], starts = [-1], ends = [-99], steps = [-1]}"
    inner = "%b = graph.dynamic_update %a, %u, 1, 1 {axes = [1, 2]}"
    module = module_of(ARGUMENTS, CUBE, f"{reverse}; %a = {taken}; {inner}; {PUT}; return %new")
    assert_like_interpreter(module, tensmith.compile(module), ramp(5, 6, 7), -ramp(1, 2, 3), 1, 2)


@pytest.mark.parametrize(
    ("source", "axis", "expected"),
    [("I", 0, [True]), ("I", 1, [True]), ("0", 0, [True]), ("I+4", 1, [True])]
    + [(source, 0, [False, True]) for source in ("I+1", "I+3", "2")],
)
def test_cells_that_lie_apart_are_read_where_they_are(source, axis, expected, device):
    body = f"""%from = graph.size {{of = "{source}"}}; %to = graph.add %i, 2
      %a = graph.dynamic_slice %t, %from {{axis = {axis}, size = 2}}
      %b = graph.dynamic_slice %t, %to {{axis = {axis}, size = 2}}
      %s = graph.stencil %a {{kind = "laplacian"}}; %v = graph.add %s, %b
      %new = graph.dynamic_update %t, %v, %to {{axis = {axis}}}; return %new"""
    arguments = '%t: <[N]x[M]xf32> {graph.donate = 0}, %i: <i64> {graph.size = "I"}'
    module = module_of(arguments, "<[N]x[M]xf32>", body)
    program = tensmith.compile(module, device=device)
    assert_like_interpreter(module, program, ramp(19, 21), 1)
    assert writers(program) == expected
    assert "kernel.let" not in str(tensmith.run_passes(module, "decompose,fuse"))


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        ("dynamic_update %t, %u, %i, %j", "2 offsets: 'axes' needs one for each"),
        ("dynamic_update %t, %u, %i, %j {axes = [0, -3]}", "name an axis twice"),
        ("dynamic_update %t, %u, %i, %j {axes = [0, 1]}", r"differ only along axes \[0, 1\]"),
        ("dynamic_update %t, %u, %i {axis = 1, axes = [1]}", "not both"),
        ("dynamic_slice %t, %i, %j {axes = [0, 1], sizes = [1]}", "one for each of its 'axes'"),
        ("dynamic_slice %t, %i, %j {axes = [0, 2], sizes = [1, 8]}", "must fit in its axis"),
        ("dynamic_slice %t, %i", "needs the attribute 'size'"),
    ],
)
def test_a_bad_part_is_refused(op, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        module_of(ARGUMENTS, CUBE, f"%new = graph.{op}; return %new")


def test_a_loop_without_steps_checks_none_of_its_offsets():
    body = """%y = graph.for %k to %i iter_args(%s = %u) {
      %v = graph.dynamic_slice %t, 0, %j, %j {axes = [0, 1, 2], sizes = [1, 2, 3]}
      %next = graph.add %s, %v; graph.yield %next }; return %t, %y"""
    module = module_of(ARGUMENTS, f"{CUBE}, <1x2x3xf32>", body)
    program, tensors = tensmith.compile(module), (ramp(5, 6, 7), ramp(1, 2, 3))
    assert_like_interpreter(module, program, *tensors, 2, 4)
    assert_like_interpreter(module, program, *tensors, 0, 5)
    with pytest.raises(tensmith.InputError, match="out of range"):
        program(*tensors, 1, 5)
