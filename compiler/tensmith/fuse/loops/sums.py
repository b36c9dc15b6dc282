"""Short reductions, scans and products, term by term in the fixed order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tensmith_dialect.numerics import HALVES, LANES
from tensmith_dialect.ops.reductions.reduction import JOINS, identity
from tensmith_dialect.types import I1, DType

from .terms import Term, Terms


def reduced(t: Terms, kind: str, element: DType, block: int, terms: Sequence[Term]) -> Term:
    """Chains that start at the identity, a tree over them, and then the blocks pairwise."""
    start = t.number(identity(kind, element), element)

    def join(total: Term, x: Term) -> Term:
        if kind == "fmax":
            return t.graph("select", t.make("graph.compare", I1, x, total, kind="gt"), x, total)
        if element is I1:
            return t.graph("or" if kind == "max" else "and", total, x)
        return x if total is start and kind in ("max", "min") else t.graph(JOINS[kind], total, x)

    def in_block(terms: Sequence[Term]) -> Term:
        lanes = [reduce(join, terms[lane::LANES], start) for lane in range(len(terms))[:LANES]]
        for half in HALVES:
            joined = [*map(join, lanes, lanes[half:])]
            lanes = joined + lanes[len(joined) : half]
        return lanes[0]

    totals = [in_block(terms[at : at + block]) for at in range(0, len(terms), block)] or [start]
    while totals[1:]:
        totals = [reduce(join, totals[at : at + 2]) for at in range(0, len(totals), 2)]
    return totals[0]


def scanned(t: Terms, kind: str, element: DType, terms: Sequence[Term]) -> list[Term]:
    """The reductions of no terms, of one, of two and so on, by Sklansky's network."""
    sums, distance = list(terms), 1
    while distance < len(sums):
        for k in (k for k in range(len(sums)) if k & distance):
            sums[k] = t.graph(JOINS[kind], sums[k // distance * distance - 1], sums[k])
        distance *= 2
    start = t.number(identity(kind, element), element)
    return [start, *(t.graph(JOINS[kind], start, x) for x in sums)]


def contracted(t: Terms, element: DType, factors: Sequence[Term]) -> Term:
    """One chain of FMAs. The two factors of each product follow each other."""
    total = t.number(0, element)
    for a, b in zip(factors[::2], factors[1::2], strict=True):
        total = t.graph("fma", a, b, total)
    return total
