"""Where the wall time went, from a source to a callable program."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Timing:
    """Where a compilation's time went.

    `seconds` has each stage in the order in which it began, without the stages inside it.
    """

    seconds: dict[str, float] = field(default_factory=dict)
    kernels_compiled: int = 0  # by LLVM
    kernels_reused: int = 0  # from the process's cache or the disk's
    disk_cache: Literal["hit", "miss", "off"] = "off"
    _stage: str = field(default="", init=False, repr=False, compare=False)  # that is running

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.seconds.setdefault(name, 0.0)
        start, counted = time.perf_counter(), self.total
        outer, self._stage = self._stage, name
        try:
            yield
        finally:
            self._stage = outer
            inside = self.total - counted
            self.seconds[name] += max(time.perf_counter() - start - inside, 0.0)
