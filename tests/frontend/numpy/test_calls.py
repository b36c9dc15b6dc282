"""What a call compiles, what it reuses, and what it refuses."""

import math
import subprocess
import sys
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy import zeros

import tensmith
from tests.frontend.numpy.agreement import assert_agrees

Pair = namedtuple("Pair", "scale shift")
TABLE = np.arange(3.0)


def compilations(function, calls):
    fast = tensmith.jit(function)
    for call in calls:
        assert_agrees(function, *call, fast=fast)
    return len(fast.variants)


def test_a_third_length_compiles_nothing():
    def smooth(x, w):
        y = zeros(len(x))
        y[1:-1] = (x[2:] + x[:-2]) * w[1:-1] / x.size
        return y + np.arange(x.shape[0])

    assert compilations(smooth, [(np.arange(n) / 3, np.ones(n)) for n in (5, 9, 3, 100, 7)]) == 2


def test_identity_is_guarded_where_the_function_asks_for_it():
    def same(a, b):
        return a is b

    x, y = np.arange(3.0), np.ones(3)
    asking = {
        "in a callee": lambda a, b: a * 2 if same(a, b) else a - b,
        "by id": lambda a, b: a * len({id(a), id(b)}),
        "of a global": lambda a, b: a * 2 if b is TABLE else a - b,
    }
    for name, function in asking.items():
        fast = tensmith.jit(function)
        for call in (x, x), (x, y), (x, TABLE), (y, y):
            np.testing.assert_array_equal(fast(*call), function(*call), name)
    assert compilations(lambda a, b: a + b + (b is None), [(x, x), (x, y)]) == 1


def test_a_branch_on_a_size_is_guarded():
    def f(x):
        return x[:4] if len(x) > 10 else x * 2

    assert compilations(f, [(np.ones(n),) for n in (5, 6, 20, 10, 11, 2, 30)]) == 3


def test_sizes_that_part_or_become_one_or_zero_get_a_variant():
    calls = [(3, 3), (4, 4), (4, 1), (0, 0), (1, 6), (9, 9)]
    compilations(lambda a, b: a + b, [(np.ones(m), np.arange(n)) for m, n in calls])
    fast = tensmith.jit(lambda a, b: a + b)
    fast(np.ones(2), np.ones(2)), fast(np.ones(3), np.ones(3))
    with pytest.raises(tensmith.CompileError, match=r"shapes \(4,\) and \(5,\) do not broadcast"):
        fast(np.ones(4), np.ones(5))


def test_a_number_in_arithmetic_is_compiled_for_twice():
    def f(x, dt, n):
        assert isinstance(dt, float) and isinstance(n, int) and isinstance(x, np.ndarray)
        return x + dt**2 / 2 * x * n, x[:n], -dt

    calls = [(np.ones(9, "f"), dt, n) for dt, n in [(0.1, 2), (0.2, 3), (-0.0, 8), (1e3, 4)]]
    assert compilations(f, calls) == 2


def test_a_number_that_steers_the_trace_is_static():
    def f(x, steps, rate):
        for _ in range(steps):
            x = x * math.exp(rate) if rate > 0 else x - 1
        return x

    values = [
        (1, 0.5),
        (2, -1.0),
        (3, 0.25),
        (3, 0.5),
        (2, -1.0),
        (np.int64(2), 0.5),
        (np.int64(1), 0.5),
    ]
    assert compilations(f, [(np.ones(2), *each) for each in values]) == 6


def test_a_number_that_varies_is_still_pythons():
    def f(x, n, dt):
        assert not hasattr(dt, "__len__") and not hasattr(n, "shape") and hasattr(x, "shape")
        noise = np.random.default_rng(n).random(2, "f")
        return x * divmod(7, n)[0] * math.trunc(dt) * round(dt, 1) + noise, x * (n * 10**6) ** 4

    compilations(f, [(np.ones(2, "f"), n, dt) for n, dt in [(2, 1.5), (3, 2.25)]])


