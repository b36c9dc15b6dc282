"""The errors that a user can cause, and the source positions that they point at."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .support.spelling import closest

_EXCERPT_WIDTH = 160


def printable(text: str, kept: str = "") -> str:
    """With escapes for all that a terminal would obey and not show, but for the `kept` ones."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)


@dataclass(frozen=True, slots=True)
class Location:
    """A position in a file. `source` is the file's text, where it is at hand."""

    file: str
    line: int
    column: int
    source: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The source line with a caret under the column, or nothing without the source."""
        lines = self.source.split("\n")
        if not self.source or not 1 <= self.line <= len(lines):
            return ""
        start = max(0, self.column - 1 - _EXCERPT_WIDTH // 2)
        text = lines[self.line - 1][start : start + _EXCERPT_WIDTH].rstrip()
        text = "".join(c if c.isprintable() or c == "\t" else "?" for c in text)
        indent = "".join(c if c == "\t" else " " for c in text[: self.column - 1 - start])
        return f"{text}\n{indent}^"


@dataclass(frozen=True)
class Note:
    """Another place that has a part in an error."""

    message: str
    location: Location | None = None

    def __str__(self) -> str:
        return f"{self.message} ({self.location})" if self.location else self.message


class Error(Exception):
    """The base of every error that a user can cause. Its location defaults to a note's."""

    others: tuple[Error, ...] = ()  # the further errors that were found in the same text

    def __init__(
        self, message: str, location: Location | None = None, notes: Iterable[Note] = ()
    ) -> None:
        self.message = printable(message, kept="\n")  # it may quote any name in a model
        super().__init__(self.message)
        self.notes = tuple(notes)
        self.location = location or next((n.location for n in self.notes if n.location), None)

    def __str__(self) -> str:
        return self.report()

    def report(self, label: str = "") -> str:
        """The message after `label`, the notes, and the other errors likewise."""
        parts = [(label + self.message, self.location)]
        parts += [(f"note: {printable(note.message)}", note.location) for note in self.notes]
        lines, quoted = [], set()
        for message, location in parts:
            lines.append(f"{location}: {message}" if location else message)
            if location and location not in quoted and (excerpt := location.excerpt()):
                lines.append(excerpt)
            quoted.add(location)
        return "\n".join([*lines, *(other.report(label) for other in self.others)])


class CompileError(Error):
    """The program, or an option for compiling it, is refused."""


class SizeConflict(CompileError):
    """A condition on sizes can never hold."""


class InputError(Error):
    """An argument of a call is not what the program takes."""


class FailedGuard(InputError):
    """A condition on sizes is false in this call."""

    sizes: Mapping[str, int]  # those in the condition


class BadIndex(InputError):
    """An index that the interpreter finds out of range. Each loop around it adds its step."""

    steps: tuple[int, ...] = ()

    def in_step(self, step: int) -> BadIndex:
        plain, steps = self.message.removesuffix(in_steps(self.steps)), (step, *self.steps)
        error = BadIndex(plain + in_steps(steps), self.location, self.notes)
        error.steps = steps
        return error


class ResourceError(Error):
    """The machine lacks something: memory, a device or an optional package."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing when no known word is close."""
    close = closest(word, known)
    return "" if close is None else f"; did you mean '{close}'?"


def hint_among(word: str, known: Collection[str], label: str = "it has") -> str:
    """A suggestion to append to a message, or else all the known words."""
    return did_you_mean(word, known) or f" ({label}: {', '.join(known) or 'none'})"


def in_steps(steps: Sequence[object]) -> str:
    """To append to a message: each loop's step, given from the outermost."""
    return "".join(f" {'of' if at else 'in'} step {n}" for at, n in enumerate(steps[::-1]))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
