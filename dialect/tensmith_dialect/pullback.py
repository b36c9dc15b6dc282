"""The one way from an op's record to its operands' cotangents. Control flow is the caller's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .backward import (
    A_LATE_STEP,
    ZERO,
    Backward,
    NoDerivative,
    Through,
    Zero,
    has_cotangent,
    unbroadcast,
)
from .builder import Builder
from .ir import Op, Value
from .ops import definition_of
from .terms import Terms
from .types import F32, NARROW, TensorType
from .views import cast

Cotangents = Sequence[Value | None]
# Ops whose derivatives give 0 for elements that were not taken, and so start a mask.
MASKING = ("graph.select", "graph.mul_no_nan")


def passes_back(op: Op) -> bool:
    """Whether a result may depend smoothly on an operand. If not, no result is active."""
    return definition_of(op.name).derivative is not ZERO and any(map(has_cotangent, op.results))


def pull_back(
    b: Builder,
    op: Op,
    operands: Sequence[Value],
    results: Sequence[Value],
    cotangents: Cotangents,
    active: Sequence[bool],
    masked: bool = True,
) -> list[Value | None]:
    """Builds the cotangent of each active operand, in that operand's type. None stands for zeros.

    `operands` and `results` are the op's, or equal values. What is not needed of them is not read,
    or is read by ops that are dead. `masked` is as in `Backward`.
    """
    definition = definition_of(op.name)
    rule = definition.derivative
    active = [x and has_cotangent(value) for x, value in zip(active, operands, strict=True)]
    if isinstance(rule, Zero) or not any(active) or not any(cotangents):
        return [None] * len(operands)
    if rule is None or isinstance(rule, NoDerivative):
        raise (rule or A_LATE_STEP).error(op)

    def wide(x: Any) -> Any:
        """Like the op itself, its derivative computes in f32 and rounds once."""
        is_narrow = x is not None and x.tensor.element in NARROW
        return cast(b, x, F32) if is_narrow and definition.derives_in_f32 else x

    given, cotangents = [*map(wide, operands)], [*map(wide, cotangents)]
    if isinstance(rule, Through):
        stated: Any = _through_parts(b, rule, op, given, cotangents, active, masked)
    else:
        if definition.pointwise and not definition.exact and given != list(operands):
            # A slope such as y * (1 - y) would lose all its digits to the rounding of y.
            results = b.create(op.name, given, op.meaning).results
        stated = rule(Backward(b, op, [*map(wide, results)], cotangents, masked), *given)
    shares: list[Value | None] = [None] * len(operands)
    for at, share in enumerate(stated if isinstance(stated, Sequence) else [stated]):
        if at < len(operands) and active[at] and (x := share() if callable(share) else share):
            type = operands[at].tensor
            shares[at] = cast(b, unbroadcast(b, x, type.shape), type.element)
    return shares


def _through_parts(
    b: Builder,
    rule: Through,
    op: Op,
    operands: Sequence[Value],
    cotangents: Cotangents,
    active: Sequence[bool],
    masked: bool,
) -> Cotangents:
    """Builds the parts beside the op, which stays whole, and goes back through them."""
    definition = definition_of(op.name)
    # A value that is two of the operands has a share as each.
    own = [b.graph("reshape", x, shape=x.tensor.shape, allowzero=True) if x in operands[:at] else x
           for at, x in enumerate(operands)]  # fmt: skip
    types = [x.tensor for x in op.results]
    if definition.derives_in_f32:
        types = [TensorType(x.shape, F32) if x.element in NARROW else x for x in types]
    op, start = Op(op.name, own, op.meaning, types, location=op.location), len(b.ops)
    if expansion := rule.parts or definition.decompose:
        made: Any = expansion(b, op, *own)
    else:
        assert definition.formula
        m = Terms(b)
        made = definition.formula(m, *map(m, own), **op.meaning).value
    sources = [x for x, is_active in zip(own, active, strict=True) if is_active]
    seeds = zip([made] if isinstance(made, Value) else made, cotangents, strict=True)
    sums = pull_back_along(b, b.ops[start:], sources, seeds, masked)
    return [sums.get(x) for x in own]


def pull_back_along(
    b: Builder,
    ops: Sequence[Op],
    sources: Iterable[Value],
    seeds: Iterable[tuple[Value, Value | None]],
    masked: bool,
) -> dict[Value, Value]:
    """From some values' cotangents, back through ops without regions to those of the sources."""
    varying, sums = set(sources), dict[Value, Value]()
    for op in ops:
        if passes_back(op) and not varying.isdisjoint(op.operands):
            varying.update(op.results)

    def add(shares: Iterable[tuple[Value, Value | None]]) -> None:
        for x, share in shares:
            if share:
                sums[x] = b.graph("add", sums[x], share) if x in sums else share

    add(seeds)
    for op in reversed(ops):
        arriving, active = [*map(sums.get, op.results)], [x in varying for x in op.operands]
        shares = pull_back(b, op, op.operands, op.results, arriving, active, masked)
        add(zip(op.operands, shares, strict=True))
        masked |= op.name in MASKING and any(shares)
    return sums
