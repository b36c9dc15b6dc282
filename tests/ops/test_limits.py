"""The tests' limits hold whatever the compiler says of itself."""

import numpy as np
import pytest

from tensmith.audit.verdicts import Verdict
from tensmith.backends.cpu.capsules import MODULE as CPU
from tensmith.backends.cuda.capsules import MODULE as PTX
from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith.targets.matrix_instructions import BY_NAME
from tensmith_dialect.evaluation import evaluate
from tests.support import limits
from tests.support.graphs import Graph
from tests.support.programs import module_of

# A statement, its result and its arguments, and a relative error that is too much for it.
FAULTS = [
    ("add %x, %x", "50xf32", {"x": "50xf32"}, 2.0**-23),
    ("exp %x", "50xf32", {"x": "50xf32"}, 2.0**-21),
    ("tanh %x", "50xf64", {"x": "50xf64"}, 2.0**-49),
    ("gelu %x", "50xf16", {"x": "50xf16"}, 2.0**-8),
    ("softmax %x", "4x50xf32", {"x": "4x50xf32"}, 1e-4),
    ("layer_norm %x", "4x50xf32", {"x": "4x50xf32"}, 1e-4),
    ("reduce_sum %x {axes = [1]}", "4x1xf32", {"x": "4x5000xf32"}, 1e-4),
    ("matmul %x, %w", "4x9xf32", {"x": "4x300xf32", "w": "300x9xf32"}, 1e-4),
    ("matmul %x, %w", "4x9xf64", {"x": "4x300xf64", "w": "300x9xf64"}, 1e-12),
    ("fft %x", "60xcomplex<f32>", {"x": "60xcomplex<f32>"}, 1e-4),
]


@pytest.mark.parametrize(("statement", "result", "arguments", "error"), FAULTS)
def test_a_fault_fails_though_the_audit_allows_anything(
    statement, result, arguments, error, monkeypatch
):
    monkeypatch.setattr(limits.Claim, "judge", lambda *_: Verdict())
    module = module_of(f"%y = graph.{statement}; return %y", result, **arguments)
    op, inputs = module.entry.results[0].op, Graph(module, {}, 0).inputs({})
    operands = [inputs[x.name] for x in op.operands]
    (expected,) = evaluate(op, operands, {})
    limits.assert_within_limits(op, operands, {}, expected, expected)
    with_nan = expected.copy()
    with_nan.flat[-1] = np.nan
    for got in (expected * np.float64(1 + error)).astype(expected.dtype), with_nan:
        with pytest.raises(AssertionError, match="elements are wrong"):
            limits.assert_within_limits(op, operands, {}, got, expected)


@pytest.mark.parametrize("extreme", [-np.inf, np.nan, 1e-13, 1e30])
def test_an_extreme_element_excuses_only_the_results_that_it_reaches(extreme, monkeypatch):
    monkeypatch.setattr(limits.Claim, "judge", lambda *_: Verdict())
    op = module_of("%y = graph.softmax %x; return %y", "4x50xf32", x="4x50xf32").entry.results[0].op
    x = np.random.default_rng(0).standard_normal((4, 50), np.float32)
    x[0, 0] = extreme
    (expected,) = evaluate(op, [x], {})
    got = expected.copy()
    got[3] *= 1.001
    with pytest.raises(AssertionError, match="elements are wrong"):
        limits.assert_within_limits(op, [x], {}, got, expected)


def test_no_capsule_promises_less_than_the_tests_demand():
    for capsule in (*CPU.capsules, *PTX.capsules):
        stated, limit = capsule.numerics, limits.NUMERICS.get(capsule.operation, limits.Numerics())
        if stated.instruction in BF16_DOTS:  # attention's weights are then rounded to 2^-8
            limit = limits.Numerics("pairs", ulps=2**11 * (capsule.operation == "attend"))
        assert stated.ulps <= limit.ulps, capsule.key
        assert stated.order == ("tiles" if stated.instruction in BY_NAME else limit.order), (
            capsule.key
        )
        assert stated.special_values and not stated.relative_to_operand, capsule.key
