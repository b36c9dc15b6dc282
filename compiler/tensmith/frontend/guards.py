"""Answers an importer's questions about sizes, and guards the answers.

Where an answer depends on the call, the graph is built for the likely one, and a `graph.require`
notices a call for which it is wrong. That call gets a variant, whose import knows its sizes. A
*late* size is one that only running the graph gives. Its guards fail during the call, and the
values that they failed for are all that the next import knows of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.views import with_shape

from .source import ASSUMED, Facts, Undecided
from .symbolic import NotSymbolic, equal

_STEM = "node"
# A call shows one failed guard at a time, and each costs a compilation.
_PATIENCE = 2


def proved(a: Size, b: Size, likely: bool = True) -> bool:
    """Whether a >= b, if that is the same in every call."""
    if (verdict := Condition(a, "ge", b, "").decide()) is None:
        raise NotSymbolic
    return verdict


class Guards(Builder):
    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.facts, self.example = facts, {**(facts.example or {})}
        for failure in facts.failures:
            self.example.update(failure.sizes)
        self.taken_sizes.update(*(sizes.names_of(x.shape) for x in facts.inputs.values()))
        # The late sizes, each with what would make it known at import, if anything would.
        self.late: dict[str, Undecided | None] = {}
        self.guesses: list[Size] = []  # each slack whose sign was taken as likely

    def late_size(self, cause: Undecided | None = None, suffix: str = "") -> Size:
        """It is named after its node, so that the name means the same in every variant."""
        size = self.fresh_size(f"{_STEM}{self.location.line if self.location else ''}{suffix}")
        self.late[str(size)] = cause
        return size

    def is_late(self, *many: Size) -> bool:
        return not self.late.keys().isdisjoint(sizes.names_of(many))

    def undecided(self, names: Iterable[str]) -> Undecided:
        """Asks for these sizes as numbers, or else for what they are computed from."""
        causes = [self.late.get(name) or Undecided(names=[name]) for name in names]
        return Undecided.of_all(causes)

    def number(self, size: Size) -> int:
        if not isinstance(size, int):
            raise self.undecided(sizes.names(size))
        return size

    def pinned(self, size: Size) -> Size:
        """`size`, with the numbers that this import takes its late sizes for."""
        names = sizes.names(size) & self.late.keys() & self.facts.fixed.keys()
        for name in sorted(names):
            self.require(Condition(sizes.symbol(name), "eq", self.facts.fixed[name], ASSUMED))
        return sizes.substitute(size, {name: self.facts.fixed[name] for name in names})

    def with_pinned(self, values: Sequence[Value]) -> list[Value]:
        return [with_shape(self, x, [*map(self.pinned, x.tensor.shape)]) for x in values]

    def at_least(self, a: Size, b: Size, likely: bool) -> bool:
        """Whether a >= b. If that depends on the call, the graph is built for one answer."""
        if (verdict := Condition(a, "ge", b, "").decide()) is None:
            if isinstance(slack := sizes.substitute(a - b, self.example), int):
                verdict = slack >= 0
            else:
                verdict = likely != (a - b in self.facts.reversed)
                self.guesses.append(a - b)
            high, low = (a, b) if verdict else (b, a + 1)
            self.require(Condition(high, "ge", low, ASSUMED))
        return verdict

    def equal(self, a: Size, b: Size) -> bool:
        return equal(a, b, self.at_least)

    def has_failed(self, size: Size, is_wrong: Callable[[int], bool]) -> bool:
        """Whether it may have had such a value when a guard failed. A later pass names a loop's
        step anew, so a failure with a name that is not ours counts for all of its node."""
        for failure in self.facts.failures:
            number = sizes.substitute(size, self.example | {**failure.sizes})
            if isinstance(number, int) and is_wrong(number):
                return True
            foreign = (
                n for n in failure.sizes.keys() - self.taken_sizes if not n.startswith(_STEM)
            )
            if failure.location == self.location and any(foreign):
                return True
        return False

    @property
    def is_wary(self) -> bool:
        """Whether to assume nothing that the graph can do without."""
        return len(self.facts.failures) > _PATIENCE

    def assumes(self, a: Size, b: Size) -> bool:
        """Whether the graph may rely on a >= b. If not, it has to serve both cases, since a late
        size can differ from one step of a loop to the next."""
        if (verdict := (condition := Condition(a, "ge", b, ASSUMED)).decide()) is not None:
            return verdict
        if self.is_wary or self.has_failed(a - b, lambda slack: slack < 0):
            return False
        self.require(condition)
        return True
