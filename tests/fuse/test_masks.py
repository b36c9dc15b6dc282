"""Masked lanes touch no memory, whichever parts of the mask are known at compile time."""

import numpy as np
import pytest

import tensmith
from tensmith_dialect.types import ELEMENTS
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.guard_pages import run_guarded
from tests.support.programs import assert_computes, module_of


@pytest.mark.parametrize("columns", ["17", "N"])
def test_a_register_of_masked_lanes_is_not_loaded(columns):
    """32 lanes are several registers, and the last of them lies wholly past the end of %x."""
    body = """
        %a = graph.pad %x, %p {pads = [-1, 2, 2, 1]}
        %b = graph.pad %a {pads = [1, -2], axes = [0]}
        %c = graph.pad %b, %q {pads = [0, 2, 2, 1]}
        %d = graph.pad %c, %r {pads = [8, -2, 0, -1]}
        %e = graph.reshape %d {shape = [9, 3, -1]}
        %y = graph.log_softmax %e {axis = 0}
        %z = graph.pad %y {pads = [-1, 1], axes = [1], mode = "wrap"}
        return %z"""
    scalars = dict.fromkeys("pqr", "f32")
    module = module_of(body, f"9x3x[{columns}+3]xf32", x=f"17x[{columns}]xf32", **scalars)
    for at_end in (True, False):
        assert_computes(tensmith.compile(module), Graph(module, {}, 0), {"N": 17}, at_end)


@pytest.mark.parametrize(
    ("source", "to", "count"),
    [("i32", "i8", 17), ("i32", "i16", 33), ("i64", "i32", 9)],
)
def test_a_lone_narrowed_lane_is_stored_narrow(source, to, count):
    body = f"%y = graph.cast %x {{to = {to}}}; return %y"
    module = module_of(body, f"{count}x{to}", x=f"{count}x{source}")
    inputs = {"x": np.arange(count).astype(ELEMENTS[source].dtype)}
    expected = (tensmith.interpret(module, inputs),)
    assert_same_bits(run_guarded(tensmith.compile(module), inputs, expected, at_end=True), expected)
