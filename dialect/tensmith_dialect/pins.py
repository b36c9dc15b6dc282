"""Why a size name has left a program, for the errors that would otherwise show only its value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .errors import Location, Note
from .ir import Function

PIN = "graph.pin"
_LONGEST_CHAIN = 12  # of notes in one error


@dataclass(frozen=True)
class Pin:
    """An equation has replaced the size `name` by a number or by another name."""

    name: str
    to: str
    reason: str
    # The other names that the equation or its solution has. They may be pinned in turn.
    through: tuple[str, ...] = ()
    # The arguments and results whose types had the name, and the axis in each.
    ports: tuple[str, ...] = ()
    axes: tuple[int, ...] = ()
    location: Location | None = None


def pins_in(function: Function) -> dict[str, Pin]:
    ops = (op for op in function.body.ops if op.name == PIN)
    return {op["name"]: Pin(**op.meaning, location=op.location) for op in ops}


def explain(pins: Mapping[str, Pin], names: Iterable[str]) -> list[Note]:
    """The pins of these names, and then the pins that those rest on."""
    chain = [name for name in dict.fromkeys(names) if name in pins]
    for at, name in enumerate(chain):  # it grows
        if at < _LONGEST_CHAIN:
            chain += [other for other in pins[name].through if other in pins and other not in chain]
    notes = [
        Note(f"{pin.name} is pinned to {pin.to}: {pin.reason}", pin.location)
        for pin in map(pins.__getitem__, chain[:_LONGEST_CHAIN])
    ]
    return [*notes, Note("more sizes are pinned on the way")] if chain[_LONGEST_CHAIN:] else notes
