"""Every op's derivative against finite differences, and compiled against the interpreter."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tensmith
from tensmith_dialect.backward import ZERO, NoDerivative, has_cotangent
from tensmith_dialect.builder import Builder
from tensmith_dialect.ops import DEFINITIONS
from tensmith_dialect.types import BF16, F16, F32
from tensmith_dialect.views import cast
from tests.ops import cases, derivative_cases
from tests.ops.gradients import Traced, assert_matches_differences, differentiable_uses, inputs_of
from tests.support.bits import as_tuple


def _floats(values):
    return any(map(has_cotangent, values))


CASES = [
    case
    for case in (*cases.CASES, *derivative_cases.CASES)
    if any(_floats(op.operands) and _floats(op.results) for op in case.module.entry.ops)
    and case.name != "stop_gradient"  # it differs from its differences on purpose
]


def _short(case):
    """Long axes are there for the kernels. They would only put a kink within some step's reach."""
    return [dims for dims in case.dims if max(dims.values()) <= 300]


def test_every_op_with_a_float_result_has_a_derivative():
    ops = [op for case in cases.CASES for op in case.module.entry.ops if _floats(op.results)]
    stated = {op.name: DEFINITIONS[op.name].derivative for op in ops if _floats(op.operands)}
    assert not [name for name, x in stated.items() if x is None or isinstance(x, NoDerivative)]
    zero = {name.removeprefix("graph.") for name, x in stated.items() if x is ZERO}
    assert zero == {"sign", "floor", "ceil", "trunc", "round", "stop_gradient"}


@pytest.mark.sampled(1, 3)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_finite_differences(case):
    """The first derivative at every size, and then the first and the second at fixed sizes."""
    for each in differentiable_uses(case):
        traced, (use,) = Traced.of(each.module), each.uses
        gradient = traced.gradient()
        for dims in _short(case):
            inputs = inputs_of(each, dims)
            assert_matches_differences(traced, gradient, inputs, f"{use} at {dims}")
        traced = Traced.of(each.module, dims)
        gradient = traced.gradient(masked=True)
        assert_matches_differences(traced, gradient, inputs, f"{use} fixed")
        assert_matches_differences(gradient, gradient.gradient(), inputs, f"{use} twice")


@pytest.mark.parametrize("name", ["exp", "softmax"])
def test_a_rule_that_is_slightly_wrong_fails(name, monkeypatch):
    op = DEFINITIONS[f"graph.{name}"]

    def wrong(d, x):
        scaled = replace(d, cotangents=[d.b.graph("mul", d.cotangent, 1.001)])
        return op.derivative(scaled, x)

    monkeypatch.setitem(DEFINITIONS, op.name, replace(op, derivative=wrong))
    with pytest.raises(AssertionError, match=op.name):
        test_against_finite_differences(next(case for case in CASES if case.name == name))


def _assert_close(got, wanted, units, note):
    """To so many roundings of each result's greatest element."""
    for actual, expected in zip(as_tuple(got), wanted, strict=True):
        reach = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        allowed = units * np.finfo(expected.dtype).eps * reach
        np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, err_msg=note)


@pytest.mark.sampled(16, 48, always=True)
@pytest.mark.parametrize("sizes", ["symbolic", "fixed"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiled(case, sizes, device):
    for each in differentiable_uses(case):
        traced = Traced.of(each.module, _short(case)[-1] if sizes == "fixed" else None)
        gradient = traced.gradient(masked=sizes == "symbolic")
        program = tensmith.compile(gradient.module, device=device)
        for dims in _short(case)[-1 if sizes == "fixed" else 0 :]:
            inputs = gradient.completed(inputs_of(each, dims))
            _assert_close(program.run(inputs), gradient(inputs), 256, f"{each.uses[0]} at {dims}")


@pytest.mark.sampled(3, 9, always=True)
@pytest.mark.parametrize("element", [F16, BF16], ids=str)
@pytest.mark.parametrize("case", [x for x in CASES if x.uses[0].element is F32], ids=str)
def test_a_narrow_gradient_is_the_f32_one_but_for_a_few_roundings(case, element):
    for use in case.in_first_element().uses:
        narrow = replace(case, uses=(replace(use, element=element),))
        try:
            traced = Traced.of(narrow.module)
        except tensmith.CompileError:  # the op does not take this type
            continue
        # Its results are cast, so that their cotangents are rounded alike.
        b, wide = Builder(), Traced.of(replace(case, uses=(use,)).module)
        pairs = zip(wide.results, traced.results, strict=True)
        results = tuple(cast(b, y, like.tensor.element) for y, like in pairs)
        wide = replace(wide, ops=(*wide.ops, *b.ops), results=results)
        inputs, info = inputs_of(narrow, _short(case)[-1]), ml_dtypes.finfo(element.dtype)
        widened = {x.name: inputs[x.name].astype(x.tensor.element.dtype) for x in wide.arguments}
        shares = zip(traced.gradient()(inputs), wide.gradient()(widened), strict=True)
        for source, (got, wanted) in zip(traced.sources, shares, strict=True):
            assert got.dtype == source.tensor.element.dtype
            counts = np.abs(wanted) < info.max
            error = np.linalg.norm(got.astype(wanted.dtype)[counts] - wanted[counts])
            reach = np.linalg.norm(np.abs(wanted[counts]) + float(info.tiny))
            assert error <= 2 * float(info.eps) * reach, str(use)
