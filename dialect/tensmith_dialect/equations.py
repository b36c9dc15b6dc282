"""Finds the sizes that types are declared with, from the shapes that they are given."""

from __future__ import annotations

from collections.abc import Sequence

from . import sizes
from .errors import CompileError
from .sizes import Size


def solve_sizes(equations: Sequence[tuple[Size, Size]]) -> dict[str, Size]:
    """Each name on the left of (declared, actual) pairs, from the first pair that is linear in it.

    The solution is a candidate: the caller still has to check every equation.
    """
    solved: dict[str, Size] = {}
    # Plain names first: `B*S` cannot give S when B is 0.
    pending = sorted(equations, key=lambda equation: sizes.as_atom(equation[0]) is None)
    while unknown := sizes.names_of(declared for declared, _ in pending) - solved.keys():
        for declared, actual in pending:
            missing = [name for name in sizes.names(declared) if name not in solved]
            if len(missing) == 1 and (line := sizes.linear_in(declared, missing[0])):
                slope, offset = (sizes.substitute(part, solved) for part in line)
                sign = -1 if isinstance(slope, int) and slope < 0 else 1
                solved[missing[0]] = sizes.floordiv(sign * (actual - offset), sign * slope)
        if unknown.isdisjoint(solved):
            raise CompileError(f"the size {min(unknown)} does not follow from the arguments")
    return solved
