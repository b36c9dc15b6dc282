"""A gather whose indices are sums of ranges is a view. Every program is checked for its bits."""

import pytest

import tensmith
from tests.support.programs import checked_program, module_of

WINDOWS = """%i = graph.iota : tensor<5x1xi64>; %j = graph.iota {axis = -1} : tensor<4xi64>;
    %first = graph.mul %i, 3; %at = graph.add %first, %j"""
# The statements that give %at, its shape, and whether it has to be computed.
CASES = {
    "overlapping windows": (WINDOWS, "5x4", False),
    "backwards": ("%i = graph.iota : tensor<20xi64>; %at = graph.sub 19, %i", "20", False),
    "a literal": ("%at = graph.constant dense<[[1, 3], [8, 10]]> : tensor<2x2xi64>", "2x2", False),
    "uneven steps": ("%at = graph.constant dense<[1, 3, 4]> : tensor<3xi64>", "3", True),
    "through the end": ("%i = graph.iota : tensor<6xi64>; %at = graph.sub %i, 3", "6", True),
    "squares": ("%i = graph.iota : tensor<4xi64>; %at = graph.mul %i, %i", "4", True),
}


@pytest.mark.parametrize("name", CASES)
def test_indices_are_computed_only_if_they_have_no_formula(name):
    body, shape, is_computed = CASES[name]
    rest = "%g = graph.gather %x, %at {axis = 1}; %y = graph.neg %g; return %y"
    module = module_of(f"{body}; {rest}", f"[N]x{shape}xf32", x="[N]x20xf32")
    fused = tensmith.run_passes(module, "decompose,fuse")
    assert ("kernel.let" in str(fused)) == is_computed
    checked_program(module, {"N": 3})
