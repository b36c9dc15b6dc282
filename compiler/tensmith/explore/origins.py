"""Where each op of each stage comes from.

Passes hand on two things: an op's location, and the numbers of the nodes that it computes. A node
tells apart what a location cannot, such as two calls of one function. A location tells apart the
scalars inside a kernel, which have no nodes of their own.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from tensmith.passes.discardable import AUDIT, REMARK, SCHEDULE, nodes_of
from tensmith_dialect.errors import Location
from tensmith_dialect.ir import Block, Function, Module, Op

from .lineage import ancestors, twins
from .places import Places

Within: TypeAlias = tuple[int, ...]
Sources: TypeAlias = tuple[int, ...]  # the numbers of origins
# A kernel's ops that only place elements. Its other `kernel.` ops are its recipe's work.
_MOVING = {f"kernel.{x}" for x in ("read", "load", "write", "store", "index", "holds", "let")}


class Origin(NamedTuple):
    place: int | None
    within: Within  # the places of the functions, calls, loops and branches around it
    node: int | None = None
    first_node: int | None = None  # the one that this place had before any rewrite


class Origins:
    """Is shown the stages of one compilation in their order."""

    def __init__(self, places: Places, source: Module | None) -> None:
        self.numbers: dict[Origin, int] = {}
        self._places, self._source = places, source
        self._nodes: dict[int, list[Origin]] = {}
        # For each loop function that `lower` has made, the kernel whose locations it has, and
        # then those that it stands for.
        self._kernels: dict[str, list[Op]] = {}

    def _number(self, origin: Origin) -> int:
        return self.numbers.setdefault(origin, len(self.numbers))

    def of_node(self, node: int, location: Location | None = None, within: Within = ()) -> Sources:
        """It keeps the location at which it was first seen."""
        if node not in self._nodes:
            self._nodes[node] = [Origin(self._places.of(location), within, node, node)]
        return tuple(map(self._number, self._nodes[node]))

    def follow(self, before: Function, after: Function) -> None:
        """A node that a pass has made of others has all their places. So has one that takes the
        place of its repeats."""
        for node, older in ancestors(before, after).items():
            if inherited := [x._replace(node=node) for old in older for x in self._nodes[old]]:
                self._nodes[node] = inherited
        for node, twin in twins(before, after).items():
            self._nodes[twin] += [x._replace(node=twin) for x in self._nodes[node]]

    def of_place(self, location: Location | None, within: Within = ()) -> Sources:
        place = self._places.of(location)
        return () if place is None else (self._number(Origin(place, within)),)

    def of_op(self, op: Op, within: Within = ()) -> Sources:
        nodes = op["nodes"] if op.name in (AUDIT, REMARK, SCHEDULE) else nodes_of(op)
        found = _union(self.of_node(node, op.location, within) for node in nodes)
        return found or self.of_place(op.location, within)

    def of_kernel(self, op: Op) -> Sources:
        """With all that its scalars come from."""
        inner = (x for sources in self._scalars(op, ()).values() for x in sources)
        return _union([self.of_op(op), inner])

    def computed_in(self, kernel: Op) -> set[int]:
        """Those of its nodes that do more in it than change an index."""
        work = (x for op, x in self._scalars(kernel, ()).items() if op.name not in _MOVING)
        numbers = set(_union(work))
        return {node for node in nodes_of(kernel) if numbers.intersection(self.of_node(node))}

    def lowered(self, function: str, pattern: Op, kernel: Op) -> None:
        self._kernels.setdefault(function, [pattern]).append(kernel)

    def of_function(self, function: Function) -> dict[Op | None, Sources]:
        """Those of each op in it, and under None its own."""
        if function.name in self._kernels:
            return self._of_loops(function, *self._kernels[function.name])
        found: dict[Op | None, Sources] = {None: self.of_place(function.location)}
        surroundings = {} if self._nodes else self._surroundings(function)
        for op in function.ops:
            found[op] = self.of_op(op, within := surroundings.get(op, ()))
            if op.regions and not op.is_control_flow:
                found.update(self._scalars(op, within).items())
        return found

    def _scalars(self, kernel: Op, within: Within) -> dict[Op, Sources]:
        """An op in a kernel belongs to those of the kernel's nodes that share its place."""
        at: dict[int | None, Sources] = {}
        for node in nodes_of(kernel):
            sources = self.of_node(node, kernel.location, within)
            for place in {origin.place for origin in self._nodes[node]}:
                at[place] = (*at.get(place, ()), *sources)
        return {
            op: at.get(self._places.of(op.location)) or self.of_op(op, within)
            for region in kernel.regions
            for op in region.walk()
        }

    def _of_loops(self, function: Function, pattern: Op, *kernels: Op) -> dict[Op | None, Sources]:
        """The kernels have the pattern's ops, in its order. A loop op with no location is the
        recipe's, and so belongs to the product, reduction or routine that the recipe is for."""
        scalars = [self._scalars(kernel, ()) for kernel in kernels]
        located: dict[Location | None, list[Sources]] = {}
        ops = (op for region in pattern.regions for op in region.walk())
        for op, *sources in zip(ops, *(x.values() for x in scalars), strict=True):
            if op.location is not None:
                located.setdefault(op.location, []).extend(sources)
            if op.name.startswith("kernel.") and op.name not in _MOVING:
                located.setdefault(None, []).extend(sources)
        merged = {location: _union(sources) for location, sources in located.items()}
        found = ((op, merged.get(op.location, ())) for op in function.body.walk())
        return dict([(None, _union(map(self.of_op, kernels))), *found])

    def _surroundings(self, function: Function) -> dict[Op, Within]:
        """Inlining keeps the order of ops, so each is the next of its kind in the source."""
        if self._source is None or function.name not in self._source.functions:
            return {}
        functions = self._source.functions
        callees = functions if function.name == self._source.entry.name else {}
        unfolded = [*self._unfolded(functions[function.name], callees, ())]
        positions: dict[object, list[int]] = {}
        for position, (op, _) in enumerate(unfolded):
            positions.setdefault((op.name, op.location), []).append(position)
        found, reached = {}, -1
        for op in function.ops:
            if own := positions.get((op.name, op.location)):
                position = own[min(bisect.bisect(own, reached), len(own) - 1)]
                found[op], reached = unfolded[position][1], max(reached, position)
        return found

    def _unfolded(
        self, function: Function, callees: Mapping[str, Function], within: Within
    ) -> Iterator[tuple[Op, Within]]:
        """Its ops, with those of a callee after each call that is inlined."""

        def inside(location: Location | None, outer: Within) -> Within:
            return outer if (place := self._places.of(location)) is None else (*outer, place)

        def walk(block: Block, around: Within) -> Iterator[tuple[Op, Within]]:
            for op in block.ops:
                yield op, around
                for region in op.regions if op.is_control_flow else ():
                    yield from walk(region, inside(op.location, around))
                if op.name == "func.call" and not op["once"] and op["callee"] in callees:
                    callee = callees[op["callee"]]
                    yield from self._unfolded(callee, callees, inside(op.location, around))

        return walk(function.body, inside(function.location, within))


def _union(groups: Iterable[Iterable[int]]) -> Sources:
    return tuple(sorted({number for group in groups for number in group}))
