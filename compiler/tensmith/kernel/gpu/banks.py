"""Shared memory's banks: in one pass, each of them serves one word to a warp."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensmith.loop.builder import LoopBuilder
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import Array, DType

_PASS_BYTES = 128


def banks_for(element: DType) -> int:
    """So many neighbouring elements come from shared memory in one pass."""
    return _PASS_BYTES // element.bytes


def passes(cells: Array, banks: int) -> Array:
    """How many it takes if neighbouring threads access the distinct cells along the last axis."""
    *others, threads = cells.shape
    groups = -(-threads // banks)
    owner = np.arange(math.prod(others))[:, None] * groups + np.arange(threads) // banks
    bins = owner * banks + cells.reshape(-1, threads) % banks
    counts = np.bincount(bins.ravel(), minlength=math.prod(others) * groups * banks)
    return np.asarray(counts.reshape(*others, groups, banks).max(-1).sum(-1))


def padding_for(b: LoopBuilder, width: Size, element: DType) -> Callable[[Size], Size]:
    """The cells that are skipped before a row: one whenever a row would start in the first bank
    again. Then neither a column nor a contiguous run has a bank twice."""
    banks = banks_for(element)
    common: Size
    if isinstance(width, int):
        common = 0 if width % 2 else math.gcd(width, banks)
    else:
        cells = b.index(width)
        common = b.let("common", b.apply("min", cells & -cells, banks), 0, banks)
    return lambda row: row * common // banks
