"""The files that a model's tensors lie in, and which of them a model may name."""

from __future__ import annotations

import errno
import hashlib
import os
from pathlib import Path

import numpy as np

from tensmith.weights.paging import pieces_of
from tensmith_dialect.errors import CompileError
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import Array
from tensmith_runtime.mapping import map_file


class Contents:
    """The bytes of a model or of its external data."""

    def __init__(self, data: memoryview | bytes) -> None:
        self.data = data

    @cached_property
    def checksum(self) -> str:
        whole = hashlib.sha1()
        for piece in pieces_of(self.view(0, len(self.data))):
            whole.update(piece.data)
        return whole.hexdigest()

    def view(self, offset: int, length: int) -> Array:
        return np.frombuffer(self.data, np.uint8, length, offset)


class MappedFile(Contents):
    """A compilation goes on if the file is deleted or replaced, and stops if it is written to."""

    def __init__(self, path: Path) -> None:
        self.path, self._real_path = path, os.path.realpath(path)
        if path.is_fifo():  # opening it may wait forever
            raise OSError(errno.ESPIPE, "it is a pipe, and a model has to be a file")
        with open(path, "rb") as file:
            self._status = os.fstat(file.fileno())
            super().__init__(map_file(file))

    def _has_changed(self) -> bool:
        try:
            then, now = self._status, os.stat(self._real_path)
        except OSError:
            return False
        stamps = {(status.st_size, status.st_mtime_ns) for status in (then, now)}
        return os.path.samestat(then, now) and len(stamps) > 1

    def view(self, offset: int, length: int) -> Array:
        if self._has_changed():
            raise CompileError(f"{self.path} has changed while the model was being read")
        return super().view(offset, length)


def external_file(model: Path, location: str) -> MappedFile:
    """Raises a ValueError for a place that the model has no business with."""
    folder = model.parent.resolve()
    path = Path(os.path.realpath(folder / location))
    is_cached = ".." not in Path(location).parts and _in_one_cache(folder, model.resolve(), path)
    if os.path.isabs(location) or not (is_cached or path.is_relative_to(folder)):
        raise ValueError("it lies outside the model's folder")
    if not path.is_file():
        raise ValueError("there is no such file beside the model")
    return MappedFile(path)


def _in_one_cache(folder: Path, model: Path, data: Path) -> bool:
    """Whether two links in `folder` have led to blobs of one model hub's cache.

    Hugging Face's links lie under REPOSITORY/snapshots. Each leads into REPOSITORY/blobs, or on
    into a subfolder of the `blobs` beside REPOSITORY, which all repositories share.
    """

    def is_blob(path: Path, repository: Path) -> bool:
        own, shared = repository / "blobs", repository.parent / "blobs"
        return path.is_relative_to(own) or path.is_relative_to(shared)

    repositories = (each.parent for each in folder.parents if each.name == "snapshots")
    return model.parent == data.parent or any(
        is_blob(model, repository) and is_blob(data, repository) for repository in repositories
    )
