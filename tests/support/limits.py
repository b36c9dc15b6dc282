"""How far the tests let an op's result lie from the reference's. The compiler has no say in it.

A result has to pass twice. The audit's formulas judge it under the figures in its row, whatever its
capsule declares. And in case a formula is loosened, so does a limit that uses none of them.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np

from tensmith.audit.subnormals import excused
from tensmith.audit.verdicts import Claim
from tensmith.capsules import Numerics
from tensmith.capsules.operations import operation_of
from tensmith.passes.discardable import is_node
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.types import F32, F64, NARROW
from tests.ops.cases import CASES
from tests.support.bits import assert_none, assert_same_bits

# By operation. One that no row gives a limit has to give the reference's bits.
NUMERICS = {name: limit for case in CASES for name, limit in case.limits.items()}
# By op: the error of each elementary function of real numbers, in units in the last place.
ULPS = {
    case.uses[0].op: limit.ulps
    for case in CASES
    for limit in case.limits.values()
    if case.pointwise and case.uses[0].element.is_float
}
# A sum may err by this many roundings of its scale: half of the longest chain, which has 256 terms.
_ROUNDINGS = 128
# What an op rounds its operands to before it multiplies them, as a unit of roundoff.
_OPERAND_UNITS = {"f16": 2.0**-11, "tf32": 2.0**-11, "bf16": 2.0**-8, "groups": 2.0**-8}
# Up to here, a product of a few operands does not overflow in f32, nor underflow from its inverse.
_TAME = 2.0**20


def roundoff(element):
    """The unit roundoff, and the least positive number."""
    info = ml_dtypes.finfo(element.dtype)
    return float(info.eps) / 2, float(info.smallest_subnormal)


def numerics_of(op, instruction=""):
    numerics = NUMERICS.get(operation_of(op).name, Numerics()) if is_node(op) else Numerics()
    if instruction:
        return Numerics("tiles", "f32", numerics.ulps, instruction=instruction)
    return numerics


def is_exact(op):
    if not op.results[0].tensor.element.part.is_float:
        return True
    return numerics_of(op) == Numerics() and op.attributes.get("kind") != "fmax"  # either zero


def _pointwise_limit(op, operands, expected):
    element = op.result.tensor.element
    ulps, (unit, tiny) = numerics_of(op).ulps, roundoff(element)
    if element in NARROW:  # the error in f32 can only tip the rounding
        ulps = 2
    if element is F64:  # the reference rounds too, and gelu magnifies the rounding of its argument
        x = np.clip(-operands[0], 0, 40) * (op.name == "graph.gelu")
        ulps = ulps + 2 + x * x + x**3 / 4
    return ulps * np.maximum(np.ldexp(unit, np.frexp(expected)[1]) * (expected != 0), tiny)


def _sensitivity(op, operands, sizes, expected, at):
    """The most that a result moves when each operand moves, per unit of relative change."""
    rng, step, most = np.random.default_rng(0), 2.0**-6, 0
    for _ in range(8):
        moved = [
            (x * rng.uniform(1 - step, 1 + step, x.shape)).astype(x.dtype)
            if value.tensor.element.part.is_float
            else x
            for x, value in zip(operands, op.operands, strict=True)
        ]
        most = max(most, _peak(widen(evaluate(op, moved, sizes)[at]) - expected) / step)
    return most


def _peak(x):
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def _without_extremes(x, stand_in):
    size = np.abs(widen(x))
    is_extreme = (size > _TAME) | (size > 0) & (size < 1 / _TAME**2) | np.isnan(size)
    if x.dtype.kind in "biu" or not is_extreme.any():
        return x
    return np.where(is_extreme, x.dtype.type(stand_in), x)


def _is_promised(op, operands):
    """A transposed convolution's filter that is not finite may spoil its whole output channel."""
    if op.name != "graph.conv_transpose":
        return True
    finite, groups = np.isfinite(widen(operands[1])), op["group"]
    finite = finite.reshape(groups, len(finite) // groups, *finite.shape[1:])
    return finite.all((1, *range(3, finite.ndim))).reshape(-1, *[1] * (finite.ndim - 3))


def _outside_normwise_limit(op, operands, sizes, got, expected, instruction, at):
    """A stable algorithm errs by some roundings of the result's size, or where terms cancel, of
    its sensitivity to the operands. What extreme values reach is left to the audit's bounds."""
    element = op.results[at].tensor.element
    tamed, marked = ([_without_extremes(x, n) for x in operands] for n in (1, np.nan))
    is_plain, is_promised = np.ones(got.shape, bool), _is_promised(op, operands)
    if any(new is not old for new, old in zip(tamed, operands, strict=True)):
        # They do not reach a result that is the same with 1 or NaN in their place.
        plain, spread = (np.atleast_1d(widen(evaluate(op, x, sizes)[at])) for x in (tamed, marked))
        operands, expected, is_plain = tamed, plain, (plain == expected) & (spread == expected)
    (unit, tiny), (summed, _) = roundoff(element), roundoff(F32 if element in NARROW else element)
    format = instruction.rpartition(".")[2] or numerics_of(op).order
    share = _ROUNDINGS * summed + 4 * _OPERAND_UNITS.get(format, 0)
    is_judged = is_plain & is_promised
    is_judged &= np.abs(expected) < float(ml_dtypes.finfo(element.dtype).max) / 2
    error = np.where(is_judged, np.abs(got - expected), 0) - 2 * unit * np.abs(expected) - tiny
    error[~is_judged], scale = 0, _peak(expected)
    if not (error <= share * scale).all():
        scale += _sensitivity(op, operands, sizes, expected, at)
    return ~(error <= share * scale)


@np.errstate(all="ignore")
def _assert_within_own_limit(op, operands, sizes, got, expected, instruction, label, at):
    element, (got, expected) = (
        op.results[at].tensor.element,
        np.atleast_1d(widen(got), widen(expected)),
    )
    if op.name.removeprefix("graph.") in ULPS and element.is_float:
        huge = float(ml_dtypes.finfo(element.dtype).max)  # one step from infinity
        a, b = np.clip(got, -huge, huge), np.clip(expected, -huge, huge)
        is_near = np.abs(a - b) <= _pointwise_limit(op, operands, b)
        wrong = ~(is_near | (a == b) | np.isnan(a) & np.isnan(b))
    else:
        wrong = _outside_normwise_limit(op, operands, sizes, got, expected, instruction, at)
    assert_none(wrong, got, expected, f"outside the tests' own limit: {label}")


def assert_within_limits(
    op, operands, sizes, got, expected, instruction="", label=None, flushes=False, result=0
):
    """`instruction` names the tensor cores' one, if they computed `got`. A device that `flushes`
    may err by the least normal number."""
    label = label or op.name
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), label
    if flushes:
        got = excused((), got, expected, pointwise=False)
    if is_exact(op):
        return assert_same_bits(got, expected, label)
    _assert_within_own_limit(op, operands, sizes, got, expected, instruction, label, result)
    numerics = replace(numerics_of(op, instruction), subnormals=not flushes)
    verdict = Claim.of(op, sizes, numerics, result).judge(operands, got, expected)
    assert verdict.holds, f"{verdict}\n{label}"
