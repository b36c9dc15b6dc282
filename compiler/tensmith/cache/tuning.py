"""What tuning found for each target, kept for later compilations.

A record is a kernel's settings under its fingerprint. Records reach a compilation as
`Options.tuned`, and so are a part of the disk cache's key.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from tensmith.options import Options
from tensmith.targets import Target
from tensmith_dialect.errors import ResourceError

from .folder import Folder
from .keys import digest

Records: TypeAlias = Mapping[str, Mapping[str, int | str]]
# Raise it when a fingerprint or a setting changes its meaning. Other versions' records are ignored.
VERSION = 1


@dataclass(frozen=True)
class Tuning:
    target: str
    records: Records


def _name(target: Target) -> str:
    return f"{digest(VERSION, target.name, target.features)}.tuning"


def load_records(target: Target) -> Records:
    folder = Folder.configured()
    tuning = None if folder.why_off else folder.read(Tuning, _name(target))
    return {} if tuning is None else tuning.records


def store_records(target: Target, records: Records) -> Path:
    """Adds to the target's records, and gives their file. Unlike a cache entry they cannot be made
    again in passing, so a failure is an error."""
    folder = Folder.configured()
    if folder.why_off:
        raise ResourceError(f"cannot store the tuning: {folder.why_off}")
    try:
        folder.write(_name(target), Tuning(target.name, {**load_records(target), **records}))
    except OSError as error:
        raise ResourceError(f"cannot store the tuning in {folder.path}: {error.strerror}") from None
    stored = folder.read(Tuning, _name(target))
    if stored is None or not records.keys() <= stored.records.keys():
        raise ResourceError("cannot store the tuning: TENSMITH_CACHE_SIZE is too small")
    return folder.path / _name(target)


def with_tuning(options: Options) -> Options:
    """`options` with the stored records, under any that it has already."""
    records = load_records(options.target)
    return replace(options, tuned={**records, **options.tuned}) if records else options
