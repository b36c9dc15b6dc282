"""The smallest ONNX model of each kind that random ones have shown refused or wrong."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx import texts  # first, since it skips this file without onnx
from tests.frontend.onnx.test_control import LIST, SIGNS, Case, F, X, either, loop

HALVED = "v = Mul(u, half)  t = ReduceSum<keepdims = 0>(v)  go = Greater(t, f1)"
CASES = {
    "a hardmax of nothing": Case(X, "y = Hardmax(x)", [[texts.normal(3)], [F([])]], 2),
    **{
        f"{pool} of an empty batch without pixels": Case(
            "float[N, 1, M] x",
            f"y = {pool}<kernel_shape = [3], strides = [2], {padding}>(x)",
            [[texts.normal(0, 1, 0)]],
            2,
        )
        for pool, padding in [
            ("AveragePool", 'auto_pad = "SAME_UPPER"'),
            ("MaxPool", "pads = [2, 2], ceil_mode = 1"),
        ]
    },
    "a reflection of nothing": Case(
        X, 'p = Concat<axis = 0>(second, rest)  y = Pad<mode = "reflect">(x, p)', [[F([])]], 2
    ),
    "one step whose condition is data": Case(
        X, loop("y = Loop(one, yes, x)", "float[] u", "v", HALVED), SIGNS
    ),
    "data ends a loop whose list has items of any shape": Case(
        "float[2, 2] x",
        "none = SequenceEmpty() "
        + loop(
            "z, all = Loop(many, yes, x, none)",
            f"float[] u, {LIST}",
            "w, l",
            "t = ReduceSum<keepdims = 0>(u)  go = Less(t, f1)  r = Concat<axis = 0>(u, u)"
            "  w = Concat<axis = 1>(r, r)  l = SequenceInsert(s, w)",
        )
        + " n = SequenceLength(all)  at = Sub(n, one)  y = SequenceAt(all, at)",
        [[np.full((2, 2), F(n))] for n in (0.25, 1, 0.0625, 0.25)],
    ),
    "bounds from data, of an open number": Case(
        "float[3, 4] x, int64[N] k",
        "t = ReduceMax(x)  i = Cast<to = 7>(t)  j = Reshape(i, rest)  s = Concat<axis = 0>(j, k)"
        "  e = Concat<axis = 0>(end, end)  y = Slice(x, s, e)",
        [[texts.normal(3, 4), [1]], [texts.normal(3, 4, seed=1), [2]]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_case(name):
    CASES[name].check()


def test_saving_names_a_guard_that_only_an_empty_input_passes(tmp_path):
    nodes = "h = Slice(x, first, second)  n = Shape(h)  c = Equal(n, second) "
    case = Case(X, nodes + either("c", "p = Identity(n)", "q = Neg(n)"), [])
    with pytest.warns(UserWarning, match="takes only calls with"):
        tensmith.compile(case.model).save(tmp_path / "m.tsm")
