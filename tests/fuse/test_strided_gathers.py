"""A gather whose indices are sums of ranges is a view. Every program is checked for its bits."""

import numpy as np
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


LAST = '%last = graph.size {of = "N-1"}'
REPEATED = {
    "a size": f'{LAST}; %at = graph.broadcast %last {{shape = ["N"]}}',
    "clamped": f"""{LAST}; %up = graph.max %k, 0; %one = graph.min %up, %last;
        %at = graph.broadcast %one {{shape = ["N"]}}""",
    "checked": '%at = graph.broadcast %k {shape = ["N"]}',
}


@pytest.mark.parametrize("total", ["reduce_sum %g {keepdims = false}", "matmul %g, %x"])
@pytest.mark.parametrize("name", REPEATED)
def test_an_index_that_is_repeated_zero_times_is_not_read(name, total, device):
    body = f"{REPEATED[name]}; %g = graph.gather %x, %at; %y = graph.{total}; return %y"
    module = module_of(body, "f32", x="[N]xf32", k="i64")
    program = tensmith.compile(module, device=device)
    for n, k in (0, 2**40), (5, 2):
        inputs = {"x": np.arange(n, dtype="f"), "k": np.int64(k)}
        assert program(**inputs) == tensmith.interpret(module, inputs)
