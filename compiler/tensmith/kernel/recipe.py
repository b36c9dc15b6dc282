"""What a recipe is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from tensmith.analysis.kernel import Kernel
from tensmith_dialect.errors import CompileError
from tensmith_dialect.sizes import Size

from .point import Frame

Schedule = TypeVar("Schedule")
_Value = TypeVar("_Value", int, str)


@dataclass(frozen=True)
class Grid:
    """How a kernel is launched: its tasks, which on a GPU are blocks of `threads`."""

    tasks: Size
    threads: int | None = None
    instructions: tuple[str, ...] = ()  # for the plan: the one that each matrix product uses
    recurrences: Size | None = None  # for the lint: their number, if they are all its work


@dataclass(frozen=True)
class Recipe(Generic[Schedule]):
    """Turns one family of kernels into loop IR.

    A schedule is a frozen dataclass of numbers, flags and words. It decides speed, and never a bit
    of the result.
    """

    default_schedule: Callable[[Kernel, Any], Schedule]
    lower: Callable[[Frame, Schedule], Grid]
    # Refuses settings that are sound in themselves, but not for this kernel on this target.
    check: Callable[[Kernel, Any, Schedule], None] = lambda kernel, target, schedule: None
    # Supplies what a statement leaves out, where the default's settings are too much beside it.
    modest_schedule: Callable[[Kernel, Any], Schedule] | None = None
    # What its code has to know of a kernel's sizes. Kernels that agree in that and in their
    # schedules run as fast on one code, which is passed the rest. None is for code of its own.
    essentials: Callable[[Kernel, Any, Schedule], Hashable] | None = None


def one_of(choices: Sequence[_Value], *, default: _Value) -> _Value:
    """A schedule's field for which the tuner tries these, and not multiples of the default."""
    return field(default=default, metadata={"choices": choices})


def require(holds: bool, rule: str) -> None:
    """For a schedule's own check of its settings."""
    if not holds:
        raise CompileError(f"the schedule is refused: {rule}")


def is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


def power_of_two_for(count: int, least: int, most: int) -> int:
    """The least that reaches `count`, within limits."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


def check_lanes(lanes: int) -> None:
    require(is_power_of_two(lanes) and 2 <= lanes <= 64, "lanes is 2, 4, ... or 64")
