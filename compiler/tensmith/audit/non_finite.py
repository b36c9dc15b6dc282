"""Finds the first op that makes a NaN or an infinity, as opposed to passing one on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensmith.passes.discardable import is_node
from tensmith_dialect.errors import Error, Note, in_steps
from tensmith_dialect.ir import Op
from tensmith_dialect.ops import definition_of
from tensmith_dialect.types import Array

from .findings import subject_of
from .scopes import Execution
from .traces import interpreted


def _is_float(x: Array) -> bool:
    return x.dtype.kind not in "iub"


def refuse_non_finite(run: Execution, results: Sequence[Array]) -> None:
    """An infinity from finite operands is an error, and so is a NaN from operands that have none.
    So a mask of -inf may be added to scores, but not subtracted from itself."""
    op = run.op
    if not _computes(op) or all(not _is_float(x) or np.isfinite(x).all() for x in results):
        return
    for is_bad, is_source in (np.isnan, np.isnan), (np.isinf, lambda x: ~np.isfinite(x)):
        if any(is_source(number) for number in _numbers_in(op)):
            continue
        sources = [is_source(x) & _is_float(x) for x in run.operands]
        for at, result in enumerate(results):
            made = is_bad(result) & _is_float(result)
            if made.any() and any(x.any() for x in sources):
                made = made & ~_reached(run, sources, at, is_bad)
            if made.any():
                raise _error(run, result, tuple(map(int, np.argwhere(made)[0])))


def _computes(op: Op) -> bool:
    return op.name in ("kernel.compute", "loop.launch") or (is_node(op) and bool(op.operands))


def _numbers_in(op: Op) -> list[float]:
    """Such as what a pad fills with. They count as operands."""
    return [x for x in op.meaning.values() if isinstance(x, float) and not math.isfinite(x)]


def _is_pointwise(op: Op) -> bool:
    return is_node(op) and bool(definition_of(op.name).pointwise)


def _reached(run: Execution, sources: Sequence[Array], at: int, is_bad: np.ufunc) -> Array:
    """The elements of a result that owe what they are to the operands' marked elements."""
    if _is_pointwise(run.op):
        return np.asarray(np.any(np.broadcast_arrays(*sources), 0))
    if run.op.name == "loop.launch":
        return np.array(True)
    pairs = zip(sources, run.operands, strict=True)
    harmless = [np.where(marked, np.ones((), x.dtype), x) for marked, x in pairs]
    return np.asarray(~is_bad(interpreted(replace(run, operands=harmless))[at]))


def _error(run: Execution, result: Array, index: tuple[int, ...]) -> Error:
    op, notes = run.op, []
    for at, (operand, x) in enumerate(zip(op.operands, run.operands, strict=True)):
        name = f"%{operand.name}" if operand.name else f"operand {at}"
        if _is_pointwise(op):
            notes.append(f"{name} is {np.broadcast_to(x, result.shape)[index]!s} there")
        elif x.size and x.dtype.kind != "c" and operand.tensor.element.block == 1:
            least, greatest = np.fmin.reduce(x, None), np.fmax.reduce(x, None)
            notes.append(f"{name} ranges from {least!s} to {greatest!s}")
        elif x.size and x.dtype.kind == "c":
            notes.append(f"{name} has magnitudes up to {np.abs(x).max()!s}")
    message = f"{subject_of(op)} makes {result[index]!s} at {list(index)}{in_steps(run.steps)}"
    return Error(message, op.location, map(Note, dict.fromkeys(notes)))
