"""`torch.compile(backend="tensmith")`: shapes, memory, mutation, gradients and refusals."""

import subprocess
import sys

import numpy as np
import pytest

import tensmith

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tensmith.frontend.torch import packs  # noqa: E402
from tests.support.torch_compile import assert_close, compiled  # noqa: E402

F = torch.nn.functional


def test_importing_tensmith_does_not_import_pytorch():
    code = "import sys, tensmith; tensmith.compile; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_one_program_serves_every_size():
    def f(x, n):
        rows = x.reshape(-1, 2)[1:-1]
        return rows.softmax(0) * x.shape[0] + n, torch.arange(x.shape[1])[::2], x.shape[0] // 2

    fast, programs = compiled(f, dynamic=True)
    for shape, n in ((4, 6), 9), ((7, 10), -3), ((3, 4), 0):
        assert_close(fast(x := torch.randn(shape), n), f(x, n))
    assert len(programs) == 1


def test_a_size_that_an_op_needs_as_a_number_takes_a_variant():
    fast, programs = compiled(lambda x: F.adaptive_avg_pool2d(x, 3), dynamic=True)
    for shape in (2, 4, 7, 8), (5, 4, 7, 8), (2, 4, 10, 8), (2, 4, 7, 8):
        assert_close(fast(x := torch.randn(shape)), F.adaptive_avg_pool2d(x, 3))
    assert len(programs) == 2


def test_sizes_and_numbers_from_data():
    def f(x, n):
        kept = x[x > 0]
        return kept * 2, x[: n.item()].sum(), x.nonzero()

    fast, _ = compiled(f)
    for n in 3, 0, -2, 40:
        assert_close(fast(x := torch.randn(9), torch.tensor(n)), f(x, torch.tensor(n)))


def test_cond_and_while_loop():
    def f(x):
        x = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x.abs() * 3, (x,))
        start = torch.tensor(0), x
        return torch.while_loop(lambda n, x: x.max() < 99, lambda n, x: (n + 1, x * 2), start)

    fast, programs = compiled(f)
    for x, first in (torch.ones(3), 2), (-torch.ones(3), 3), (torch.full((3,), 200.0), 201):
        steps, y = fast(x)
        assert y[0] == first * 2**steps and 99 <= y[0] < max(198, first + 1)
    assert len(programs) == 1


def test_tensors_pass_without_a_copy_and_keep_their_strides(monkeypatch):
    seen, call = [], packs.results_of

    def watched(program, arrays):
        seen.extend([*arrays, *(results := call(program, arrays))])
        return results

    monkeypatch.setattr(packs, "results_of", watched)
    x = torch.randn(2, 3, 4, 5).to(torch.bfloat16, memory_format=torch.channels_last)
    y = compiled(lambda x: x * 2)[0](x)
    assert y.stride() == x.stride() and torch.equal(y, x * 2)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    assert all(array.flags.c_contiguous for array in seen)
    x.resize_(999)  # `numpy()` would have forbidden it


def test_results_alias_as_in_eager_mode():
    def f(x):
        y = x + 1
        return y, y.t(), x[1:], (x * 2)[:, ::2], (x * 3).expand(2, 3, 4), x.clone(), x + 1

    results, eager = compiled(f)[0](x := torch.randn(3, 4)), f(x)
    assert_close(results, eager)
    assert [y.stride() for y in results] == [y.stride() for y in eager]
    owners = ([y.untyped_storage().data_ptr() for y in (x, *many)] for many in (results, eager))
    assert len({tuple(map(each.index, each)) for each in owners}) == 1


@pytest.mark.parametrize("view", [lambda x: x[:4, :4].clone(), torch.t, lambda x: x[::2, 1:5]])
def test_an_input_is_changed_in_place(view):
    def f(x, at):
        x[at] += 1
        x[:, 0].mul_(2)
        return x.sum(), x

    start, at = torch.randn(8, 8), torch.tensor([1, 3])
    ours, theirs = view(base := start.clone()), view(eager_base := start.clone())
    (total, same), version = compiled(f)[0](ours, at), theirs._version
    assert_close((total, ours, base), (f(theirs, at)[0], theirs, eager_base))
    assert same is ours and ours._version > version


def test_inputs_that_overlap():
    def f(a, b):
        return a.add_(1) * b

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close(compiled(f)[0](ours[:4], ours[2:]), f(theirs[:4], theirs[2:]))
    assert_close(ours, theirs)


def network():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.AvgPool2d(2, 1, 1)
    return nn.Sequential(*layers, nn.Flatten(2), nn.Linear(9, 16), nn.LayerNorm(16))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sampled(2))])
