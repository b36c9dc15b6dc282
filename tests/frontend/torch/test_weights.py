"""Weights are packed once, and again after every way of changing them."""

import copy
import gc
import weakref

import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402

from tests.support.torch_compile import assert_close, compiled  # noqa: E402

X = torch.linspace(-1, 1, 3 * 40).reshape(3, 40)


def network():
    nn = torch.nn
    return nn.Sequential(nn.Linear(40, 48), nn.BatchNorm1d(48), nn.Linear(48, 2)).eval()


def call(model):
    return model(X)


def check(fast, model):
    with torch.no_grad():
        assert_close(fast(model), call(model))


def step(model, **how):
    call(model).sum().backward()
    torch.optim.Adam(model.parameters(), 0.1, **how).step()


def swap(model):
    norm = model[1]
    norm.weight.data, norm.bias.data = norm.bias.data, norm.weight.data


CHANGES = {
    "in place": lambda m: torch.nn.init.normal_(m[0].weight),
    "through data": lambda m: m[0].weight.data.mul_(2),
    "a view of data": lambda m: m[0].weight.data[7, 3:].zero_(),
    "a small weight": lambda m: m[2].bias.data.add_(1),
    "new data": lambda m: setattr(m[0].weight, "data", torch.randn(48, 40)),
    "a new parameter": lambda m: setattr(m[0], "bias", torch.nn.Parameter(torch.randn(48))),
    "swapped": swap,
    "a buffer": lambda m: m[1].running_mean.add_(1),
    "a call in training mode": lambda m: (call(m.train()), m.eval()),
    "load_state_dict": lambda m: m.load_state_dict(network().state_dict()),
    "assigned": lambda m: m.load_state_dict(network().state_dict(), assign=True),
    "a step": step,
    "a fused step": lambda m: step(m, fused=True),
}


def test_each_change_is_seen_and_nothing_else_packs_again():
    fast, programs = compiled(call)
    check(fast, model := network())
    assert len(programs[0].inputs) == 1
    for name, change in CHANGES.items():
        check(fast, model)
        count = len(programs)
        change(model)
        check(fast, model)
        check(fast, model)
        assert len(programs) == count + 1, name
    assert len({program.executable.launches for program in programs}) <= 2  # the small weight


def test_numpy_may_write_a_weight_at_any_time():
    model, (fast, _) = network(), compiled(call)
    early = model[0].weight.detach().numpy()
    check(fast, model)
    late = model[2].weight.detach().numpy()
    check(fast, model)
    for array in early, late:
        array += 1
        check(fast, model)


def test_a_weight_can_be_resized_once_its_mark_is_cleared():
    model, (fast, _) = network(), compiled(call)
    check(fast, model)
    weight = model[0].weight.data
    weight.data_ptr()
    weight.untyped_storage().resize_(0).resize_(weight.nbytes)
    weight.fill_(0.5)
    check(fast, model)


def test_two_graphs_watch_one_weight():
    model, (fast, _) = network(), compiled(call)
    other = torch.compile(lambda model: model(X), backend="tensmith")
    for _ in range(2):
        for function in fast, other, fast, other:
            check(function, model)
        model[0].weight.data.add_(1)


def test_each_instance_has_its_pack_while_it_lives():
    first, (fast, programs) = network(), compiled(call)
    models = [first, *(copy.deepcopy(first) for _ in range(4))]
    for model in models:
        torch.nn.init.normal_(model[0].weight)
    for model in models * 2:
        check(fast, model)
    assert [len(program.inputs) for program in programs] == [1] * 5
    last = weakref.ref(programs.pop())
    del model, models
    gc.collect()
    assert last() is None


def test_a_weight_that_changes_before_every_call_becomes_an_argument():
    model, (fast, programs) = network(), compiled(call)
    for _ in range(8):
        model[0].weight.data.add_(0.01)
        check(fast, model)
    assert [len(program.inputs) for program in programs] == [1, 1, 1, 2]


def test_weights_in_a_mapped_file_are_packed_and_watched(tmp_path):
    model, (fast, programs) = network(), compiled(call)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    model.load_state_dict(loaded := load_file(tmp_path / "weights.safetensors"), assign=True)
    check(fast, model)
    loaded["0.weight"].data.mul_(3)
    assert torch.equal(loaded["0.weight"], model[0].weight)
    check(fast, model)
    assert [len(program.inputs) for program in programs] == [1, 1]


def test_weights_that_were_made_in_inference_mode():
    with torch.inference_mode():
        model, (fast, programs) = network(), compiled(call)
        for _ in range(2):
            check(fast, model)
            check(fast, model)
            model[0].weight.mul_(2)
    assert len(programs) == 2
