"""Opsets before 7, of which ONNX Runtime runs little."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import model, normal

X, V = normal(2, 3, 3, 3), np.float32([0.5, 2, 3])
CHANNELS = V[:, None, None]
WEIGHTS = {"v": V, "one": np.float32([[2]]), "two": np.float32(2), "parts": np.float32([1, 2])}
WEIGHTS |= {"m": normal(3, 3), "r": np.ones((1, 3, 1), np.float32)}
NORMALIZED = (X - CHANNELS) / np.sqrt(CHANNELS + 1e-5) * CHANNELS + CHANNELS
CASES = [
    (6, "y = Add<broadcast = 1, axis = 1>(x, v)", X + CHANNELS),
    (6, "y = Sub<broadcast = 1>(x, v)", X - V),
    (
        1,
        "y = Mul<broadcast = 1, axis = 1, consumed_inputs = [0, 0]>(x, m)",
        X * normal(3, 3)[..., None],
    ),
    (6, "y = Div<broadcast = 1, axis = 3>(x, one)", X / 2),
    (1, "y = Less<broadcast = 1, axis = 2>(x, v)", np.less(X, V[:, None])),
    (1, "y = Pow<broadcast = 1, axis = 0>(m, two)", normal(3, 3) ** 2),
    (6, "y = Gemm<broadcast = 1, transB = 1>(m, m, v)", normal(3, 3) @ normal(3, 3).T + V),
    (6, "y = PRelu(x, v)", np.where(X < 0, X * CHANNELS, X)),
    (1, "y = Elu<consumed_inputs = [0]>(x)", np.where(X < 0, np.expm1(X), X)),
    (1, "y = Selu(x)", 1.0507 * np.where(X < 0, 1.6732 * np.expm1(X), X)),
    (1, "y = HardSigmoid(x)", np.clip(0.2 * X + 0.5, 0, 1)),
    (1, "y = LeakyRelu<alpha = 0.5>(x)", np.maximum(X, X / 2)),
    (1, 'y = Cast<to = "INT32">(x)', X.astype(np.int32)),
    (1, "y = Clip<max = 0.5>(x)", np.minimum(X, 0.5)),
    (3, "y = Concat(x, x)", np.concatenate([X, X], 1)),
    (4, "y = Reshape<shape = [0, -1]>(x)", X.reshape(2, -1)),
    (1, "a, y = Split(x)", X[1:]),
    (1, "a, y = Split<axis = 1>(x, parts)", X[:, 1:]),
    (5, "y = Tile(x, two, one)", np.tile(X, (2, 1))),
    (1, "y = Pad<paddings = [1, 2]>(v)", np.pad(V, (1, 2))),
    (6, "y = Upsample<height_scale = 2.0, width_scale = 3.0>(x)", X.repeat(2, 2).repeat(3, 3)),
    (1, "y = GlobalLpPool<p = 1.5>(x)", (abs(X) ** 1.5).sum((2, 3), keepdims=True) ** (2 / 3)),
    (1, "y = LpPool<kernel_shape = [3, 3]>(x)", np.sqrt((X * X).sum((2, 3), keepdims=True))),
    (6, "y = AveragePool<kernel_shape = [3, 3]>(x)", X.mean((2, 3), keepdims=True)),
    (6, "y = Dropout<is_test = 1>(x)", X),
    (6, "y = BatchNormalization<is_test = 1>(x, v, v, v, v)", NORMALIZED),
    (1, "y = BatchNormalization<consumed_inputs = [0, 0, 0, 1, 1]>(x, v, v, v, v)", NORMALIZED),
    (
        1,
        "s = Reshape<shape = [1, 3, 1]>(v)  a, y = GRU<hidden_size = 1>(s, r, r)",
        (np.tanh(V) / (1 + np.exp(V))).reshape(1, 3, 1),
    ),
]


@pytest.mark.parametrize(("opset", "nodes", "expected"), CASES, ids=[case[1] for case in CASES])
def test_an_op_in_its_early_form(opset, nodes, expected):
    source = model(f"(float[N, 3, 3, 3] x) => (y) {{ {nodes} }}", opset, **WEIGHTS)
    y = tensmith.interpret(source, {"x": X})
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6, strict=True)
