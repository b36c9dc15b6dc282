import numpy as np
import pytest

import tensmith
from tensmith_dialect import sizes
from tests.support.bits import assert_same_bits

# Each makes six heads of two.
REPEATS = {
    "each in turn": (1, np.repeat),
    "all over again": (0, lambda x, times, axis: np.concatenate([x] * times, axis)),
}


def attention(axis=None):
    """The keys and values have two heads, which are repeated along a new `axis`, or else six."""

    def heads(x):
        if axis is None:
            return f"%{x}6 = graph.reshape %{x} {{shape = [0, 0, 0]}}"
        shape = [3, 3, "K", 16]
        shape[1 - axis] = 2
        return f"""%{x}1 = graph.unsqueeze %{x} {{axes = [{axis}]}}
          %{x}3 = graph.broadcast %{x}1 {{shape = {str(shape).replace("'", '"')}}}
          %{x}6 = graph.reshape %{x}3 {{shape = [6, "K", 16]}}"""

    given = f"tensor<{6 if axis is None else 2}x[K]x16xf32>"
    return tensmith.parse(f"""
    func.func @main(%q: tensor<6x[M]x16xf32>, %k: {given}, %v: {given}) -> tensor<6x[M]x16xf32> {{
      {heads("k")}
      {heads("v")}
      %row = graph.iota {{axis = 0}} : tensor<[M]x[K]xi32>
      %col = graph.iota {{axis = 1}} : tensor<[M]x[K]xi32>
      %seen = graph.compare %row, %col {{kind = "le"}}
      %kt = graph.transpose %k6 {{perm = [0, 2, 1]}}
      %qk = graph.matmul %q, %kt
      %s = graph.select %seen, %qk, -inf
      %p = graph.softmax %s
      %y = graph.matmul %p, %v6
      return %y
    }}""")


@pytest.mark.parametrize("profile", ["default", "reproducible"])
@pytest.mark.parametrize("order", REPEATS)
def test_heads_that_repeat_their_keys_share_a_task_and_keep_their_bits(order, profile):
    axis, repeat = REPEATS[order]
    grouped, whole = (tensmith.compile(attention(x), profile=profile) for x in (axis, None))
    (launch,) = grouped.executable.launches
    assert sizes.evaluate(launch.tasks, {"M": 1, "K": 100, "$workers": 1}) == 2
    rng = np.random.default_rng(0)
    for rows, keys in (1, 1), (1, 600), (2, 0), (37, 50):
        q, (k, v) = (rng.standard_normal(x, "f") for x in ((6, rows, 16), (2, 2, keys, 16)))
        assert_same_bits(grouped(q, k, v), whole(q, repeat(k, 3, 0), repeat(v, 3, 0)))
