"""A front end's formula has special cases at round numbers, where parameters often start."""

import numpy as np
import pytest

import tensmith
from tensmith import grad
from tensmith.frontend.numpy.ufuncs import FORMULAS
from tests.support.gradients import assert_close, interpreted

POINTS = np.array([-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 8, 10, 1000])
FUNCTIONS = {
    **{f.__name__: f for f in FORMULAS if "d->d" in f.types},
    **{f"{f.__name__} of it": lambda x, f=f: f(x, 2.0) for f in FORMULAS if "dd->d" in f.types},
    **{f"{f.__name__} by it": lambda x, f=f: f(2.0, x) for f in FORMULAS if "dd->d" in f.types},
    "sinc": np.sinc,
    "interp": lambda x: np.interp(x, [-4.0, 0, 2, 4], [-8.0, 0, 4, 8]),
}


def _slopes(function):
    return grad(lambda x: function(x).sum())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_derivatives_wherever_the_function_is_smooth(name):
    function, step = FUNCTIONS[name], 1e-4
    with np.errstate(all="ignore"):
        rows = function(POINTS + step * np.arange(-2, 3)[:, None])
        bends = np.diff(rows, 2, 0) / step**2
        slopes = (rows[3] - rows[1]) / (2 * step)
        is_smooth = (np.ptp(bends, 0) < 0.01 * (1 + abs(bends[1]))) & (abs(rows[2]) < 1e4)
    x, first = POINTS[is_smooth], _slopes(function)
    assert x.size
    assert_close(interpreted(first, x), slopes[is_smooth], 1e-5)
    assert_close(interpreted(_slopes(first), x) + 1, bends[1, is_smooth] + 1, 1e-3)


@pytest.mark.parametrize("function", [lambda x: x % 1, lambda x: x % -1, lambda x: np.modf(x)[0]])
def test_the_sign_of_a_zero_does_not_turn_a_slope(function):
    assert (interpreted(_slopes(function), POINTS) == 1).all()


def test_a_logarithm_stays_exact_at_powers(device):
    x = 10.0 ** np.arange(16)
    both = tensmith.jit(lambda x: (np.log10(x), _slopes(np.log10)(x)), device=device)
    value, slope = both(x)
    assert value.tolist() == [*range(16)]
    assert_close(slope * x * np.log(10), np.ones(16), 1e-14)


@pytest.mark.sampled(1, 1000)
def test_pytorchs_special_functions():
    torch = pytest.importorskip("torch")

    class Special(torch.nn.Module):
        def forward(self, x):
            return (torch.lgamma(x + 1) + torch.erfinv(x / 2) + torch.log2(x + 1)).sum()

    x = torch.tensor([0, 0.5, 1], dtype=torch.float64)
    slope = grad(torch.export.export(Special(), (x,)))
    expected = torch.func.grad(Special())(x).numpy()
    assert_close(tensmith.interpret(slope, {"x": x.numpy()}), expected, 1e-9)
