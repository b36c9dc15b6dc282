"""Products of bytes. `dp4a` and `mma` take them in words: four steps of the sum in each i32."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.kernel.gpu.vector_access import unpacked
from tensmith.loop.builder import Var, packed
from tensmith.recipes.contraction.matrices import Matrices
from tensmith.targets.dot_instructions import WORD
from tensmith_dialect.fragments import BYTE_FORMATS
from tensmith_dialect.ir import Value
from tensmith_dialect.types import I8, I32, UI8, DType, with_lanes


def is_zero(value: Value) -> bool:
    op = value.op
    return op is not None and op.name == "graph.constant" and not any(op["value"].data)


def uncast(value: Value, element: DType) -> Value:
    """What it is a cast of, if that has this type. Otherwise itself."""
    op = value.op
    if op is not None and op.name == "graph.cast" and op.operands[0].tensor.element is element:
        return op.operands[0]
    return value


def byte_type(value: Value) -> DType | None:
    """The bytes that an i32 is a cast of, also where it is joined from such casts and zeros."""
    if value.op is None or value.tensor.element is not I32:
        return None
    if value.op.name == "graph.select":
        types = {byte_type(x) for x in value.op.operands[1:] if not is_zero(x)}
        return types.pop() if len(types) == 1 else None
    return next((element for element in (I8, UI8) if uncast(value, element) is not value), None)


def byte_format(matrices: Matrices) -> str | None:
    types = byte_type(matrices.a), byte_type(matrices.b)
    return next((format for format, own in BYTE_FORMATS.items() if own == types), None)


def words_along(parts: Sequence[Var]) -> list[Var]:
    """Of elements, or vectors of them, that follow each other in the sum."""
    if parts[0].lanes < (count := WORD // parts[0].element.bytes):
        scalars = [x for part in parts for x in unpacked(part)]
        parts = [packed(scalars[at : at + count]) for at in range(0, len(scalars), count)]
    vectors = (x.b.pure("bitcast", [x], with_lanes(I32, x.lanes // count)) for x in parts)
    return [word for vector in vectors for word in unpacked(vector)]


def words_across(steps: Sequence[Var]) -> list[Var]:
    """A word for each lane, of vectors of bytes at four steps of the sum."""
    b, lanes = steps[0].b, steps[0].lanes
    if lanes == 1:
        return words_along(steps)
    zipped = [at + half for at in range(lanes) for half in (0, lanes)]
    low, high = (b.shuffle(steps[at], steps[at + 1], zipped) for at in (0, 2))
    places = (0, 1, 2 * lanes, 2 * lanes + 1)
    return words_along([b.shuffle(low, high, [2 * n + at for at in places]) for n in range(lanes)])


def unzipped(first: Var, second: Var) -> list[Var]:
    """The even bytes of two words, and then the odd ones."""
    x, y = (word.b.pure("bitcast", [word], with_lanes(I8, WORD)) for word in (first, second))
    return words_along([x.b.shuffle(x, y, range(at, 2 * WORD, 2)) for at in (0, 1)])


def dot(format: str, x: Var, y: Var, sums: Var) -> Var:
    a, b = ("signed" if element is I8 else "unsigned" for element in BYTE_FORMATS[format])
    operands = [x.widened(sums.lanes), y.widened(sums.lanes), sums]
    return sums.b.pure("dot", operands, sums.value.type, a=a, b=b)
