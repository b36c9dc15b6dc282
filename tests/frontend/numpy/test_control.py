"""Control flow gives the same on plain arrays and compiled."""

import numpy as np
import pytest

import tensmith
from tensmith import cond, fori_loop, scan, while_loop
from tests.frontend.numpy.agreement import assert_agrees


def branches(x, n):
    def halve(y):
        y[0] = 9
        return {"y": y / 2, "scale": 1}

    result = cond(x.sum() > 14, halve, lambda y: {"scale": y.max(), "y": y}, x)
    return result["y"], result["scale"] * x


def only_the_taken_side_fails(x, n):
    at = x.argmax() * 50
    return cond(at < len(x), lambda: x[at], lambda: np.float64(-1))


def newton(x, n):
    def step(state):
        return (state[0] + (x + 1) / state[0]) / 2, state[1] + 1

    return while_loop(lambda s: abs(s[0] ** 2 - x - 1).max() > 1e-9, step, (x + 1, 0))


def sweep(x, n):
    def step(j, y):
        y[j] -= 0.3 * y[j - 1]
        return y

    return fori_loop(1, len(x), step, x)


def writes_around_itself(x, n):
    def outer(i, total):
        def inner(j, _):
            cond(j != 1, lambda: np.add(x[j : j + 2], i, out=x[j : j + 2]), lambda: x[:2])

        fori_loop(0, i, inner, None)
        return total + x[: i + 1].sum()

    return fori_loop(0, n, outer, 0)


def counts_by_data(x, n):
    return fori_loop(x.argmin() - 2, x.argmax(), lambda i, s: s + i * x.astype("f")[0], 0.0)


def recurrence(x, n):
    def step(h, row):
        return h * 0.9 + row["a"], (h * row["b"], None)

    forward = scan(step, 0.0, {"a": x, "b": x[:, None] * np.ones(2)})
    return forward, scan(lambda h, _: (h + 1, h), x, length=n, reverse=True)


FUNCTIONS = [
    branches,
    only_the_taken_side_fails,
    newton,
    sweep,
    writes_around_itself,
    counts_by_data,
    recurrence,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_agrees_with_python_and_a_third_call_compiles_nothing(function):
    fast = tensmith.jit(function)
    for length, n in (5, 2), (6, 3), (9, 4):
        assert_agrees(function, np.arange(length, dtype=float), n, fast=fast)
    assert len(fast.variants) == 2


def test_on_plain_arrays_they_are_python():
    assert sweep(x := np.ones(3), 0).tolist() == [1, 0.7, 1 - 0.3 * 0.7] and x.tolist() == [1] * 3
    total, sums = scan(lambda s, v: (s + v, s), 0, np.arange(4), reverse=True)
    assert (total, sums.tolist()) == (6, [6, 5, 3, 0])
    assert while_loop(lambda n: n < 100, lambda n: n * 2, 1) == 128


def test_no_steps_give_the_start_and_empty_stacks():
    assert_agrees(lambda x: scan(lambda h, v: (h + v, h), np.ones(2), x), np.ones((0, 2)))
    assert_agrees(lambda x: fori_loop(3, 1, lambda i, y: y + i, x), np.ones(2))


def leaks(x):
    kept = []
    fori_loop(0, 2, lambda i, y: kept.append(y) or y, x)
    return kept[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cond(x > 0, lambda: 1, lambda: 2), "a condition has one element"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: x[1:]), "same types"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: (x, x)), "same tuples"),
        (lambda x: fori_loop(0, 2, lambda i, y: y.astype("f"), x), "types that it takes"),
        (lambda x: fori_loop(0, 2.5, lambda i, y: y, x), "counts in integers"),
        (lambda x: fori_loop(0, 2, lambda i, y: y if i else -y, x), "cannot branch"),
        (
            lambda x: while_loop(lambda y: np.negative(y, out=y)[0] > 0, lambda y: y, x),
            "cannot write",
        ),
        (lambda x: scan(lambda h, v: (h, h), 0, x, length=2), "agree on the number of steps"),
        (leaks, "outside the function that made it"),
    ],
)
def test_misuse_is_refused(function, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.trace(function, np.ones(3))


def test_a_window_at_a_traced_start_fails_where_numpy_would_shorten_it():
    fast, x = tensmith.jit(lambda x, k: x[k[0] : k[0] + 2]), np.arange(5.0)
    assert [fast(x, np.array([k])).tolist() for k in (3, -3)] == [[3, 4], [2, 3]]
    for k in 4, -1, -2, -6:
        with pytest.raises(tensmith.InputError):
            fast(x, np.array([k]))
