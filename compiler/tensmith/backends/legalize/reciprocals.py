"""Division by a size that is the same in a whole launch, by multiplying with what the host passes.

The reciprocal of d is r = (2^63 - 1) floordiv d, which any host can compute from `launch.json`.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.ir import Function
from tensmith_dialect.ops.loop import FAULT
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.types import UI32, UI64


def invariant_divisors(kernel: Function) -> dict[Size, Size]:
    """Each as an index spells it, and as it follows from the sizes that the kernel is passed."""
    passed = kernel.attributes.get("loop.sizes", ())
    spelled: dict[str, Size] = {name: sizes.symbol(name) for name in passed if name != FAULT}
    found: dict[Size, None] = {}
    for op in kernel.body.walk() if spelled else ():
        found |= dict.fromkeys(x for size in sizes_in((op.attributes,)) for x in _divisors(size))
        source = op.operands[0].op if op.name == "loop.let" else None
        if source and source.name == "loop.index" and sizes.names(source["of"]) <= spelled.keys():
            spelled[op["name"]] = sizes.substitute(source["of"], spelled)
    return {x: sizes.substitute(x, spelled) for x in found if sizes.names(x) <= spelled.keys()}


def _divisors(size: Size) -> Iterator[Size]:
    for atom in sizes.atoms(size):
        if isinstance(atom, Call):
            if atom.function == "floordiv" and not isinstance(atom.right, int):
                yield atom.right
            yield from _divisors(atom.left)
            yield from _divisors(atom.right)


def _halves(x: Var) -> tuple[Var, Var]:
    """In the form that makes each product of two of them one instruction."""
    high, low = (part.convert(UI32).convert(UI64) for part in (x >> 32, x))
    return high, low


def quotient(n: Var, d: Var, reciprocal: Var) -> Var:
    """n / d, for unsigned n and d > 0 whose top bits are clear."""
    r = reciprocal.bitcast(UI64)
    if n.element is UI32:
        # r + 1 exceeds 2^63 / d by less than 1, which n < 2^31 cannot magnify to 2^63 / d.
        twice, (high, low) = (n + n).convert(UI64), _halves(r + 1)
        return (twice * high + (twice * low >> 32) >> 32).convert(UI32)
    # r falls short of 2^63 / d by at most 1, so n r / 2^63 falls short of n / d by less than 1.
    (a, b), (x, y) = _halves(n + n), _halves(r)
    middle, middle_low = _halves(a * y + (b * y >> 32))
    estimate = a * x + middle + (b * x + middle_low >> 32)
    return estimate + (n - estimate * d >= d).convert(UI64)
