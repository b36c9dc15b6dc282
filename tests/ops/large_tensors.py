"""Tensors of more than 2^31 elements. They take gigabytes, so only `make test-large` runs them."""

import numpy as np
import pytest

from tests.support.statements import reduce, runner

_ROWS, _COLUMNS = 2**15 + 1, 2**16 + 1


@pytest.fixture(params=["interpreter", "cpu"])
def run(request):
    return runner(request.param)


@pytest.fixture(scope="module")
def x():
    """Zeros, which take no memory, and a 42 at the very end."""
    x = np.zeros((_ROWS, _COLUMNS), np.int8)
    x[-1, -1] = 42
    return x


def test_a_map_writes_the_last_element(run, x):
    y = run("graph.add %a, 1", x, x)
    assert (y[-1, -1], y[:-1].min(), y[:-1].max(), y[-1, :-1].max()) == (43, 1, 1, 1)


def test_a_reversal_reads_it(run, x):
    body = "graph.slice %a {starts = [-1, -1], ends = [0, 0], steps = [-30000, -60000]}"
    assert run(body, np.zeros((2, 2), np.int8), x).tolist() == [[42, 0], [0, 0]]


def test_a_gather_reads_it(run, x):
    index = np.int64([-1, x.size - 1, 2**31])
    assert run("graph.gather %a, %b", np.int8([0] * 3), x.ravel(), index).tolist() == [42, 42, 0]


def test_a_reduction_finds_it(run, x):
    assert run(reduce("argmax"), np.int64(0), x.ravel()) == x.size - 1
