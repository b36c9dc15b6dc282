"""The file that holds a saved program or a cache entry (docs/reference/saved-programs.md)."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, TypeAlias, TypeVar

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_dialect.types import Array
from tensmith_runtime._native import available_threads
from tensmith_runtime.arrays import on_cache_lines
from tensmith_runtime.executable import ALIGNMENT, MAGIC
from tensmith_runtime.mapping import map_file

from .encoding import UnknownPart, decode, encode

FilePath: TypeAlias = str | os.PathLike[str]
_T = TypeVar("_T")

VERSION = 1
_HEADER = struct.Struct("<8sIIQ")  # magic, version, number of sections, length of the file
_SECTION = struct.Struct("<QQ")  # offset and length; the first section is the manifest
_MALFORMED = (
    AttributeError,
    CompileError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)
_CHUNK = 4 << 20  # each has its own CRC-32 at the file's end, so that threads can share the check


def checksummed(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    sums, room = list[int](), 0
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            if not room:
                sums.append(0)
                room = _CHUNK
            part, rest = rest[:room], rest[room:]
            sums[-1], room = zlib.crc32(part, sums[-1]), room - len(part)
            yield part
    yield struct.pack(f"<{len(sums)}I", *sums)


def pieces_of(value: object) -> Iterator[bytes | memoryview]:
    """The bytes of the file that holds a dataclass."""
    return pieces_holding(*encode(value))


def pieces_holding(manifest: bytes, arrays: Sequence[Array]) -> Iterator[bytes | memoryview]:
    sections = [memoryview(manifest), *(array.data for array in arrays)]
    table, body = list[bytes](), list[bytes | memoryview]()
    end = _HEADER.size + _SECTION.size * len(sections)
    for section in sections:
        padding = -end % ALIGNMENT
        table.append(_SECTION.pack(end + padding, len(section)))
        body += [bytes(padding), section]
        end += padding + len(section)
    length = end + 4 * -(-end // _CHUNK)
    return checksummed([_HEADER.pack(MAGIC, VERSION, len(sections), length), *table, *body])


def write_whole(path: FilePath, pieces: Iterable[bytes | memoryview], mode: int = 0o666) -> None:
    """Writes beside `path` and then moves the file there. So a reader sees all of it or nothing,
    and a process that has mapped the earlier file keeps that one."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):  # a device or a pipe stays
        with open(target, "wb") as file:
            file.writelines(pieces)
        return
    partial = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(pieces)
        os.replace(partial, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def _contents(file: BinaryIO) -> Array:
    """Read-only, and aligned as the sections' offsets are."""
    status = os.fstat(file.fileno())
    # A mapped file must not be written in place, which a small file is not worth.
    if stat.S_ISREG(status.st_mode) and status.st_size > _CHUNK:
        with contextlib.suppress(OSError):  # not every file system can
            return np.frombuffer(map_file(file), np.uint8)
    start = file.read(len(MAGIC))  # a device may never end
    return on_cache_lines(np.frombuffer(start + file.read() if start == MAGIC else start, np.uint8))


def _is_intact(data: Array) -> bool:
    count = -(-len(data) // (_CHUNK + 4))
    body, stated = data[: -4 * count], list(struct.unpack(f"<{count}I", data[-4 * count :].data))
    chunks = [body[at : at + _CHUNK].data for at in range(0, len(body), _CHUNK)]
    if count > 1:  # the error is that no thread can start
        from concurrent.futures import ThreadPoolExecutor  # late: it imports logging

        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(available_threads()) as pool:
            return [*pool.map(zlib.crc32, chunks)] == stated
    return [*map(zlib.crc32, chunks)] == stated


def read(root: type[_T], file: BinaryIO, name: str) -> _T:
    """The value in a file, after a check of every byte. Its arrays are read-only views."""
    data = _contents(file)
    if data[: len(MAGIC)].tobytes() != MAGIC:
        raise CompileError(f"{name} is not a saved Tensmith program")
    if len(data) < _HEADER.size:
        raise CompileError(f"{name} is damaged: it ends inside its header")
    _, version, count, length = _HEADER.unpack_from(data.data)
    if version > VERSION:
        raise CompileError(
            f"{name} is in version {version} of the format, and this Tensmith reads up to "
            f"version {VERSION}: upgrade it"
        )
    if length != len(data):
        raise CompileError(f"{name} is damaged: it has {len(data)} bytes, not {length}")
    if not _is_intact(data):
        raise CompileError(f"{name} is damaged: its checksum does not match")
    try:
        table = data[_HEADER.size :][: count * _SECTION.size].tobytes()
        places = list(_SECTION.iter_unpack(table))
        if any(at % ALIGNMENT or at + size > length for at, size in places):
            raise ValueError("a section is out of place")
        manifest, *sections = (data[at : at + size] for at, size in places)
        return decode(root, manifest.tobytes(), sections)
    except UnknownPart as part:
        raise CompileError(f"{name} uses {part}, from a later Tensmith: upgrade this one") from None
    except _MALFORMED as error:
        raise CompileError(f"{name} is damaged: {error}") from None
