"""What a capsule that flushes subnormal numbers is still held to."""

import numpy as np
import pytest

import tensmith
from tensmith.audit.verdicts import Claim
from tensmith.capsules import Numerics

FAINT = 2.0**-130


def holds(op, numerics, operands, got, element="f32"):
    """For `op` on two tensors of 1 x 1."""
    type, dtype = f"tensor<1x1x{element}>", {"f32": np.float32, "f16": np.float16}[element]
    module = tensmith.parse(
        f"func.func @main(%a: {type}, %b: {type}) -> {type} {{ %y = graph.{op} %a, %b return %y }}"
    )
    a, b, got = (np.full((1, 1), x, dtype) for x in (*operands, got))
    expected = tensmith.interpret(module, {"a": a, "b": b})
    return Claim.of(module.entry.ops[0], {}, numerics).judge([a, b], got, expected).holds


@pytest.mark.parametrize(("op", "order"), [("mul", "none"), ("matmul", "blocks")])
@pytest.mark.parametrize("operands", [(2.0**-65, 2.0**-65), (FAINT, 2.0**100)])
def test_a_subnormal_result_or_operand_may_count_as_zero(op, order, operands):
    assert not holds(op, Numerics(order), operands, 0)
    assert holds(op, Numerics(order, subnormals=False), operands, 0)


@pytest.mark.parametrize(("op", "order"), [("mul", "none"), ("matmul", "blocks")])
def test_all_else_is_judged_as_ever(op, order):
    flushing = Numerics(order, subnormals=False)
    assert not holds(op, flushing, (2.0**-60, 2.0**-60), 0)
    assert not holds(op, flushing, (2.0**-65, 2.0**-65), 1)
    assert not holds(op, flushing, (3, 5), 15.001)
    assert not holds(op, flushing, (2.0**-10, 2.0**-10), 0, "f16")


def test_a_true_zero_keeps_its_sign():
    assert not holds("mul", Numerics(subnormals=False), (-0.0, 1), 0.0)
