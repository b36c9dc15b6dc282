"""How far from 0 a loop function's indices get, for a target that has fewer bits for them than a
size has.

Sums and products may wrap, since an offset that is used lies in its buffer. What has to fit is
whatever is divided, compared, counted up to, or turned into data.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.ir import Function, Op
from tensmith_dialect.limits import MAX_LANES
from tensmith_dialect.ops.loop import FAULT, LANE, TASK, THREAD, at_launch
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Call, Monomial, Size
from tensmith_dialect.types import I64, BufferType


def reach_of(kernel: Function, of_any_buffer: bool = False) -> Size:
    """A bound on the magnitude of those, in the names of the function that launches it. With
    `of_any_buffer`, the target does not see to it that offsets and indices from data fit."""
    walk, tasks = _Magnitudes(kernel, of_any_buffer), kernel.attributes["loop.tasks"]
    walk.bounds |= {TASK: walk.of(tasks), THREAD: kernel.attributes.get("loop.threads", 1)}
    passed = map(sizes.symbol, kernel.attributes.get("loop.sizes", ()))
    found = [*map(walk.of, (tasks, *passed))]
    for op in kernel.body.walk():
        found += walk.visit(op)
    return _covering(map(_unrounded, set(found)))


def _unrounded(bound: Size) -> Size:
    """Without the divisions that only round, so that the bounds of a kernel's tiles coincide."""
    terms = []
    for atoms, scale in sizes.terms(bound):
        factors = []
        for atom in atoms:
            match atom:
                case Call(function="floordiv", left=a, right=int(b)) if scale >= b or (
                    len(atoms) == 1 and all(len(x) <= 1 for x, _ in sizes.terms(a))
                ):
                    scale = -(-scale // b)
                    factors.append(_unrounded(_on_host(a)))
                case _:
                    factors.append(sizes.symbol(atom))
        terms.append(scale * sizes.product(factors))
    return sizes.total(terms)


def _covering(bounds: Iterable[Size]) -> Size:
    """No less than any of these, in which no atom and no coefficient is negative."""
    largest: dict[Monomial, int] = {}
    for monomial, coefficient in (term for bound in bounds for term in sizes.terms(bound)):
        largest[monomial] = max(coefficient, largest.get(monomial, 0))
    return sizes.from_terms(largest)


def _on_host(size: Size) -> Size:
    """The magnitude of a size that the host can evaluate, in that form."""

    def atom(name: str) -> Size:
        x = sizes.symbol(name)
        return x if Ranges().nonnegative(x) else sizes.maximum(x, -x)

    return sizes.total(abs(c) * sizes.product(map(atom, atoms)) for atoms, c in sizes.terms(size))


class _Magnitudes:
    def __init__(self, kernel: Function, of_any_buffer: bool) -> None:
        self.kernel, self.of_any_buffer = kernel, of_any_buffer
        self.bounds: dict[str, Size] = {LANE: MAX_LANES, FAULT: 0}  # of the kernel's own names
        self.of = cache(self._of)

    def visit(self, op: Op) -> Iterator[Size]:
        """The magnitudes that have to fit for this op."""
        if op.name == "loop.let":
            # An index from data has been checked against an axis, or clamped to it.
            source = op.operands[0].op
            is_computed = source is not None and source.name == "loop.index"
            data = I64.limits[1] if self.of_any_buffer else 1
            self.bounds[op["name"]] = self.of(source["of"]) if source and is_computed else data
        elif op.name == "loop.for":
            ends = _covering(self.of(op[end]) for end in ("start", "stop"))
            self.bounds[op["index"]] = ends
            yield ends + op["step"]
        elif op.name == "loop.index":
            yield self.of(op["of"])
        elif self.of_any_buffer and "at" in op.attributes:
            # An offset's constant is added to the pointer, after the rest.
            shift = sum(abs(sizes.constant_term(op.attributes.get(x, 0))) for x in ("at", "origin"))
            buffers = (x.type for x in op.operands if isinstance(x.type, BufferType))
            yield from (self.of(buffer.count) + shift + MAX_LANES for buffer in buffers)
            yield self.of(op.attributes.get("count", 0))
        yield from map(self.of, op.attributes.get("where", ()))
        for size in sizes_in((op.attributes,)):
            yield from map(self.of, _arguments(size))

    def _of(self, size: Size) -> Size:
        own = [x for x in sizes.atoms(size) if self._is_own(sizes.symbol(x))]
        if not own:
            return _on_host(at_launch(self.kernel, size))
        atom = max(own, key=len)
        slope, rest = sizes.divide(size, sizes.symbol(atom))
        if not isinstance(atom, Call):
            return self.of(slope) * self.bounds[atom] + self.of(rest)
        a, b = atom.left, atom.right
        if atom.function != "floordiv":
            return self.of(slope) * _covering(map(self.of, (a, b))) + self.of(rest)
        # b * (a floordiv b) is within b of a, so a remainder is as small as its divisor.
        whole, uneven = sizes.divide(slope, b)
        quotient = self.of(a)
        if not self._is_own(b):
            quotient = _on_host(sizes.floordiv(quotient, at_launch(self.kernel, b))) + 1
        return self.of(whole * a + rest) + self.of(whole) * self.of(b) + self.of(uneven) * quotient

    def _is_own(self, size: Size) -> bool:
        return not self.bounds.keys().isdisjoint(sizes.names(size))


def _arguments(size: Size) -> Iterator[Size]:
    """Of its divisions, minima and maxima, at every depth."""
    for atom in sizes.atoms(size):
        for side in (atom.left, atom.right) if isinstance(atom, Call) else ():
            yield side
            yield from _arguments(side)
