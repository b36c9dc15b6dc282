"""Programs among threads, forks, and other libraries' floating-point modes."""

import ctypes
import multiprocessing
import os
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensmith
from tests.runtime.process import TEXT, X, build


@pytest.fixture(scope="module")
def program():
    return build(threads=3)


def test_the_number_of_threads(monkeypatch):
    monkeypatch.delenv("TENSMITH_THREADS", raising=False)
    assert 1 <= build().threads <= os.cpu_count()
    monkeypatch.setenv("TENSMITH_THREADS", "5")
    five, one = build(), build(threads=1)
    assert (five.threads, one.threads) == (5, 1)
    assert five(X).tobytes() == one(X).tobytes() == (2 * X).tobytes()


@pytest.mark.parametrize("threads", [0, 1.5, "many", 10**6])
def test_a_wrong_number_of_threads(monkeypatch, threads):
    with pytest.raises(tensmith.CompileError, match="threads must be a whole number from 1"):
        build(threads=threads)
    monkeypatch.setenv("TENSMITH_THREADS", str(threads))
    with pytest.raises(tensmith.CompileError, match="TENSMITH_THREADS must be"):
        build()


def test_many_threads_call_one_program(program):
    def call(rows):
        return np.array_equal(program(X[-rows:]), 2 * X[-rows:])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(1, 512, 3)))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(platform.system() != "Linux", reason="it sets the affinity")
def test_many_more_threads_than_cores():
    crowded = build(threads=64)

    def child():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os._exit(0 if all(np.array_equal(crowded(X), 2 * X) for _ in range(50)) else 1)

    assert_succeeds(child)


def assert_succeeds(child):
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on(program):
    def child():
        os._exit(0 if np.array_equal(program(X), 2 * X) else 1)

    program(X)  # the pool's threads exist now, and the child will lack them
    assert_succeeds(child)


def flush_to_zero():
    """Sets this thread's mode as a library built with -ffast-math does."""
    libm, environment = ctypes.CDLL(None), (ctypes.c_uint32 * 16)()
    word, bits = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]
    libm.fegetenv(environment)
    environment[word] |= bits
    libm.fesetenv(environment)


@pytest.mark.skipif(platform.system() != "Linux", reason="it knows Linux's fenv_t")
def test_flush_to_zero_left_on_changes_nothing():
    x = np.full_like(X, 1e-41)
    wanted = x + np.float32(1e-40) * 2 + x

    def run():
        flush_to_zero()
        results = build(threads=3)(x), tensmith.interpret(tensmith.parse(TEXT), {"x": x})
        return results, x + x

    with ThreadPoolExecutor(1) as pool:  # the mode ends with its thread
        results, flushed = pool.submit(run).result()
    assert wanted.all() and not flushed.any()
    assert [result.tobytes() == wanted.tobytes() for result in results] == [True, True]
