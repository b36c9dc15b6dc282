"""Every rule against NumPy: interpreted at fixed sizes, and compiled at symbolic ones."""

from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith.frontend.numpy.trees import leaves_of
from tests.frontend.numpy.agreement import assert_agrees, assert_equal_arrays, interpreted

LINES = Path(__file__).with_name("expressions.txt").read_text().splitlines()[1:]
ROWS = [pytest.param(line, id=f"line{number}") for number, line in enumerate(LINES, 2)]


def function_of(line):
    return eval(f"lambda x, y, v, c, i, k, z: ({line})", {"np": np, "__name__": "row"})


def arguments(m, n, k):
    random = np.random.default_rng(m)
    x, y, v, c = map(random.standard_normal, [(m, n), (m, n), n, (m, n, 3)])
    i = random.integers(-5, 6, (m, n), np.int32)
    return x, y, v, c, i, random.integers(0, 4, k), x + 1j * y


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("line", ROWS)
def test_a_module_means_what_numpy_computes(line):
    function, arrays = function_of(line), arguments(4, 5, 3)
    expected = leaves_of(function(*arrays))
    got = interpreted(lambda *given: [np.array(x) for x in leaves_of(function(*given))], *arrays)
    for a, b in zip(got, expected, strict=True):
        assert_equal_arrays(a, b)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.sampled(6, always=True)
@pytest.mark.parametrize("line", ROWS)
def test_compiled_code_agrees_at_fixed_and_then_at_symbolic_sizes(line):
    fast = tensmith.jit(function := function_of(line))
    for sizes in (4, 5, 3), (6, 9, 7), (8, 11, 5):
        assert_agrees(function, *arguments(*sizes), fast=fast)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("np.take(v, k, mode='Wrap')", "not 'Wrap'"),
        ("np.meshgrid(v, k, indexing='yx')", "not 'yx'"),
        ("np.diff(v, -1)", "cannot be negative"),
        ("np.array_split(v, -1)", "into -1 parts"),
        ("np.histogram(v, 3, (3, 0))", "from 3 to 0"),
    ],
)
def test_what_numpy_refuses_gives_no_result(line, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.trace(function_of(line), *arguments(4, 5, 3))


def test_rare_arguments():
    line = (
        "np.roll(x, (), ()), np.roll(x, 2, (0, 1)), np.nanmean(x, where=y > 0), "
        "np.fft.fft2(x, axes=()) + 0, np.fft.fftn(x, (-1, 2), (0, 1)), "
        "np.tile(x.reshape(2, 2, 5, *[1] * 9), (1, 2, 1, 3, *[1] * 8))"
    )
    function, arrays = function_of(line), arguments(4, 5, 3)
    for got, expected in zip(interpreted(function, *arrays), function(*arrays), strict=True):
        assert_equal_arrays(got, expected)
