"""Writes files that belong together: all of them, or none."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensmith_dialect.errors import ResourceError


def publish(
    files: Mapping[str, Sequence[bytes | memoryview]], directory: Path, stale: Sequence[str] = ()
) -> list[Path]:
    """Writes every file aside before it moves any into place, which takes no more space.

    The last file describes the others. So it goes first, with the `stale` ones, and comes last.
    """
    try:
        if taken := [name for name in (*files, *stale) if (directory / name).is_dir()]:
            raise ResourceError(f"cannot write {directory / taken[0]}: it is a directory")
        existing = next(path for path in (directory, *directory.parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=".tensmith-", dir=existing) as aside:
            for name, parts in files.items():
                with open(Path(aside, name), "wb") as file:
                    file.writelines(parts)
            directory.mkdir(parents=True, exist_ok=True)
            for name in (list(files)[-1], *stale):
                (directory / name).unlink(missing_ok=True)
            for name in files:
                os.replace(Path(aside, name), directory / name)
    except OSError as error:
        raise ResourceError(f"cannot write to {directory}: {error.strerror}") from error
    return [directory / name for name in files]
