"""The search for a counterexample, where a proof has failed.

References are evaluated over a table of iterations: a few dozen choices of the sizes, and for each
all iterations, or the first and last steps of every loop where there are too many. What is found
is evaluated once more in exact integers. Without symbolic sizes, a whole table is itself a proof.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.sizes import Call, Shape, Size
from tensmith_dialect.types import Array

from .space import PROVED, Conflict, Declined, Reference, Space, Verdict, Witness

# A search takes a few milliseconds with these.
_ROWS, _FEWEST_ROWS, _CASES, _CANDIDATES = 1 << 14, 1 << 9, 40, 400
_EXACT = 2**52  # the columns are f64, in which an overflow shows
_CASE = "case."
_ON_DATA = Declined("it depends on data")

Table: TypeAlias = dict[str, Array]


def _column(size: Size, table: Table) -> Array:
    total = np.zeros(len(table[_CASE]))
    for monomial, coefficient in sizes.terms(size):
        term: Array = np.array(float(coefficient))
        for atom in monomial:
            if isinstance(atom, Call) and atom not in table:
                a, b = _column(atom.left, table), _column(atom.right, table)
                if atom.function == "floordiv":
                    table[atom] = np.floor(a / np.maximum(b, 1))
                else:
                    table[atom] = (np.minimum if atom.function == "min" else np.maximum)(a, b)
            term = term * table[atom]
        total += term
        if np.abs(total).max(initial=0) > _EXACT:
            raise OverflowError
    return total


def _rows(table: Table, which: Array) -> Table:
    return {name: column[which] for name, column in table.items() if not isinstance(name, Call)}


def _where(table: Table, facts: Sequence[Size]) -> Table:
    if not facts:
        return table
    return _rows(table, np.all([_column(fact, table) >= 0 for fact in facts], axis=0))


def _constants(size: Size) -> Iterator[int]:
    for monomial, coefficient in sizes.terms(size):
        yield abs(coefficient)
        for atom in monomial:
            if isinstance(atom, Call):
                yield from (*_constants(atom.left), *_constants(atom.right))


def _cases(references: Sequence[Reference], more: Shape) -> Table:
    """Small sizes, and those around the constants, that the facts common to all admit."""
    every = {size for r in references for size in (*r.cell, *r.space.conditions, *more)}
    indices = frozenset[str]().union(*(r.space.names for r in references))
    names = sorted(sizes.names_of(every) - indices)
    constants = {c for size in every for c in _constants(size) if 2 < c < 1 << 20}
    values = [1, 2, 3, 0, *sorted({c + d for c in constants for d in (1, 2)} - {3})][:16]
    rows = [(value,) * len(names) for value in values]
    for most in range(2, len(values) + 1):
        rows += itertools.islice(itertools.product(values[:most], repeat=len(names)), _CANDIDATES)
        if len(rows) > _CANDIDATES:
            break
    grid = np.array(list(dict.fromkeys(rows)), float)
    table = {_CASE: np.zeros(len(grid)), **dict(zip(names, grid.T, strict=True))}
    common = set.intersection(*(set(r.space.facts) for r in references))
    table = _where(table, [fact for fact in common if indices.isdisjoint(sizes.names(fact))])
    table = _rows(table, np.arange(min(len(table[_CASE]), _CASES)))
    return table | {_CASE: np.arange(len(table[_CASE]), dtype=float)}


def _iterations(space: Space, cases: Table, budget: int) -> tuple[Table, set[float]]:
    """The table, and the cases that lack some of their iterations."""
    table, cut = dict(cases), set[float]()
    for depth, index in enumerate(space.indices):
        low = _column(index.low, table)
        counts = np.maximum(_column(index.high, table) - low + 1, 0).astype(np.int64)
        room, most = budget >> min(len(space.indices) - 1 - depth, 3), budget
        while most > 2 and np.minimum(counts, most).sum() > room:
            most //= 2
        taken = np.minimum(counts, max(most, 2))
        taken[np.cumsum(taken) > 2 * budget] = 0
        cut.update(np.unique(table[_CASE][taken < counts]))
        parent = np.repeat(np.arange(len(taken)), taken)
        step = np.arange(len(parent)) - (np.cumsum(taken) - taken)[parent]
        step += np.where(2 * step >= taken[parent], (counts - taken)[parent], 0)
        table = _rows(table, parent) | {index.name: low[parent] + step}
    return _where(table, space.facts), cut


@dataclass(frozen=True)
class _Sample:
    """The iterations of several references, one after the other."""

    references: Sequence[Reference]
    size_names: Sequence[str]
    tables: Sequence[Table]
    cuts: Sequence[set[float]]

    def column(self, of: Callable[[Reference], Size]) -> Array:
        pairs = zip(self.references, self.tables, strict=True)
        return np.concatenate([_column(of(reference), table) for reference, table in pairs])

    def columns(self, of: Callable[[Reference], Shape]) -> list[Array]:
        def part(at: int) -> Array:
            return self.column(lambda r: of(r)[at] if at < len(of(r)) else 0)

        return [part(at) for at in range(max(len(of(r)) for r in self.references))]

    def by_cell(self, *keys: Array) -> tuple[Array, Array]:
        """The rows sorted by sizes, cell and `keys`, and the first row of each one's cell."""
        cells = self.columns(lambda r: (sizes.symbol(_CASE), *r.cell))
        order = np.lexsort([*cells, *keys][::-1])
        opens = np.any([np.diff(c[order], prepend=np.nan) != 0 for c in cells], axis=0)
        return order, order[np.flatnonzero(opens)][np.cumsum(opens) - 1]

    def conflict(self, *rows: int) -> Verdict:
        iterations, cells, given = list[Mapping[str, int]](), set(), {}
        for row in rows:
            at = 0
            while row >= len(self.tables[at][_CASE]):
                row, at = row - len(self.tables[at][_CASE]), at + 1
            space, table = self.references[at].space, self.tables[at]
            given = {name: int(table[name][row]) for name in self.size_names}
            point = {index.name: int(table[index.name][row]) for index in space.indices}
            values = given | point
            assert all(sizes.evaluate(size, values) >= 0 for size in space.conditions)
            cells.add(tuple(sizes.evaluate(size, values) for size in self.references[at].cell))
            iterations.append({name: value for name, value in point.items() if "." not in name})
        (cell,) = cells
        return Conflict(Witness(given, tuple(iterations), cell))


