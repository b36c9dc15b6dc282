"""The manual's examples of the language compute what it says."""

import re

import numpy as np
import pytest

import tensmith
from tools.write_reference import DOCS


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_languages_examples():
    softmax, norms, shares, doubles = map(tensmith.parse, examples("reference/language.md", "mlir"))
    scales = {"up.scale": np.ones(64, np.float32), "down.scale": np.full(64, 3, np.float32)}
    for module, shape, wanted in [
        (softmax, (2, 1000), 0.001),
        (norms, (2, 64), 3),
        (shares, (2, 8), 0.125),
        (doubles, (11,), 10),
    ]:
        result = tensmith.compile(module, constants=scales)(np.full(shape, 5, np.float32))
        assert result == pytest.approx(np.full(shape, wanted), rel=1e-5)


def test_the_examples_that_decide_as_they_run():
    modules = map(tensmith.parse, examples("reference/control-flow.md", "mlir")[1:])
    (halving, pairs, doubling), x = map(tensmith.compile, modules), np.float32([3, -2, 5])
    assert [halving(x, 2), halving(x, 3)] == [5 / 8, -1]
    assert pairs(x).tolist() == [[9, -6], [-6, 4]]
    assert doubling(x).tolist() == [3, -2, 5] * 64


def test_the_examples_of_state_and_stencils():
    (attend,) = map(tensmith.compile, map(tensmith.parse, examples("reference/state.md", "mlir")))
    waves = tensmith.compile(tensmith.parse(examples("reference/control-flow.md", "mlir")[0]))
    (dye,) = map(tensmith.compile, map(tensmith.parse, examples("reference/stencils.md", "mlir")))
    k, cache, calm = (np.ones(shape, np.float32) for shape in [(3, 1, 64), (3, 4, 64), (5, 5)])
    scores, updated = attend(2 * k, k, 0, cache)
    assert updated is cache and scores.ravel().tolist() == [128] * 3
    assert (waves(calm, 3) == 1).all()
    assert [loop["rotating"] for loop in waves.plan["loops"]] == [2]
    assert [x.mean() for x in dye(calm, np.float32([1, -1]))] == [1, 0]
