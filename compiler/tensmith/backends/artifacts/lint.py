"""What the lint reports, and what a back end is given to add to that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tensmith_runtime import Executable

Kind = Literal["idle", "uncoalesced", "bank-conflicts", "spills", "serial"]


@dataclass(frozen=True)
class Remark:
    kind: Kind
    kernel: str
    launches: list[int]
    message: str


@dataclass(frozen=True)
class Lint:
    sizes: dict[str, int]
    assumed: list[str]  # those of them that were not given
    remarks: list[Remark] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)  # on the program: no kernel could do better


@dataclass(frozen=True)
class Numbers:
    """A launch at a call's sizes. A model's layers repeat the same few."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    buffers: int
    sizes: tuple[int, ...]
    bytes: int
    cycles: int  # on one multiprocessor
    recurrences: int | None  # if they are all its work


# Adds to the report what the code shows, given the positions of the launches that move much data.
Measure: TypeAlias = Callable[[Lint, Executable, Mapping[Numbers, list[int]]], None]
