"""Attention's operands, and the arithmetic of its online softmax, which every target shares.

For each block of keys, with scores s, a running maximum m, sum l and weighted sum o:

    m' = max(m, max s)      a = exp(m - m')      p = exp(s - m')
    l' = a l + sum p        o' = a o + p v

and the result is o / l. An excluded key has s = -inf, so a block of nothing else changes no bit and
can be skipped. The block's length is the op's own, and never a schedule's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.point import Point
from tensmith.loop.builder import Var
from tensmith.loop.math.exponential import exp_of_nonpositive
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.sizes import Size


@dataclass(frozen=True)
class Attention:
    """out[g, m, n] sums weights[g, m, k] * values[g, k, n] over k. The weights may come from
    scores, which sum queries[g, m, d] * keys[g, d, k] over d. Each letter is a list of axes."""

    outer: Op  # a `kernel.attend`, or a `kernel.contract` whose weights have reductions
    inner: Op | None
    queries: Value | None
    keys: Value | None
    kernel: Kernel  # with one axis for each letter

    @staticmethod
    def of(kernel: Kernel) -> Attention:
        *before, outer = kernel.sums
        inner = next((op for op in before if op.name == "kernel.contract"), None)
        weights, values, *mask = (kernel.axes_of(x) for x in outer.operands)
        queries = keys = None
        if inner is not None:
            queries, keys = sorted(
                inner.operands, key=lambda x: kernel.axes_of(x) >= {*kernel.summed}
            )
            if not kernel.axes_of(queries).isdisjoint(kernel.summed):
                raise CompileError(
                    "no recipe fits: both operands of its scores vary by key", kernel.op.location
                )
        written, by_row = kernel.row_axes(), weights.union(*mask)
        by_row = by_row.union(*(kernel.accesses[op].names for op in kernel.statistic_writes))
        shared = values | (kernel.axes_of(keys) if keys else frozenset())
        m = [axis for axis in written if axis in by_row - shared]
        n = [axis for axis in written if axis not in by_row]
        g = [axis for axis in written if axis not in m + n]
        d = kernel.over[inner] if inner else ()
        grouped = kernel.regroup(g=g, m=m, n=n, k=kernel.summed, d=d)
        return Attention(outer, inner, queries, keys, grouped)

    @property
    def weights(self) -> Value:
        """For `kernel.attend`, their logarithms: the scores after every pointwise change."""
        return self.outer.operands[0]

    @property
    def values(self) -> Value:
        return self.outer.operands[1]

    @property
    def mask(self) -> Value | None:
        return self.outer.operands[2] if len(self.outer.operands) > 2 else None

    def write_statistics(self, row: Point, peak: Var, total: Var) -> None:
        """Those that the kernel has, once the row has seen all its keys."""
        for write in self.kernel.statistic_writes:
            statistic = write.operands[0].op
            row.store(write, peak if statistic and statistic["kind"] == "peak" else total)


def with_grouped_heads(kernel: Kernel) -> Kernel:
    """The kernel with its axis of heads cut in two, if several heads repeat one of the values.

    Those heads are then rows of one product, which reads their keys and values once.
    """
    values = kernel.sums[-1].operands[1]
    reads, shared = kernel.reads(values), kernel.axes_of(values)
    for axis in kernel.row_axes():
        if isinstance(period := kernel.period(reads, axis), int):
            split = kernel.in_runs(axis, period, "$group")
            is_even = kernel.extents[axis] % period == 0
            if is_even and axis in shared and not {axis, "$group"} <= split.axes_of(values):
                return split
    return kernel


def advance(peak: Var, block_peak: Var) -> tuple[Var, Var, Var]:
    """The new maximum, what to subtract from the scores, and the factor for the earlier sums."""
    b = peak.b
    new = b.select(block_peak > peak, block_peak, peak)
    shift = b.select(new.eq(-math.inf), 0, new)  # -inf less -inf would be NaN
    return new, shift, exp_of_nonpositive(peak - shift)


def normalized(weighted: Var, total: Var, length: Size, attend: Op, zero: float = 0) -> Var:
    """o / l, and 0 for no keys at all. Adding 0 hides a zero's sign, which skipping changes."""
    if attend["partial"]:
        return weighted + 0
    b = weighted.b
    result = weighted * b.select(b.holds(length - 1), 1 / total, 0) + 0
    # A row of nothing but -inf has l = 0. One with a NaN or +inf has l = NaN.
    return b.select(total > 0, result, zero) if attend["zero_nan_rows"] else result
