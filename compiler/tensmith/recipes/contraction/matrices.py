"""Sees any contraction as a batch of matrix products."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith_dialect.ir import Op, Value


@dataclass(frozen=True)
class Matrices:
    """c[g, m, n] = sum over k of a[g, m, k] * b[g, k, n]. Each letter stands for a list of axes."""

    contraction: Op
    a: Value
    b: Value
    groups: dict[str, list[str]]
    kernel: Kernel  # with one axis for each of the groups

    @staticmethod
    def of(kernel: Kernel) -> Matrices:
        """`b` is the operand that has the result's contiguous axis. Products commute exactly."""
        (contraction,) = kernel.sums
        a, b = contraction.operands
        written = kernel.written_axes()

        def only_in(x: Value, other: Value) -> list[str]:
            own = kernel.axes_of(x) - kernel.axes_of(other)
            return [axis for axis in written if axis in own]

        m, n = only_in(a, b), only_in(b, a)
        if m and (not n or written.index(m[-1]) > written.index(n[-1])):
            a, b, m, n = b, a, n, m
        g = [axis for axis in written if axis not in m + n]
        groups = {"g": g, "m": m, "n": n, "k": list(kernel.summed)}
        return Matrices(contraction, a, b, groups, kernel.regroup(**groups))
