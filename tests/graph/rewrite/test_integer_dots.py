"""Quantized activations: only under their licence, and just the arithmetic that is promised."""

import numpy as np
import pytest

import tensmith
from tensmith.audit.check import check
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.driver import lower_module
from tensmith.options import Options
from tensmith.report.plan import remarks_in
from tensmith_dialect.ops.products.quantized import decoded
from tensmith_dialect.types import QUANTIZED
from tests.support.bits import assert_same_bits
from tests.support.quantized import DEPTH, activations, blocks, layer


@pytest.mark.parametrize("format", QUANTIZED)
def test_it_multiplies_the_rounded_activations(format):
    w, x = blocks(format), activations(110).reshape(2, 55, DEPTH)
    x[0, 1, :32], x[0, 2, 7] = 0, 300
    program = tensmith.compile(layer(format), constants={"w": w}, settings={"integer-dots": True})
    assert len(program.plan["launches"]) == 1
    runs = x.reshape(2, 55, -1, 32)
    peaks = np.abs(runs).max(-1, keepdims=True, initial=1e-20)
    rounded = (np.rint(runs * (127 / peaks)) * (peaks / 127.0)).reshape(x.shape)
    np.testing.assert_allclose(program(x), -rounded @ decoded(w, format).T, rtol=1e-5, atol=2e-4)
    assert_same_bits(program(x[:, 3:4]), program(x)[:, 3:4])
    x[1, 4, 9], x[1, 5, 9] = np.nan, np.inf
    assert np.flatnonzero(~np.isfinite(program(x)[1]).any(-1)).tolist() == [4, 5]


@pytest.mark.parametrize(
    ("module", "options", "reason"),
    [
        (layer("q8_0"), {"profile": "default"}, "integer-dots is off under the profile 'default'"),
        (layer("q8_0"), {"constants": {}}, "the weights are not a constant"),
        (layer("q8_0"), {"target": "sm_80"}, "it is for a CPU"),
        (layer("q8_0", "f64"), {}, "the product is f64"),
        (layer("q8_0", perm="[0, 1]", rows=DEPTH), {"constants": {}}, "along the summed axis"),
    ],
)
def test_it_says_why_it_declines(module, options, reason):
    options = {"profile": "approximate", "constants": {"w": blocks("q8_0")}} | options
    (remark,) = remarks_in(tensmith.run_passes(module, "bind,canonicalize,integer-dots", **options))
    assert not remark["applied"] and reason in remark["reason"]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("znver4", "vpdpbusd"),
        ("alderlake", "{vex}\tvpdpbusd"),
        ("x86-64-v3", "vpmaddubsw"),
        ("neoverse-n1", "sdot"),
        ("cortex-a72", "mla"),
    ],
)
def test_each_target_uses_its_instruction(target, instruction):
    options = Options("approximate", target, {"M": 1}, {"w": blocks("q8_0")})
    code = source_of(lower_module(layer("q8_0"), options), options.target)
    assert instruction in generate(code, options.target, assembly=True).decode()


def test_check_allows_for_the_rounded_activations():
    options = Options("approximate", constants={"w": blocks("q8_0")})
    inputs = {"x": activations(2).reshape(2, 1, DEPTH)}
    assert check(layer("q8_0"), options, "cpu", inputs).failure is None
