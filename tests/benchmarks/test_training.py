import pytest

from benchmarks.race import NoTime, checked_error
from benchmarks.training import steps
from benchmarks.training.models import GPT, MLP, ResNet
from benchmarks.training.workload import training

pytest.importorskip("torch")

SMALL = [
    MLP(5, (7, 18, 3)),
    pytest.param(ResNet(3, 4, (4, 8), blocks=1), marks=pytest.mark.sampled(2)),
    pytest.param(GPT(2, 5, 16, 2, 1, 11, "momentum"), marks=pytest.mark.sampled(2)),
]


def errors(workload, trainer, limit):
    results = workload.first_results(trainer, [*workload.draw().inputs.values()])
    pairs = zip(results, workload.reference(), strict=True)
    return [checked_error(*pair, limit, workload.check) for pair in pairs]


@pytest.mark.parametrize("model", SMALL, ids=["mlp", "resnet", "gpt"])
def test_a_step_in_one_call_is_that_of_pytorch_in_float64(model):
    workload = training("small", model)
    trainer = steps.with_jit(model, workload.draw().constants)
    loss, gradients, *_ = errors(workload, trainer, workload.tolerance)
    assert max(loss, gradients) < 1e-5


def test_a_step_that_trains_on_other_labels_is_not_timed():
    import torch

    workload = training("small", SMALL[0])
    right = steps.with_torch(SMALL[0], workload.draw().constants, torch, None)
    wrong = steps.Trainer(lambda x, labels: right(x, (labels + 1) % 3), right.state)
    with pytest.raises(NoTime):
        errors(workload, wrong, workload.tolerance)
