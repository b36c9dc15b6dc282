"""Sparse tensors, wherever a model may have them."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import model, normal, onnx

DENSE = np.maximum(normal(30, 40), 0)
X = normal(30, 40, seed=1)
FORMS = pytest.mark.parametrize("indices", [np.flatnonzero(DENSE), np.argwhere(DENSE)])


def sparse(values, indices, shape=DENSE.shape):
    parts = (onnx.numpy_helper.from_array(np.asarray(x), "w") for x in (values, indices))
    return onnx.helper.make_sparse_tensor(*parts, shape)


def adding(tensor):
    proto = model("(float[30, 40] x) => (float[30, 40] y) { y = Add(x, w) }")
    proto.graph.sparse_initializer.append(tensor)
    return proto


@FORMS
def test_an_initializer(indices, tmp_path):
    onnx.save(adding(sparse(DENSE[DENSE > 0], indices)), path := tmp_path / "sparse.onnx")
    np.testing.assert_array_equal(tensmith.compile(path)(X), X + DENSE)
    np.testing.assert_array_equal(tensmith.interpret(path, {"x": X}, constants={"w": X}), 2 * X)


@FORMS
def test_in_a_subgraph_and_in_a_constant(indices):
    proto = model("""(float[30, 40] x, bool c) => (float[30, 40] y) {
        y = If(c) <then_branch = a() => (float[30, 40] p) { p = Add(x, w) },
                   else_branch = b() => (float[30, 40] q) { q = Sub(x, v) }> }""")
    tensor, (yes, no) = sparse(DENSE[DENSE > 0], indices), proto.graph.node[0].attribute
    yes.g.sparse_initializer.append(tensor)
    no.g.node.insert(0, onnx.helper.make_node("Constant", [], ["v"], sparse_value=tensor))
    for flag, wanted in (True, X + DENSE), (False, X - DENSE):
        y = tensmith.interpret(proto, {"x": X, "c": np.array(flag)})
        np.testing.assert_array_equal(y, wanted)


def test_as_the_attribute_of_a_function():
    function = """<domain: "local", opset_import: ["": 23]>
        plus <t> (a) => (b) { c = Constant<sparse_value: sparse_tensor = @t>()  b = Add(a, c) }"""
    proto = model("(float[30, 40] x) => (float[30, 40] y) { y = local.plus(x) }", 23, function)
    tensor = sparse(DENSE[DENSE > 0], np.argwhere(DENSE))
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("t", tensor))
    np.testing.assert_array_equal(tensmith.interpret(proto, {"x": X}), X + DENSE)


def test_one_without_values_is_zero():
    proto = adding(sparse(np.zeros(0, "f"), np.zeros(0, np.int64)))
    np.testing.assert_array_equal(tensmith.interpret(proto, {"x": X}), X)


@pytest.mark.parametrize(
    ("indices", "cause"),
    [
        ([1200], "an index lies outside"),
        ([-1], "an index lies outside"),
        ([[0, 40]], "an index lies outside"),
        ([0, 1], "its indices"),
        ([[0, 0, 0]], "its indices"),
        ([0.0], "not integers"),
    ],
)
def test_a_malformed_one(indices, cause):
    with pytest.raises(tensmith.CompileError, match=f"sparse tensor 'w': .*{cause}"):
        tensmith.load(adding(sparse(np.ones(1, "f"), indices)))
