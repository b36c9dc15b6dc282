"""Reading and writing rows of a carried or donated tensor costs those rows, not the tensor."""

import numpy as np
import pytest

import tensmith
from tensmith_dialect import sizes
from tensmith_dialect.text.size_syntax import parse_size
from tests.support.state import assert_like_interpreter, module_of, ramp, with_host_loops

ROW_I = "%a = graph.dynamic_slice %t, %i {size = 1}; "
ROW_J = "%b = graph.dynamic_slice %t, %j {size = 1}; "
AT_I = "%is = graph.reshape %i {shape = [1]}; "
# Each makes %new and the row %out from the table %t, the row %r, and the positions %i and %j.
STEPS = {
    "same row": ROW_I + "%v = graph.add %a, %r; %new = graph.dynamic_update %t, %v, %i",
    "another row": ROW_I + ROW_J + "%v = graph.sub %b, %a; %new = graph.dynamic_update %t, %v, %j",
    "reversed row": ROW_I
    + "%v = graph.slice %a {axes = [1], starts = [-1], ends = [-99], steps = [-1]}; "
    "%new = graph.dynamic_update %t, %v, %i",
    "overlapping rows": "%v = graph.dynamic_slice %t, %i {size = 2}; "
    "%new = graph.dynamic_update %t, %v, %j",
    "first row": "%v = graph.slice %t {starts = [0], ends = [1]}; "
    "%new = graph.dynamic_update %t, %v, %j",
    "swap": ROW_I
    + ROW_J
    + "%half = graph.dynamic_update %t, %b, %i; %new = graph.dynamic_update %half, %a, %j",
    "one cell": ROW_I + "%c = graph.dynamic_slice %a, 2 {axis = 1, size = 1}; %d = graph.neg %c; "
    "%v = graph.dynamic_update %a, %d, 2 {axis = 1}; %new = graph.dynamic_update %t, %v, %i",
    "through a transpose": "%u = graph.transpose %t; "
    "%c = graph.dynamic_slice %u, %i {axis = 1, size = 1}; %v = graph.transpose %c; "
    "%new = graph.dynamic_update %t, %v, %j",
    "gather and update": AT_I + "%v = graph.gather %t, %is; %new = graph.dynamic_update %t, %v, %j",
    "gather and scatter": AT_I + "%a = graph.gather %t, %is; %v = graph.add %a, %r; "
    '%new = graph.scatter %t, %is, %v {kind = "replace"}',
    "old row and new": ROW_I + "%new = graph.dynamic_update %t, %r, %i; "
    "%b = graph.dynamic_slice %new, %j {size = 1}; %out = graph.sub %b, %a",
    "old sum and new": ROW_I
    + "%sum = graph.reduce_sum %a; %new = graph.dynamic_update %t, %r, %i; "
    "%b = graph.dynamic_slice %new, %j {size = 1}; %out = graph.sub %b, %sum",
    "old row read last": "%new = graph.dynamic_update %t, %r, %i; "
    + ROW_I
    + "%b = graph.dynamic_slice %new, %j {size = 1}; %out = graph.sub %b, %a",
    "pivot of an inner loop": "%p = graph.slice %t {starts = [0], ends = [1]}; "
    "%new = graph.for %k to 3 iter_args(%u = %t) { %a = graph.dynamic_slice %u, %k {size = 1}; "
    "%v = graph.sub %a, %p; %w = graph.dynamic_update %u, %v, %k; graph.yield %w }",
}
TYPES = "<[N]x6xf32>, <1x6xf32>"


def step(name):
    body = "%j = graph.add %i, 1; " + STEPS[name]
    return body if "%out" in body else body + "; %out = graph.neg %r"


def moved(launches):
    """The bytes that launches touch in a table of a million rows."""
    total = sizes.total(parse_size(str(launch["bytes"])) for launch in launches)
    return sizes.evaluate(total, {"N": 10**6})


@pytest.mark.parametrize("name", STEPS)
def test_a_donated_table_is_not_copied(name, device):
    arguments = "%t: <[N]x6xf32> {graph.donate = 0}, %r: <1x6xf32>, %i: <i64>"
    module = module_of(arguments, TYPES, step(name) + "; return %new, %out")
    program = tensmith.compile(module, device=device)
    assert_like_interpreter(module, program, ramp(5, 6), -ramp(1, 6), 1)
    assert moved(program.plan["launches"]) < 1000


