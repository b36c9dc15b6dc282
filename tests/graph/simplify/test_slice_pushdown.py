"""Rows that nothing reads are not computed, and the others keep their bits."""

import numpy as np
import pytest

import tensmith
from tests.support.programs import checked_program, module_of

LAYER = """%h = graph.matmul %x, %w; %heads = graph.reshape %h {shape = [2, "S", 2, 4]};
%turned = graph.transpose %heads {perm = [0, 2, 1, 3]}; %p = graph.softmax %turned;
%back = graph.transpose %p {perm = [0, 2, 1, 3]}; %flat = graph.reshape %back {shape = [2, "S", 8]};
%sum = graph.add %flat, %h; %n = graph.layer_norm %sum"""
GATHER = "%at = graph.constant dense<{}> : tensor<i64>; %y = graph.gather %n, %at {{axis = 1}}"


def layer(cut, rank):
    return module_of(
        f"{LAYER}; {cut}; return %y", "?x" * rank + "f32", x="2x[S]x8xf32", w="8x8xf32"
    )


@pytest.mark.parametrize(
    ("cut", "rank"),
    [(GATHER.format(-1), 2), ("%y = graph.slice %n {axes = [1], starts = [1], ends = [3]}", 3)],
)
def test_the_product_has_only_the_rows_that_are_taken(cut, rank):
    program = checked_program(layer(cut, rank), {"S": 5})
    product = next(x for x in program.plan["launches"] if "contraction" in x["kernel"])
    assert "x[S]x" not in product["result"]


def test_an_index_out_of_range_still_fails():
    program = tensmith.compile(layer(GATHER.format(3), 2))
    with pytest.raises(tensmith.Error, match="index"):
        program(np.ones((2, 3, 8), np.float32), np.ones((8, 8), np.float32))