def test_training_has_the_gradients_and_statistics_of_eager_mode(dynamic):
    def loss(model, x):
        y = model(x).unsqueeze(1)
        return F.scaled_dot_product_attention(y, y.cos(), y, is_causal=True).sin().sum()

    (fast, programs), ours, theirs = compiled(loss, dynamic), network(), network()
    for batch in 4, 5 if dynamic else 4:
        x = torch.randn(batch, 3, 8, 8)
        for function, model in (fast, ours), (loss, theirs):
            model.zero_grad()
            function(model, x).backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
        gradients = ([p.grad for p in model.parameters()] for model in (ours, theirs))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
        assert_close(ours.state_dict(), theirs.state_dict())
    assert len(programs) == 2


@pytest.mark.sampled(3)
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_transformer_layers_of_torch_nn_in_inference(norm_first):
    how = {"activation": "gelu" if norm_first else "relu", "norm_first": norm_first}
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **how).eval()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.3)

    def f(x, padding, later):
        masks = {"src_mask": later} if norm_first else {"src_key_padding_mask": padding}
        return layer(x, **masks), layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)

    given = torch.randn(3, 5, 16), torch.ones(3, 5).triu(2) > 0, torch.ones(5, 5).triu(1) > 0
    fast, programs = compiled(f)
    with torch.no_grad():
        assert_close(fast(*given), f(*given))
    assert any("attend" in key for key in programs[0].plan["capsules"])


def test_a_row_that_sees_no_key_is_zero_and_nan_stays_nan():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    q[0, 0, 2], mask = torch.nan, torch.ones(4, 4).tril(-1) > 0
    fast, programs = compiled(lambda *given: F.scaled_dot_product_attention(*given))
    for each in mask, mask.float().log():
        y = fast(q, k, v, each)
        assert not y[:, :, 0].any() and y[0, 0, 2].isnan().all()
        assert_close(y[:, 1], F.scaled_dot_product_attention(q, k, v, each)[:, 1])
    assert all(any("attend" in key for key in x.plan["capsules"]) for x in programs)


def test_random_numbers_follow_the_seed():
    fast, _ = compiled(lambda x: (F.dropout(x, 0.25), torch.randn_like(x), torch.randn_like(x)))
    x, draws = torch.ones(20_000), []
    for seed in 1, 1, None:
        torch.manual_seed(seed) if seed else None
        draws.append(torch.stack(fast(x)))
    (dropped, a, b), again, later = draws
    assert torch.equal(draws[0], again) and not torch.equal(later, again)
    assert abs((dropped == 0).float().mean() - 0.25) < 0.02 and abs(dropped.mean() - 1) < 0.03
    assert abs(a.std() - 1) < 0.03 and abs((a * b).mean()) < 0.04


def test_a_checkpoints_gradient_has_the_dropout_of_its_forward_pass():
    fast, _ = compiled(lambda x: checkpoint(lambda u: F.dropout(u.exp()), x, use_reentrant=False))
    y = fast(x := torch.randn(200, requires_grad=True))
    assert 50 < y.count_nonzero() < 150
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_fails_the_call(index):
    with pytest.raises(tensmith.InputError, match=r"test_backend\.py"):
        compiled(lambda *given: F.embedding(*given))[0](torch.tensor([index]), torch.ones(5, 3))


@torch.library.custom_op("tensmith_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: float, text: str) -> torch.Tensor:
    return torch.from_numpy(np.asarray(x) * by * len(text))


scaled.register_fake(lambda x, by, text: torch.empty_like(x))


def lacking(x):
    y = torch.digamma(x.exp()) + torch.digamma(x)
    return scaled(y, 2.0, '"}\n'), *torch.linalg.qr(y), torch.poisson(x * 0)


def test_every_missing_op_is_in_one_error():
    with pytest.raises(Exception, match='fallback="torch"') as raised:
        compiled(lacking)[0](torch.rand(3, 3))
    for part in "aten.digamma.default: it has no importer (2 uses, the first at", "linalg_qr":
        assert part in str(raised.value)
    assert "tensmith_tests.scaled" in str(raised.value) and "test_backend.py" in str(raised.value)


def test_pytorch_runs_the_missing_ops_where_the_policy_admits_it():
    fast, programs = compiled(lacking, dynamic=True, fallback="torch")
    for shape in (4, 3), (6, 5):
        assert_close(fast(x := torch.rand(shape) + 1), lacking(x))
    assert "torch/cpu/aten/dispatcher" in programs[0].plan["capsules"]
    with pytest.raises(tensmith.CompileError, match="reproducible"):
        compiled(lacking, fallback="torch", profile="reproducible")[0](x)


def test_options():
    fast, programs = compiled(lambda x: x @ x, profile="reproducible", threads=1)
    fast(torch.ones(2, 2))
    assert programs[0].threads == 1 and programs[0].plan["policy"]["profile"] == "reproducible"
    with pytest.raises(Exception, match="did you mean 'profile'"):
        compiled(lambda x: x + 1, profil="default")[0](torch.ones(2))
    with pytest.raises(Exception, match="only dense CPU tensors"):
        compiled(lambda x: x + 1)[0](torch.ones(2, device="meta"))
