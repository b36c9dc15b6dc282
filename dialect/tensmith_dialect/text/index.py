"""What an editor wants to know of a text: the value behind each name, and each op's scope."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeAlias

from tensmith_dialect.ir import Value

from .syntax import Statement

Scope: TypeAlias = Mapping[str, Value | None]  # None stands for a value whose op has failed


@dataclass(frozen=True, slots=True)
class Visit:
    """A statement, and the scopes around it from the innermost. They grow, so their lengths at
    that time say what it saw."""

    statement: Statement
    scopes: Sequence[tuple[Scope, int]]

    @property
    def visible(self) -> Scope:
        """In the order of their definitions."""
        return dict(x for scope, n in reversed(self.scopes) for x in islice(scope.items(), n))


@dataclass
class Index:
    visits: list[Visit] = field(default_factory=list)
    # By the offset of the name that defines them. `%x:2` defines several.
    values: dict[int, list[Value]] = field(default_factory=lambda: defaultdict(list))