@pytest.mark.parametrize("name", STEPS)
def test_a_carried_table_is_copied_once(name):
    loop = f"%y, %z = graph.for %i to 4 iter_args(%t = %x, %r = %s) {{ {step(name)}; "
    module = module_of(
        "%x: <[N]x6xf32>, %s: <1x6xf32>", TYPES, loop + "graph.yield %new, %out }; return %y, %z"
    )
    program = tensmith.compile(with_host_loops(module))
    for each in program, tensmith.compile(module):
        assert_like_interpreter(module, each, ramp(7, 6), -ramp(1, 6))
    launches = program.plan["launches"]
    assert moved(launches[at] for at in program.plan["loops"][0]["launches"]) < 1000
    (copy,) = (launch["copy"] for launch in launches if moved([launch]) > 1000)
    assert copy == "%x starts a loop, but it is an argument that is not donated"


def test_a_row_that_is_its_own_function_takes_one_kernel(device):
    arguments = "%t: <[N]x[M]xf32> {graph.donate = 0}, %r: <1x[M]xf32>"
    module = module_of(
        arguments + ', %i: <i64> {graph.size = "I"}',
        "<[N]x[M]xf32>",
        STEPS["same row"] + "; return %new",
    )
    program = tensmith.compile(module, device=device)
    assert [launch["in_place"] for launch in program.plan["launches"]] == [True]
    for width in 1, 7, 16, 1001:
        assert_like_interpreter(module, program, ramp(3, width), ramp(1, width), 2)


@pytest.mark.parametrize("rows", ["[N]", "50000"])
def test_any_number_of_rows_is_updated_without_a_copy(rows):
    module = module_of(
        f"%t: <{rows}x4xf32> {{graph.donate = 0}}, %at: <[B]xi64>",
        f"<{rows}x4xf32>",
        "%a = graph.gather %t, %at; %v = graph.mul %a, 0.5; "
        '%y = graph.scatter %t, %at, %v {kind = "replace"}; return %y',
    )
    program = tensmith.compile(module)
    assert_like_interpreter(module, program, ramp(50000, 4), [1, 3, 1])
    assert not any(launch["copy"] for launch in program.plan["launches"])


@pytest.mark.parametrize("rows", ["[N]", "100"])
def test_many_messages_are_not_stored_to_save_the_copy_of_a_table(rows):
    module = module_of(
        f"%h: <{rows}x8xf32> {{graph.donate = 0}}, %from: <[E]xi64>, %to: <[E]xi64>",
        f"<{rows}x8xf32>",
        '%m = graph.gather %h, %from; %y = graph.scatter %h, %to, %m {kind = "add"}; return %y',
    )
    program = tensmith.compile(module)
    assert_like_interpreter(module, program, ramp(100, 8), np.arange(50), np.arange(50) // 2)
    assert all("[E]x8" not in launch["result"] for launch in program.plan["launches"])


UPDATE = "%new = graph.dynamic_update %a, %u, 1; "
COPIES = {
    "return %a, %a": ["result 1 is an argument or a constant"],
    "%n = graph.neg %a; return %n, %n": ["result 1 is also result 0"],
    "%new = graph.dynamic_update %b, %u, 1; return %a, %new": [
        "%b is updated, but it is an argument that is not donated"
    ],
    UPDATE + "%d = graph.sub %new, %a; return %new, %d": [
        "%a is updated, but its old value is read later",
        "result 0 is made while its donor %a is still read",
    ],
    "%m = graph.reshape %b {shape = [4, 2]}; %r = graph.reshape %u {shape = [1, 2]}; "
    "%new = graph.dynamic_update %m, %r, 1; %f = graph.reshape %new {shape = [8]}; return %a, %f": [
        "a reshaped tensor is stored"
    ]
    * 2,
}


@pytest.mark.parametrize("body", COPIES)
def test_the_plan_gives_the_reason_for_each_copy(body):
    arguments = "%a: <8xf32> {graph.donate = 0}, %b: <8xf32>, %u: <2xf32>"
    launches = tensmith.compile(module_of(arguments, "<8xf32>, <8xf32>", body)).plan["launches"]
    assert [launch["copy"] for launch in launches if launch["copy"]] == COPIES[body]
