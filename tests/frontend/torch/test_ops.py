"""PyTorch's own samples, for a part of the ops that the support table lists as supported."""

import math
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from tensmith.frontend.torch import ops  # noqa: E402, F401  # it fills the table
from tensmith.frontend.torch.node import IMPORTERS  # noqa: E402
from tests.support.opinfo import Outcome, op_infos, outcome_of, samples_of  # noqa: E402
from tests.support.torch_compile import compiled  # noqa: E402

_PAGE = (Path(__file__).parents[3] / "docs/reference/pytorch-ops.md").read_text("utf-8")
SUPPORTED = re.findall(r"`(.*?)`", _PAGE.partition("## Supported (")[2].partition("##")[0])


@pytest.mark.sampled(48, always=True)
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


def test_logarithms_are_exact_at_the_powers_of_their_base():
    twos, tens = torch.arange(-120.0, 120), torch.arange(11.0)
    ours = compiled(lambda a, b: (a.log2(), b.log10()))[0](2**twos, 10**tens)
    assert torch.equal(ours[0], twos) and torch.equal(ours[1], tens)


def test_special_functions_over_their_whole_range():
    def f(x):
        return x.erfc(), x.erfinv(), x.lgamma()

    powers = torch.logspace(-300, 300, 601, dtype=torch.float64)
    near = torch.linspace(0, 26, 833, dtype=torch.float64)
    x = torch.cat([powers, near, 1 - powers[284:300], torch.tensor([math.inf, math.nan])])
    x = torch.cat([x, -x])
    for ours, theirs, atol in zip(compiled(f)[0](x), f(x), (0, 0, 1e-14), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=atol, equal_nan=True)


def test_unique_keeps_each_nan():
    def f(x):
        how = {"return_inverse": True, "return_counts": True}
        return x.unique(**how), x.unique_consecutive(**how), x.nan_to_num().long().unique()

    fast, _ = compiled(f)
    for rows in [[3, 3, -1], [math.nan, 3, 0.5]], [[2.0] * 3] * 2:
        x = torch.tensor(rows)
        torch.testing.assert_close(fast(x), f(x), equal_nan=True)
    assert fast(torch.full((2, 3), math.nan))[0][2].tolist() == [1] * 6
