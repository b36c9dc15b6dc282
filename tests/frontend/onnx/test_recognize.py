import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal, ops_in

NUMBERS = {
    "one": 1,
    "two": 2,
    "three": 3,
    "half": 0.5,
    "eps": 1e-3,
    "root": 2**0.5,
    "inverse": 0.5**0.5,
    "outer": (2 / np.pi) ** 0.5,
    "cubic": 0.044715,
    "zero": 0,
    "gain": normal(40),
    "bias": normal(40, seed=1),
}
CENTRE = "m = ReduceMean<axes = [-1]>(x)  d = Sub(x, m)"
ROOT = "v = ReduceMean<axes = [-1]>(q)  e = Add(v, eps)  s = Sqrt(e)"
NORM = f"{CENTRE}  q = Pow(d, two)  {ROOT}  n = Div(d, s)"
ERF = "a = Div(x, root)  e = Erf(a)  g = Add(e, one)"
TANH = "t = Tanh(a)  g = Add(t, one)  h = Mul(x, half)  y = Mul(h, g)"
SPELLED = [
    (f"{NORM}  p = Mul(n, gain)  y = Add(bias, p)", ["layer_norm"]),
    (f"{NORM}  y = Add(n, bias)", ["layer_norm", "add"]),
    (f"{NORM}  p = Mul(n, gain)  y = Add(p, n)", ["layer_norm", "mul", "add"]),
    (f"{CENTRE}  c = Sub(x, m)  q = Mul(c, c)  {ROOT}  y = Div(d, s)", ["layer_norm"]),
    (f"q = Pow(x, two)  {ROOT}  r = Div(one, s)  n = Mul(x, r)  y = Mul(gain, n)", ["rms_norm"]),
    (f"q = Mul(x, x)  {ROOT}  r = Reciprocal(s)  y = Mul(r, x)", ["rms_norm"]),
    (f"{ERF}  p = Mul(x, g)  y = Mul(p, half)", ["gelu"]),
    (f"{ERF}  p = Mul(half, g)  y = Mul(x, p)", ["gelu"]),
    ("a = Mul(inverse, x)  e = Erf(a)  g = Add(one, e)  p = Div(x, two)  y = Mul(g, p)", ["gelu"]),
    (f"c = Pow(x, three)  k = Mul(c, cubic)  s = Add(x, k)  a = Mul(s, outer)  {TANH}", ["gelu"]),
    (
        "k = Mul(x, cubic)  c = Mul(k, x)  s = Add(c, one)  o = Mul(x, outer)  "
        f"a = Mul(o, s)  {TANH}",
        ["gelu"],
    ),
    ("s = Sigmoid(x)  y = Mul(s, x)", ["silu"]),
]
NEAR_MISSES = [
    f"{ERF}  p = Mul(x, g)  y = Mul(p, inverse)",
    f"{ERF}  p = Mul(gain, g)  y = Mul(p, half)",
    f"{ERF}  p = Mul(x, g)  q = Mul(p, x)  y = Mul(q, half)",
    f"{ERF}  p = Mul(x, g)  y = Div(half, p)",
    "a = Div(x, two)  e = Erf(a)  g = Add(e, one)  p = Mul(x, g)  y = Mul(p, half)",
    f"c = Pow(x, two)  k = Mul(c, cubic)  s = Add(x, k)  a = Mul(s, outer)  {TANH}",
    f"{CENTRE}  q = Mul(x, x)  {ROOT}  y = Div(d, s)",
    f"{NORM.replace('[-1]', '[0]')}  y = Mul(n, gain)",
]


def spelled(nodes, inputs="float[N, 40] x"):
    numbers = {name: np.float32(number) for name, number in NUMBERS.items()}
    return model(f"({inputs}) => (y) {{ {nodes} }}", 17, **numbers)


def assert_right(source):
    assert_as_onnx_runtime(source, lambda **x: tensmith.interpret(source, x), x=normal(3, 40))


@pytest.mark.parametrize(("nodes", "ops"), SPELLED, ids=range(len(SPELLED)))
def test_a_spelled_out_op_gets_its_name(nodes, ops):
    assert ops_in(spelled(nodes)) == ops
    assert_right(spelled(nodes))


@pytest.mark.parametrize("nodes", NEAR_MISSES, ids=range(len(NEAR_MISSES)))
def test_a_near_miss_keeps_its_meaning(nodes):
    assert "layer_norm" not in ops_in(spelled(nodes))
    assert_right(spelled(nodes))


GUARDED = """
  s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)
  bad = IsNaN(p)  kept = Where(bad, zero, p)  y = MatMul(kept, v)"""


@pytest.mark.parametrize("nodes", [GUARDED, None], ids=["exported", "named"])
def test_attention_is_one_blocked_kernel_and_gives_zeros_for_a_row_with_no_key(nodes):
    inputs = "float[1, 2, M, 8] q, float[1, 2, 8, K] k, float[1, 2, K, 8] v, float[M, K] mask"
    named = "t = Transpose<perm = [0, 1, 3, 2]>(k)  y = Attention<scale = 1.0>(q, t, v, mask)"
    source = model(f"({inputs}) => (y) {{ {nodes or named} }}", zero=np.float32(0))
    program = tensmith.compile(source)
    assert "attend" in [group["op"] for group in program.plan["groups"]]
    assert len(program.plan["launches"]) == (1 if nodes else 2)  # the op finds its empty rows first
    mask = np.where(np.tri(5, 300, -1), 0, -np.inf).astype(np.float32)
    given = {"q": normal(1, 2, 5, 8), "k": normal(1, 2, 8, 300), "v": normal(1, 2, 300, 8)}
    y = program(**given, mask=mask)
    assert not y[:, :, 0].any()
    np.testing.assert_allclose(y, tensmith.interpret(source, {**given, "mask": mask}), atol=1e-5)


@pytest.mark.parametrize(("turn", "is_named"), [(np.pi, True), (3.0, False)])
def test_an_angle_is_what_its_source_computes(turn, is_named):
    source = model(
        """(float[N] y, float[N] x) => (z) {
          slope = Div(y, x)  arc = Atan(slope)  above = Greater(y, zero)  left = Less(x, zero)
          more = Add(arc, turn)  less = Sub(arc, turn)  turned = Where(above, more, less)
          z = Where(left, turned, arc) }""",
        zero=np.float32(0),
        turn=np.float32(turn),
    )
    assert (ops_in(source) == ["atan2"]) == is_named
    if is_named:
        y, x = np.float32([[0, 0, 1, -1, 2], [0, -1, -1, -1, 0]])
        np.testing.assert_allclose(tensmith.compile(source)(y, x), np.arctan2(y, x), atol=1e-6)
