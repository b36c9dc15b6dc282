"""The weights file, which fixed/weights.c reads."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence

from tensmith.backends.artifacts.constants import laid_out, pieces_of_constants
from tensmith_dialect.types import Array

VERSION = 1
_MAGIC = b"\x89TSW\r\n\x1a\n"
_HEADER = struct.Struct("<8sIIQ40x")


def layout(constants: Sequence[Array]) -> tuple[list[int], int]:
    """Where each constant lies in the file, and the file's length."""
    offsets, length = laid_out(constants)
    return [_HEADER.size + offset for offset in offsets], _HEADER.size + length


def weights_file(constants: Sequence[Array], code_digest: int) -> list[bytes | memoryview]:
    parts, crc = [*pieces_of_constants(constants)], 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return [_HEADER.pack(_MAGIC, VERSION, crc, code_digest), *parts]
