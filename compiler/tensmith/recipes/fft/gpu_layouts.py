"""Chooses where a row's points lie between the stages, so that threads seldom meet in a bank.

Between two stages the points are a matrix y[k, c] (see `stockham`). A stage's threads count through
c or k first, and a matrix is stored by rows or by columns, with some padding. No simple rule suits
every radix, so the passes through the banks are counted, and the cheapest choices are taken.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensmith.kernel.gpu.banks import passes
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import Array

from .stockham import Stage


class Layout(NamedTuple):
    """Of a matrix with `width` columns, whose slots count through it row by row."""

    cells: int
    width: int
    down: int
    across: int

    @staticmethod
    def in_order(count: int) -> Layout:
        return Layout(count, count, count, 1)

    def __call__(self, slot: Size) -> Size:
        if (self.down, self.across) == (self.width, 1):
            return slot
        return slot // self.width * self.down + slot % self.width * self.across


@dataclass(frozen=True)
class Placed:
    """A stage, with the layouts that it reads and writes."""

    stage: Stage
    before: Layout
    after: Layout
    k_first: bool  # whether neighbouring threads take neighbouring k


class _Choices(NamedTuple):
    """For the first few stages. The least is the cheapest, and then the one with least padding."""

    passes: int
    layouts: tuple[Layout, ...]  # that they read
    k_first: tuple[bool, ...]


def placed(stages: Sequence[Stage], banks: int, room: int) -> list[Placed]:
    """For one row, of at most `room` cells and with so many banks. The first stage reads it in
    order, and the last writes it so."""
    if not stages:
        return []
    in_order = Layout.in_order(stages[0].radix * stages[0].rest)
    best = [_Choices(0, (in_order,), (False,))]  # for each order of the latest stage's threads
    for earlier, stage in itertools.pairwise(stages):
        layouts = _layouts(stage.done, stage.radix * stage.rest, banks, room)
        so_far = [x.passes + _passes(earlier, x.k_first[-1], layouts, banks) for x in best]
        best = [
            min(
                _Choices(int(total), (*x.layouts, layout), (*x.k_first, k_first))
                for x, written in zip(best, so_far, strict=True)
                for layout, total in zip(layouts, written + read, strict=True)
            )
            for k_first in (False, True)
            for read in [_passes(stage, k_first, layouts, banks)]
        ]
    _, chosen, k_first = min(best)
    return [*map(Placed, stages, chosen, (*chosen[1:], in_order), k_first)]


def _layouts(height: int, width: int, banks: int, room: int) -> list[Layout]:
    by_rows = (Layout(height * (width + x), width, width + x, 1) for x in range(banks))
    by_columns = (Layout(width * (height + x), width, 1, height + x) for x in range(banks))
    return [x for x in (*by_rows, *by_columns) if x.cells <= room]


def _passes(stage: Stage, k_first: bool, layouts: Sequence[Layout], banks: int) -> Array:
    """Of a stage's reads or writes, for each layout. The points of a butterfly lie at the same
    distances from each thread's y[k, c], so that one stands for all."""
    thread = np.arange(stage.done * stage.rest)
    k, c = divmod(thread, stage.done)[::-1] if k_first else divmod(thread, stage.rest)
    strides = np.array([(x.down, x.across) for x in layouts])
    return stage.radix * passes(strides @ np.stack([k, c]), banks)
