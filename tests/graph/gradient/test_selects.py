"""A side of a select that was not taken sends back no NaN."""

import numpy as np
import pytest

import tensmith
from tensmith import grad
from tests.support.gradients import assert_close, interpreted

X = np.array([[0.5, 2.0, 1.5], [-1.0, 0.0, -2.0], [3.0, 0.25, 1.0]])
W = np.random.default_rng(0).normal(size=(3, 3))
TAKEN = np.array([[True], [False], [True]])
SIDES = {
    "sqrt": lambda x, w: np.sqrt(x) + 1,
    "reciprocal": lambda x, w: w / x,
    "power": lambda x, w: x**1.5 * w,
    "chain": lambda x, w: np.exp(np.log(x) * w[0]) / np.sqrt(x),
    "views": lambda x, w: (np.log(x).T[::-1] * w).T,
    "row sum": lambda x, w: np.sqrt((np.log(x) * w).sum(1, keepdims=True) ** 2),
    "scan": lambda x, w: np.cumsum(np.log(x) * w, 1),
    "product": lambda x, w: np.tanh(np.log(x) @ w) @ w,
    "turned product": lambda x, w: (w @ np.log(x).T).T,
    "einsum": lambda x, w: np.einsum("ij,kj->ik", np.log(x), w),
    "loop": lambda x, w: tensmith.fori_loop(0, 3, lambda i, u: np.sqrt(u) * w**2, x),
    "branch": lambda x, w: tensmith.cond(w[0, 0] > 0, np.log, np.sqrt, x) * w,
}


def derivatives(side, order):
    def loss(x, w):
        return (np.where(TAKEN, side(x, w), 0) ** 2).sum()

    def second(x, w):
        return sum((each * W).sum() for each in grad(loss, (0, 1))(x, w))

    return grad([loss, second][order - 1], (0, 1))


@pytest.mark.sampled(1, 4)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", SIDES)
def test_the_gradient_is_that_with_harmless_numbers_on_the_side_not_taken(name, order):
    module = tensmith.trace(derivatives(SIDES[name], order), X, W)
    got, expected = (
        tensmith.interpret(module, {"x": x, "w": W}) for x in (X, np.where(TAKEN, X, 2))
    )
    for a, b in zip(got, expected, strict=True):
        assert_close(a, b, 1e-12)
    assert got[0][0].all() and not got[0][1].any()


def test_in_compiled_code(device):
    slope = tensmith.jit(grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum()), device=device)
    assert slope(np.array([-1, 0, 4], "f")).tolist() == [0, 0, 0.25]


def test_a_use_of_some_elements_does_not_lift_the_mask():
    def loss(x):
        return np.where(x > 0, y := np.log(x), 0).sum() + y[0, 0]

    assert_close(interpreted(grad(loss), X)[:2], np.array([[4, 0.5, 1 / 1.5], [0, 0, 0]]))


def test_nor_does_the_side_of_a_branch():
    def loss(x):
        root = np.sqrt(x)
        return tensmith.cond(x > 0, lambda: root, lambda: 2 * x)

    assert [interpreted(grad(loss), np.array(x)) for x in (-1.0, 4.0)] == [2, 0.25]


def test_missing_pixels_do_not_reach_a_filter():
    slope = grad(
        tensmith.parse("""
    func.func @main(%x: tensor<1x1x5xf64>, %w: tensor<1x1x2xf64>) -> tensor<1x1x1xf64> {
      %y = graph.conv %x, %w
      %missing = graph.is_nan %y
      %z = graph.select %missing, 0.0, %y
      %loss = graph.reduce_sum %z
      return %loss
    }"""),
        wrt="w",
    )
    given = {"x": np.array([[[1, 2, np.nan, 4, 8]]]), "w": np.ones((1, 1, 2))}
    assert tensmith.interpret(slope, given).tolist() == [[[5, 10]]]


@pytest.mark.parametrize("name", ["sqrt", "product"])
def test_a_side_that_was_taken_does_send_its_nan(name):
    slopes = interpreted(
        grad(lambda x, w: np.where(x < 9, SIDES[name](x, w), 0).sum(), (0, 1)), X, W
    )
    assert np.isnan(slopes[name == "product"]).any()


@pytest.mark.parametrize("hold", [lambda x: x, tensmith.stop_gradient])
def test_attention_keeps_its_fused_backward_behind_a_select(hold):
    def loss(q, k, v):
        scores = np.where(np.tri(64, dtype=bool), q @ k.T, -np.inf)
        weights = np.exp(scores - hold(scores.max(1, keepdims=True)))
        y = weights / weights.sum(1, keepdims=True) @ v
        return np.where(y > 0, y, 0).sum()

    module = tensmith.trace(grad(loss, (0, 1, 2)), *[tensmith.tensor_type([64, 16], "f32")] * 3)
    rewritten = tensmith.run_passes(module, "number-nodes,canonicalize,cse,dce,rewrite")
    assert str(rewritten).count("in_tiles = true") == 3


def test_it_costs_nothing_without_a_select():
    text = str(tensmith.trace(grad(lambda x, w: SIDES["product"](x, w).sum(), (0, 1)), X, W))
    assert "mul_no_nan" not in text and "select" not in text
