"""Solves the equations between sizes, and remembers which of them pinned each name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tensmith_dialect import sizes
from tensmith_dialect.ir import Function
from tensmith_dialect.pins import Pin
from tensmith_dialect.signature import Guard
from tensmith_dialect.sizes import Size


def solve(guards: Iterable[Guard], preference: list[str]) -> tuple[dict[str, Size], dict[str, Pin]]:
    """Names that equal a number, or a name that is earlier in `preference`, and why."""
    rank = {name: at for at, name in enumerate(dict.fromkeys(preference))}
    links: dict[str, Size] = {}  # a union-find forest, whose roots are numbers and open names
    waiting: dict[str, list[Size]] = {}  # the differences to try again once a name is solved

    def root(name: str) -> Size:
        path = [name]
        while (next := sizes.as_atom(links[path[-1]])) in links:
            path.append(next)
        links.update(dict.fromkeys(path, links[path[-1]]))
        return links[name]

    causes: dict[Size, Guard] = {}  # of each difference that has to be 0
    for guard in guards:
        if guard.condition.relation == "eq":
            causes.setdefault(guard.condition.left - guard.condition.right, guard)
    pending, pins = list(causes), {}
    unsolved: set[Size] = set()
    for difference in pending:  # it grows
        known = {name: root(name) for name in sizes.names(difference) if name in links}
        rest = sizes.substitute(difference, known)
        if not sizes.names(rest):
            continue
        name = max(sizes.names(rest), key=rank.__getitem__)
        slope, offset = sizes.linear_in(rest, name) or (0, 0)
        solution, uneven = sizes.divide(-offset, slope) if slope != 0 else (0, 1)
        plain = solution >= 0 if isinstance(solution, int) else sizes.as_atom(solution) in rank
        if isinstance(slope, int) and uneven == 0 and plain:
            links[name], pins[name] = solution, _pin(name, solution, causes[difference])
            woken = [other for other in waiting.pop(name, ()) if other in unsolved]
            unsolved.difference_update(woken)
            pending += woken
        elif rest not in unsolved:
            unsolved.add(rest)
            causes.setdefault(rest, causes[difference])
            for name in sizes.names(rest):
                waiting.setdefault(name, []).append(rest)
    return {name: root(name) for name in list(links)}, pins


def _pin(name: str, solution: Size, cause: Guard) -> Pin:
    condition = cause.condition
    names = {*sizes.names_of((condition.left, condition.right, solution)), *condition.pinned}
    through = tuple(sorted(names - {name}))
    return Pin(name, str(solution), condition.reason, through, location=cause.location)


def placed(pins: Mapping[str, Pin], function: Function) -> dict[str, Pin]:
    """The pins, with the axes of the arguments and results that their names stand on."""
    ports, axes = defaultdict(list), defaultdict(list)
    values = (*function.arguments, *function.results)
    for port, value in zip((*function.inputs, *function.outputs), values, strict=True):
        for axis, size in enumerate(value.tensor.shape):
            for name in sizes.names(size):
                ports[name].append(port.name)
                axes[name].append(axis)
    return {n: replace(pin, ports=(*ports[n],), axes=(*axes[n],)) for n, pin in pins.items()}
