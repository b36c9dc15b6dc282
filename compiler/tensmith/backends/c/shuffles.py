"""`loop.shuffle`, as shuffles of the one or two registers that each of its results draws on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TypeAlias

from tensmith.backends.source.language import Term
from tensmith_dialect.ir import Op
from tensmith_dialect.types import lanes_in

from .bodies import GNU, alternatives, lane_of, listed, parameters, returning
from .parts import Parts, halves

Source: TypeAlias = tuple[Term, int]  # a register, and a lane in that


def _sources(parts: Parts, x: Term) -> Iterator[Source]:
    if parts.is_split(x.type):
        return (source for half in parts.split(x) for source in _sources(parts, half))
    return ((x, at) for at in range(lanes_in(x.type)))


def _among(registers: Sequence[Term], sources: Sequence[Source]) -> list[int]:
    """The lanes of two registers joined. Any will do for a source in neither."""
    return [
        registers.index(x) * lanes_in(x.type) + at if x in registers else 0 for x, at in sources
    ]


def _blended(parts: Parts, sources: Sequence[Source], registers: Sequence[Term]) -> Term:
    """Each pair of registers puts its lanes in their places, and those are merged."""

    def placed(pair: Sequence[Term]) -> Term:
        return parts.shuffle(pair[0], pair[-1], _among(pair, sources))

    def merged(total: Term, pair: Sequence[Term]) -> Term:
        taken = [at + len(sources) * (x in pair) for at, (x, _) in enumerate(sources)]
        return parts.shuffle(total, placed(pair), taken)

    first, *rest = (registers[at : at + 2] for at in range(0, len(registers), 2))
    return reduce(merged, rest, placed(first))


def shuffled(op: Op, parts: Parts) -> str:
    (a, b), lanes, type = parameters(op), op["lanes"], op.result.type
    if parts.is_split(type):
        cut = lanes_in(halves(type)[0])
        low, high = parts.shuffle(a, b, lanes[:cut]), parts.shuffle(a, b, lanes[cut:])
        return returning(parts.join(type, low, high))
    every = [*_sources(parts, a), *_sources(parts, b)]
    sources = [every[lane] for lane in lanes]
    first, *_ = registers = [*dict.fromkeys(x for x, _ in sources)]
    if sources == [*_sources(parts, first)]:
        return returning(first.text)
    scalars = [lane_of(x, at) if lanes_in(x.type) > 1 else x for x, at in sources]
    if len(scalars) == 1:
        return returning(scalars[0].text)
    portable = returning(listed(scalars))
    if len({x.type for x in registers}) > 1 or lanes_in(first.type) == 1:
        return portable
    if len(registers) > 2:
        return returning(_blended(parts, sources, registers).text)
    arguments = ", ".join([first.text, registers[-1].text, *map(str, _among(registers, sources))])
    return alternatives([(GNU, returning(f"__builtin_shufflevector({arguments})"))], portable)
