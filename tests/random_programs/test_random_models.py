"""Random ONNX models give ONNX Runtime's results. tools/random_programs.py --onnx runs more."""

import re
from random import Random

import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tensmith.frontend.onnx.node import IMPORTERS
from tensmith_dialect.errors import CompileError
from tests.support.onnx_models import control, layers, sizes, tensors
from tests.support.onnx_models.draft import F32, Draft
from tests.support.onnx_models.trial import Trial


def draft():
    g = Draft(Random(0), 18, 2, [tensors.unary])
    g.pool.append(g.input([g.data([2, 3, n], F32) for n in (1, 6)]))
    return g


@pytest.mark.parametrize("seed", range(1, 11))
def test_a_model_has_onnx_runtimes_results(seed):
    trial = Trial.draw(seed, control=seed % 2, data=seed // 2 % 2, saved=seed % 3 == 0)
    assert "ONNX Runtime refuses it" not in trial.run()


def test_onnx_runtime_takes_every_step():
    for step in {*tensors.STEPS, *sizes.STEPS, *sizes.FROM_DATA, *layers.STEPS, *control.STEPS}:
        assert draft().step([step]), step.__name__


def refuse(g, n, x):
    raise CompileError("no")


@pytest.mark.parametrize(
    ("importer", "message"),
    [
        (refuse, "cannot be compiled"),
        (lambda g, n, x: g.transpose(g.add(x, 2**-10), **n.pick("perm")), "wrong value"),
        (lambda g, n, x: g.unsqueeze(g.transpose(x, **n.pick("perm")), axes=[0]), "wrong shape"),
    ],
)
def test_a_fault_is_found_and_shrunk(monkeypatch, importer, message):
    g = draft()
    y = g.Neg(g.Transpose(g.Abs(x := g.pool[0])))
    trial = Trial.of(g, [g.Relu(x), y])
    trial.run()
    monkeypatch.setitem(IMPORTERS, "Transpose", importer)
    with pytest.raises((CompileError, AssertionError), match=message) as caught:
        trial.run()
    assert re.findall(r"(?m)^ +v\d+ = (\w+)", caught.value.__notes__[-1]) == ["Transpose"]