def test_integers_keep_their_sign_and_their_range():
    def f(x, n):
        return x + n, n // 2, n % 3, x < n

    compilations(f, [(np.ones(2, np.int8), n) for n in (1, 2, -7, -9, 0, 126)])
    fast = tensmith.jit(f)
    fast(np.ones(2, np.int8), 1), fast(np.ones(2, np.int8), 2)
    with pytest.raises(tensmith.CompileError, match="out of bounds for int8"):
        fast(np.ones(2, np.int8), 128)


def test_nested_and_named_arguments_and_results():
    def f(layers, x, *, act, mode="double"):
        for layer in layers:
            x = act(x * layer["pair"].scale + layer["pair"].shift)
        return {"y": [x * 2 if mode == "double" else x, None], "pair": Pair(x.sum(), "text")}

    fast, layers = tensmith.jit(f), [{"pair": Pair(np.ones(3), 0.5)}] * 2
    for named in {"act": np.tanh}, {"act": np.exp}, {"mode": "single", "act": np.exp}:
        assert_agrees(f, layers, x=np.arange(6.0)[::-2], fast=fast, **named)
    names = [x.name for x in fast.variants[0].inputs]
    assert names == ["layers.0.pair.scale", "layers.1.pair.scale", "x"]


def test_closed_over_arrays_are_read_at_each_call(monkeypatch):
    w = np.eye(3)

    def helper(x):
        return x * np.exp(TABLE)

    def f(x):
        return helper(x) @ w.T

    fast = tensmith.jit(f)
    for step in range(3):
        assert_agrees(f, np.ones(3), fast=fast)
        w[0, 1] += 1
        w = w * 2
        monkeypatch.setitem(globals(), "TABLE", TABLE + step)
    assert len(fast.variants) == 1


def test_a_write_to_a_closed_over_array_happens_at_each_call():
    total = np.zeros(2)

    @tensmith.jit
    def add(x):
        total[:] += x

    add(np.ones(2)), add(np.ones(2)), add(total)
    assert total.tolist() == [4, 4]


def test_whatever_else_it_reads_never_goes_stale():
    class Model:
        gain = 2.0

        def __init__(self):
            self.layers = [{"w": np.eye(2)}]

        def scaled(self, x):
            return x * self.gain

        @tensmith.jit
        def forward(self, x):
            return self.scaled(x) @ np.linalg.inv(self.layers[0]["w"] + bias) + offset

    model, bias, offset = Model(), np.zeros((2, 2)), 0

    def check():
        assert np.allclose(model.forward(x := np.ones(2)), Model.forward.__wrapped__(model, x))

    check()
    model.layers[0]["w"][0, 0] = 4
    check()
    bias[1, 1] = 1
    check()
    Model.gain = 3.0
    check()
    model.gain = 5.0
    check()
    offset = 1
    check()
    check()
    assert len(Model.forward.variants) == 6


def test_side_effects_that_would_not_repeat_are_refused():
    count, state, log, random = 0, {"total": np.zeros(2)}, [], np.random.default_rng(0)

    def counts(x):
        nonlocal count
        count += 1

    def writes(x):
        state["total"][0] = 1

    for function, message in [
        (counts, "changes count"),
        (writes, r"changes state\['total'\]"),
        (lambda x: log.append(x.sum()), "leaves a traced value"),
        (lambda x: x + random.random(2), "draws random numbers"),
        (lambda x: x + np.random.rand(2), "draws random numbers"),
        (lambda x: x + np.random.default_rng().random(2), "draws random numbers"),
        (lambda x: x + np.random.RandomState().rand(2), "draws random numbers"),
        (lambda x: np.random.Generator(np.random.PCG64()).random(2), "draws random numbers"),
    ]:
        with pytest.raises(tensmith.CompileError, match=message):
            tensmith.jit(function)(np.ones(2))


def test_tables_are_computed_by_numpy_and_may_be_cached():
    cache = {}

    def f(x):
        if "table" not in cache:
            cache["table"] = np.linalg.inv(np.eye(2) * 2)
        weights = [10, 20]
        return x @ cache["table"] + sum(weights[at] for at in np.arange(2)) + len(np.array(["a"]))

    assert tensmith.jit(f)(np.ones(2)).tolist() == [31.5] * 2
    assert tensmith.jit(f)(np.ones((1, 2))).tolist() == [[31.5] * 2]
    assert f(np.ones(2)).tolist() == [31.5] * 2


