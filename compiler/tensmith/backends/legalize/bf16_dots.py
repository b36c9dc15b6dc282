"""`loop.dot_bf16` on a target that lacks its instruction: the interpreter's steps, as loop ops."""

from __future__ import annotations

from tensmith.loop.builder import Var
from tensmith_dialect.ir import Op
from tensmith_dialect.loop_interpreter.bf16_dots import DROPPED_BITS, NEARLY_NORMAL
from tensmith_dialect.numerics import LEAST_NORMAL
from tensmith_dialect.ops.loop import tile_words
from tensmith_dialect.types import F32, F64, I64


def dot_bf16(op: Op, a: Var, b: Var, sums: Var) -> Var:
    if not op["tiles"]:
        return _pair(a, b, sums, op["rounding"])
    for rows, columns in (tile_words(sums.lanes, half) for half in range(2)):
        sums = _pair(a.b.shuffle(a, a, rows), a.b.shuffle(b, b, columns), sums, op["rounding"])
    return sums


def _pair(a: Var, b: Var, sums: Var, rounding: str) -> Var:
    def widened(words: Var) -> Var:
        return _flushed(words.bitcast(F32).convert(F64))

    low, high = widened(a << 16) * widened(b << 16), widened(a & -65536) * widened(b & -65536)
    total = _flushed(sums.convert(F64))
    if rounding == "odd":
        total = _to_odd(total, _to_odd(_in_f32(_flushed(low)), _in_f32(_flushed(high))))
    else:
        for product in high, low:
            total = _in_f32(_flushed(total + product, NEARLY_NORMAL))
    return total.convert(F32)


def _flushed(x: Var, least: float = LEAST_NORMAL) -> Var:
    return x.b.select(x.b.apply("abs", x) < least, x * 0, x)


def _in_f32(x: Var) -> Var:
    return x.convert(F32).convert(F64)


def _to_odd(x: Var, y: Var) -> Var:
    total = x + y
    part = total - x
    lost = (x - (total - part)) + (y - part)
    is_inexact = x.b.apply("abs", lost) > 0
    bits = total.bitcast(I64) - (is_inexact & ((lost < 0) ^ (total < 0))).convert(I64)
    rest = bits & (1 << DROPPED_BITS) - 1
    bits = bits - rest | (is_inexact | rest.ne(0)).convert(I64) << DROPPED_BITS
    return _in_f32(_flushed(bits.bitcast(F64)))