def _search(
    references: Sequence[Reference],
    find: Callable[[_Sample], Sequence[int]],
    reason: str,
    more: Shape = (),
) -> Verdict:
    exact = [reference for reference in references if reference.is_exact]
    if not exact:
        return _ON_DATA
    try:
        cases, budget = _cases(exact, more), max(_ROWS // len(exact), _FEWEST_ROWS)
        made = {space: _iterations(space, cases, budget) for space in {r.space for r in exact}}
        tables, cuts = zip(*(made[r.space] for r in exact), strict=True)
        names = [name for name in cases if name != _CASE and not isinstance(name, Call)]
        sample = _Sample(exact, names, tables, cuts)
        if len(rows := find(sample)):
            return sample.conflict(*rows)
    except OverflowError:
        return Declined("its numbers are too large to try")
    if len(exact) < len(references):
        return _ON_DATA
    return Declined(reason) if names or any(cuts) else PROVED


def outside(reference: Reference, shape: Shape, reason: str) -> Verdict:
    """Looks for an iteration whose cell lies outside `shape`."""

    def find(sample: _Sample) -> Sequence[int]:
        cells, ends = sample.columns(lambda r: r.cell), sample.columns(lambda _: shape)
        bad = [(cell < 0) | (cell >= end) for cell, end in zip(cells, ends, strict=True)]
        return list(np.flatnonzero(np.any(bad, axis=0))[:1])

    return _search([reference], find, reason, shape)


def collision(references: Sequence[Reference], parallel: Sequence[str], reason: str) -> Verdict:
    """Looks for a write, and an iteration with other `parallel` indices that touches its cell."""

    def find(sample: _Sample) -> Sequence[int]:
        reads = sample.column(lambda r: int(not r.writes))
        order, first = sample.by_cell(reads)
        owners = sample.columns(lambda _: tuple(map(sizes.symbol, parallel)))
        differs = np.any([owner[order] != owner[first] for owner in owners], axis=0)
        found = np.flatnonzero(differs & (reads[first] == 0))
        return [first[found[0]], order[found[0]]] if len(found) else []

    return _search(references, find, reason)


def unwritten(read: Reference, writes: Sequence[Reference], reason: str) -> Verdict:
    """Looks for an iteration of `read` whose cell no write has reached by then."""
    if not all(reference.is_exact for reference in (read, *writes)):
        return _ON_DATA

    def find(sample: _Sample) -> Sequence[int]:
        written = sample.column(lambda r: int(r.writes))
        first = sample.by_cell(*sample.columns(lambda r: r.time), written)[1]
        cut = list(set[float]().union(*sample.cuts[1:]))
        whole = ~np.isin(sample.column(lambda _: sizes.symbol(_CASE))[first], cut)
        return list(first[whole & (written[first] == 0)][:1])

    return _search([replace(read, writes=False), *writes], find, reason)
