"""A whole step of training as one call: in place, early, and with the same bits everywhere."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from benchmarks.training.layers import NumpyLayers
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith.targets import host_cpu
from tests.support.bits import assert_same_bits


def drawn(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}


def chain(weights, x):
    for w in weights:
        x = np.tanh(x @ w.T)
    return x.sum()


def descend(weights, x):
    for w, gradient in zip(weights, tensmith.grad(chain)(weights, x), strict=True):
        w -= 0.1 * gradient


def adam(weights, means, squares, count, x):
    gradients = tensmith.grad(chain)(weights, x)
    count += 1
    for w, mean, square, gradient in zip(weights, means, squares, gradients, strict=True):
        mean += 0.1 * (gradient - mean)
        square += 0.01 * (gradient * gradient - square)
        w -= 0.01 / (1 - 0.9**count) * mean / (np.sqrt(square) + 1e-3)


def layers(count=4, width=48):
    *weights, x = drawn(**dict.fromkeys("abcdefg"[:count], (width, width)), x=(2, width)).values()
    return weights, x


def test_descent_stores_no_gradient():
    (ours, x), (theirs, _), fast = layers(), layers(), tensmith.jit(descend)
    for _ in range(2):
        fast(ours, x), descend(theirs, x)
    assert_same_bits(tuple(ours), tuple(theirs))
    assert not np.array_equal(ours[0], layers()[0][0])
    plan = fast.variants[0].plan
    assert plan["workspace_bytes"] < ours[0].nbytes
    assert sum(launch["in_place"] for launch in plan["launches"]) == len(ours)
    assert not any(launch["copy"] for launch in plan["launches"])


def test_adam_holds_one_gradient_at_a_time():
    def state():
        weights, x = layers()
        zeros = ([np.zeros_like(w) for w in weights] for _ in range(2))
        return weights, *zeros, np.zeros((), "f"), x

    ours, theirs, fast = state(), state(), tensmith.jit(adam)
    for _ in range(3):
        fast(*ours), adam(*theirs)
    np.testing.assert_allclose(ours[:3], theirs[:3], 1e-4, 1e-6)
    plan = fast.variants[0].plan
    assert plan["workspace_bytes"] < 2 * ours[0][0].nbytes
    updates = [x for x in plan["launches"] if x["in_place"] and "48x48" in x["result"]]
    assert [launch["result"].count("48x48") for launch in updates] == [3] * 4
    assert not any(launch["copy"] for launch in plan["launches"])


def network_step(w, buffers, x, labels):
    def loss(w):
        layers = NumpyLayers(np, w, {**buffers})
        y = layers.relu(layers.batch_norm("c", layers.convolution("c", x, 2)))
        rows = y.reshape(len(y), 4, -1).mT + w["table"][labels][:, None]
        return layers.cross_entropy(layers.attention(rows, rows, rows).mean(1), labels)

    value, gradients = tensmith.value_and_grad(loss)(w)
    for name, gradient in gradients.items():
        w[name] -= 0.1 * gradient
    return value


@pytest.mark.parametrize(
    "where",
    [
        "threads",
        pytest.param("another CPU", marks=pytest.mark.sampled(2)),
        pytest.param("cuda-sim", marks=pytest.mark.sampled(2)),
    ],
)
def test_reproducible_training_has_the_same_bits(where, reproducible):
    module, code, state, expected = reproducible
    if where == "threads":  # however little work a launch has, it is shared out
        shared = replace(code, launches=tuple(replace(x, cycles=2**32) for x in code.launches))
        program = tensmith_runtime.load(shared, threads=3)
    elif where == "cuda-sim":
        program = tensmith.compile(module, profile="reproducible", device=where)
    elif host_cpu().triple.startswith("x86"):
        program = tensmith.compile(module, profile="reproducible", target="x86-64-v2")
    else:
        pytest.skip("this host runs the code of no other CPU")
    assert_same_bits(trained(program, state), expected)


def trained(program, state):
    arrays = [x.copy() for x in state]
    losses = [np.array(program(*arrays)[0]) for _ in range(4)]
    assert losses[-1] < losses[0]
    return (*losses, *arrays)


@pytest.fixture(scope="module")
def reproducible():
    w = drawn(**{"c.filters": (4, 2, 3, 3), "c.w": 4, "c.b": 4, "table": (4, 4)})
    buffers, x = drawn(**{"c.mean": 4, "c.variance": 4}), drawn(x=(20, 2, 7, 7))["x"]
    state = [*w.values(), *buffers.values(), x, labels := np.arange(20) % 4]
    module = tensmith.trace(network_step, w, buffers, x, labels)
    code = compile_module(module, Options("reproducible"))
    return module, code, state, trained(tensmith_runtime.load(code, threads=1), state)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 5, 70), (3, 300, 17), (45, 9, 1), (67, 2, 3), (37, 260, 83)]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda-sim", marks=pytest.mark.sampled(3))])
def test_a_product_updates_each_cell_once(rows, depth, columns, device):
    def update(w, a, b):
        w -= a @ b

    w, a, b = drawn(w=(rows, columns), a=(rows, depth), b=(depth, columns)).values()
    expected, fast = w - a @ b, tensmith.jit(update, device=device)
    fast(w, a, b)
    np.testing.assert_allclose(w, expected, atol=1e-5)
    assert [launch["in_place"] for launch in fast.variants[0].plan["launches"]] == [True]


def test_a_product_does_not_overwrite_its_own_factor():
    def square(w):
        w -= w @ w

    expected = (w := drawn(w=(70, 70))["w"]) - w @ w
    tensmith.jit(square)(w)
    np.testing.assert_allclose(w, expected, atol=1e-5)
