"""Branch and bound over partial schedules.

A node of the tree has decided the first few settings. It is dropped, with all that lies below it,
when those are illegal, exceed a capacity, or cannot beat the best time so far. The node nearest to
the best schedule goes next, so a search that is cut short has tried the likeliest gains.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tensmith.lower.schedules import Settings

ILLEGAL, TOO_LARGE, TOO_SLOW = "illegal", "over capacity", "bounded"
DECLINED = "declined by the device"


@dataclass(frozen=True)
class Space:
    default: Settings
    # What each setting may be, in the order of deciding. The default's value is among them.
    choices: Mapping[str, Sequence[int | str]]
    is_legal: Callable[[Settings], bool]  # of a whole schedule
    # These two speak for every schedule that a partial one can become.
    fits: Callable[[Settings], bool] = lambda partial: True
    floor: Callable[[Settings], float] = lambda partial: 0.0  # in seconds

    def below(self, partial: Settings) -> int:
        """How many schedules a partial one can become."""
        return math.prod(len(v) for name, v in self.choices.items() if name not in partial)


class Search:
    """`propose` a schedule, time it, `report` the time, and so on until `propose` gives None."""

    def __init__(self, space: Space, default_seconds: float) -> None:
        self.space, self.best, self.seconds = space, space.default, default_seconds
        self.measured = 0
        self.pruned = Counter[str]()
        self._open: list[Settings] = [{}]

    @property
    def is_done(self) -> bool:
        return not self._open

    def _distance(self, partial: Settings) -> tuple[int, int, int]:
        places = {name: self.space.choices[name].index for name in partial}
        gaps = [abs(place(partial[n]) - place(self.best[n])) for n, place in places.items()]
        return sum(map(bool, gaps)), sum(gaps), -len(partial)

    def propose(self) -> Settings | None:
        space = self.space
        while self._open:
            partial = min(self._open, key=self._distance)
            self._open.remove(partial)
            name = next((name for name in space.choices if name not in partial), None)
            whole = {**space.default, **partial}
            if name is None and whole == space.default:
                continue
            if not space.fits(partial):
                self.pruned[TOO_LARGE] += space.below(partial)
            elif space.floor(partial) >= self.seconds:
                self.pruned[TOO_SLOW] += space.below(partial)
            elif name is not None:
                self._open += [{**partial, name: value} for value in space.choices[name]]
            elif space.is_legal(whole):
                return whole
            else:
                self.pruned[ILLEGAL] += 1
        return None

    def report(self, settings: Settings, seconds: float) -> None:
        self.measured += 1
        if seconds < self.seconds:
            self.best, self.seconds = settings, seconds
