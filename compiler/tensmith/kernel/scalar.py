"""Pointwise graph ops in terms of the loop dialect's primitives, the same on every target."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensmith.loop.builder import LoopBuilder, Var
from tensmith.loop.math import FUNCTIONS
from tensmith.loop.math.complex import complex_pointwise
from tensmith.loop.math.fused import fma
from tensmith.loop.math.rounding import cast
from tensmith_dialect.ops import definition_of
from tensmith_dialect.types import F32, I1, NARROW


def pointwise(name: str, operands: list[Var], attributes: dict[str, Any]) -> Var:
    """`graph.<name>` on scalars or vectors."""
    b, x = operands[0].b, operands[0]
    if name == "complex" or x.element.is_complex or attributes.get("to", x.element).is_complex:
        return complex_pointwise(name, operands, attributes)
    if x.element in NARROW and name not in ("cast", "bitcast"):
        wide = pointwise(name, [operand.convert(F32) for operand in operands], attributes)
        return wide.convert(x.element) if wide.element is F32 else wide
    formula = definition_of(f"graph.{name}").formula
    if formula is not None:
        result: Var = formula(_Ops(), *operands, **attributes)
        return result
    if name in FUNCTIONS and x.element.is_float:
        lanes = max(operand.lanes for operand in operands)
        return FUNCTIONS[name](*(operand.widened(lanes) for operand in operands), **attributes)
    if name in _INTEGER_RULES and not x.element.is_float:
        return _INTEGER_RULES[name](b, *operands)
    match name:
        case "cast":
            return cast(x, attributes["to"])
        case "bitcast":
            return x.bitcast(attributes["to"])
        case "compare":
            return b.compare(attributes["kind"], *operands)
        case "select":
            return b.select(*operands)
        case "fma":
            return fma(*operands)
        case "max" | "min":
            primitive = {"max": "or", "min": "and"}[name] if x.element is I1 else name
            return functools.reduce(functools.partial(b.apply, primitive), operands)
    return b.apply(name, *operands)


def apply(name: str, /, *operands: Var | float, **attributes: Any) -> Var:
    """`pointwise`, where a number takes the type of the last value."""
    like = next(x for x in reversed(operands) if isinstance(x, Var))
    values = [x if isinstance(x, Var) else like.like(x) for x in operands]
    return pointwise(name, values, attributes)


class _Ops:
    """What a formula gets as `m`: every pointwise op by name."""

    def __getattr__(self, name: str) -> Callable[..., Var]:
        return functools.partial(apply, name)


def _safe_divisor(b: LoopBuilder, y: Var) -> Var:
    """Dividing by 0 traps, and so does the minimum over -1."""
    return b.select(y.eq(0) | y.eq(-1) if y.element.kind == "signed" else y.eq(0), 1, y)


def _divide(b: LoopBuilder, x: Var, y: Var) -> Var:
    quotient = x / _safe_divisor(b, y)
    if x.element.kind == "signed":
        quotient = b.select(y.eq(-1), -x, quotient)
    return b.select(y.eq(0), 0, quotient)


def _power(b: LoopBuilder, x: Var, y: Var) -> Var:
    """Square and multiply. A negative power truncates to 0, except for the bases 1 and -1."""
    lanes = max(x.lanes, y.lanes)
    x, y = x.widened(lanes), y.widened(lanes)
    state = [x.like(1), x, b.select(y < 0, y & 1, y)]
    for again in b.repeat(state):
        result, base, bits = state
        state[:] = [b.select((bits & 1).ne(0), result * base, result), base * base, bits >> 1]
        again(b.any(state[2].ne(0)))
    return b.select((y < 0) & x.ne(1) & x.ne(-1), 0, state[0])


def _shift(b: LoopBuilder, x: Var, count: Var, left: bool) -> Var:
    top, source = x.element.bits - 1, count.value.op
    # LLVM finds immediates and rotations only where it sees the literal: guards would be hoisted.
    if source and source.name == "loop.constant" and 0 <= source["value"].elements[0] <= top:
        return x << count if left else x >> count
    inside = (count & ~top).eq(0)
    if not left and x.element.kind == "signed":
        return x >> b.select(inside, count, top)
    return b.select(inside, x << (count & top) if left else x >> (count & top), 0)


_INTEGER_RULES: dict[str, Callable[..., Var]] = {
    "div": _divide,
    "rem": lambda b, x, y: b.apply("rem", x, _safe_divisor(b, y)),
    "pow": _power,
    "neg": lambda b, x: -x,
    "abs": lambda b, x: b.select(x < 0, -x, x),
    "left_shift": functools.partial(_shift, left=True),
    "right_shift": functools.partial(_shift, left=False),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda b, x: x),
}
