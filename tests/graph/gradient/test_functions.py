"""`grad` and `value_and_grad` of NumPy code."""

from collections import namedtuple

import numpy as np
import pytest

import tensmith
from tensmith import CompileError, grad, value_and_grad
from tests.support.bits import assert_same_bits
from tests.support.gradients import assert_close, differences, interpreted

X, W = np.random.default_rng(0).normal(size=(2, 3, 3))


def test_python_floats_give_python_floats():
    both = value_and_grad(lambda a, b: a * b**2, (0, 1))
    assert both(2.0, 3.0) == (18.0, (9.0, 12.0))
    value, (a, b) = both(-1.0, 0.5)
    assert (value, a, b) == (-0.25, 0.25, -1.0) and type(a) is float


def test_a_gradient_has_the_containers_and_types_of_its_argument():
    Layer = namedtuple("Layer", "w b")
    tree = {"layers": [Layer(W.astype("f"), None)], "unused": X[0], "scale": np.float32(2)}
    found = grad(lambda x, p: (x @ p["layers"][0].w).sum() * p["scale"], -1)(X.astype("f"), tree)
    (layer,) = found["layers"]
    assert (type(layer), layer.w.dtype, layer.b) == (Layer, np.float32, None)
    assert_close(layer.w, 2 * X.T @ np.ones((3, 3)))
    assert type(found["scale"]) is np.float32 and not found["unused"].any()


def test_further_results_pass_through():
    def f(x, *, power):
        return (x**power).sum(), {"top": x.argmax(), "rows": len(x), "name": "f", "own": x[x > 0]}

    (value, aux), slope = value_and_grad(f, has_aux=True)(X, power=2)
    assert (aux["top"], aux["rows"], aux["name"]) == (X.argmax(), 3, "f")
    assert_close(aux["own"], X[X > 0])
    assert_close(slope, 2 * X)
    assert_close(value, (X * X).sum())


def test_one_function_serves_other_sizes_and_is_not_compiled_for_each():
    slope = tensmith.jit(grad(lambda x: (x[1:] * x[:-1]).mean()))
    for n in 3, 5, 8, 13:
        x = np.arange(n) ** 2.0
        assert_close(slope(x), differences(lambda x: (x[1:] * x[:-1]).mean(), x))
    assert len(slope.variants) == 2


def test_an_array_in_a_closure_is_an_input_that_may_change():
    data = X.copy()
    slope = tensmith.jit(grad(lambda w, at: (data[at] * w).sum()))
    for at in np.array([0, 2]), np.array([1, 1]):
        data += 1
        assert_close(slope(W[0], at), data[at].sum(0))
    assert len(slope.variants) == 1


def test_an_inner_gradient_takes_what_it_closes_over_for_a_constant():
    assert interpreted(grad(lambda x: x * grad(lambda y: x + y)(x)), np.array(5.0)) == 1
    assert interpreted(grad(lambda x: x * grad(lambda y: x * y)(x)), np.array(5.0)) == 10


def test_gradients_of_gradients():
    function, x = np.sin, np.array(0.7)
    for expected in np.cos(x), -np.sin(x), -np.cos(x), np.sin(x):
        assert_close(interpreted(function := grad(function), x), expected, 1e-14)


def test_a_training_loop_is_one_call_that_updates_in_place():
    def train(w, seen, x):
        def loss(w):
            seen[...] += 1
            w *= 2  # its own copy
            return ((x @ w - x) ** 2).mean()

        w[...] = tensmith.fori_loop(0, 4, lambda i, w: w - 0.1 * grad(loss)(w), w)

    w, seen, expected = W.copy(), np.zeros(()), W
    tensmith.jit(train)(w, seen, X)
    for _ in range(4):
        expected = expected - 0.1 * 4 * X.T @ (2 * X @ expected - X) / 9
    assert_close(w, expected, 1e-12)
    assert seen == 4


@pytest.mark.parametrize(
    "function", [np.cbrt, lambda x: np.copysign(x, W), lambda x: np.modf(x)[0]]
)
def test_functions_that_work_on_the_sign_bit_have_their_slopes(function):
    def loss(x):
        return (function(x) * W).sum()

    assert_close(interpreted(grad(loss), X), differences(loss, X))


def test_reproducible_gradients_have_the_same_bits_everywhere():
    def loss(w, x):
        def step(i, h):
            return np.tanh(h @ w + x[i])

        return (tensmith.fori_loop(0, 3, step, x[0]) ** 2).mean() + np.exp(w[[1, 1, 0]]).sum()

    random = np.random.default_rng(1)
    w, x = random.normal(size=(8, 8)).astype("f"), random.normal(size=(3, 20, 8)).astype("f")
    module = tensmith.trace(value_and_grad(loss), w, x)
    first, *others = (
        tensmith.compile(module, profile="reproducible", **where)(w, x)
        for where in ({"threads": 1}, {"threads": 2}, {"device": "cuda-sim"})
    )
    assert_close(first[1], differences(lambda w: loss(w, x.astype("d")), w.astype("d")), 1e-5)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(np.sin)(X), "not of a tensor<3x3xf64>: reduce it"),
        (lambda: grad(np.argmax)(X), "one real number, not of a tensor<i64>"),
        (lambda: grad(lambda x: (x.sum(), x))(X), "not of a tuple: has_aux=True"),
        (lambda: grad(lambda x: None)(X), "not of a NoneType"),
        (lambda: grad(np.sum, has_aux=True)(X), "has to give a pair"),
        (lambda: grad(np.sin)(1), "argument 0 has the type int64"),
        (lambda: grad(lambda p: p["w"].sum())({"w": X, "n": X > 0}), "0.n has the type bool"),
        (lambda: grad(len)("text"), "argument 0 has the type str"),
        (lambda: grad(np.sum, 1)(X), "argnums has 1, but the function gets 1 positional"),
        (lambda: grad(np.dot, (0, -2))(X[0], X[0]), "names an argument twice"),
        (lambda: grad(np.sum, "x"), "names go in wrt"),
        (lambda: grad(np.sum, ()), "one or more integers"),
        (lambda: grad(np.sum, wrt="x"), "by argnums"),
        (lambda: grad(np.sum, 0, wrt="x"), "not both"),
        (lambda: grad(3), "expected a module or a path, not int"),
    ],
)
def test_a_wrong_request_names_its_cause(call, message):
    with pytest.raises(CompileError, match=message):
        call()
