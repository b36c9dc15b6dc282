"""No stand-in outlives its trace, and what a trace adds to the user's objects is watched."""

import functools
import sys
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest

import tensmith

X = np.ones(2)


@dataclass(slots=True)
class Box:
    held: object


class Layer:
    def remember(self, x):
        self.last = x * 2
        return x

    def scaled(self, x):
        return x * getattr(self, "gain", 1)

    @functools.cached_property
    def table(self):
        return np.arange(2.0)


@functools.cache
def ramp(n):
    return np.arange(n) / n


@pytest.mark.parametrize(
    "function",
    [lambda x: Box(Box(-x)), lambda x: defaultdict(list, y=-x), lambda x: (x + n for n in (1, 2))],
)
def test_a_result_that_would_hold_a_stand_in_is_refused(function):
    with pytest.raises(tensmith.CompileError, match="cannot hold results"):
        tensmith.jit(function)(X)


def test_data_that_is_left_in_an_object_is_refused():
    queue, lists = deque(), defaultdict(list)
    for function in Layer().remember, lambda x: queue.append(Box(x)), lambda x: lists[0].append(x):
        with pytest.raises(tensmith.CompileError, match="leaves a traced value"):
            tensmith.jit(function)(X)


def test_an_attribute_that_was_missing_may_come():
    fast = tensmith.jit((layer := Layer()).scaled)
    assert fast(X).tolist() == [1, 1]
    layer.gain = 3
    assert fast(X).tolist() == [3, 3]


def test_a_table_that_the_trace_caches_is_plain_and_is_watched():
    layer, cache = Layer(), {}
    fast = tensmith.jit(lambda x: x * layer.table + cache.setdefault("shift", np.zeros(2)))
    assert fast(X).tolist() == [0, 1]
    assert type(layer.table) is type(cache["shift"]) is np.ndarray
    layer.table[0], cache["shift"] = 5, X
    assert fast(X).tolist() == fast(X).tolist() == [6, 2]
    assert len(fast.variants) == 2


def test_a_memoized_helper_keeps_plain_keys_and_values():
    fast, original = tensmith.jit(lambda x: x * ramp(len(x))), ramp
    assert [fast(np.ones(n))[1] for n in (2, 4)] == [0.5, 0.25]
    assert ramp is original and type(ramp(2)) is type(ramp(4)) is np.ndarray
    assert ramp.cache_info().misses == 2


def test_a_module_that_the_function_imports_is_watched(tmp_path, monkeypatch, request):
    (tmp_path / "jit_settings.py").write_text("RATE = 2.0")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("jit_settings"))

    @tensmith.jit
    def f(x):
        from jit_settings import RATE

        return x * RATE

    for rate in 2.0, 3.0, 4.0:
        assert f(X).tolist() == [rate] * 2
        sys.modules["jit_settings"].RATE += 1


def test_a_failed_trace_leaves_numpy_and_the_globals_as_they_were():
    before = {**globals()}
    with pytest.raises(ZeroDivisionError):
        tensmith.jit(lambda x: ramp(len(x)) if hasattr(x, "nothing") else 1 / 0)(X)
    assert globals() == before and type(np) is type(sys)
