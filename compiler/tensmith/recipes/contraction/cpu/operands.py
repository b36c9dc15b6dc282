"""A product's instruction, and its operands as that takes them: narrow, and in runs along k."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensmith.loop.builder import LoopBuilder, Var
from tensmith.targets import Target
from tensmith.targets.dot_instructions import (
    BF16_DOTS,
    DotInstruction,
    instruction_for,
    multiply_add,
)
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F16


def instruction_of(
    contraction: Op, left: Value, right: Value, depth: Size, target: Target
) -> DotInstruction:
    """The operands are in the tile's order, which may not be the contraction's."""
    instruction = instruction_for(target, left, right, depth, contraction["instruction"])
    if sizes.divide(depth, instruction.depth)[1] != 0:
        cause = f"{instruction.name} sums pairs, and the depth {depth} may be odd"
        raise CompileError(cause, contraction.location)
    return instruction


def float_instruction(product: Op, depth: Size, target: Target) -> DotInstruction:
    """For a recipe that computes one of the operands in the type of the sums."""
    if product["instruction"] in BF16_DOTS:
        return instruction_of(product, product.operands[0], product.operands[1], depth, target)
    return multiply_add(product.result.tensor.element)


def named(*instructions: DotInstruction) -> tuple[str, ...]:
    """For the plan: those that are no plain multiply-add."""
    return tuple(each.name for each in instructions if each.rounding or each.depth > 1)


def factor(x: Value, instruction: DotInstruction) -> Value:
    """Without the cast that widens it, for an instruction that takes narrow numbers."""
    source = narrow_source(x) if instruction.depth > 1 else None
    return source if source and source.tensor.element is not F16 else x


def runs_in(
    b: LoopBuilder, start: Size, stop: Size, run: int, carry: list[Var] | None
) -> Iterator[tuple[Size, int]]:
    """A loop over (k, the steps from there that make a run). Only the last may be short."""
    for number in b.range(stop // run, start // run, carry=carry, hint="k"):
        yield number * run, run
    for count in range(1, run):
        for _ in b.when(sizes.minimum(stop % run - count, count - stop % run), carry=carry):
            yield stop // run * run, count


def as_run(rows: Sequence[Var], instruction: DotInstruction) -> Var:
    """Each lane's elements of these rows side by side, with zeros for those that a run lacks."""
    rows = [row.convert(instruction.right) for row in rows]
    missing = range(instruction.depth - len(rows))
    return _zipped(
        [*rows, *(rows[0].b.constant(0, rows[0].element, rows[0].lanes) for _ in missing)]
    )


def _zipped(rows: Sequence[Var]) -> Var:
    if len(rows) == 1:
        return rows[0]
    even, odd = _zipped(rows[::2]), _zipped(rows[1::2])
    return even.b.shuffle(
        even, odd, (at // 2 + at % 2 * even.lanes for at in range(2 * even.lanes))
    )
