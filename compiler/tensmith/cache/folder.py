"""The cache's folder: private, bounded in size, and shared by any number of processes.

It takes no lock. A file appears whole or not at all, one that is damaged counts as absent, and
whatever the disk refuses only loses the caching.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tensmith_dialect.errors import CompileError, Error, ResourceError
from tensmith_runtime.saved import container

_T = TypeVar("_T")
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
# Only files with such names are ever deleted, wherever TENSMITH_CACHE_DIR points.
_OURS = re.compile(
    r"[0-9a-f]{64}\.(program|kernel|reads|import|tuning|peaks)|\.[0-9a-f]{16}\.partial"
)
_DISK_BLOCK = 4096
_LEDGER = "blocks"


@dataclass(frozen=True)
class Entry:
    path: Path
    bytes: int  # in whole blocks
    used: float

    @property
    def kind(self) -> str:
        return self.path.suffix[1:]


def _is_private(status: os.stat_result) -> bool:
    """Entries are executable code, so nobody else may be able to write them."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@dataclass(frozen=True)
class Folder:
    path: Path
    limit: int  # in bytes; 0 switches the cache off

    @staticmethod
    def configured() -> Folder:
        text = os.environ.get("TENSMITH_CACHE_SIZE", "").strip() or "256M"
        if not (size := re.fullmatch(r"([0-9]{1,20})([KMG]?)", text.upper())):
            raise CompileError(
                f"TENSMITH_CACHE_SIZE must be a number of bytes such as 500M, or 0, not '{text}'"
            )
        if not (root := os.environ.get("TENSMITH_CACHE_DIR")):
            import platformdirs

            root = platformdirs.user_cache_dir("tensmith")
        # A folder of its own inside, so that `root` may be one that others can write to.
        path = Path(os.path.expanduser(root), f"user-{os.geteuid()}")
        return Folder(path, int(size[1]) * _UNITS[size[2]])

    @property
    def why_off(self) -> str | None:
        if not self.limit:
            return "TENSMITH_CACHE_SIZE is 0"
        with contextlib.suppress(OSError):
            if not _is_private(self.path.stat()):
                return f"another user can write to {self.path}"
        return None

    def read(self, root: type[_T], name: str) -> _T | None:
        try:
            with open(self.path / name, "rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                value = container.read(root, file, name)
        except (OSError, Error):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path / name)
        return value

    def write(self, name: str, value: object) -> None:
        self.write_all({name: value})

    def write_all(self, values: Mapping[str, object]) -> None:
        """Raises OSError. Values over the limit are left out, since they would evict all others."""
        files = {name: list(container.pieces_of(value)) for name, value in values.items()}
        blocks = sum(-(-sum(map(len, pieces)) // _DISK_BLOCK) for pieces in files.values())
        if blocks * _DISK_BLOCK > self.limit:
            return
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Listing a full folder takes longer than compiling a kernel. So a ledger has a byte for
        # each block that was written, and processes can append to it at the same time.
        with open(self.path / _LEDGER, "ab", buffering=0) as ledger:
            is_new = not ledger.tell()
            ledger.write(bytes(blocks))
            for name, pieces in files.items():
                container.write_whole(self.path / name, pieces, 0o600)
            if is_new or ledger.tell() * _DISK_BLOCK > self.limit:
                ledger.truncate(self._trim() // _DISK_BLOCK)

    def entries(self) -> list[Entry]:
        found = []
        with contextlib.suppress(OSError), os.scandir(self.path) as files:
            for file in files:
                with contextlib.suppress(OSError):  # another process may have removed it
                    if _OURS.fullmatch(file.name):
                        status = file.stat(follow_symlinks=False)
                        size = status.st_size + -status.st_size % _DISK_BLOCK
                        found.append(Entry(Path(file), size, status.st_mtime))
        return found

    def clear(self, with_tuning: bool) -> int:
        """Gives the bytes that it freed."""
        entries = [entry for entry in self.entries() if with_tuning or entry.kind != "tuning"]
        try:
            for path in [*(entry.path for entry in entries), *self.path.glob(_LEDGER)]:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise ResourceError(f"cannot clear {self.path}: {error.strerror}") from None
        return sum(entry.bytes for entry in entries)

    def _trim(self) -> int:
        """Makes room by deleting what was used longest ago, and gives the bytes that are left.
        Tuning took a user's time, so it goes last."""
        entries = sorted(self.entries(), key=lambda entry: (entry.kind == "tuning", entry.used))
        left = sum(entry.bytes for entry in entries)
        for entry in entries:
            if left <= self.limit * 7 // 8:
                break
            entry.path.unlink(missing_ok=True)
            left -= entry.bytes
        return left
