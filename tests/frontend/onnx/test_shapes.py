"""Shape arithmetic stays symbolic where it can, and gets variants where it cannot."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal, ops_in

SIZES = """
  shape = Shape(x)  b = Gather(shape, zero)  s = Gather(shape, one)
  bs = Unsqueeze(b, first)  ss = Unsqueeze(s, first)
"""
NUMBERS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "rest": [-1], "end": [2**62]}
# Each makes y from x, and one compilation serves every size.
SYMBOLIC = {
    "reshape": "to = Concat<axis = 0>(ss, bs, rest)  y = Reshape(x, to)",
    "product": "n = ReduceProd(shape)  y = Reshape(x, n)",
    "half": "h = Div(ss, two)  y = Slice(x, h, end, second)",
    "range": "r = Range(zero, s, two)  y = Gather<axis = 1>(x, r)",
    "countdown": "m = Neg(one)  r = Range(s, zero, m)  y = Cast<to = 1>(r)",
    "expand": """
      to = Concat<axis = 0>(ss, rest, rest, rest)  kept = Equal(to, rest)
      sizes = Where(kept, second, to)  y = Expand(x, sizes)""",
    "scale": "f = Cast<to = 1>(s)  r = Sqrt(f)  y = Div(x, r)",
    "whole floats": """
      f = Cast<to = 1>(ss)  g = Add(f, f)  h = Floor(g)  n = Cast<to = 7>(h)
      y = ConstantOfShape(n)""",
    "last rows": "m = Neg(bs)  y = Slice(x, m, end, first)",
    "pad": "gap = Mod(ss, two)  p = Concat<axis = 0>(first, gap)  y = Pad(x, p, , second)",
    "tile": "r = Concat<axis = 0>(second, bs, second)  y = Tile(x, r)",
}


def over_sizes(nodes):
    graph = f"(float[B, S, 4] x) => (y) {{ {SIZES} {nodes} }}"
    return model(graph, **{name: np.int64(number) for name, number in NUMBERS.items()})


@pytest.mark.parametrize("name", SYMBOLIC)
def test_one_variant_serves_every_size(name):
    source = over_sizes(SYMBOLIC[name])
    program = tensmith.compile(source)
    for shape in [(1, 1), (2, 7), (5, 2), (1, 12)]:
        assert_as_onnx_runtime(source, program, x=normal(*shape, 4))
    assert len(program.variants) == 1


EDGES = {
    "a step past the axis": "y = Slice(x, first, end, first, end)",
    "and backwards": "m = Neg(end)  y = Slice(x, rest, m, second, m)",
    "a far diagonal": "k = Constant<value_int = 9223372036854775807>()  y = Trilu(x, k)",
    "an unsigned size that wraps": """
      u = Cast<to = 13>(ss)  k = Cast<to = 13>(two)  d = Sub(u, k)  m = Min(d, k)
      n = Cast<to = 7>(m)  y = ConstantOfShape(n)""",
    "a sequence's identity": """
      parts = SequenceConstruct(x, x)  same = Identity(parts)
      y = ConcatFromSequence<axis = 0>(same)""",
}


@pytest.mark.parametrize("name", EDGES)
def test_an_edge(name):
    source = over_sizes(EDGES[name])
    program = tensmith.compile(source)
    for shape in [(2, 5), (2, 1)]:
        assert_as_onnx_runtime(source, program, x=normal(*shape, 4))


def test_an_old_pad_keeps_the_sign_of_its_zero():
    source = model("(float[1] x) => (y) { y = Pad<pads = [1, 0], value = -0.0>(x) }", opset=10)
    assert np.signbit(tensmith.compile(source)(np.ones(1, "f"))).tolist() == [True, False]


def test_a_triangle_from_trilu_is_still_seen_as_one():
    nodes = "to = Concat<axis = 0>(ss, ss)  ones = Expand(unit, to)"
    graph = f"(float[B, S] x) => (y) {{ {SIZES} {nodes} t = Trilu(ones, zero)  y = MatMul(x, t) }}"
    numbers = {name: np.int64(number) for name, number in NUMBERS.items()}
    source = model(graph, unit=np.float32(1), **numbers)
    rewritten = tensmith.run_passes(source, "fold,canonicalize,rewrite", profile="approximate")
    assert "graph.scan" in str(rewritten)


def test_shape_arithmetic_leaves_no_ops():
    assert ops_in(over_sizes(SYMBOLIC["reshape"])) == ["reshape"]


def test_a_size_of_one_that_broadcasts_gets_one_variant():
    source = model("(float[N, 3] a, float[M, 3] b) => (y) { y = Add(a, b) }")
    program = tensmith.compile(source)
    for (n, m), variants in {(4, 4): 1, (1, 1): 1, (5, 1): 2, (9, 1): 2, (1, 6): 3}.items():
        assert_as_onnx_runtime(source, program, a=normal(n, 3), b=normal(m, 3, seed=1))
        assert len(program.variants) == variants
    for a, b, cause in [
        (normal(4, 3), normal(5, 3), "expected 4"),
        (normal(4, 2), normal(1, 2), "expected 3"),
        (normal(4, 3).astype(np.float64), normal(1, 3), "float64"),
    ]:
        with pytest.raises(tensmith.InputError, match=cause):
            program(a, b)
    assert len(program.variants) == 3


def test_a_broadcast_counts_where_only_its_shape_is_used():
    source = model("(float[N] a, float[M] b) => (y) { s = Add(a, b)  y = Shape(s) }")
    assert_as_onnx_runtime(source, tensmith.compile(source), a=normal(1), b=normal(5))


def test_inputs_need_not_agree_where_only_their_names_do():
    source = model("(float[N] a, float[N] b) => (y) { y = Concat<axis = 0>(a, b) }")
    assert_as_onnx_runtime(source, tensmith.compile(source), a=normal(2), b=normal(5))


def test_a_slice_past_the_end_is_clamped():
    graph = "(float[N] x) => (y) { n = Shape(x)  y = Slice(table, zero, n) }"
    source = model(graph, table=normal(40), zero=[0])
    program = tensmith.compile(source)
    for length, variants in {7: 1, 40: 1, 41: 2, 90: 2}.items():
        assert_as_onnx_runtime(source, program, x=normal(length))
        assert len(program.variants) == variants


def test_a_branch_on_a_size():
    source = model(
        """(float[N, 2] x) => (y) {
          n = Shape<end = 1>(x)  single = Equal(n, one)
          y = If(single) <then_branch = a () => (float[] t) { t = Squeeze(x, zero) },
                          else_branch = b () => (float[] e) { e = Neg(x) }> }""",
        one=[1],
        zero=[0],
    )
    program = tensmith.compile(source)
    for n in (3, 1, 0, 8, 1):
        assert_as_onnx_runtime(source, program, x=normal(n, 2))
    assert len(program.variants) == 2


RESHAPE = "(float[N] x, int64[2] to) => (float[?, ?] y) { y = Reshape(x, to) }"


def test_a_variant_for_each_value_that_decides_a_shape():
    program = tensmith.compile(model(RESHAPE))
    assert [input.name for input in program.inputs] == ["x", "to"] and not program.variants
    for length, to, variants in [
        (6, [2, -1], 1),
        (10, [2, -1], 1),
        (6, [-1, 2], 2),
        (8, [2, -1], 2),
    ]:
        x = normal(length)
        np.testing.assert_array_equal(program(x, np.array(to)), x.reshape(to), strict=True)
        assert len(program.variants) == variants
    assert program.plan is program.variants[-1].plan
    with pytest.raises(tensmith.InputError, match="as many elements"):
        program(normal(6), np.array([4, 4]))
    out = np.empty((2, 3), np.float32)
    assert program.run({"x": normal(6), "to": np.array([2, -1])}, out=out) is out


def test_threads_share_a_new_variant():
    program = tensmith.compile(model(RESHAPE))
    with ThreadPoolExecutor(4) as pool:
        shapes = set(pool.map(lambda _: program(normal(6), np.array([3, 2])).shape, range(8)))
    assert (shapes, len(program.variants)) == ({(3, 2)}, 1)


def test_a_constant_decides_a_shape_at_once():
    program = tensmith.compile(model(RESHAPE), constants={"to": np.array([-1, 2])}, dims={"N": 6})
    assert [(t.name, t.shape) for t in program.inputs + program.outputs] == [
        ("x", (6,)),
        ("y", (3, 2)),
    ]


def test_arithmetic_that_is_no_polynomial_is_left_to_the_call():
    source = over_sizes("""
      f = Cast<to = 1>(ss)  r = Sqrt(f)  n = Cast<to = 7>(r)  y = Slice(x, first, n, second)""")
    program = tensmith.compile(source)
    for shape in [(1, 10), (3, 10), (1, 17)]:
        assert_as_onnx_runtime(source, program, x=normal(*shape, 4))
    assert len(program.variants) == 1


def test_a_size_that_has_to_be_a_number_is_fixed():
    source = over_sizes("axes = Mod(ss, two)  y = ReduceSum(x, axes)")
    with pytest.raises(tensmith.CompileError, match="depends on S: fix it with dims"):
        tensmith.load(source)
    program = tensmith.compile(source)
    for shape in [(1, 10), (3, 10), (1, 17)]:
        assert_as_onnx_runtime(source, program, x=normal(*shape, 4))
    assert len(program.variants) == 2


def test_an_input_of_unstated_rank():
    program = tensmith.compile(model("(float[] x) => (y) { y = Neg(x) }"))
    for shape in [(2, 3), (4, 1), ()]:
        np.testing.assert_array_equal(program(normal(*shape)), -normal(*shape), strict=True)
    assert len(program.variants) == 2


def test_an_initializer_that_is_an_input_is_its_default():
    source = model("(float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=np.float32([2, 3]))
    program, x = tensmith.compile(source), np.float32([1, 10])
    assert [input.name for input in program.inputs] == ["x"]
    assert program(x, w=np.float32([4, 5])).tolist() == [4, 50]
    assert program(x, w=np.float32([6, 7])).tolist() == [6, 70]
    assert (program(x).tolist(), len(program.variants)) == ([2, 30], 2)


def test_a_bad_index_compiles_nothing():
    program = tensmith.compile(model("(float[N] x, int64[M] i) => (y) { y = Gather(x, i) }"))
    with pytest.raises(tensmith.InputError, match="out of range"):
        program(normal(3), np.array([3]))
    assert len(program.variants) == 1
