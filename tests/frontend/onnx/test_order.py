"""Files whose nodes are out of order, or that list an output twice."""

import random

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal, onnx

NESTED = """(float[N] x) => (y) {
  a = Exp(x)  b = local.Mix(a, x)  total = ReduceSum<keepdims = 0>(x)  c = Greater(total, zero)
  y = Loop(two, , x) <body = step (int64 i, bool on, float[] u) => (bool go, float[] v) {
    go = Identity(on)  w = Mul(u, a)
    v = If(c) <then_branch = yes () => (float[] t) { s = Add(w, b)  t = Neg(s) },
               else_branch = no () => (float[] e) { e = Sub(w, a) }> }> }"""
MIX = """<domain: "local", opset_import: ["": 23]>
  Mix (p, q) => (r) { a = Mul(p, q)  b = Abs(a)  r = Add(a, b) }"""


def shuffle(owner, rng):
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in owner.node]
    rng.shuffle(nodes)
    for attribute in (each for node in nodes for each in node.attribute if each.HasField("g")):
        shuffle(attribute.g, rng)
    del owner.node[:]
    owner.node.extend(nodes)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_in_graphs_subgraphs_and_functions(seed):
    ordered, source = (model(NESTED, functions=MIX, zero=np.float32(0), two=2) for _ in range(2))
    for owner in (source.graph, *source.functions):
        shuffle(owner, random.Random(seed))
    for x in (normal(3), -normal(3)):
        assert_as_onnx_runtime(ordered, lambda x: tensmith.interpret(source, {"x": x}), x=x)


def test_a_long_chain_backwards():
    nodes = " ".join(f"v{at + 1} = Identity(v{at})" for at in reversed(range(3000)))
    source = model(f"(float[1] v0) => (v3000) {{ {nodes} }}")
    assert tensmith.interpret(source, {"v0": np.float32([7])}).tolist() == [7]


def test_a_name_that_is_assigned_again_keeps_the_files_order():
    source = model(
        "(float[1] x) => (y) { x = Neg(x)  a = Add(x, x)  a = Mul(a, a)  y = Add(a, x) }"
    )
    assert tensmith.interpret(source, {"x": np.float32([3])}).tolist() == [33]


def test_an_error_counts_nodes_as_the_file_does():
    with pytest.raises(tensmith.CompileError, match=r"node 2 \(Softmax\)"):
        tensmith.load(model("(float[2] x) => (y) { y = Neg(a)  a = Softmax<axis = 4>(x) }"))


def test_a_cycle_through_a_subgraph():
    source = model(
        """(float[2] x, bool c) => (y) { a = Neg(y)
          y = If(c) <then_branch = yes () => (float[] t) { t = Abs(a) },
                     else_branch = no () => (float[] e) { e = Abs(x) }> }"""
    )
    with pytest.raises(tensmith.CompileError, match="cycle: 'a' needs 'y', which needs 'a'"):
        tensmith.compile(source)


def test_an_output_that_is_listed_twice():
    source = model("(float[N] x) => (y, y, y_1, x, x) { y = Neg(x)  y_1 = Abs(x) }")
    program, x = tensmith.compile(source), normal(3)
    assert [output.name for output in program.outputs] == ["y", "y_2", "y_1", "x", "x_1"]
    np.testing.assert_array_equal(program(x), [-x, -x, abs(x), x, x])
