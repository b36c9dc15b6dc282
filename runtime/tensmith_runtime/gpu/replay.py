"""Records the launches of a call as graphs, so that a later one makes one driver call for many.

A stretch is a part of the host program that neither reads from the device nor allocates, so its
sizes decide its launches. It is recorded when it comes up with the same sizes a second time.
Addresses are not recorded for good: a replay changes those launches whose buffers have moved.
"""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeAlias

from tensmith_dialect import sizes
from tensmith_dialect.sizes import Size
from tensmith_runtime import instructions as host
from tensmith_runtime.executable import Buffer, Launch
from tensmith_runtime.instructions import Instruction, Walk

# The launches in one graph of a loop's steps. At some microseconds each they outlast the host's
# work for the next replay, and a longer graph would only take longer to record.
_LOOP_LAUNCHES = 512
# A graph that is forgotten also loses its first sighting. So a cycle of more shapes than this is
# launched one by one, and not recorded again and again.
_REMEMBERED = 64


class Start(NamedTuple):
    """A launch with all its numbers."""

    launch: Launch
    blocks: int
    addresses: Sequence[int]
    sizes: Sequence[int]


class Graph(Protocol):
    """Launches in a row, which the driver holds until this object is collected."""

    def change(self, starts: Mapping[int, Start]) -> None:
        """Gives those at these places other addresses, from the next run on."""

    def run(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Stretch:
    """A `body` that runs so many times. The size `index` counts them."""

    body: tuple[Instruction, ...]
    index: str | None
    steps: Size
    launches: int  # in a step
    names: tuple[str, ...]  # of the sizes that it reads
    buffers: tuple[Buffer, ...]
    rotated: tuple[Buffer, ...]


def _is_flat(instruction: Instruction) -> bool:
    return isinstance(instruction, host.Run | host.Rotate | host.Assign | host.Check)


def _stretch(loop: host.Repeat, steps: Size, launches: Sequence[Launch]) -> Stretch:
    read, rotated, started = list[Size](), list[Buffer](), list[Launch]()
    for each in loop.body:
        match each:
            case host.Run(position):
                started.append(launch := launches[position])
                read += launch.tasks, *launch.sizes
            case host.Rotate(buffers):
                rotated += buffers
            case host.Assign(_, values):
                read += values
            case host.Check(guard):
                read += guard.condition.left, guard.condition.right
    buffers = (*dict.fromkeys(itertools.chain(rotated, *(x.buffers for x in started))),)
    names = tuple(sorted(sizes.names_of(read)))
    return Stretch(loop.body, loop.index, steps, len(started), names, buffers, tuple(rotated))


def in_stretches(
    program: Sequence[Instruction], launches: Sequence[Launch], found: list[Stretch]
) -> tuple[Instruction, ...]:
    """The program with a `Run` for each stretch, whose number is its place in `found`."""

    def run(loop: host.Repeat, steps: Size) -> host.Run:
        found.append(_stretch(loop, steps, launches))
        return host.Run(len(found) - 1)

    def whole(each: Instruction) -> Instruction:
        match each:
            case host.Repeat(body, _, steps) if steps is not None and all(map(_is_flat, body)):
                return run(each, steps)
            case host.Repeat(body):
                return replace(each, body=in_stretches(body, launches, found))
            case host.Branch(condition, then, otherwise):
                sides = (in_stretches(x, launches, found) for x in (then, otherwise))
                return host.Branch(condition, *sides)
        return each

    made = list[Instruction]()
    for is_flat, group in itertools.groupby(program, _is_flat):
        part = tuple(group)
        made += [run(host.Repeat(part), 1)] if is_flat else map(whole, part)
    return tuple(made)


# Each launch that has work to do, as a walk comes to it.
Starts: TypeAlias = Callable[[Iterable[int], Walk], Iterable[Start]]


def _positions(stretch: Stretch, steps: range, walk: Walk) -> Iterator[int]:
    for step in steps:
        walk.sizes.update({} if stretch.index is None else {stretch.index: step})
        yield from walk.launches(stretch.body)


class _Recording:
    """It walks the steps with a slot's number for each address, which a replay then fills in."""

    def __init__(self, stretch: Stretch, steps: range, walk: Walk, starts: Starts) -> None:
        slots = {buffer: slot for slot, buffer in enumerate(stretch.buffers)}
        traced = replace(walk, sizes={**walk.sizes}, addresses=slots)
        self._starts = [*starts(_positions(stretch, steps, traced), traced)]
        self._moves = {buffer: slots[buffer] for buffer in stretch.rotated}
        assigned = (name for each in stretch.body for name in host.names_given_by(each))
        self._sizes: Mapping[str, int] = {name: traced.sizes[name] for name in assigned}
        self._users = [list[int]() for _ in slots]
        for at, start in enumerate(self._starts):
            for slot in start.addresses:
                self._users[slot].append(at)
        self._buffers = stretch.buffers
        self._graph: tuple[Graph, Sequence[int]] | None = None  # with the addresses that it has

    def replay(self, walk: Walk, record: Callable[[Sequence[Start]], Graph]) -> None:
        now = [walk.addresses.get(buffer, 0) for buffer in self._buffers]

        def placed(start: Start) -> Start:
            return start._replace(addresses=[now[slot] for slot in start.addresses])

        held, self._graph = self._graph, None  # one that is half changed must not run
        graph, before = held or (record([*map(placed, self._starts)]), now)
        if before != now:
            moved = (users for users, a, b in zip(self._users, before, now, strict=True) if a != b)
            graph.change({at: placed(self._starts[at]) for at in set[int]().union(*moved)})
        self._graph = graph, now
        graph.run()
        walk.addresses.update({buffer: now[slot] for buffer, slot in self._moves.items()})
        walk.sizes.update(self._sizes)


class Replays:
    """Runs stretches. Without `record`, every launch is a call of its own."""

    def __init__(
        self, start: Callable[..., None], record: Callable[[Sequence[Start]], Graph] | None
    ) -> None:
        self._start, self._record = start, record
        self._seen = OrderedDict[Hashable, _Recording | None]()
        self._lock = threading.Lock()

    def run(self, stretch: Stretch, walk: Walk, starts: Starts) -> Iterator[int]:
        """Gives the number of launches after each part of it."""
        count, most = walk.number(stretch.steps), _LOOP_LAUNCHES // (stretch.launches or 1) or 1
        for first in range(0, count, most):
            steps = range(first, min(first + most, count))
            launches = len(steps) * stretch.launches
            key = _key(stretch, steps, walk) if self._record and launches > 1 else None
            if not self._replayed(key, stretch, steps, walk, starts):
                for start in starts(_positions(stretch, steps, walk), walk):
                    self._start(*start)
                self._remember(key)
            yield launches

    def _replayed(
        self, key: Hashable, stretch: Stretch, steps: range, walk: Walk, starts: Starts
    ) -> bool:
        with self._lock:
            if self._record is None or key not in self._seen:
                return False
            self._seen.move_to_end(key)
            recording = self._seen[key] or _Recording(stretch, steps, walk, starts)
            self._seen[key] = recording
            recording.replay(walk, self._record)
        return True

    def _remember(self, key: Hashable) -> None:
        if key is not None:
            with self._lock:
                self._seen.setdefault(key)
                if len(self._seen) > _REMEMBERED:
                    self._seen.popitem(last=False)


def _key(stretch: Stretch, steps: range, walk: Walk) -> Hashable:
    """Each turn of a rotation has a graph of its own, since all its launches would change."""
    known = (steps.start if x == stretch.index else walk.sizes.get(x) for x in stretch.names)
    turn = sorted(stretch.rotated, key=lambda buffer: walk.addresses.get(buffer, 0))
    return stretch, len(steps), *known, *turn
