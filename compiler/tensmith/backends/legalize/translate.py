"""The walk over a block that legalization and every renderer share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Op, Value

_T = TypeVar("_T")


def translate(
    block: Block, values: dict[Value, _T], op_to: Callable[[Op, list[_T]], Sequence[_T]]
) -> list[_T]:
    """Gives each op what stands for its operands, and notes what stands for its results. The
    answer is what the terminator yields. An error gets its op's name and location."""
    value_of = values.__getitem__
    for op in block.ops[:-1]:
        try:
            results = op_to(op, [*map(value_of, op.operands)])
        except CompileError as error:
            if error.location is not None:
                raise
            raise CompileError(f"{op.name}: {error.message}", op.location) from None
        if len(results) == len(op.results) == 1:  # as nearly always, and four times as fast
            values[op.results[0]] = results[0]
        else:
            values.update(zip(op.results, results, strict=True))
    return [*map(value_of, block.ops[-1].operands)]
