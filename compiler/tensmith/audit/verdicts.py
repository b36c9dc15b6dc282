"""Compares a result with the reference's: bit for bit, or within its capsule's bound."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensmith.capsules.capsule import Numerics
from tensmith.targets.matrix_instructions import BY_NAME, KEY_BLOCK
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.ir import Attributes
from tensmith_dialect.numerics import ErrorModel, Normwise
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.types import F32, F64, NARROW, Array, TensorType, element_of

from .complex_bounds import formula_errors, real_problems


@dataclass(frozen=True)
class Verdict:
    """The element that lies furthest outside its bound, or nearest to it."""

    share: float = 0.0  # of its bound that the error takes; over 1 fails
    ulps: float = 0.0  # the largest error of any element
    index: tuple[int, ...] = ()
    got: Any = None
    expected: Any = None

    @property
    def holds(self) -> bool:
        return self.share <= 1

    def __str__(self) -> str:
        size = "" if math.isinf(self.share) else f", {self.share:.3g} times the bound"
        return f"at {list(self.index)} it gives {self.got!s} for {self.expected!s}{size}"


def same_bits(a: Array, b: Array) -> Array:
    """Element by element. Every NaN counts as the same."""
    if a.dtype.kind == "c":
        return np.asarray(same_bits(a.real, b.real) & same_bits(a.imag, b.imag))
    if a.dtype.kind in "iub":
        return np.asarray(a == b)
    return np.asarray((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b))


def worst_of(share: Array, ulps: float, got: Array, expected: Array) -> Verdict:
    if not share.size:
        return Verdict()
    index = tuple(map(int, np.unravel_index(np.argmax(share), share.shape)))
    return Verdict(float(share[index]), ulps, index, got[index], expected[index])


def compare_bits(got: Array, expected: Array) -> Verdict:
    return worst_of(np.where(same_bits(got, expected), 0, np.inf), 0, got, expected)


@np.errstate(all="ignore")
def _judge_complex(
    definition: Definition,
    attributes: Attributes,
    numerics: Numerics,
    inputs: Sequence[Array],
    got: Array,
    expected: Array,
) -> Verdict:
    name = definition.name
    if isinstance(definition.bound, Normwise):
        share, ulps = definition.bound.errors(attributes, inputs[0], got, expected)
    elif definition.pointwise:
        share, ulps = formula_errors(name, numerics.ulps, inputs, got, expected)
    else:
        parts = zip(real_problems(name, inputs), (np.real, np.imag), strict=True)
        verdicts = (
            judge(definition, attributes, numerics, reals, part(got), part(expected))
            for reals, part in parts
        )
        return max(verdicts, key=lambda verdict: verdict.share)
    return worst_of(share, float(ulps.max(initial=0)), got, expected)


def limits_of(dtype: np.dtype[Any]) -> tuple[float, float, float]:
    """The unit roundoff, the least positive number and the greatest."""
    finfo: Any = np.finfo
    if dtype.name == "bfloat16":
        from ml_dtypes import finfo
    info = finfo(dtype)
    return float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)


def _model(
    op: Definition, attributes: Attributes, numerics: Numerics, inputs: Sequence[Array], y: Array
) -> ErrorModel:
    def reference(*arrays: Array) -> Array:
        assert op.reference is not None
        return np.asarray(op.reference(Concrete(attributes, [TensorType(y.shape, F64)]), *arrays))

    stated = numerics.order, numerics.ulps, numerics.relative_to_operand
    unit, tiny, huge = limits_of(y.dtype)
    # The largest float and infinity are one step apart.
    expected, wide = np.clip(widen(y), -huge, huge), [*map(widen, inputs)]
    model = ErrorModel(attributes, wide, expected, reference, *stated, unit, tiny, huge)
    if not (used := BY_NAME.get(numerics.instruction)):
        return model
    rounds = used.format != used.operand.name
    return replace(model, multiplied=used.limits, rounds_operands=rounds, key_block=KEY_BLOCK)


def _allowance(definition: Definition, model: ErrorModel, is_narrow: bool) -> Array:
    """A narrow op errs as in f32. Then it and the reference each round, by half a last place."""
    bound = definition.bound if callable(definition.bound) else ErrorModel.in_ulps
    if not is_narrow:
        return bound(model)
    unit, tiny, huge = limits_of(F32.dtype)
    allowed = bound(replace(model, unit=unit, tiny=tiny, huge=huge))
    return np.asarray(allowed + model.spacing(np.abs(model.expected) + allowed))


def judge(
    definition: Definition,
    attributes: Attributes,
    numerics: Numerics,
    inputs: Sequence[Array],
    got: Array,
    expected: Array,
) -> Verdict:
    """One result of a capsule with these `numerics`, against the reference's on the same inputs."""
    element = element_of(expected.dtype)
    if attributes.get("kind") == "fmax":  # it may give either zero
        return compare_bits(got + np.zeros_like(got), expected + np.zeros_like(expected))
    is_selection = attributes.get("kind") in ("max", "min")
    is_exact = numerics.order == "none" and not numerics.ulps
    if not is_exact and any(map(np.iscomplexobj, (*inputs, expected))):
        return _judge_complex(definition, attributes, numerics, inputs, got, expected)
    if element is None or not element.is_float or is_exact or is_selection:
        return compare_bits(got, expected)
    with np.errstate(all="ignore"):
        model = _model(definition, attributes, numerics, inputs, expected)
        a, b = np.clip(widen(got), -model.huge, model.huge), model.expected
        allowed = _allowance(definition, model, element in NARROW)
        error, allowed = np.abs(a - b), np.broadcast_to(allowed, b.shape)
        agree = (error == 0) | (np.isnan(a) & np.isnan(b)) | np.isposinf(allowed)
        share = np.where(agree, 0, np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf))
        if definition.pointwise and numerics.special_values:
            # The sign of a zero is exact, and so is an infinity that the operands call for.
            is_edge = (a == 0) & (b == 0) | np.isinf(expected) & ~np.isfinite(sum(model.inputs))
            share = np.where(is_edge & ~same_bits(got, expected), np.inf, share)
        ulps = np.where(agree, 0, error / model.spacing(b))
    return worst_of(share, float(np.nanmax(ulps, initial=0)), got, expected)
