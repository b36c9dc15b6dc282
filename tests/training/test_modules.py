"""`interpret` during a trace."""

import numpy as np
import pytest

import tensmith

LAYER = tensmith.parse("""
func.func @main(%x: tensor<[N]x3xf32>, %seen: tensor<3xf32> {graph.donate = 1})
    -> (tensor<[N]x2xf32>, tensor<3xf32>) {
  %w = graph.parameter {name = "w"} : tensor<3x2xf32>
  %b = graph.parameter {name = "b"} : tensor<2xf32>
  %product = graph.matmul %x, %w
  %y = graph.add %product, %b
  %sums = graph.reduce_sum %x {axes = [0], keepdims = false}
  %more = graph.add %seen, %sums
  return %y, %more
}""")
X, W, B = (np.arange(n, dtype="f").reshape(s) for n, s in ((12, (4, 3)), (6, (3, 2)), (2, 2)))


def layer(x, w, seen, b=B):
    return tensmith.interpret(LAYER, {"x": x, "seen": seen}, constants={"w": w, "b": b})[0]


def test_weights_are_data_and_a_donated_argument_is_written():
    def step(x, w, seen):
        w -= tensmith.grad(lambda w: layer(x, w, seen).sum())(w)

    fast, w, seen = tensmith.jit(step), W.copy(), np.zeros(3, "f")
    for rows in 2, 3, 4:
        fast(X[:rows], w, seen)
    total = sum(X[:rows].sum(0) for rows in (2, 3, 4))
    np.testing.assert_array_equal(seen, total)
    np.testing.assert_array_equal(w, W - total[:, None])
    assert len(fast.variants) == 2


def test_loops_and_sizes_from_data():
    def halved(x):
        return tensmith.fori_loop(0, 2, lambda _, x: x / 2, x)[x > 1]

    module = tensmith.trace(halved, tensmith.tensor_type(("N",), np.float32))

    def twice(x):
        return tensmith.interpret(module, {"x": tensmith.interpret(module, {"x": x})})

    np.testing.assert_array_equal(tensmith.jit(twice)(X.ravel()), halved(halved(X.ravel())))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, s: layer(x, w.T, s), "takes tensor<3x2xf32> as 'w', not tensor<2x3xf32>"),
        (lambda x, w, s: layer(x.astype("d"), w, s), "as 'x', not tensor<4x3xf64>"),
        (lambda x, w, s: tensmith.interpret(LAYER, {"x": x}), "needs 'seen'"),
        (lambda x, w, s: tensmith.interpret(LAYER, {"x": x, "seen": s}), "needs 'w'"),
        (lambda x, w, s: tensmith.interpret(LAYER, {"x": x, "sen": s}), "no input 'sen'.*'seen'"),
        (lambda x, w, s: tensmith.interpret(LAYER, {}, constants={"v": w}), "no weight 'v'"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.trace(call, X, W, np.zeros(3, "f"))


def test_an_onnx_model_is_trained_by_the_names_of_its_weights(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        main (float[N, 1, 4] x) => (float[N, 1, 3] y)
        <float[1, 1, 2] w = {5, 7}, float[1] b = {1}> { y = Conv(x, w, b) }""")
    onnx.save(model, path := tmp_path / "model.onnx")

    def loss(w, x):
        return tensmith.interpret(path, {"x": x}, constants={"w": w}).sum()

    x = X.reshape(3, 1, 4)
    value, gradient = tensmith.value_and_grad(loss)(np.ones((1, 1, 2), "f"), x)
    np.testing.assert_array_equal(gradient.ravel(), [x[..., :3].sum(), x[..., 1:].sum()])
    assert value == gradient.sum() + 9