def test_a_jitted_function_is_inlined_into_another():
    inner = tensmith.jit(profile="default")(lambda x: x * TABLE)
    outer = tensmith.jit(lambda x: inner(x) + inner(x + 1))
    assert outer(np.ones(3)).tolist() == [0, 3, 6]
    assert not inner.variants and len(outer.variants[0].plan["launches"]) == 1


def test_threads_share_one_compilation_and_others_see_plain_numpy():
    entered, seen = threading.Event(), threading.Event()

    @tensmith.jit
    def f(x):
        entered.set()
        assert seen.wait(60)
        return x + np.ones(2)

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(f, np.arange(6.0).reshape(3, 2))
        assert entered.wait(60)
        plain = np.ones(2)
        seen.set()
        assert [x.tolist() for x in results] == [[1, 2], [3, 4], [5, 6]]
    assert type(plain) is np.ndarray and len(f.variants) == 1
    assert np.zeros is zeros and "len" not in globals()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"np.where\(c, a, b\).*tensmith.cond"),
        (lambda x: math.sqrt(x[0]), "cannot become a Python number"),
        (lambda x: np.linalg.eigvals(x), "numpy.linalg.eigvals cannot be traced"),
        (lambda x: np.pad(x, 1, "median"), "cannot be traced with the mode 'median'"),
        (lambda x: x.reshape(2, 2), r"shape \(3,\) cannot become \(2, 2\)"),
        (lambda x: [*x[x > 0]], "only running the compiled code gives it"),
        (lambda x: x << 1, "not supported for the input types"),
    ],
)
def test_an_error_quotes_the_users_line(function, message):
    with pytest.raises(tensmith.CompileError, match=message) as caught:
        tensmith.jit(function)(np.ones(3))
    location = caught.value.location
    assert (location.file, location.line) == (__file__, function.__code__.co_firstlineno)
    assert "(lambda x:" in str(caught.value)


def test_the_plan_and_a_failed_call_point_at_the_users_line():
    fast = tensmith.jit(take := lambda x, k: x[k])
    with pytest.raises(tensmith.InputError, match="index 7 is out of range") as caught:
        fast(np.ones(3), np.array([7]))
    assert caught.value.location.line == (line := take.__code__.co_firstlineno)
    assert f"test_calls.py:{line}:" in str(fast.variants[0].plan)


def test_arguments_that_are_no_plain_arrays_are_refused():
    for x in np.ma.array([1.0]), np.array(["a"]):
        with pytest.raises(tensmith.InputError, match="argument 'x'"):
            tensmith.jit(lambda x: x + x)(x)
    with pytest.raises(tensmith.CompileError, match="profile"):
        tensmith.jit(profile="fats")


def test_a_trace_is_a_plain_module_with_its_weights():
    w = np.arange(120, dtype="f").reshape(3, 40)
    module = tensmith.trace(lambda x: (x @ w)[1:] / len(x), tensmith.tensor_type(("N", 3), "f32"))
    x, text = np.ones((5, 3), "f"), str(module)
    assert str(tensmith.parse(text)) == text
    assert np.allclose(tensmith.compile(module)(x), (x @ w)[1:] / 5)
    with pytest.raises(tensmith.CompileError, match="N is a symbolic size"):
        tensmith.trace(lambda x: [*x], tensmith.tensor_type(["N"], float))


def test_importing_tensmith_loads_no_front_end():
    code = "import sys, tensmith; sys.exit('tensmith.frontend' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_two_variables_that_held_one_array_may_part():
    a = b = np.ones(2)
    fast = tensmith.jit(lambda x: x + a - b)
    assert fast(np.zeros(2)).tolist() == [0, 0]
    b = np.zeros(2)
    assert fast(np.zeros(2)).tolist() == [1, 1]


def test_a_number_that_varies_may_be_an_axis_or_a_width():
    def f(x, n):
        joined = np.concatenate([x, x], n), np.stack([x, x], n), np.swapaxes(x, 0, n)
        return *joined, x.sum(n), np.roll(x, n, n), np.pad(x, n), x.round(n), np.diff(x, n, n)

    compilations(f, [(np.arange(24.0).reshape(2, 3, 4) / 7, n) for n in (0, 1, 2)])
