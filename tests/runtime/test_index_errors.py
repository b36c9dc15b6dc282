"""An index error gives the value, the bound and the step, wherever the program runs."""

import pickle
import re

import numpy as np
import pytest

import tensmith
from tensmith.driver import lower_module
from tensmith.options import Options
from tensmith_runtime.tables import describe, explanations
from tests.support.programs import module_of

LOOKUP = "%row = graph.dynamic_slice %ids, %k {size = 1}; %v = graph.gather %x, %row;"
LOOKUP += "%s = graph.reduce_sum %v {keepdims = false}; %b = graph.add %a, %s;"
ZERO = "%z = graph.constant dense<0.0> : tensor<f32>;"
PROGRAMS = {
    "straight": ("%v = graph.gather %x, %ids; %y = graph.reduce_sum %v {keepdims = false}", ""),
    "for": (
        f"{ZERO} %y = graph.for %k to 6 iter_args(%a = %z) {{; {LOOKUP} graph.yield %b; }}",
        " in step 4",
    ),
    "nested": (
        f"{ZERO} %y = graph.for %i to 2 iter_args(%o = %z) {{;"
        "%r = graph.for %j to 3 iter_args(%a = %o) {; %t = graph.mul %i, 3; %k = graph.add %t, %j;"
        f"{LOOKUP} graph.yield %b; }}; graph.yield %r; }}",
        " in step 1 of step 1",
    ),
    "while": (
        f"{ZERO} %k0 = graph.constant dense<1> : tensor<i64>;"
        "%y, %n = graph.while iter_args(%a = %z, %k = %k0) {; %c = graph.less %k, 6;"
        f"graph.condition %c; }} do {{; {LOOKUP} %l = graph.add %k, 1; graph.yield %b, %l; }}",
        " in step 3",
    ),
}


@pytest.mark.parametrize(
    ("name", "element", "bad"),
    [
        ("straight", "ui64", 2**64 - 1),
        ("straight", "i8", -6),
        ("for", "i64", -(2**40)),
        ("nested", "i32", 5),
        ("while", "i32", 77),
    ],
)
def test_the_message_is_the_same_everywhere(name, element, bad, device):
    body, step = PROGRAMS[name]
    module = module_of(f"{body}; return %y", "f32", x="[N]xf32", ids=f"6x11x{element}")
    ids = np.ones((6, 11), element.replace("i", "int"))
    ids[4, 9] = bad
    ids[5] = 6 if step else 1  # a GPU goes on to these
    program = tensmith.compile(module, device=device)
    lowered = lower_module(module, Options(machine=program.executable.target))
    message = f"index {bad} is out of range for an axis of size 5{step}"
    for run in (
        program.run,
        pickle.loads(pickle.dumps(program)).run,
        lambda inputs: tensmith.interpret(module, inputs),
        lambda inputs: tensmith.interpret(tensmith.parse(str(lowered)), inputs),
    ):
        with pytest.raises(tensmith.InputError) as caught:
            run({"x": np.zeros(5, "f"), "ids": ids})
        assert caught.value.message.removeprefix("graph.gather: ") == message


def test_text_may_follow_a_number_in_the_messages_for_c():
    """A digit must not be taken for a part of the register's number."""
    module = module_of("%y = graph.gather %x, %at; return %y", "f32", x="5xf32", at="i64")
    text = str(lower_module(module, Options())).replace("index {} is", "index {}000 is")
    executable = tensmith.compile(tensmith.parse(text)).executable
    table = describe(executable, [1] * len(executable.launches), 1)
    said = "".join(explanations(executable, table))
    registers = [int(digits) for digits in re.findall(r"\x01(\d+)", said)]
    assert "000 is" in said and 0 < max(registers) < table.register_count


def test_a_slice_says_how_long_it_is(device):
    body = "%y = graph.dynamic_slice %x, %at {size = 3}; return %y"
    program = tensmith.compile(module_of(body, "3xf32", x="[N]xf32", at="i64"), device=device)
    with pytest.raises(tensmith.InputError, match=r"index 4 is .* for 3 elements of .* size 6"):
        program(np.zeros(6, "f"), np.array(4))


def test_an_offset_that_the_host_checks_gives_its_step(device):
    body = f"{ZERO} %y = graph.for %i to %n iter_args(%a = %z) {{; %k = graph.add %i, 2;"
    body += "%v = graph.dynamic_slice %x, %k {size = 1};"
    body += "%s = graph.reduce_sum %v {keepdims = false}; %b = graph.add %a, %s; graph.yield %b; }"
    module = module_of(f"{body}; return %y", "f32", x="[N]xf32", n="i64")
    said = "the offset step+2 is out of range for an axis of size N: N >= step+3 fails for N = 5, "
    with pytest.raises(tensmith.InputError, match=re.escape(f"{said}step = 3")):
        tensmith.compile(module, device=device)(np.zeros(5, "f"), np.array(9))
