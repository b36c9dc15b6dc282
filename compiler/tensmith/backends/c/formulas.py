"""Ops that C spells with other ops, as loop IR that becomes the body of a helper."""

from __future__ import annotations

from collections.abc import Callable

from tensmith.backends.legalize.expansions import expanded, has_expansion
from tensmith.backends.legalize.scalars import regrouped
from tensmith.backends.source.kernel import helper_body
from tensmith.backends.source.language import Speller
from tensmith.loop.builder import LoopBuilder, Var
from tensmith.targets import Target
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.types import I1, I32, DType, Type, element_in, with_lanes

from .bodies import parameters


def _extreme(name: str, x: Var, y: Var) -> Var:
    """Of floats, a NaN wins, and -0 is less than 0."""
    b, is_max = x.b, name == "loop.max"
    first = b.select(x > y if is_max else x < y, x, y)
    if not x.element.is_float:
        return first
    second = b.select(y > x if is_max else y < x, y, x)
    p, q = (z.bitcast(x.element.unsigned) for z in (first, second))
    return b.select(first.ne(second), x + y, (p & q if is_max else p | q).bitcast(x.element))


def _saturated(x: Var, new: DType) -> Var:
    """C's own conversion is undefined unless the float `fits`."""
    b, (low, high), whole = x.b, new.limits, new if new.bits >= 32 else I32
    fitting = b.select((x > low) & (x < high + 1), x, 0)
    y = b.pure("convert", [fitting], with_lanes(whole, x.lanes), fits=True)
    return b.select(x >= high + 1, high, b.select(x <= low, low, y)).convert(new)


def _converted(x: Var, new: DType) -> Var:
    if new is I1:
        return x.ne(0)
    if x.element is I1:
        return x.b.select(x, x.b.constant(1, new, x.lanes), 0)
    return _saturated(x, new)


def _regrouped(x: Var, type: Type) -> Var:
    """A mask's lanes are no bits in memory."""
    given = [x.b.shuffle(x, x, [at]) for at in range(x.lanes)] if x.lanes > 1 else [x]
    lanes = regrouped(given, element_in(type))
    return x.b.pure("pack", lanes, type) if len(lanes) > 1 else lanes[0]


def _formula(op: Op) -> Callable[..., Var] | None:
    if has_expansion(op):
        return lambda *operands: expanded(op, operands)
    if not op.operands or not op.results or "fits" in op.attributes:
        return None
    old, new = element_in(op.operands[0].type), element_in(op.result.type)
    match op.name:
        case "loop.max" | "loop.min":
            return lambda x, y: _extreme(op.name, x, y)
        case "loop.convert" if I1 in (old, new) or (old.is_float and not new.is_float):
            return lambda x: _converted(x, new)
        case "loop.bitcast" if I1 in (old, new):
            return lambda x: _regrouped(x, op.result.type)
    return None


def by_formula(op: Op, speller: Speller, target: Target) -> str | None:
    if (formula := _formula(op)) is None:
        return None
    b, arguments = LoopBuilder(target), [Value(x.type) for x in op.operands]
    result = formula(*map(b.here, arguments))
    given = dict(zip(arguments, parameters(op), strict=True))
    return helper_body(b.ops, given, result.value, speller)
