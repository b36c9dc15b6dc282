"""The host program: what happens between launches, as data.

The native runtime has its own interpreter of it, for which `tables.py` flattens it into jumps.
`Walk` is the one for a host in Python.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.errors import ResourceError
from tensmith_dialect.pins import Pin
from tensmith_dialect.signature import Guard, check_guard
from tensmith_dialect.sizes import Size


@dataclass(frozen=True)
class Buffer:
    """Where a kernel's argument lies. `index` counts inputs, outputs, constants or the buffers on
    the heap, which have no memory until an `Allocate` gives them some."""

    kind: Literal["input", "output", "constant", "workspace", "heap", "status"]
    index: int = 0
    offset: Size = 0  # in bytes, into the workspace
    bytes: Size = 0  # of a tensor in the workspace


@dataclass(frozen=True)
class Run:
    """Starts the launch at this position."""

    launch: int


@dataclass(frozen=True)
class Repeat:
    """Runs `body` so many times, or without `steps` until a `Continue` in it fails. The size
    `index` counts from 0."""

    body: tuple[Instruction, ...]
    index: str | None = None
    steps: Size | None = None


@dataclass(frozen=True)
class Continue:
    """Leaves the `Repeat` in whose own body it stands, unless this i1 is true."""

    condition: Buffer


@dataclass(frozen=True)
class Branch:
    condition: Buffer
    then: tuple[Instruction, ...]
    otherwise: tuple[Instruction, ...]


@dataclass(frozen=True)
class Rotate:
    """Each takes the memory that the next one had, and the last that of the first."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Read:
    """Makes an i64 in memory a size."""

    name: str
    buffer: Buffer


@dataclass(frozen=True)
class Assign:
    """Evaluates all the values, and then gives them these names."""

    names: tuple[str, ...]
    values: tuple[Size, ...]


@dataclass(frozen=True)
class Allocate:
    """Gives room to a buffer on the heap, or to an output whose size the run gives. What it held is
    lost."""

    buffer: Buffer
    bytes: Size


@dataclass(frozen=True)
class Check:
    guard: Guard


Instruction: TypeAlias = (
    Run | Repeat | Continue | Branch | Rotate | Read | Assign | Allocate | Check
)


def flattened(program: Sequence[Instruction]) -> Iterator[Instruction]:
    """Every instruction, each before those inside it."""
    for each in program:
        yield each
        match each:
            case Repeat(body):
                yield from flattened(body)
            case Branch(_, then, otherwise):
                yield from flattened((*then, *otherwise))


def buffers_in(instruction: Instruction) -> tuple[Buffer, ...]:
    match instruction:
        case Continue(buffer) | Branch(buffer) | Read(_, buffer) | Allocate(buffer):
            return (buffer,)
        case Rotate(buffers):
            return buffers
    return ()


def names_given_by(instruction: Instruction) -> tuple[str, ...]:
    match instruction:
        case Read(name) | Repeat(_, str(name)):
            return (name,)
        case Assign(names):
            return names
    return ()


@dataclass(frozen=True)
class Loop:
    """A loop in the first release's form: it repeats the launches from `start` to before `stop`,
    with the next `inner` loops among them, and rotates buffers after each step."""

    count: Buffer  # an i64, which is read before the first step
    start: int
    stop: int
    inner: int = 0
    rotations: tuple[tuple[Buffer, ...], ...] = ()


def from_ranges(at: int, stop: int, loops: Sequence[Loop]) -> Iterator[Instruction]:
    """The launches from `at` to before `stop`, with these loops among them."""
    while loops:
        loop, inner = loops[0], loops[1 : 1 + loops[0].inner]
        yield from map(Run, range(at, loop.start))
        yield Read(name := "$steps", loop.count)
        body = (*from_ranges(loop.start, loop.stop, inner), *map(Rotate, loop.rotations))
        yield Repeat(body, None, sizes.symbol(name))
        at, loops = loop.stop, loops[1 + loop.inner :]
    yield from map(Run, range(at, stop))


def spelled(bound: Mapping[str, int]) -> str:
    """A call's sizes, for the end of an error message."""
    given = ", ".join(f"{name} = {size}" for name, size in bound.items())
    return given and f" ({given})"


def evaluated(size: Size, bound: Mapping[str, int]) -> int:
    if abs(value := sizes.evaluate(size, bound)) >= 2**63:
        raise ResourceError(f"the call's sizes overflow 64 bits{spelled(bound)}")
    return value


@dataclass(frozen=True)
class Walk:
    """One call's way through the instructions. It changes `sizes` and `addresses` as it goes."""

    sizes: dict[str, int]
    addresses: dict[Buffer, int]
    read: Callable[[int, int], int]  # the integer of so many bytes at an address
    allocate: Callable[[int, int], int]  # so many bytes, in place of those at an address or 0
    pins: Mapping[str, Pin]

    def number(self, size: Size) -> int:
        return evaluated(size, self.sizes)

    def launches(self, program: Sequence[Instruction]) -> Generator[int, None, bool]:
        """The position of each launch as its turn comes. It returns whether it got to the end."""
        addresses = self.addresses
        for each in program:
            match each:
                case Run(launch):
                    yield launch
                case Repeat(body, index, steps):
                    for step in itertools.count() if steps is None else range(self.number(steps)):
                        self.sizes.update({} if index is None else {index: step})
                        if not (yield from self.launches(body)):
                            break
                case Continue(condition) if not self.read(addresses[condition], 1):
                    return False
                case Branch(condition, then, otherwise):
                    yield from self.launches(
                        then if self.read(addresses[condition], 1) else otherwise
                    )
                case Rotate(buffers):
                    taken = [addresses.get(buffer, 0) for buffer in (*buffers[1:], buffers[0])]
                    addresses.update(zip(buffers, taken, strict=True))
                case Read(name, buffer):
                    self.sizes[name] = self.read(addresses[buffer], 8)
                case Assign(names, values):
                    self.sizes.update(zip(names, [*map(self.number, values)], strict=True))
                case Allocate(buffer, length):
                    addresses[buffer] = self.allocate(addresses.get(buffer, 0), self.number(length))
                case Check(guard):
                    check_guard(guard, self.sizes, self.pins)
        return True
