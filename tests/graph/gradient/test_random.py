"""Random NumPy programs with loops and branches, against PyTorch's first and second derivatives."""

import pytest

from tests.support.gradients import Twins, assert_close, interpreted

torch = pytest.importorskip("torch")


def assert_agrees(seed, run):
    twins = Twins.draw(seed)
    for got, wanted in zip(
        run(twins.gradient(), *twins.arguments), twins.expected(torch), strict=True
    ):
        assert_close(got, wanted, 1e-9)


@pytest.mark.sampled(16, 50, always=True)
@pytest.mark.parametrize("seed", range(400))
def test_interpreted(seed):
    assert_agrees(seed, interpreted)


@pytest.mark.sampled(16, 50, always=True)
@pytest.mark.parametrize("seed", range(400, 500))
def test_compiled(seed):
    assert_agrees(seed, lambda gradient, *arguments: gradient(*arguments))
