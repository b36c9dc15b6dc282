"""Collects a file's errors, so that reading can go on after each."""

from __future__ import annotations

from dataclasses import dataclass, field

from tensmith_dialect.errors import CompileError, Location, Note


class Skipped(Exception):
    """This cannot be read because of an error elsewhere, which has been noted."""


class Enough(Exception):
    """The limit on errors is reached."""


@dataclass(frozen=True)
class Mistake:
    """`place` lies in the text that is read, even where a `loc(...)` sends the error elsewhere."""

    place: Location
    error: CompileError


@dataclass
class Mistakes:
    limit: int
    # What was refused or skipped so far. All that is read while it stays the same is sound.
    failures: int = 0
    # Lines around a brace that has no partner. Their ops may lie in the wrong regions.
    doubtful: list[range] = field(default_factory=list)
    _found: dict[tuple[int, int, str], Mistake] = field(default_factory=dict)

    def note(self, failure: CompileError | Skipped, near: Location) -> None:
        self.failures += 1
        if isinstance(failure, CompileError):
            place = failure.location if failure.location and failure.location.source else near
            if any(place.line in lines for lines in self.doubtful):
                return
            key = place.line, place.column, failure.message
            self._found.setdefault(key, Mistake(place, failure))
            if len(self._found) >= self.limit:
                raise Enough

    def in_order(self) -> list[Mistake]:
        return sorted(self._found.values(), key=lambda x: (x.place.line, x.place.column))

    def as_error(self) -> CompileError:
        """The first, which carries the others."""
        first, *others = (mistake.error for mistake in self.in_order())
        if others and len(self._found) >= self.limit:
            others[-1].notes += (Note(f"reading stopped after {self.limit} errors"),)
        first.others = tuple(others)
        return first
