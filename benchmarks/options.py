"""What the benchmarks' commands have in common."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Sequence

import click

from tensmith_dialect.errors import did_you_mean

from .zoo.model import FOLDER_VARIABLE


def chosen(kind: str, patterns: Sequence[str], known: Collection[str]) -> list[str]:
    """The names that match, or all. `*` is a wildcard."""
    names = []
    for pattern in patterns or ["*"]:
        names += (matches := fnmatch.filter(known, pattern))
        if not matches:
            hint = did_you_mean(pattern, known) or f" (known: {', '.join(known)})"
            raise click.UsageError(f"unknown {kind} '{pattern}'{hint}")
    return list(dict.fromkeys(names))


def _set_folder(context: click.Context, option: click.Parameter, folder: str | None) -> None:
    if folder:
        os.environ[FOLDER_VARIABLE] = folder


folder_option = click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True),
    callback=_set_folder,
    expose_value=False,
    help="Has NAME.onnx for the zoo and the architectures. Missing ones are written to it.",
)
