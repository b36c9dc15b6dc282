"""The bytes that programs hold in this process, by class."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias, get_args

from . import _native
from .finalizers import on_collection

# In the order of the counters in extension.c, which counts a CPU call's workspace itself.
Kind: TypeAlias = Literal["code", "constants", "workspace", "device"]
_KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Usage:
    live: int
    peak: int


def allocation_census(reset_peaks: bool = False) -> dict[Kind, Usage]:
    """The bytes that all programs hold, by kind of memory. With `reset_peaks`, each peak then
    starts again from what is live."""
    counters = _native.census(reset_peaks)
    return {kind: Usage(*counter) for kind, counter in zip(_KINDS, counters, strict=True)}


def count_while_alive(owner: object, kind: Kind, size: int) -> Callable[[], None]:
    """Counts `size` until `owner` is collected, or the result is called."""
    _native.count(_KINDS.index(kind), size)
    return on_collection(owner, partial(_native.count, _KINDS.index(kind), -size))
