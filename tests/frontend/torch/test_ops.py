"""PyTorch's own samples, for a part of the ops that the support table lists as supported."""

import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

import tests.support.torch_compile  # noqa: E402, F401  # it quiets PyTorch's logging
from tensmith.frontend.torch import ops  # noqa: E402, F401  # it fills the table
from tensmith.frontend.torch.node import IMPORTERS  # noqa: E402
from tests.support.opinfo import Outcome, op_infos, outcome_of, samples_of  # noqa: E402

_PAGE = (Path(__file__).parents[3] / "docs" / "pytorch-ops.md").read_text("utf-8")
SUPPORTED = re.findall(r"`(.*?)`", _PAGE.partition("## Supported (")[2].partition("##")[0])


@pytest.mark.sampled(24, always=True)
@pytest.mark.parametrize("name", SUPPORTED)
def test_an_op_agrees_with_eager_mode(name):
    torch.manual_seed(0)
    info = op_infos()[name]
    samples = (x for dtype in (torch.float32, torch.int64) for x in samples_of(info, dtype, 1))
    outcomes = (outcome_of(info, sample) for sample in samples)
    assert next((x for x in outcomes if x.status != "untraced"), None) in (None, Outcome("agrees"))


def test_a_wrong_importer_is_found(monkeypatch):
    monkeypatch.setitem(IMPORTERS, "sin", lambda g, n, x: g.mul(g.sin(x), 1.001))
    (sample,) = samples_of(info := op_infos()["sin"], torch.float32, 1)
    assert outcome_of(info, sample).status == "wrong"
