"""Gets a weight back from a program's constant, where packing has only permuted and padded it."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.types import Array


@dataclass(frozen=True)
class Layout:
    name: str  # of the weight
    steps: tuple[tuple[str, tuple[int, ...]], ...]  # from the constant back to the weight

    def undo(self, x: Array) -> Array:
        for step, numbers in self.steps:
            x = x[*map(slice, numbers)] if step == "crop" else getattr(x, step)(numbers)
        return x
