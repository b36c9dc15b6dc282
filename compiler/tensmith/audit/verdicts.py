"""Compares a result with the reference's: bit for bit, or within its capsule's bound."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensmith.capsules.capsule import Numerics
from tensmith.targets.dot_instructions import BF16_DOTS
from tensmith.targets.matrix_instructions import BY_NAME, KEY_BLOCK
from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.ir import Attributes, Op
from tensmith_dialect.numerics import LEAST_NORMAL, Bound, ErrorModel, Normwise, share_of
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.arithmetic import widen
from tensmith_dialect.types import F32, F64, NARROW, Array, TensorType, element_of

from .complex_bounds import formula_errors, real_problems
from .subnormals import excused, is_subnormal, may_flush

# The unit roundoff, the least normal number and the greatest.
_NORMAL_BF16 = 2.0**-8, LEAST_NORMAL, (2 - 2.0**-7) * 2.0**127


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


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: verdict.share)


def compare_bits(got: Array, expected: Array) -> Verdict:
    return worst_of(np.where(same_bits(got, expected), 0, np.inf), 0, got, expected)


def difference(got: Sequence[Array], expected: Sequence[Array]) -> Verdict | None:
    for a, b in zip(got, expected, strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return Verdict(
                np.inf, got=f"{a.dtype}{list(a.shape)}", expected=f"{b.dtype}{list(b.shape)}"
            )
        if not (verdict := compare_bits(a, b)).holds:
            return verdict
    return None


def nearness(got: Array, expected: Array, licensed: bool, near: float) -> Verdict:
    """Of results that need not have the same bits. A licence may spread or drop what is not
    finite."""
    with np.errstate(all="ignore"):
        a, b = widen(got), widen(expected)
        finite = np.isfinite(a) & np.isfinite(b)
        allowed = near * np.abs(b[finite]).max(initial=0)
        share = np.where(finite & (a != b), np.abs(a - b) / allowed, 0)
    if not licensed and not finite.all():
        # An infinity is near to the largest floats of its sign, and to nothing else.
        huge = limits_of(expected.dtype)[2]
        x, y = (np.nan_to_num(each, posinf=huge, neginf=-huge) / huge for each in (a, b))
        is_apart = (np.isnan(a) != np.isnan(b)) | (~finite & ~np.isnan(a) & (np.abs(x - y) > near))
        share = np.where(is_apart, np.inf, share)
    return worst_of(share, 0, got, expected)


def limits_of(dtype: np.dtype[Any]) -> tuple[float, float, float]:
    """The unit roundoff, the least positive number and the greatest."""
    finfo: Any = np.finfo
    if dtype.name == "bfloat16":
        from ml_dtypes import finfo
    info = finfo(dtype)
    return float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)


@dataclass(frozen=True)
class Claim:
    """What a capsule with these `numerics` promises of one use of an op."""

    definition: Definition
    attributes: Attributes
    numerics: Numerics
    result: int = 0  # the position of the one that it is about

    @staticmethod
    def of(op: Op, sizes: Mapping[str, int], numerics: Numerics, result: int = 0) -> Claim:
        return Claim(definition_of(op.name), substitute_in(op.meaning, sizes), numerics, result)

    @np.errstate(all="ignore")
    def judge(self, inputs: Sequence[Array], got: Array, expected: Array) -> Verdict:
        """One result against the reference's on the same inputs."""
        if self.numerics.subnormals:
            return self._judge(inputs, got, expected)
        pointwise = bool(self.definition.pointwise)
        verdict = self._judge(inputs, excused(inputs, got, expected, pointwise), expected)
        # Outside a pointwise op, a subnormal operand may reach any element.
        is_promised = pointwise or not any(is_subnormal(x).any() for x in inputs)
        return verdict if is_promised or verdict.holds else Verdict()

    def _judge(self, inputs: Sequence[Array], got: Array, expected: Array) -> Verdict:
        element, kind = element_of(expected.dtype), self.attributes.get("kind")
        if kind == "fmax":  # it may give either zero
            return compare_bits(got + np.zeros_like(got), expected + np.zeros_like(expected))
        if kind in ("max", "min") or (self.numerics.order == "none" and not self.numerics.ulps):
            return compare_bits(got, expected)
        name, bound = self.definition.name, self.definition.bound
        is_complex = any(map(np.iscomplexobj, (*inputs, expected)))
        if isinstance(bound, Normwise):
            share, ulps = bound.errors(self.attributes, inputs[0], got, expected)
        elif is_complex and self.definition.pointwise:
            share, ulps = formula_errors(name, self.numerics.ulps, inputs, got, expected)
        elif is_complex:
            parts = zip(real_problems(name, inputs), (np.real, np.imag), strict=True)
            return worst(self.judge(reals, part(got), part(expected)) for reals, part in parts)
        elif element is None or not element.is_float:
            return compare_bits(got, expected)
        else:
            share, ulps = self._errors(bound or ErrorModel.in_ulps, inputs, got, expected)
        return worst_of(share, float(np.nanmax(ulps, initial=0)), got, expected)

    def _tiny(self, dtype: np.dtype[Any]) -> float:
        """The least positive number that it can give."""
        flushes = not self.numerics.subnormals and may_flush(dtype)
        return LEAST_NORMAL if flushes else limits_of(dtype)[1]

    def _model(self, inputs: Sequence[Array], y: Array) -> ErrorModel:
        def reference(*arrays: Array) -> Array:
            assert self.definition.reference is not None
            in_f64 = Concrete(self.attributes, [TensorType(y.shape, F64)])
            return np.asarray(self.definition.reference(in_f64, *arrays))

        stated = self.numerics.order, self.numerics.ulps, self.numerics.relative_to_operand
        (unit, _, huge), tiny = limits_of(y.dtype), self._tiny(y.dtype)
        # The largest float and infinity are one step apart.
        expected, wide = np.clip(widen(y), -huge, huge), [*map(widen, inputs)]
        model = ErrorModel(self.attributes, wide, expected, reference, *stated, unit, tiny, huge)
        model = replace(model, result=self.result)
        if self.numerics.instruction in BF16_DOTS:
            rounds = y.dtype.name != "bfloat16"
            return replace(model, multiplied=_NORMAL_BF16, rounds_operands=rounds, flushes=True)
        if not (used := BY_NAME.get(self.numerics.instruction)):
            return model
        rounds = y.dtype == np.float32 and used.format != "f32"
        return replace(model, multiplied=used.limits, rounds_operands=rounds, key_block=KEY_BLOCK)

    def _errors(
        self, bound: Bound, inputs: Sequence[Array], got: Array, expected: Array
    ) -> tuple[Array, Array]:
        """Each real element's error as a share of its bound, and in units in the last place."""
        model = self._model(inputs, expected)
        a, b = np.clip(widen(got), -model.huge, model.huge), model.expected
        if element_of(expected.dtype) in NARROW:
            # It errs as in f32. Then it and the reference each round, by half a last place.
            unit, _, huge = limits_of(F32.dtype)
            allowed = bound(replace(model, unit=unit, tiny=self._tiny(F32.dtype), huge=huge))
            allowed = allowed + model.spacing(np.abs(b) + allowed)
        else:
            allowed = bound(model)
        error = np.abs(a - b)
        is_judged = (error != 0) & ~(np.isnan(a) & np.isnan(b)) & ~np.isposinf(allowed)
        share = share_of(error, allowed, is_judged)
        if self.definition.pointwise and self.numerics.special_values:
            # The sign of a zero is exact, and so is an infinity that the operands call for.
            is_edge = (a == 0) & (b == 0) | np.isinf(expected) & ~np.isfinite(sum(model.inputs))
            share = np.where(is_edge & ~same_bits(got, expected), np.inf, share)
        return share, np.where(is_judged, error / model.spacing(b), 0)
