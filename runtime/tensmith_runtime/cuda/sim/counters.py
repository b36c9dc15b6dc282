"""How well a launch's accesses suit the memory system. A request is one warp's instruction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

import numpy as np

from tensmith_dialect.types import Array

from .types import WARP, Triple

_SECTOR_BYTES, _BANKS, _BANK_BYTES = 32, 32, 4


@dataclass(slots=True)
class Counters:
    load_requests: int = 0
    load_sectors: int = 0
    store_requests: int = 0
    store_sectors: int = 0
    shared_requests: int = 0
    bank_conflicts: int = 0
    excess_sectors: int = 0

    @staticmethod
    def sum(parts: Iterable[Counters]) -> Counters:
        parts = list(parts)
        return Counters(*(sum(getattr(p, f.name) for p in parts) for f in fields(Counters)))


@dataclass(frozen=True)
class LaunchRecord:
    kernel: str
    grid: Triple
    block: Triple
    by_line: Mapping[int, Counters]  # for each PTX line that reached global or shared memory
    is_cut_short: bool = False  # only a sample can be

    @property
    def total(self) -> Counters:
        return Counters.sum(self.by_line.values())


def _distinct(units: Array, lanes: int) -> tuple[Array, Array]:
    """Each group of `lanes` sorted, and a mask of its distinct values. Idle lanes hold -1."""
    ordered = np.sort(units.reshape(-1, lanes), axis=1)
    fresh = ordered >= 0
    fresh[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
    return ordered, fresh


def sectors(address: Array, width: int) -> tuple[int, int, int]:
    """(requests, sectors, excess) of aligned accesses to global memory, with -1 for an idle lane.

    The excess is beyond what the same bytes could take in one run, however badly that is aligned.
    """
    ordered, fresh = _distinct(address, WARP)
    run = -(-(fresh.sum(axis=1) - 1) * width // _SECTOR_BYTES) + 1
    sector = ordered // _SECTOR_BYTES
    fresh[:, 1:] &= sector[:, 1:] != sector[:, :-1]
    taken = fresh.sum(axis=1)
    return int(np.count_nonzero(taken)), int(taken.sum()), int(np.maximum(taken - run, 0).sum())


def bank_conflicts(address: Array, width: int) -> tuple[int, int]:
    """(requests, conflicts) of aligned accesses to shared memory, with -1 for an idle lane.

    One pass serves a word from each bank, so wider accesses go by half or quarter warps. Each
    such phase takes as many passes as its busiest bank has distinct words.
    """
    width = max(width, _BANK_BYTES)
    lanes = _BANKS * _BANK_BYTES // width
    ordered, fresh = _distinct(address // width, lanes)
    banks = ordered % lanes + lanes * np.arange(len(ordered))[:, None]
    passes = np.bincount(banks[fresh], minlength=banks.size).reshape(-1, lanes).max(axis=1)
    requests = np.count_nonzero(address.reshape(-1, WARP).max(axis=1) >= 0)
    return int(requests), int(passes.sum() - np.count_nonzero(passes))
