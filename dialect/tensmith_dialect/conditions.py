"""Conditions on sizes. A compiled program checks them too, and needs no op's definition for it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from .ranges import Ranges
from .sizes import Size

BROADCASTING = "must broadcast"  # ends the reason for which two such sizes are equal


@dataclass(frozen=True)
class Condition:
    """Something about sizes that an op needs and inference cannot prove."""

    left: Size
    relation: str  # "eq" or "ge"
    right: Size
    reason: str
    pinned: tuple[str, ...] = ()  # the names that it had, which pins have replaced

    def __str__(self) -> str:
        return f"{self.left} {'==' if self.relation == 'eq' else '>='} {self.right}"

    @property
    def slacks(self) -> list[Size]:
        """It holds exactly where none of these is negative."""
        slack = self.left - self.right
        return [slack, -slack] if self.relation == "eq" else [slack]

    def decide(self) -> bool | None:
        """Whether it holds for every size, for none, or (None) only the call can tell."""
        return _decide(self.left - self.right, self.relation)


@lru_cache(maxsize=4096)
def _decide(slack: Size, relation: str) -> bool | None:
    ranges = Ranges()
    slack = ranges.simplify(slack)
    if slack == 0 or (relation == "ge" and ranges.nonnegative(slack)):
        return True
    below = ranges.nonnegative(-slack - 1)
    return False if below or (relation == "eq" and ranges.nonnegative(slack - 1)) else None
