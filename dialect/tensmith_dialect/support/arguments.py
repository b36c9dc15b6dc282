"""Checks of what a caller passes in, which say what was wanted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tensmith_dialect.errors import CompileError, hint_among


def check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        hint = hint_among(str(value), choices, "known")
        raise CompileError(f"unknown {what} '{value}'{hint}")


def check_type(what: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise CompileError(f"{what} must be {wanted}, not {type(value).__name__}")


def listed(what: str, values: Any, kind: Any, wanted: str) -> tuple[Any, ...]:
    """The items of any iterable but a string, which would pass for a list of letters."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise CompileError(f"{what} must be a list, not {type(values).__name__}")
    items = tuple(values)
    for item in items:
        if not isinstance(item, kind):
            check_type(f"each of {what}", item, kind, wanted)
    return items
