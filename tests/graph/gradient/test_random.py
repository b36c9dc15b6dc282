"""Random NumPy programs with loops and branches, against PyTorch's first and second derivatives."""

import pytest

from tests.support.gradients import Twins, assert_close, interpreted

torch = pytest.importorskip("torch")


def assert_agrees(seed, run):
    """Some loops are chaotic. What a rounding of the input does to PyTorch's result is allowed."""
    twins = Twins.draw(seed)
    expected, nudged = twins.expected(torch), twins.expected(torch, 1 + 2**-50)
    results = run(twins.gradient(), *twins.arguments)
    for got, wanted, near in zip(results, expected, nudged, strict=True):
        assert_close(got, wanted, 1e-9 + 100 * abs(near - wanted).max() / (abs(wanted).max() + 1))


@pytest.mark.sampled(20, 100, always=True)
@pytest.mark.parametrize("seed", range(400))
def test_interpreted(seed):
    assert_agrees(seed, interpreted)


@pytest.mark.sampled(20, 1000, always=True)
@pytest.mark.parametrize("seed", range(400, 460))
def test_compiled(seed):
    assert_agrees(seed, lambda gradient, *arguments: gradient(*arguments))
