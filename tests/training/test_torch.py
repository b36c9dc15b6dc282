"""Several steps through `torch.compile`, against eager mode."""

import copy
import sys

import pytest

import tensmith
from tests.runtime.process import succeeds_in_a_child

torch = pytest.importorskip("torch")

from tensmith.frontend.torch import threads  # noqa: E402
from tests.support.torch_compile import assert_close, compiled  # noqa: E402

nn, F = torch.nn, torch.nn.functional


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.hidden = nn.Embedding(9, 8, padding_idx=0), nn.Linear(8, 8)

    def forward(self, x):
        return F.linear(self.hidden(self.words(x)).relu().mean(1), self.words.weight)


def convolutions():
    layers = nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    layers += nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.Conv2d(16, 16, 3, 1, 1), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 9))


MODELS = {
    "tied": (Tied, lambda: torch.randint(9, (4, 5)), torch.optim.AdamW),
    "convolutions": (convolutions, lambda: torch.randn(4, 3, 8, 8), torch.optim.SGD),
}


@pytest.mark.parametrize(
    "name", ["tied", pytest.param("convolutions", marks=pytest.mark.sampled(2))]
)
def test_accumulated_steps_are_those_of_eager_mode(name):
    (make, draw, optimizer), _ = MODELS[name], torch.manual_seed(0)
    theirs = copy.deepcopy(ours := make())
    fast, programs = compiled(ours)
    optimizers = [optimizer(model.parameters(), 0.01) for model in (ours, theirs)]
    for _ in range(4):
        batches = [(draw(), torch.randint(9, (4,))) for _ in range(2)]
        for model, each in zip((fast, theirs), optimizers, strict=True):
            each.zero_grad()
            for x, labels in batches:
                F.cross_entropy(model(x), labels).backward()
            each.step()
    assert_close(ours.state_dict(), theirs.state_dict())
    forward, backward = programs
    if name == "convolutions":  # they pass with their channels last
        assert (4, 4, 4, 16) in {x.shape for x in forward.outputs} & {
            x.shape for x in backward.inputs
        }
        assert (4, 16, 4, 4) not in {x.shape for x in backward.inputs}


@pytest.mark.sampled(2)
def test_dropout_sends_gradients_back_through_what_it_kept():
    fast, programs = compiled(lambda w: F.dropout(w.sin(), 0.5))
    w, masks = torch.linspace(0.5, 1, 64, requires_grad=True), set()
    for _ in range(3):
        (y := fast(w)).backward(torch.ones(64))
        assert_close(w.grad, 2 * w.detach().cos() * (y != 0))
        w.grad = None
        masks.add((y != 0).numpy().tobytes())
    assert (len(masks), len(programs)) == (3, 2)


@pytest.mark.sampled(2)
def test_an_exported_model_trains_in_one_call():
    def step(weights, x):
        def loss(weights):
            return tensmith.interpret(module, {"input": x}, constants=weights).var()

        for name, gradient in tensmith.grad(loss)(weights).items():
            weights[name] -= 0.1 * gradient

    model, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh()), torch.randn(4, 2, 5)
    module = tensmith.load(torch.export.export(model, (x,)))
    weights = {name: w.detach().numpy().copy() for name, w in model.named_parameters()}
    tensmith.jit(step)(weights, x.numpy())
    model(x).var(correction=0).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close({name: torch.from_numpy(w) for name, w in weights.items()}, model.state_dict())


@pytest.mark.sampled(2)
def test_the_threads_of_pytorch_change_no_bit():
    def gradient(count):
        w = torch.linspace(-1, 1, 1 << 17).view(-1, 256).requires_grad_()
        compiled(lambda w: (w.T @ w).sum(), threads=count)[0](w).backward()
        return w.grad

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert torch.equal(gradient(2), gradient(1))
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says that a process was forked")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_imports_the_back_end_first_borrows_no_team():
    """Its parent may have started one, which it would wait for forever."""
    find = threads._openmp.__wrapped__
    assert bool(find()) == torch.backends.openmp.is_available()
    assert succeeds_in_a_child(lambda: find() is None)


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 3, 8, 7)),
        pytest.param(
            nn.MaxPool2d((2, 3), (3, 1), 0, (2, 1)), (3, 9, 6), marks=pytest.mark.sampled(2)
        ),
    ],
)
def test_a_max_pool_gathers_its_gradient(pool, shape):
    x = torch.randint(3, shape).float()
    x.view(-1)[[5, 40]] = torch.tensor([torch.nan, -torch.inf])
    fast, programs = compiled(pool)
    dy, x = torch.randn_like(pool(x)), x.requires_grad_()
    assert_close(*(torch.autograd.grad(f(x), x, dy) for f in (fast, pool)))
    assert not any("scatter" in launch["kernel"] for launch in programs[-1].plan["launches"])
