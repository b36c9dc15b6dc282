"""What a gradient takes for a constant, and what it refuses to."""

import numpy as np
import pytest

import tensmith
from tensmith import CompileError, grad, stop_gradient
from tests.support.gradients import assert_close, interpreted

POINTS = np.array([-3, -0.5, 0, 1.25, 10])


def _slopes(function):
    return grad(lambda x: function(x).sum())


def _through_bits(x):
    return (x.view(np.int64) & ~0xFF).view(np.float64)


@pytest.mark.parametrize(
    "function",
    [
        _through_bits,
        lambda x: x + x.view(np.uint64)[::-1].view(np.float64),
        lambda x: tensmith.fori_loop(0, 2, lambda i, n: n + i, x.view(np.int64)).view(np.float64),
    ],
)
def test_a_way_through_a_floats_bits_is_an_error(function):
    with pytest.raises(CompileError, match=r"graph\.bitcast has no derivative: .* stop_gradient"):
        interpreted(_slopes(function), POINTS)


@pytest.mark.parametrize(
    "constant",
    [
        lambda x: _through_bits(stop_gradient(x)),
        lambda x: stop_gradient(_through_bits(x)),
        lambda x: np.where(_through_bits(x) == x, POINTS, 0),
        lambda x: stop_gradient({"z": [x * 1j, 3, None]})["z"][0].imag,
        lambda x: tensmith.fori_loop(0, 2, lambda i, y: stop_gradient(y), x),
    ],
)
def test_what_is_stopped_is_a_constant(constant):
    assert (constant(POINTS) == POINTS).all()
    assert (interpreted(_slopes(lambda x: x * constant(x)), POINTS) == POINTS).all()


def test_a_stop_lasts_until_no_gradient_can_be_taken():
    def rounded(x):
        return ((x + stop_gradient(np.rint(x) - x)) ** 2).sum()

    module = tensmith.run_passes(tensmith.trace(rounded, POINTS), "canonicalize,grad{wrt=x}")
    assert (tensmith.compile(module)(POINTS) == 2 * np.rint(POINTS)).all()
    assert "stop_gradient" not in str(tensmith.run_passes(module, "number-nodes,canonicalize"))


@pytest.mark.sampled(1, 1000)
def test_pytorchs_detach_and_no_grad():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

        def forward(self, x):
            with torch.no_grad():
                target = x * self.w + len(x)
            return (x * x.detach() + x * target * self.w).sum()

    net, x = Net(), torch.tensor(POINTS, requires_grad=True)
    exported = torch.export.export(net, (x,))
    before = str(exported.graph)
    slopes = tensmith.interpret(grad(exported, wrt=["x", "w"]), {"x": POINTS})
    for got, wanted in zip(slopes, torch.autograd.grad(net(x), (x, net.w)), strict=True):
        assert_close(got, wanted.numpy(), 1e-12)
    assert str(exported.graph) == before
